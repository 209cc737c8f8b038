"""The backward pass of a chunk: from the gradient of its scores to those of the queries, the table and the bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.library import CUDA
from ..buffers import METRIC_CODES, Gradients, empty_like
from .card import card
from .chunks import Chunk, Chunks
from .launch import PartialsJob, ceil_div, launch, native, reduce_partials
from .products import multiply

_BLOCK_ROWS, _BLOCK_COLUMNS = CUDA.number("backward_rows"), CUDA.number("backward_columns")
_PATCH_QUERIES, _PATCH_ENTITIES = CUDA.number("patch_queries"), CUDA.number("patch_entities")
# A distance's gradient is split into partial sums until it has this many blocks, which is a few waves.
_BLOCKS_PER_MULTIPROCESSOR = 6
# An expanded metric keeps its values beside their gradient, and a float for each row and column of a patch.
EXPANDED_PAIR_BYTES = 8.2

_Output = tuple[Tensor | None, bool]  # where a gradient goes, if it is wanted, and whether it is added there


def needs_staging(call: Slice, dtype: torch.dtype, out: Gradients, scaled_on_device: bool = False) -> bool:
    """Whether a chunk's rows of the table's gradient are made in float32 scratch, and then narrowed or scaled."""
    if out.entities is None:
        return False
    # With more queries than entities cuBLAS may split the sum, and would round its parts to a 16-bit output's dtype.
    writes_narrow = out.entities.dtype == dtype and call.entities.shape[0] >= call.queries.shape[0]
    return scaled_on_device or not (out.entities.dtype == torch.float32 or writes_narrow)


@dataclass
class ChunkBackward:
    """Fills `out`, one chunk after another."""

    chunks: Chunks
    out: Gradients
    accumulate: bool = False  # whether to add to the table's and the bias's gradients
    # What the scores' gradient has been divided by. Only 16-bit products take these two.
    factor: float = 1.0
    device_factor: Tensor | None = None
    scratch: Tensor | None = None  # float32 that is free whenever `add` runs, and holds a chunk's rows of the table
    started: bool = False  # whether the queries' gradient holds a sum yet

    def add(self, chunk: Chunk, gradient: Tensor, values: Tensor | None = None) -> None:
        """An expanded metric also needs the chunk's `values`, and overwrites both."""
        jobs: list[PartialsJob] = []
        is_scaled = self.device_factor is not None
        d_entities, d_bias = (None if part is None else part[chunk.span] for part in self.out[1:])
        if d_bias is not None and (self.accumulate or self.factor != 1 or is_scaled):
            part = gradient.sum(0, dtype=torch.float32)
            jobs.append(PartialsJob(d_bias, part if self.factor == 1 else part.mul_(self.factor), self.accumulate))
        elif d_bias is not None:
            torch.sum(gradient, 0, dtype=torch.float32, out=d_bias)
        if not self.chunks.metric.is_product:
            self._distance_gradients(chunk, gradient, values, d_entities, jobs)
        elif d_entities is not None and needs_staging(self.chunks.call, self.chunks.dtype, self.out, is_scaled):
            room = empty_like(d_entities, torch.float32) if self.scratch is None else self.scratch
            staged = room.as_strided(d_entities.shape, (d_entities.shape[1], 1))
            self._multiply(chunk, gradient, (self.out.queries, self.started), (staged, False))
            jobs.append(PartialsJob(d_entities, staged, self.accumulate))
        else:
            self._multiply(chunk, gradient, (self.out.queries, self.started), (d_entities, self.accumulate))
        reduce_partials(jobs, self.device_factor)
        self.started = True

    def finish(self) -> None:
        if self.device_factor is not None and self.out.queries is not None:
            reduce_partials([PartialsJob(self.out.queries, self.out.queries)], self.device_factor)

    def _multiply(self, chunk: Chunk, weights: Tensor, queries: _Output, entities: _Output) -> None:
        (d_queries, add_queries), (d_entities, add_entities) = queries, entities
        for index, (columns, rows, d_rows) in enumerate(chunk.pieces(weights, d_entities)):
            if d_queries is not None:
                multiply(d_queries, columns, rows, add_queries or index > 0, self.factor)
            if d_rows is not None:
                multiply(d_rows, columns.t(), self.chunks.query_rows, add_entities, self.factor)

    def _distance_gradients(
        self, chunk: Chunk, gradient: Tensor, values: Tensor | None, d_entities: Tensor | None, jobs: list[PartialsJob]
    ) -> None:
        """csrc/cuda/distance_backward.cu explains the steps."""
        if self.out.queries is None and d_entities is None:
            return
        queries, entities, metric = chunk.call.queries, chunk.call.entities, chunk.call.metric
        room, code = self.chunks.partial_bytes, METRIC_CODES[metric]
        sides = [
            _partials(self.out.queries, entities.shape[0], room, self.started, jobs),
            _partials(d_entities, queries.shape[0], room, self.accumulate, jobs),
        ]
        near: tuple[Tensor | None, ...] = (None, None, None, None)
        if METRICS[metric].expands:
            rows, columns = gradient.shape
            down, across = ceil_div(rows, _PATCH_QUERIES), ceil_div(columns, _PATCH_ENTITIES)
            flags = gradient.new_empty((down, across), dtype=torch.bool)
            near = values, flags, gradient.new_empty((across, rows)), gradient.new_empty((down, columns))
            launch(native.split_near_pairs, gradient, queries, gradient, *near)
            self._multiply(chunk, gradient, *((None if parts is None else parts[0], add) for parts, add in sides))
            sides = [(parts, True) for parts, _ in sides]
        launch(native.distance_backward, gradient, code, queries, entities, gradient, *near, *sides[0], *sides[1])


def _partials(out: Tensor | None, other_rows: int, most_bytes: int, add: bool, jobs: list[PartialsJob]) -> _Output:
    """Room for one side's partial sums, and whether the first is to be added to. A side with few rows is split along
    the other's, to give the card enough blocks. Unless the room is `out` itself, a job is added that fills `out`."""
    if out is None:
        return None, False
    rows, width = out.shape
    tiles = max(ceil_div(rows, _BLOCK_ROWS) * ceil_div(width, _BLOCK_COLUMNS), 1)
    blocks = _BLOCKS_PER_MULTIPROCESSOR * card(out.get_device()).multiprocessors
    splits = max(min(blocks // tiles, other_rows // _BLOCK_ROWS, most_bytes // max(4 * rows * width, 1)), 1)
    if splits == 1 and out.dtype == torch.float32:
        return out[None], add
    parts = out.new_empty((splits, rows, width), dtype=torch.float32)
    jobs.append(PartialsJob(out, parts, add))
    return parts, False
