"""Walks the table in chunks: runs of entities whose scores, for all the queries, fit the workspace."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.workspace import workspace_limit
from ..views import ACTIVATION_CODES, flat_slice
from .launch import launch, native
from .products import aligned_sizes, is_split, multiply
from .split import SplitRows
from .tuning import ALIGNMENT, ceil_div, even_piece


class Chunk(NamedTuple):
    span: slice | None  # its place in the slice; None if it is all of it, which saves making views
    operands: Slice  # where the metric has products, the rows are in their dtype
    sizes: tuple[int, int] | None  # the `aligned_sizes` of its rows
    pieces: tuple[Tensor | SplitRows, ...]  # its rows, cut so

    def of(self, per_entity: Tensor) -> Tensor:
        return per_entity if self.span is None else per_entity[self.span]

    def columns_of(self, matrix: Tensor) -> Tensor:
        return matrix if self.span is None else matrix[:, self.span]

    def suited_to(self, matrix: Tensor) -> "Chunk":
        """Left whole if the rows of its scores or their gradient are not aligned, since a cut then gains nothing."""
        if self.sizes is None or matrix.stride(0) % ALIGNMENT == 0:
            return self
        return Chunk(self.span, self.operands, None, (self.operands.entities,))

    def cut(self, tensor: Tensor, axis: int) -> tuple[Tensor, ...]:
        """A tensor with an axis along this chunk's entities, as one view for each of the `pieces`."""
        return (tensor,) if self.sizes is None else tensor.split_with_sizes(self.sizes, axis)


class Chunks:
    """There is always at least one, so an empty table still gets its outputs written.

    Args:
        dtype: that of the products' inputs.
        pair_bytes: what the caller will hold for each pair of a chunk.
        row_bytes: and for each of its entities.
        workspace: what all that must fit in, if not the whole limit.
    """

    def __init__(
        self, operands: Slice, dtype: torch.dtype, pair_bytes: float, row_bytes: int = 0, workspace: int = 0
    ) -> None:
        queries, entities, self.metric = operands.queries, operands.entities, METRICS[operands.metric]
        if queries.dtype != dtype or not queries.is_contiguous():
            operands = operands._replace(queries=queries.to(dtype).contiguous())
        self.operands, self.dtype, self.pair_bytes = operands, dtype, pair_bytes
        self.num_queries, (self.num_entities, self.width) = queries.shape[0], entities.shape
        self._multiplies = self.metric.is_product or self.metric.expands
        row_stride, column_stride = entities.stride()
        self._converts = self._multiplies and (entities.dtype != dtype or column_stride != 1 or row_stride < self.width)
        # A converted chunk still lives while the next is made.
        self.row_bytes = row_bytes + (2 * dtype.itemsize * self.width if self._converts else 0)
        self._splits = dtype == torch.float32 and is_split(operands)
        self.row_bytes += 2 * 4 * (self.width + ALIGNMENT) * self._splits
        # The rest is for sums along the queries, and for the partial sums of a distance's gradient or a split product.
        workspace = workspace or workspace_limit()
        self.partial_bytes = (
            0 if self.metric.is_product and not self._splits else int(workspace * 0.04)
        )  # for each side
        self.budget = int(workspace * 0.96) - 2 * self.partial_bytes
        most = int(self.budget // max(self.num_queries * pair_bytes + self.row_bytes, 1e-3))
        self.columns = even_piece(self.num_entities, most, ALIGNMENT)
        self.count = max(ceil_div(self.num_entities, self.columns), 1)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.chunk, range(self.count))

    def chunk(self, index: int) -> Chunk:
        span = slice(index * self.columns, (index + 1) * self.columns) if self.count > 1 else None
        operands = self.operands if span is None else self.operands.part(span)
        rows = operands.entities
        if self._converts:
            rows = rows.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            operands = operands._replace(entities=rows)
        if self._splits:
            return Chunk(span, operands, None, (SplitRows.of(rows, self.partial_bytes),))
        sizes = aligned_sizes(rows) if self._multiplies else None
        return Chunk(span, operands, sizes, (rows,) if sizes is None else rows.split_with_sizes(sizes))

    @cached_property
    def query_rows(self) -> Tensor | SplitRows:
        """The queries, as the right side of a product."""
        queries = self.operands.queries
        return SplitRows.of(queries, self.partial_bytes) if self._splits else queries

    def rows_for_one_chunk(self) -> int:
        """How many queries could meet the whole slice at once."""
        return int((self.budget // (self.num_entities + ALIGNMENT) - self.row_bytes) // self.pair_bytes)

    def buffer(self, dtype: torch.dtype, least_rows: int = 0) -> Tensor:
        """Room for a value of each pair of any chunk."""
        return self.operands.queries.new_empty((max(self.num_queries, least_rows), self.columns), dtype=dtype)

    def view(self, buffer: Tensor, chunk: Chunk) -> Tensor:
        """The part of a buffer that this chunk fills."""
        return buffer.as_strided((self.num_queries, chunk.operands.entities.shape[0]), (self.columns, 1))

    def measure(self, chunk: Chunk, values: Tensor) -> Tensor:
        """Fills `values` with the metric, without the bias. They are float32, or in the products' dtype."""
        if self.metric.is_product:
            chunk = chunk.suited_to(values)
            for rows, out in zip(chunk.pieces, chunk.cut(values, 1), strict=True):
                multiply(out, chunk.operands.queries, rows.t())
        else:
            operands = flat_slice(chunk.operands._replace(bias=None))
            launch(native.score, values, *operands, ACTIVATION_CODES["none"], values)
        return values
