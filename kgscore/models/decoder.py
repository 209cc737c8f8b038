"""The base class of decoders: a query map, followed by a metric against the entity table."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed, ops
from ..answers import Answers
from ..arguments import METRICS
from ..arguments.metrics import check_metric
from ..arguments.subsets import ShiftedBias
from ..distributed import ShardedEntities
from ..formulas.scoring import pair_scores
from ..prepared import Prepared
from ..runtime.checks import as_triples, check_choice, check_same_device, check_tensor, ids_in_range
from ..runtime.rows import gather_rows
from .triple_scores import triple_scores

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

    def score_ids(
        self, entities: Tensor, relations: Tensor, triples: Tensor, side: str = "tail", *, sparse_grad: bool = False
    ) -> Tensor:
        """`score_triples` for the rows that `triples` [T, 3] names in the two tables, with no [T, d] gather.

        A subclass of your own may have weights, dropout or batch statistics, so it gets all the rows at once, except in
        evaluation mode under `no_grad`. With `sparse_grad` both tables get sparse gradients, and each distinct row is
        gathered once.
        """
        triples = as_triples("triples", triples)
        for name, table in (("entities", entities), ("relations", relations)):
            check_tensor(name, table, ("N", "d"))
            check_same_device(name, table, "triples", triples)
        ends = ids_in_range("an entity column of triples", triples[:, ::2], entities.shape[0])
        kinds = ids_in_range("the relation column of triples", triples[:, 1], relations.shape[0])
        if sparse_grad:
            (named_ends, ends), (named_kinds, kinds) = (ids.unique(return_inverse=True) for ids in (ends, kinds))
            entities, relations = gather_rows(entities, named_ends, True), gather_rows(relations, named_kinds, True)
        is_stock = type(self).__module__.startswith("kgscore.models.") and not isinstance(self.margin, Tensor)
        is_pure = is_stock or not (self.training or torch.is_grad_enabled())
        triples = torch.stack([ends[:, 0], kinds, ends[:, 1]], 1)
        return triple_scores(partial(self.score_triples, side=side), entities, relations, triples, is_pure)

    def forward(
        self, anchor: Vectors, relation: Vectors, entities: Table, side: str = "tail", **options: Any
    ) -> Tensor:
        """The scores [B, N] of all entities."""
        return self._call("score", anchor, relation, entities, side, options)

    def bce_loss(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        answers: Answers,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return self._call("bce_loss", anchor, relation, entities, side, options, answers)

    def cross_entropy(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        target: Tensor | Answers,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return self._call("cross_entropy", anchor, relation, entities, side, options, target)

    def rank(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        target: Tensor,
        side: str = "tail",
        **options: Any,
    ) -> Tensor:
        return self._call("rank", anchor, relation, entities, side, options, target)

    def topk(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        k: int,
        side: str = "tail",
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        return self._call("topk", anchor, relation, entities, side, options, k)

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
        return self._call("score_candidates", anchor, relation, entities, side, options, candidates)

    def _call(
        self,
        op: str,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        side: str,
        options: dict[str, Any],
        *arguments: Any,
    ) -> Any:
        queries, table = self._operands(anchor, relation, entities, side)
        if options.get("sparse_grad") and isinstance(table, Tensor) and table is not entities:
            raise ValueError(
                f"sparse_grad needs the table as one real tensor, which {self} reads without rearranging it; "
                "torch cannot pass a sparse gradient back through that"
            )
        return getattr(_ops_for(entities), op)(queries, table, *arguments, **self._options(options, table))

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

    def _options(self, options: dict[str, Any], table: Table | Prepared) -> dict[str, Any]:
        if "metric" in options:
            raise TypeError(f"metric is not an option of a decoder's method: {type(self).__name__} has {self.metric!r}")
        bias = options.get("bias")
        if self.margin and options.get("sparse_grad") and isinstance(table, Tensor) and getattr(bias, "ndim", 0):
            bias = ShiftedBias(options["bias"], self.margin)
        elif self.margin:
            # In a 16-bit bias the margin would round away the differences between entities.
            narrow = isinstance(bias, Tensor) and bias.element_size() < 4
            bias = self.margin if bias is None else (bias.float() if narrow else bias) + self.margin
        return {**options, "metric": self.metric, "bias": bias}
