"""Cuts the entity table into chunks: runs of entities whose scores, for all the queries, fit the workspace."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.workspace import workspace_limit
from ..buffers import ACTIVATION_CODES, native_slice
from .launch import launch, native
from .products import aligned_sizes, is_split, multiply
from .split import SplitRows
from .tuning import ALIGNMENT, ceil_div, even_piece

# Of the workspace: one share for the partial sums of each side's gradient, and one for the sums kept for each query.
_RESERVED_SHARE = 0.04


class Chunk(NamedTuple):
    """A run of entities. For cuBLAS's tensor-core kernels it may be cut in two `pieces`: a multiple of eight rows, and
    the remaining rows."""

    span: slice | None  # the chunk's rows in the whole call; None for all of them, which saves making views
    call: Slice  # the call against those rows only. If the metric uses products, the rows are in the products' dtype.
    sizes: tuple[int, int] | None  # the rows in each of two pieces, or None for one piece
    pieces: tuple[Tensor | SplitRows, ...]

    def rows_of(self, per_entity: Tensor) -> Tensor:
        return per_entity if self.span is None else per_entity[self.span]

    def columns_of(self, matrix: Tensor) -> Tensor:
        return matrix if self.span is None else matrix[:, self.span]

    def cut_if_aligned(self, matrix: Tensor) -> "Chunk":
        """The chunk in one piece if the rows of `matrix`, which holds its scores or their gradient, are not aligned.
        cuBLAS cannot use its fast kernels then, so two pieces would only add a launch."""
        if self.sizes is None or matrix.stride(0) % ALIGNMENT == 0:
            return self
        return Chunk(self.span, self.call, None, (self.call.entities,))

    def cut(self, tensor: Tensor, axis: int) -> tuple[Tensor, ...]:
        """A tensor whose `axis` runs along the chunk's entities, as one view for each of the `pieces`."""
        return (tensor,) if self.sizes is None else tensor.split_with_sizes(self.sizes, axis)


class Chunks:
    """The chunks of one call. There is always at least one, so an empty table still gets its outputs written.

    Args:
        dtype: the dtype of the matrix products' inputs.
        pair_bytes: the scratch that the caller needs for each (query, entity) pair of a chunk.
        row_bytes: the scratch that the caller needs for each entity of a chunk.
        workspace: the bytes that all the scratch must fit in, if not the whole workspace limit.
    """

    def __init__(
        self, call: Slice, dtype: torch.dtype, pair_bytes: float, row_bytes: int = 0, workspace: int = 0
    ) -> None:
        queries, entities, self.metric = call.queries, call.entities, METRICS[call.metric]
        if queries.dtype != dtype or not queries.is_contiguous():
            call = replace(call, queries=queries.to(dtype).contiguous())
        self.call, self.dtype, self.pair_bytes = call, dtype, pair_bytes
        self.num_queries, (self.num_entities, self.width) = queries.shape[0], entities.shape
        self._uses_products = self.metric.is_product or self.metric.expands
        row_stride, column_stride = entities.stride()
        suits_cublas = entities.dtype == dtype and column_stride == 1 and row_stride >= self.width
        self._copies_rows = self._uses_products and not suits_cublas
        self._splits_rows = dtype == torch.float32 and is_split(call)
        # A copy of a chunk's rows counts twice, because it is still alive while the next chunk's is made.
        self.row_bytes = row_bytes + (2 * dtype.itemsize * self.width if self._copies_rows else 0)
        self.row_bytes += 2 * 4 * (self.width + ALIGNMENT) * self._splits_rows
        workspace = workspace or workspace_limit(entities.device)
        # Only a distance's gradient and a split product are taken as partial sums.
        has_partial_sums = self._splits_rows or not self.metric.is_product
        self.partial_bytes = int(workspace * _RESERVED_SHARE) if has_partial_sums else 0
        self.budget = int(workspace * (1 - _RESERVED_SHARE)) - 2 * self.partial_bytes
        most = int(self.budget // max(self.num_queries * pair_bytes + self.row_bytes, 1e-3))
        self.columns = even_piece(self.num_entities, most, ALIGNMENT)  # the entities in each chunk but the last
        self.count = max(ceil_div(self.num_entities, self.columns), 1)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.chunk, range(self.count))

    def chunk(self, index: int) -> Chunk:
        span = slice(index * self.columns, (index + 1) * self.columns) if self.count > 1 else None
        call = self.call if span is None else self.call.for_entities(span)
        rows = call.entities
        if self._copies_rows:
            rows = rows.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            if call.bias is not None and rows.dtype.itemsize == 2:  # a masked row may have rounded to infinity
                rows.masked_fill_(call.bias.isneginf().unsqueeze(-1), 0)
            call = replace(call, entities=rows)
        if self._splits_rows:
            return Chunk(span, call, None, (SplitRows.of(rows, self.partial_bytes),))
        sizes = aligned_sizes(rows) if self._uses_products else None
        return Chunk(span, call, sizes, (rows,) if sizes is None else rows.split_with_sizes(sizes))

    @cached_property
    def query_rows(self) -> Tensor | SplitRows:
        """The queries, as the right side of a product."""
        queries = self.call.queries
        return SplitRows.of(queries, self.partial_bytes) if self._splits_rows else queries

    def queries_for_one_chunk(self) -> int:
        """The largest batch of queries for which the whole table would be a single chunk."""
        return int((self.budget // (self.num_entities + ALIGNMENT) - self.row_bytes) // self.pair_bytes)

    def buffer(self, dtype: torch.dtype, least_rows: int = 0) -> Tensor:
        """Scratch with one element for each pair of the largest chunk."""
        return self.call.queries.new_empty((max(self.num_queries, least_rows), self.columns), dtype=dtype)

    def view(self, buffer: Tensor, chunk: Chunk) -> Tensor:
        """The [B, entities of the chunk] part of a `buffer`."""
        return buffer.as_strided((self.num_queries, chunk.call.entities.shape[0]), (self.columns, 1))

    def fill_values(self, chunk: Chunk, values: Tensor) -> Tensor:
        """Fills `values` with the chunk's scores before the bias. They are float32, or in the products' dtype."""
        if self.metric.is_product:
            chunk = chunk.cut_if_aligned(values)
            for rows, out in zip(chunk.pieces, chunk.cut(values, 1), strict=True):
                multiply(out, chunk.call.queries, rows.t())
        else:
            queries, entities, _, metric, first_id = native_slice(chunk.call)
            launch(native.score, values, queries, entities, None, metric, first_id, ACTIVATION_CODES["none"], values)
        return values
