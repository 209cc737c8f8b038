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
from ..formulas.piecewise import taking_sparse_gradients
from ..formulas.scoring import pair_scores
from ..prepared import Prepared
from ..runtime.checks import as_triples, check_choice, check_same_device, check_tensor, ids_in_range
from .triple_scores import Vectors, gather, tensors_of, triple_scores

SIDES = ("head", "tail")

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
    margin: float | Tensor  # added to every score

    def __init__(self) -> None:
        super().__init__()
        self._set_default_margin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_default_margin()  # version 0.1.0 saved none with DistMult or ComplEx

    def _set_default_margin(self) -> None:
        """On the instance, because `nn.Module` refuses a `Parameter` that has the name of a class attribute."""
        if "margin" not in dir(self):
            self.margin = 0.0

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
        if queries.shape[-1] != answer.shape[-1]:
            raise ValueError(f"queries have width {queries.shape[-1]} but the {side}s have width {answer.shape[-1]}")
        dtype = torch.promote_types(queries.dtype, answer.dtype)
        if not dtype.is_floating_point:
            raise TypeError(f"{type(self).__name__} scores vectors of real floats, got {dtype}")
        scores = pair_scores(queries.to(torch.promote_types(dtype, torch.float32)), answer, self.metric)
        return (scores + self._scalar_margin() if isinstance(self.margin, Tensor) or self.margin else scores).to(dtype)

    def score_ids(
        self, entities: Vectors, relations: Vectors, triples: Tensor, side: str = "tail", *, sparse_grad: bool = False
    ) -> Tensor:
        """`score_triples` for the rows that `triples` [T, 3] names in the two tables, with no [T, d] gather.

        A subclass of your own may have weights, dropout or batch statistics, so it gets all the rows at once, except in
        evaluation mode under `no_grad`. With `sparse_grad` both tables get sparse gradients, and each distinct row is
        gathered once.
        """
        triples = as_triples("triples", triples)
        entities, ends = _table_and_ids("entities", entities, "an entity column", triples[:, ::2], sparse_grad)
        relations, kinds = _table_and_ids("relations", relations, "the relation column", triples[:, 1], sparse_grad)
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
        if options.get("sparse_grad"):
            given, read = (getattr(rows, "local_rows", rows) for rows in (entities, table))
            if read is not given:
                raise ValueError(
                    f"sparse_grad needs the table as one real tensor, which {self} reads without rearranging it; "
                    "torch cannot pass a sparse gradient back through that"
                )
            _check_leaf("entities", given)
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
        if isinstance(self.margin, Tensor) or self.margin:
            bias = self._add_margin(bias, table, options.get("sparse_grad", False))
        return {**options, "metric": self.metric, "bias": bias}

    def _scalar_margin(self) -> Any:
        """The margin as a number, or as a tensor with no axes and at least float32's precision."""
        margin = self.margin
        if not isinstance(margin, Tensor):
            return margin
        if margin.numel() != 1:
            raise ValueError(f"margin must be one number, got shape {list(margin.shape)}; pass a vector as the bias")
        return margin.reshape(()).to(torch.promote_types(margin.dtype, torch.float32))

    def _add_margin(self, bias: Any, table: Table | Prepared, sparse_grad: bool) -> Any:
        """The `bias` through which an op adds both the caller's bias and the margin."""
        margin = self._scalar_margin()
        if not isinstance(bias, Tensor):
            return margin if bias is None else bias + margin
        if isinstance(margin, Tensor):
            margin = margin.to(bias.device)
        if bias.ndim and isinstance(table, ShardedEntities) and isinstance(margin, Tensor):
            # An op keeps a bias vector's gradient on its shard, but the margin's is the sum over all the shards.
            margin = taking_sparse_gradients(table.peers.shared(margin).expand(bias.shape))
        elif bias.ndim and sparse_grad and isinstance(table, Tensor):
            return ShiftedBias(bias, margin)
        # In a 16-bit bias the margin would round away the differences between entities.
        return (bias.float() if bias.element_size() < 4 else bias) + margin


def _check_leaf(name: str, table: Tensor) -> None:
    if isinstance(table, Tensor) and torch.is_grad_enabled() and not table.is_leaf:
        raise ValueError(
            f"sparse_grad needs {name} to be a leaf tensor, such as a Parameter, but they are computed from another "
            "tensor (by an encoder, a view or a cast), and torch cannot pass a sparse gradient back through that; "
            "leave sparse_grad off"
        )


def _table_and_ids(name: str, table: Vectors, column: str, ids: Tensor, sparse_grad: bool) -> tuple[Any, Tensor]:
    """Checks one table of `score_ids` and its ids. With `sparse_grad`, returns only the rows that the ids name, and
    each id's position among those rows."""
    tensors = tensors_of(table)
    for tensor in tensors:
        check_tensor(name, tensor, ("N", "d"))
        check_same_device(name, tensor, "triples", ids)
        if sparse_grad:
            _check_leaf(name, tensor)
    if not isinstance(table, Tensor) and (len(tensors) != 2 or tensors[0].shape != tensors[1].shape):
        raise ValueError(f"{name} as (real, imaginary) must have one shape, got {[list(t.shape) for t in tensors]}")
    ids = ids_in_range(f"{column} of triples", ids, tensors[0].shape[0])
    if not sparse_grad:
        return table, ids
    distinct, positions = ids.unique(return_inverse=True)
    rows = tuple(gather(tensor, distinct, sparse_grad=True) for tensor in tensors)
    return rows[0] if len(rows) == 1 else rows, positions
