"""The base class of decoders: a query map, followed by a metric against the entity table."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard, get_args

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from .. import distributed, ops
from ..answers import Answers
from ..arguments import METRICS, QueryCall
from ..arguments.metrics import check_metric
from ..arguments.subsets import ShiftedBias
from ..distributed import ShardedEntities
from ..formulas.piecewise import taking_sparse_gradients
from ..formulas.scoring import pair_scores
from ..ops.lookups import QUERY
from ..options import (
    BceLossOptions,
    CrossEntropyOptions,
    Metric,
    RankOptions,
    ScoreCandidatesOptions,
    ScoreOptions,
    Side,
    TopkOptions,
)
from ..prepared import Prepared
from ..runtime.checks import FLOAT_DTYPES, as_triples, check_choice, check_same_device, ids_in_range
from ..runtime.rows import check_leaf
from .lookups import Vectors, as_any_ids, check_table, gather, table_and_ids, triple_scores

SIDES: tuple[Side, ...] = get_args(Side)
_QUERY_METHODS = ("query", "tail_query", "head_query")

Table = Vectors | ShardedEntities


class Decoder(nn.Module):
    """A scoring function for triples, which offers all the fused ops.

    A decoder maps a known entity and a relation to a query vector, and compares that with the rows of the entity table
    by a metric. To write one, subclass this, set `metric`, and define `tail_query` and `head_query`.

    Its methods take vectors, and [`LinkPredictor`][kgscore.LinkPredictor] offers them on ids. They share arguments:

    - `anchor`: the known entities [..., d]: the heads if `side` is `"tail"`, and else the tails.
    - `relation`: a relation's vector for each anchor [..., `relation_width(d)`]. `relations` is the table of them.
    - `entities`: the table [N, d]. The ops' methods also take [`ShardedEntities`][kgscore.distributed.ShardedEntities].
    - `side`: the end of the triple that is asked for.
    - `**options`: the keywords of the op that the method links to, apart from `metric`.

    Attributes:
        metric: how a query is compared with an entity, as in [`score`][kgscore.score]. An unknown metric raises in
            every method that scores.
        margin: added to every score. It is a number, or a tensor of one element. A `Parameter` is trained.

    Examples:
        >>> class Translation(kgscore.Decoder):
        ...     metric = "l1"
        ...
        ...     def tail_query(self, head, relation):
        ...         return head + relation
        >>> entities = torch.tensor([[0.0, 1.0], [2.0, 2.0], [5.0, 1.0]])
        >>> Translation()(entities[:1], torch.tensor([[2.0, 0.0]]), entities)
        tensor([[-2., -1., -3.]])
    """

    metric: Metric = "dot"
    margin: float | Tensor
    _query_fields: Callable[[Side], dict[str, Any]]  # a built-in decoder's query map, as fields of a `QueryCall`

    def __init__(self) -> None:
        super().__init__()
        self._set_default_margin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_default_margin()  # version 0.1.0 saved no margin with DistMult or ComplEx

    def _set_default_margin(self) -> None:
        """Sets it on the instance, because `nn.Module` refuses a `Parameter` that is named like a class attribute."""
        if "margin" not in dir(self):
            self.margin = 0.0

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """Maps (head, relation, ?) to the vectors [..., d] that `metric` compares with each candidate tail."""
        raise NotImplementedError(f"{type(self).__name__} must define tail_query")

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        """Maps (?, relation, tail) likewise. It is not needed if heads are asked for through inverse relations."""
        raise NotImplementedError(
            f"{type(self).__name__} defines no head_query; define it, or ask tail queries of inverse relations"
        )

    def as_real(self, vectors: Vectors) -> Tensor:
        """Converts vectors, in any form that the decoder takes, to one real tensor [..., d] in its layout."""
        if not isinstance(vectors, Tensor):
            raise TypeError(f"{type(self).__name__} takes tensors of vectors, got {type(vectors).__name__}")
        return vectors

    def relation_width(self, dim: int) -> int:
        """Returns the number of reals in a relation's vector, if an entity's has `dim`."""
        return dim

    def reset_relations(self, weight: Tensor) -> None:
        """Initialises a relation table [R, `relation_width(d)`] in place, for `LinkPredictor`."""
        nn.init.xavier_normal_(weight)

    def query(self, anchor: Vectors, relation: Vectors, side: Side = "tail") -> Tensor:
        """Applies `tail_query` or `head_query`, and returns the `queries` [..., d] for the ops as one real tensor."""
        # The metric is checked on use, because a subclass may set it at any time, and every score begins with a query.
        if side not in SIDES or self.metric not in METRICS:
            check_choice("metric", self.metric, METRICS)
            check_choice("side", side, SIDES)
        if not isinstance(anchor, Tensor) or anchor.is_complex():
            anchor = self.as_real(anchor)
        taken = relation if isinstance(relation, Tensor) and not relation.is_complex() else self._relation(relation)
        leading = None
        if anchor.ndim > 2 and isinstance(taken, Tensor) and taken.shape[:-1] == anchor.shape[:-1]:
            # A subclass's query map may assume one leading dimension, as batch norm and convolutions do.
            leading, anchor, taken = anchor.shape[:-1], anchor.flatten(0, -2), taken.flatten(0, -2)
        queries = self.tail_query(anchor, taken) if side == "tail" else self.head_query(taken, anchor)
        return queries if leading is None else queries.unflatten(0, leading)

    def query_ids(
        self,
        entities: Vectors,
        relations: Vectors,
        anchors: Tensor,
        relation_ids: Tensor,
        side: Side = "tail",
        *,
        sparse_grad: bool = False,
    ) -> Tensor:
        """`query` on the rows with the ids `anchors` [...] and `relation_ids` [...].

        For a built-in decoder on real tables, the lookups and the query map are one kernel, forward and backward.
        With `sparse_grad`, both tables get sparse gradients, so that no cost depends on N. They must be leaf tensors.

        Returns:
            The `queries` [..., d] for the ops. Give those the decoder's `metric`, and its `margin` as a bias.

        Examples:
            >>> entities, relations, decoder = torch.randn(100, 8), torch.randn(5, 8), kgscore.ComplEx()
            >>> heads, kinds = torch.tensor([3, 7]), torch.tensor([0, 4])
            >>> queries = decoder.query_ids(entities, relations, heads, kinds)
            >>> torch.allclose(queries, decoder.query(entities[heads], relations[kinds]), atol=1e-6)
            True
        """
        anchors = as_any_ids("anchors", anchors)
        relation_ids = as_any_ids("relation_ids", relation_ids, anchors)
        if anchors.ndim != 1:
            ids = anchors.flatten(), relation_ids.flatten()
            queries = Decoder.query_ids(self, entities, relations, *ids, side, sparse_grad=sparse_grad)
            return queries.view(*anchors.shape, queries.shape[1])
        num_entities = check_table("entities", entities, "anchors", anchors, sparse_grad)
        num_relations = check_table("relations", relations, "relation_ids", relation_ids, sparse_grad)
        if not (_is_real(entities) and _is_real(relations) and self._fuses(entities, relations, side)):
            anchor = gather(entities, ids_in_range("anchors", anchors, num_entities), sparse_grad)
            relation = gather(relations, ids_in_range("relation_ids", relation_ids, num_relations), sparse_grad)
            return self.query(anchor, relation, side)
        check_same_device("relations", relations, "entities", entities)
        fields, dtype = self._query_fields(side), torch.promote_types(entities.dtype, relations.dtype)
        return QUERY(QueryCall(entities, relations, anchors, relation_ids, sparse_grad, **fields, dtype=dtype))

    def _fuses(self, entities: Tensor, relations: Tensor, side: Side) -> bool:
        """Whether the query kernel serves this decoder and these tables. `query` raises the errors of others."""
        is_changed = not _is_built_in(self) or any(name in self.__dict__ for name in _QUERY_METHODS)
        width = entities.shape[1]
        if is_changed or (width % 2 and self._query_fields(side)["message"] == "complex"):
            return False
        return side in SIDES and self.metric in METRICS and relations.shape[1] == self.relation_width(width)

    def score_triples(self, head: Vectors, relation: Vectors, tail: Vectors, side: Side = "tail") -> Tensor:
        """Returns the scores [...] of single triples, given as vectors [..., d] whose leading dimensions broadcast.

        `side` is the end that is scored as the answer to the other two, which selects the query map.
        """
        anchor, answer = (head, tail) if side == "tail" else (tail, head)
        return self._score_answers(self.query(anchor, relation, side), answer, side)

    def _score_answers(self, queries: Tensor, answers: Vectors, side: Side) -> Tensor:
        answer = self._for_metric(answers)
        check_metric(self.metric, answer.shape[-1])
        if queries.shape[-1] != answer.shape[-1]:
            raise ValueError(f"queries have width {queries.shape[-1]} but the {side}s have width {answer.shape[-1]}")
        dtype = torch.promote_types(queries.dtype, answer.dtype)
        if not dtype.is_floating_point:
            raise TypeError(f"{type(self).__name__} scores vectors of real floats, got {dtype}")
        scores = pair_scores(queries.to(torch.promote_types(dtype, torch.float32)), answer, self.metric)
        return (scores + self._scalar_margin() if isinstance(self.margin, Tensor) or self.margin else scores).to(dtype)

    def score_ids(
        self, entities: Vectors, relations: Vectors, triples: Tensor, side: Side = "tail", *, sparse_grad: bool = False
    ) -> Tensor:
        """`score_triples` on `triples` of ids [T, 3], as head, relation, tail. It returns the scores [T].

        It gathers a few rows at a time, so no [T, d] tensor exists. But a subclass may have weights, dropout or batch
        statistics, so it gets all the rows at once, except in evaluation mode under `no_grad`. So does a decoder whose
        margin is a tensor. `sparse_grad` is as in `query_ids`, and gathers each distinct row once.
        """
        triples = as_triples("triples", triples)
        ends, kinds = triples[:, ::2], triples[:, 1]
        entities, ends = table_and_ids("entities", entities, "an entity column of triples", ends, sparse_grad)
        relations, kinds = table_and_ids("relations", relations, "the relation column of triples", kinds, sparse_grad)
        has_no_weights = _is_built_in(self) and not isinstance(self.margin, Tensor)
        is_pure = has_no_weights or not (self.training or torch.is_grad_enabled())
        anchors, answers = ends.unbind(1) if side == "tail" else ends.flip(1).unbind(1)

        def scores(entities: Vectors, relations: Vectors, span: slice, sparse: bool) -> Tensor:
            queries = self.query_ids(entities, relations, anchors[span], kinds[span], side, sparse_grad=sparse)
            return self._score_answers(queries, gather(entities, answers[span], sparse), side)

        return triple_scores(scores, entities, relations, kinds, is_pure)

    def forward(
        self, anchor: Vectors, relation: Vectors, entities: Table, side: Side = "tail", **options: Unpack[ScoreOptions]
    ) -> Tensor:
        """[`score`][kgscore.score]: the scores [..., N] of every entity as the answer. Call the decoder for this."""
        return self._run("score", self.query(anchor, relation, side), entities, options)

    if TYPE_CHECKING:  # torch declares that a module takes any arguments
        __call__ = forward

    def bce_loss(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        answers: Answers,
        side: Side = "tail",
        **options: Unpack[BceLossOptions],
    ) -> Tensor:
        """[`bce_loss`][kgscore.bce_loss] on the scores of all entities, with the label 1 for each query's `answers`."""
        return self._run("bce_loss", self.query(anchor, relation, side), entities, options, answers)

    def cross_entropy(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        target: Tensor | Answers,
        side: Side = "tail",
        **options: Unpack[CrossEntropyOptions],
    ) -> Tensor:
        """[`cross_entropy`][kgscore.cross_entropy] over all entities, for the right answers' ids [...] or `Answers`."""
        return self._run("cross_entropy", self.query(anchor, relation, side), entities, options, target)

    def rank(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        target: Tensor,
        side: Side = "tail",
        **options: Unpack[RankOptions],
    ) -> Tensor:
        """[`rank`][kgscore.rank]: the ranks [...] of the ids `target` [...] among all entities, starting at 1."""
        return self._run("rank", self.query(anchor, relation, side), entities, options, target)

    def topk(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table | Prepared,
        k: int,
        side: Side = "tail",
        **options: Unpack[TopkOptions],
    ) -> tuple[Tensor, Tensor]:
        """[`topk`][kgscore.topk]: the scores [..., k] and the ids [..., k] of each query's best answers, best first."""
        return self._run("topk", self.query(anchor, relation, side), entities, options, k)

    def score_candidates(
        self,
        anchor: Vectors,
        relation: Vectors,
        entities: Table,
        candidates: Tensor,
        side: Side = "tail",
        **options: Unpack[ScoreCandidatesOptions],
    ) -> Tensor:
        """[`score_candidates`][kgscore.score_candidates]: the scores of each query's `candidates` [..., K]."""
        return self._run("score_candidates", self.query(anchor, relation, side), entities, options, candidates)

    def prepare(self, entities: Vectors) -> Prepared:
        """[`prepare`][kgscore.prepare]: a snapshot for this decoder's `rank` and `topk`, which changes no result."""
        if isinstance(entities, ShardedEntities):
            raise TypeError("a sharded table cannot be prepared; pass it to `rank` and `topk` as it is")
        return self._prepare_with(ops.prepare, entities)

    def _run(
        self, op: str, queries: Tensor, entities: Table | Prepared, options: Mapping[str, Any], *arguments: Any
    ) -> Any:
        """Calls the op of this name, with the decoder's metric, layout and margin."""
        if "metric" in options:
            raise TypeError(f"metric is not an option of a decoder's method: {type(self).__name__} has {self.metric!r}")
        table: Table | Prepared
        if isinstance(entities, ShardedEntities):
            table = copy.copy(entities)
            table.local_rows = self._for_metric(entities.local_rows)
        else:
            queries, table = self._in_one_layout(queries, entities)
        sparse_grad = options.get("sparse_grad", False)
        if sparse_grad:
            given, read = (getattr(rows, "local_rows", rows) for rows in (entities, table))
            if read is not given:
                raise ValueError(
                    f"sparse_grad needs the table as one real tensor, which {self} reads without rearranging it; "
                    "torch cannot pass a sparse gradient back through that"
                )
            check_leaf("entities", given)
        if isinstance(self.margin, Tensor) or self.margin:
            options = {**options, "bias": self._add_margin(options.get("bias"), table, sparse_grad)}
        module = distributed if isinstance(table, ShardedEntities) else ops  # their ops have the same signatures
        return getattr(module, op)(queries, table, *arguments, metric=self.metric, **options)

    def _relation(self, relation: Vectors) -> Any:
        """The relation as `tail_query` and `head_query` take it."""
        return self.as_real(relation)

    def _for_metric(self, vectors: Vectors) -> Tensor:
        """Entities as one real tensor, in the layout that the metric reads."""
        return self.as_real(vectors)

    def _in_one_layout(self, queries: Tensor, entities: Vectors | Prepared) -> tuple[Tensor, Tensor | Prepared]:
        """The queries and the table as the ops take them: real, with their columns in the same order."""
        return queries, entities if isinstance(entities, Prepared) else self._for_metric(entities)

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        """Calls `make` on the real table that `_in_one_layout` would give, so that preparing changes no score."""
        return make(self._for_metric(entities), metric=self.metric)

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


def _is_built_in(decoder: Decoder) -> bool:
    return type(decoder).__module__ in ("kgscore.models.decoders", "kgscore.models.rotate")


def _is_real(table: Vectors) -> TypeGuard[Tensor]:
    return isinstance(table, Tensor) and table.dtype in FLOAT_DTYPES
