"""The base class of decoders: a query map, followed by a metric against the entity table."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed, ops
from ..answers import Answers
from ..arguments import METRICS
from ..arguments.metrics import check_metric
from ..distributed import ShardedEntities
from ..prepared import Prepared
from ..reference.scoring import pair_scores
from ..runtime.checks import check_choice

SIDES = ("head", "tail")

# A tensor or, for ComplEx, also a (real, imaginary) pair of tensors.
Vectors = Tensor | tuple[Tensor, Tensor]
Table = Vectors | ShardedEntities


def _ops_for(entities: Table | Prepared) -> Any:
    """The two modules have the same ops, with the same signatures."""
    return distributed if isinstance(entities, ShardedEntities) else ops


class Decoder(nn.Module):
    """A subclass sets `metric` and defines `tail_query` and `head_query`, and gains all the fused ops.

    The 1-N methods take vectors [B, d], not ids. `anchor` is the known entity: the head when ``side="tail"``, the tail
    when ``side="head"``. Further keywords go to the op of the same name. The table may be `ShardedEntities`.
    """

    metric: str = "dot"
    margin: float = 0.0  # added to every score

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """The vector that `metric` compares with each candidate tail."""
        raise NotImplementedError(f"{type(self).__name__} must define tail_query")

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        """The vector that `metric` compares with each candidate head."""
        raise NotImplementedError(
            f"{type(self).__name__} defines no head_query; define it, or ask tail queries of inverse relations"
        )

    def as_real(self, vectors: Vectors) -> Tensor:
        """The vectors as one real tensor, in this decoder's layout."""
        if not isinstance(vectors, Tensor):
            raise TypeError(f"{type(self).__name__} takes tensors of vectors, got {type(vectors).__name__}")
        return vectors

    def relation_width(self, dim: int) -> int:
        """The reals in a relation's vector, where an entity's has `dim`."""
        return dim

    def reset_relations(self, weight: Tensor) -> None:
        """Draws a table of relations afresh."""
        nn.init.xavier_normal_(weight)

    def query(self, anchor: Vectors, relation: Vectors, side: str = "tail") -> Tensor:
        # Checked on use, because a subclass may set it at any time, and every score begins with a query.
        check_choice("metric", self.metric, METRICS)
        check_choice("side", side, SIDES)
        anchor, relation = self.as_real(anchor), self._relation(relation)
        return self.tail_query(anchor, relation) if side == "tail" else self.head_query(relation, anchor)

    def score_triples(self, head: Vectors, relation: Vectors, tail: Vectors, side: str = "tail") -> Tensor:
        """One score per triple: that of its `side` as the answer to the other two. Leading axes broadcast."""
        anchor, answer = (head, tail) if side == "tail" else (tail, head)
        queries, answer = self.query(anchor, relation, side), self._for_metric(answer)
        check_metric(self.metric, answer.shape[-1])
        dtype = torch.promote_types(queries.dtype, answer.dtype)
        scores = pair_scores(queries.to(torch.promote_types(dtype, torch.float32)), answer, self.metric)
        return (scores + self.margin if self.margin else scores).to(dtype)

    def forward(
        self, anchor: Vectors, relation: Vectors, entities: Table, side: str = "tail", **options: Any
    ) -> Tensor:
        """The scores [B, N] of all entities."""
        return _ops_for(entities).score(*self._operands(anchor, relation, entities, side), **self._options(options))

    def bce_loss(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        answers: Answers,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return _ops_for(entities).bce_loss(
            *self._operands(anchor, relation, entities, side), answers, **self._options(options)
        )

    def cross_entropy(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        target: Tensor | Answers,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return _ops_for(entities).cross_entropy(
            *self._operands(anchor, relation, entities, side), target, **self._options(options)
        )

    def rank(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        target: Tensor,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return _ops_for(entities).rank(
            *self._operands(anchor, relation, entities, side), target, **self._options(options)
        )

    def topk(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        k: int,
        side: str = "tail",
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        return _ops_for(entities).topk(*self._operands(anchor, relation, entities, side), k, **self._options(options))

    def prepare(self, entities: Vectors) -> Prepared:
        """`kgscore.prepare` in this decoder's metric and layout, for its `rank` and `topk`."""
        if isinstance(entities, ShardedEntities):
            raise TypeError("a sharded table cannot be prepared; pass it to `rank` and `topk` as it is")
        return self._prepare_with(ops.prepare, entities)

    def score_candidates(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        candidates: Tensor,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return _ops_for(entities).score_candidates(
            *self._operands(anchor, relation, entities, side), candidates, **self._options(options)
        )

    def _relation(self, relation: Vectors) -> Any:
        """The relation as `tail_query` and `head_query` take it."""
        return self.as_real(relation)

    def _for_metric(self, vectors: Vectors) -> Tensor:
        """Entities as one real tensor, in the layout that the metric reads."""
        return self.as_real(vectors)

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        """Calls `make` on the real table that `_operands` would give, so that preparing changes no score."""
        return make(self._for_metric(entities), metric=self.metric)

    def _operands(
        self, anchor: Vectors, relation: Vectors, entities: Table | Prepared, side: str
    ) -> tuple[Tensor, Tensor | ShardedEntities | Prepared]:
        queries = self.query(anchor, relation, side)
        if isinstance(entities, ShardedEntities):
            entities = copy.copy(entities)
            entities.local_rows = self._for_metric(entities.local_rows)
        return queries, entities if isinstance(entities, (ShardedEntities, Prepared)) else self._for_metric(entities)

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        if "metric" in options:
            raise TypeError(f"metric is not an option of a decoder's method: {type(self).__name__} has {self.metric!r}")
        bias = options.get("bias")
        if self.margin:
            # In a 16-bit bias the margin would round away the differences between entities.
            narrow = isinstance(bias, Tensor) and bias.element_size() < 4
            bias = self.margin if bias is None else (bias.float() if narrow else bias) + self.margin
        return {**options, "metric": self.metric, "bias": bias}
