"""The backward pass of a chunk: from the gradient of its scores to those of the queries, the table and the bias."""

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.library import CUDA
from ..buffers import METRIC_CODES, Gradients
from .chunks import Chunk, Chunks
from .launch import launch, native
from .partial_sums import PartialsJob, reduce_partials
from .products import multiply
from .tuning import ENOUGH_BACKWARD_BLOCKS, ceil_div

_BLOCK_ROWS, _BLOCK_COLUMNS = CUDA.number("backward_rows"), CUDA.number("backward_columns")
_PATCH_QUERIES, _PATCH_ENTITIES = CUDA.number("patch_queries"), CUDA.number("patch_entities")
# An expanded metric keeps its values beside their gradient, and a float for each row and column of a patch.
EXPANDED_PAIR_BYTES = 8.2


def needs_staging(call: Slice, dtype: torch.dtype, out: Gradients, scaled_on_device: bool = False) -> bool:
    """Whether a chunk's rows of the table's gradient are made in float32 scratch, and then narrowed or scaled."""
    if out.entities is None:
        return False
    # With more queries than entities cuBLAS may split the sum, and would round its parts to a 16-bit output's dtype.
    writes_narrow = out.entities.dtype == dtype and call.entities.shape[0] >= call.queries.shape[0]
    return scaled_on_device or not (out.entities.dtype == torch.float32 or writes_narrow)


class ChunkBackward:
    """Fills `out`, one chunk after another.

    Args:
        accumulate: add to the table's and the bias's gradients.
        factor, device_factor: what the scores' gradient has been divided by. Only 16-bit products take them.
        scratch: float32 that is free whenever `add` runs, and holds a chunk's rows of the table.
    """

    def __init__(
        self,
        chunks: Chunks,
        out: Gradients,
        accumulate: bool = False,
        factor: float = 1.0,
        device_factor: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        self.chunks, self.out, self.accumulate = chunks, out, accumulate
        self.factor, self.device_factor, self.scratch = factor, device_factor, scratch
        self.stages = needs_staging(chunks.call, chunks.dtype, out, device_factor is not None)
        self.started = False  # whether the queries' gradient holds a sum yet

    def add(self, chunk: Chunk, gradient: Tensor, values: Tensor | None = None) -> None:
        """An expanded metric also needs the chunk's `values`, and overwrites both."""
        jobs: list[PartialsJob] = []
        if self.out.bias is not None:
            if self.accumulate or self.factor != 1 or self.device_factor is not None:
                part = gradient.sum(0, dtype=torch.float32)
                jobs.append(
                    PartialsJob(
                        chunk.rows_of(self.out.bias),
                        part if self.factor == 1 else part.mul_(self.factor),
                        self.accumulate,
                    )
                )
            else:
                torch.sum(gradient, 0, dtype=torch.float32, out=chunk.rows_of(self.out.bias))
        d_entities = None if self.out.entities is None else chunk.rows_of(self.out.entities)
        if not self.chunks.metric.is_product:
            self._distance_gradients(chunk, gradient, values, d_entities, jobs)
        elif d_entities is not None and self.stages:
            staged = self._staging(d_entities)
            self._multiply(chunk, gradient, self.out.queries, self.started, staged, False)
            jobs.append(PartialsJob(d_entities, staged, self.accumulate))
        else:
            self._multiply(chunk, gradient, self.out.queries, self.started, d_entities, self.accumulate)
        reduce_partials(jobs, 1.0, self.device_factor)
        self.started = True

    def finish(self) -> None:
        if self.device_factor is not None and self.out.queries is not None:
            reduce_partials([PartialsJob(self.out.queries, self.out.queries)], 1.0, self.device_factor)

    def _staging(self, rows: Tensor) -> Tensor:
        if self.scratch is None:
            return rows.new_empty(rows.shape, dtype=torch.float32)
        return self.scratch.as_strided(rows.shape, (rows.shape[1], 1))

    def _multiply(
        self,
        chunk: Chunk,
        weights: Tensor,
        d_queries: Tensor | None,
        add_queries: bool,
        d_entities: Tensor | None,
        add_entities: bool,
    ) -> None:
        chunk = chunk.cut_if_aligned(weights)
        pieces = chunk.cut(weights, 1)
        if d_queries is not None:
            for piece, rows in zip(pieces, chunk.pieces, strict=True):
                multiply(d_queries, piece, rows, add_queries, self.factor)
                add_queries = True
        if d_entities is not None:
            for piece, out in zip(pieces, chunk.cut(d_entities, 0), strict=True):
                multiply(out, piece.t(), self.chunks.query_rows, add_entities, self.factor)

    def _distance_gradients(
        self, chunk: Chunk, gradient: Tensor, values: Tensor | None, d_entities: Tensor | None, jobs: list[PartialsJob]
    ) -> None:
        """csrc/cuda/distance_backward.cu explains the steps."""
        if self.out.queries is None and d_entities is None:
            return
        queries, entities, metric = chunk.call.queries, chunk.call.entities, chunk.call.metric
        room = self.chunks.partial_bytes
        query_parts, add_queries = _partials(self.out.queries, entities.shape[0], room, self.started, jobs)
        entity_parts, add_entities = _partials(d_entities, queries.shape[0], room, self.accumulate, jobs)
        near: tuple[Tensor | None, ...] = (None, None, None, None)
        if METRICS[metric].expands:
            rows, columns = gradient.shape
            down, across = ceil_div(rows, _PATCH_QUERIES), ceil_div(columns, _PATCH_ENTITIES)
            flags = gradient.new_empty((down, across), dtype=torch.bool)
            near = values, flags, gradient.new_empty((across, rows)), gradient.new_empty((down, columns))
            launch(native.split_near_pairs, gradient, queries, gradient, *near)
            first_query_part, first_entity_part = (
                None if parts is None else parts[0] for parts in (query_parts, entity_parts)
            )
            self._multiply(chunk, gradient, first_query_part, add_queries, first_entity_part, add_entities)
            add_queries = add_entities = True
        sides = query_parts, add_queries, entity_parts, add_entities
        launch(native.distance_backward, gradient, METRIC_CODES[metric], queries, entities, gradient, *near, *sides)


def _partials(
    out: Tensor | None, other_rows: int, most_bytes: int, add: bool, jobs: list[PartialsJob]
) -> tuple[Tensor | None, bool]:
    """Room for one side's partial sums, and whether the first is to be added to. A side with few rows is split along
    the other's, to give the card enough blocks. Unless the room is `out` itself, a job is added that fills `out`."""
    if out is None:
        return None, False
    rows, width = out.shape
    tiles = max(ceil_div(rows, _BLOCK_ROWS) * ceil_div(width, _BLOCK_COLUMNS), 1)
    splits = max(
        min(ENOUGH_BACKWARD_BLOCKS // tiles, other_rows // _BLOCK_ROWS, most_bytes // max(4 * rows * width, 1)), 1
    )
    if splits == 1 and out.dtype == torch.float32:
        return out[None], add
    parts = out.new_empty((splits, rows, width), dtype=torch.float32)
    jobs.append(PartialsJob(out, parts, add))
    return parts, False
