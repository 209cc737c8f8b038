"""Checked arguments, as the kernels and the reference take them: the Python side of csrc/views.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..answers import Answers
from ..runtime.checks import check_range
from .metrics import METRICS


class Slice(NamedTuple):
    """The queries against the rows of the entity table from `first_id` on. Ids always refer to the whole table."""

    queries: Tensor
    entities: Tensor
    bias: Tensor | None  # a vector, in `precision`
    metric: str
    first_id: int = 0
    whole_table: int | None = None  # its number of rows, unless these are all of them
    autocast: torch.dtype | None = None  # the dtype of the autocast that the call follows

    @property
    def product_dtype(self) -> torch.dtype:
        """What both sides, and the scores' gradient, may be rounded to for their products. Sums stay float32."""
        if self.autocast is not None:
            return self.autocast
        dtype = self.entities.dtype
        return dtype if dtype == self.queries.dtype and METRICS[self.metric].is_product else torch.float32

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

    def part(self, span: slice) -> "Slice":
        """The same queries against some of these rows."""
        bias = None if self.bias is None else self.bias[span]
        first_id = self.first_id + span.start
        return self._replace(
            entities=self.entities[span], bias=bias, first_id=first_id, whole_table=self.total_entities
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
