"""One record for each family of ops: the Python side of csrc/views.h.

The public function builds the record once. Its fields are the op's schema, and the kernels and the formulas read it.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from typing_extensions import Self

from ..answers import Answers
from ..runtime.checks import check_range


@dataclass(kw_only=True)
class Call:
    """The arguments of a forward pass or, with `upstream`, of its backward pass."""

    INPUTS: ClassVar[tuple[str, ...]]  # the fields that can have a gradient; the first one gives the device

    dtype: torch.dtype = torch.float32  # the inputs' promoted dtype, or autocast's
    backend: str = ""  # the user's choice at the time of the forward pass
    wanted: list[bool] | None = None  # for each of the INPUTS, whether its gradient is wanted
    upstream: Tensor | None = None  # the gradient of the result
    result: Tensor | None = None  # the forward pass's result, if the backward pass needs it

    @property
    def precision(self) -> torch.dtype:
        """The dtype to compute in."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32


@dataclass
class Slice(Call):
    """The queries against the rows of the entity table from `first_id` on. Ids always refer to the whole table."""

    INPUTS: ClassVar[tuple[str, ...]] = ("queries", "entities", "bias")

    queries: Tensor
    entities: Tensor
    metric: str
    bias: Tensor | None = None  # a vector, in `precision`
    first_id: int = 0
    whole_table: int | None = None  # the table's number of rows, unless `entities` is all of it
    # What both sides, and the scores' gradient, may be rounded to for their products. Sums stay float32.
    product_dtype: torch.dtype = torch.float32
    # The leading axes of queries that were not a matrix. It is no field, since only the public functions read it.
    leading = cast("torch.Size | None", None)

    @property
    def total_entities(self) -> int:
        return self.entities.shape[0] if self.whole_table is None else self.whole_table

    def per_query(self, *trailing: int, dtype: torch.dtype) -> Tensor:
        return self.queries.new_empty(self.queries.shape[0], *trailing, dtype=dtype)

    def shaped(self, result: Tensor, axis: int = 0) -> Tensor:
        """A result whose `axis` runs along the queries, with the caller's leading axes in its place."""
        if self.leading is None or result.ndim == 0:
            return result
        return result.reshape((*result.shape[:axis], *self.leading, *result.shape[axis:][1:]))

    def for_entities(self, span: slice) -> Self:
        """The same call against some of these entities."""
        bias = None if self.bias is None else self.bias[span]
        first_id, total = self.first_id + span.start, self.total_entities
        return replace(self, entities=self.entities[span], bias=bias, first_id=first_id, whole_table=total)


@dataclass
class ScoreCall(Slice):
    activation: str | None = None


@dataclass(kw_only=True)
class CandidatesCall(Slice):
    INPUTS = ("queries", "entities")

    candidates: Tensor  # int32 [B, K]


@dataclass
class SliceWithIds(Slice):
    """A slice, and a set of ids for each query, as the three parts of `Answers`. Without `starts` and `ends` each query
    has one id, and without `ids` it has none."""

    starts: Tensor | None = None
    ends: Tensor | None = None
    ids: Tensor | None = None

    @property
    def answers(self) -> Answers | None:
        """The ids, if each query has a set of them."""
        if self.starts is None or self.ends is None or self.ids is None:
            return None
        return Answers(self.starts, self.ends, self.ids)

    def check_ids(self, name: str) -> None:
        """Raises the error for ids that are out of range or malformed. It waits for their device."""
        if (answers := self.answers) is not None:
            answers.check(name, self.total_entities)
        elif self.ids is not None:
            check_range(name, self.ids, self.total_entities)

    def for_queries(self, span: slice | Tensor) -> Self:
        """The same call for some of these queries."""
        names = "queries", "starts", "ends", "target", "sums", "upstream", "weights", "exclude_starts", "exclude_ends"
        rows: dict[str, Any] = {name: getattr(self, name, None) for name in (*names, *["ids"] * (self.starts is None))}
        return replace(self, **{name: part[span] for name, part in rows.items() if part is not None and part.ndim})


