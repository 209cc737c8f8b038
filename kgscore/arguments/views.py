"""Checked arguments, as the kernels and the reference take them: the Python side of csrc/views.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..answers import Answers
from ..runtime.checks import check_range


class Slice(NamedTuple):
    """The queries against the rows of the entity table from `first_id` on. Ids always refer to the whole table."""

    queries: Tensor
    entities: Tensor
    bias: Tensor | None  # a vector, in `precision`
    metric: str
    first_id: int = 0
    whole_table: int | None = None  # its number of rows, unless these are all of them

    @property
    def total_entities(self) -> int:
        return self.entities.shape[0] if self.whole_table is None else self.whole_table

    @property
    def precision(self) -> torch.dtype:
        """The dtype to compute in."""
        wide = any(
            part is not None and part.dtype == torch.float64 for part in (self.queries, self.entities, self.bias)
        )
        return torch.float64 if wide else torch.float32

    def per_query(self, *trailing: int, dtype: torch.dtype) -> Tensor:
        return self.queries.new_empty((self.queries.shape[0], *trailing), dtype=dtype)

    def detached(self) -> "Slice":
        queries, entities, bias, metric, first_id, whole_table = self
        return Slice(
            queries.detach(), entities.detach(), None if bias is None else bias.detach(), metric, first_id, whole_table
        )

    def part(self, span: slice) -> "Slice":
        """The same queries against some of these rows."""
        bias = None if self.bias is None else self.bias[span]
        return Slice(
            self.queries, self.entities[span], bias, self.metric, self.first_id + span.start, self.total_entities
        )


class IdSets(NamedTuple):
    """The parts of `Answers`. Without `starts` each query has one id, and without `ids` it has none."""

    starts: Tensor | None = None
    ends: Tensor | None = None
    ids: Tensor | None = None

    def rows(self, span: slice) -> "IdSets":
        if self.starts is None or self.ends is None:
            return IdSets(ids=None if self.ids is None else self.ids[span])
        return IdSets(self.starts[span], self.ends[span], self.ids)

    def check(self, name: str, num_entities: int) -> None:
        if self.starts is not None and self.ends is not None and self.ids is not None:
            Answers(self.starts, self.ends, self.ids).check(name, num_entities)
        elif self.ids is not None:
            check_range(name, self.ids, num_entities)


class Labels(NamedTuple):
    """A pair's label is ``answer + floor`` for an answer of its query and `floor` otherwise."""

    answers: IdSets
    answer: float
    floor: float
