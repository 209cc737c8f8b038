"""Cuts the entity table into chunks: runs of entities whose scores, for all the queries, fit the workspace."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.workspace import workspace_limit
from ..buffers import ACTIVATION_CODES, native_slice
from .launch import ALIGNMENT, ceil_div, even_piece, launch, native
from .products import SplitRows, allows_tf32, is_split, multiply

# Of the workspace: one share for the partial sums of each side's gradient, and one for the sums kept for each query.
_RESERVED_SHARE = 0.04


class Chunk(NamedTuple):
    """A run of entities."""

    span: slice  # the chunk's rows in the whole call
    call: Slice  # the call against those rows only. If the metric uses products, the rows are in the products' dtype.
    rows: Tensor | SplitRows  # as the right side of a product

    def pieces(self, matrix: Tensor, per_entity: Tensor | None = None) -> list[tuple[Any, ...]]:
        """For each of one or two products: its columns of `matrix` [B, rows], its rows, and those of `per_entity`.

        cuBLAS's tensor-core kernels need a multiple of eight rows, so the last few get a separate small product. That
        would only add a launch if the rows of `matrix` are not aligned, or the product is in full float32.
        """
        rows, (count, width) = self.call.entities, self.call.entities.shape
        can_gain = count > ALIGNMENT and count % ALIGNMENT and not (width % 4 or matrix.stride(0) % ALIGNMENT)
        if not can_gain or (rows.dtype == torch.float32 and not allows_tf32()):
            return [(matrix, self.rows, per_entity)]
        sizes = count - count % ALIGNMENT, count % ALIGNMENT
        others = (None, None) if per_entity is None else per_entity.split_with_sizes(sizes)
        return list(zip(matrix.split_with_sizes(sizes, 1), rows.split_with_sizes(sizes), others, strict=True))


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
        row_stride, column_stride = entities.stride()
        suits_cublas = entities.dtype == dtype and column_stride == 1 and row_stride >= self.width
        self._copies_rows = (self.metric.is_product or self.metric.expands) and not suits_cublas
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

    def chunk(self, index: int) -> Chunk:
        span = slice(index * self.columns, (index + 1) * self.columns)
        call = self.call if self.count == 1 else self.call.for_entities(span)
        rows = call.entities
        if self._copies_rows:
            rows = rows.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            if call.bias is not None and rows.dtype.itemsize == 2:  # a masked row may have rounded to infinity
                rows.masked_fill_(call.bias.isneginf().unsqueeze(-1), 0)
            call = replace(call, entities=rows)
        return Chunk(span, call, SplitRows.of(rows, self.partial_bytes) if self._splits_rows else rows)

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
            for out, rows, _ in chunk.pieces(values):
                multiply(out, chunk.call.queries, rows.t())
        else:
            queries, entities, _, metric, first_id = native_slice(chunk.call)
            launch(native.score, values, queries, entities, None, metric, first_id, ACTIVATION_CODES["none"], values)
        return values