@dataclass
class LossCall(SliceWithIds):
    """The ids are each query's answers. `upstream` is float32: one weight for all the queries, or one for each."""

    softmax: bool = False  # cross-entropy, or else BCE
    label_smoothing: float = 0.0
    smoothing_rule: str = "torch"
    reduction: str = "sum"
    weights: Tensor | None = None  # a factor on each query's loss, in `precision`
    ignore_index: int = -100  # a query with this single target has a weight of 0
    # The three parts of the `Answers` that are masked for each query.
    exclude_starts: Tensor | None = None
    exclude_ends: Tensor | None = None
    exclude_ids: Tensor | None = None
    scale: float = 1.0  # a factor on every query's loss: under "mean", the one that weights of 1 would give
    # Cross-entropy's SoftmaxSums [B, 4] (csrc/math/losses.h). A forward pass fills them, and a backward one reads them.
    sums: Tensor | None = None
    gradient_dtype: torch.dtype | None = None  # of the table's gradient, if it is not the table's dtype

    @property
    def ids_name(self) -> str:
        return "target" if self.softmax else "answers"

    @property
    def exclusions(self) -> SliceWithIds:
        """The same slice, with the excluded entities as its ids."""
        sets = SliceWithIds(self.queries, self.entities, self.metric, whole_table=self.total_entities)
        sets.starts, sets.ends, sets.ids = self.exclude_starts, self.exclude_ends, self.exclude_ids
        return sets

    def ignored(self) -> Tensor | None:
        """Which queries are ignored, if each has a single target."""
        return self.ids == self.ignore_index if self.starts is None and self.ids is not None else None

    def check_ids(self, name: str) -> None:
        ids = self.ids if (ignored := self.ignored()) is None or self.ids is None else self.ids[~ignored]
        SliceWithIds.check_ids(replace(self, ids=ids), name)
        self.exclusions.check_ids("exclude")

    def query_weights(self) -> Tensor | None:
        """Each query's weight, which is 0 if it is ignored. None stands for ones."""
        if (ignored := self.ignored()) is None:
            return self.weights
        return (~ignored).to(self.precision) if self.weights is None else self.weights.masked_fill(ignored, 0)

    def labels(self) -> tuple[float, float]:
        """(a, b), where smoothing turns a label y in {0, 1} into a * y + b."""
        smoothing = self.label_smoothing
        if smoothing == 0:
            return 1.0, 0.0
        if self.smoothing_rule == "pykeen":
            base = smoothing / max(self.total_entities - 1, 1)
            return 1 - smoothing - base, base
        return 1 - smoothing, (1 if self.smoothing_rule == "conve" else smoothing) / max(self.total_entities, 1)

    @property
    def terms_per_query(self) -> int:
        """The reduction "mean" divides by this, and by the sum of the queries' weights."""
        return 1 if self.softmax else self.total_entities


@dataclass
class RankingCall(SliceWithIds):
    """`rank` with a `target`, or else `topk`. The ids are each query's excluded entities."""

    target: Tensor | None = None
    ties: str = "realistic"
    k: int = 0
    # The two parts of a prepared table's `Codes`.
    codes: Tensor | None = None
    codes_maker: str = ""


@dataclass
class QueryCall(Call):
    """``queries[i] = message(entities[anchors[i]], relations[relation_ids[i]])``: a QueryMap of csrc/views.h."""

    INPUTS = ("entities", "relations")

    entities: Tensor
    relations: Tensor
    anchors: Tensor
    relation_ids: Tensor
    sparse_grad: bool
    message: str
    inverts: bool = False  # negate the relation of "add", or conjugate that of "complex"
    # "plain" for reals; "interleaved" or "halves" for complex numbers; or, for the relations, "phases".
    entity_layout: str = "plain"
    relation_layout: str = "plain"
    query_layout: str = "plain"

    def lookups(self) -> list[tuple[str, Tensor, Tensor]]:
        """For each of the `INPUTS`: the name of its ids, the table, and the ids."""
        return [("anchors", self.entities, self.anchors), ("relation_ids", self.relations, self.relation_ids)]


@dataclass
class N3Call(Call):
    INPUTS = ("table",)

    table: Tensor
    ids: Tensor
    complex: str | None
    sparse_grad: bool

    def lookups(self) -> list[tuple[str, Tensor, Tensor]]:
        return [("ids", self.table, self.ids)]
