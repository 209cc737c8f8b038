"""The losses. For each chunk of entities, a product or the tile kernel writes the scores, a loss kernel turns them into
sums and into the scores' gradient, and `ChunkBackward` takes that to both sides. The fused route is one native call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ...arguments import METRICS, LossCall
from ...formulas.losses import with_mean_weights
from ...runtime.library import CUDA
from ..buffers import SOFTMAX_SUMS, Gradients, Tensors, empty_like, native_loss, softmax_sums
from .backward import EXPANDED_PAIR_BYTES, ChunkBackward, needs_staging
from .card import card, shared_bytes
from .chunks import Chunks
from .launch import PartialsJob, even_piece, launch, native, reduce_partials
from .products import allows_tf32, product_dtype
from .routes import route_for

# Cross-entropy may cut its queries into batches that each meet the whole table at once. A product with fewer queries
# than this is limited by reading the table and not by arithmetic, so scoring twice would be faster.
_LEAST_BATCH = 192
# Cross-entropy's second pass starts on the last chunk, whose scores the first pass left in the buffer. With more chunks
# than this the saving is small, and the first pass uses the wider chunks that fit when no gradient is stored.
_MOST_CHUNKS_TO_REUSE = 4
# A loss kernel gives each query one thread block. A small batch would leave multiprocessors idle, so a query's scores
# are then divided among several blocks, called its slots. A slot gets at least a segment for each of its eight warps.
_MOST_SLOTS, _SLOT_SCORES = 32, 8 * CUDA.number("segment_scores")
# One block adds up the queries' losses. For a larger batch than this, torch's `sum` is worth its two further launches.
_MOST_ROWS_IN_ONE_SUM = 16384
# Tensor cores truncate their sums, which loses up to about 1e-8 of the sum for each term. Up to this number of terms,
# that stays below float16's rounding. It bounds the fused kernels' chunks of entities, and their number of queries.
_MOST_TENSOR_TERMS = 32768
_FORMATS = CUDA.enum("formats")
# A float16 gradient of the scores is stored with its largest weight here, far from underflow. The loss's scale and
# the upstream gradient's are applied after the products, in float32.
_HALF_WEIGHT = 2.0**14


def scale_gradients(
    gradients: Tensors, upstream: Tensor, factor: Tensor | None, dtypes: Sequence[torch.dtype], reuse: bool
) -> Tensors:
    """One launch scales all three, and narrows them to their inputs' dtypes."""
    results = [
        part if part is None or (reuse and part.dtype == dtype) else empty_like(part, dtype)
        for part, dtype in zip(gradients, dtypes, strict=True)
    ]
    pairs = zip(results, gradients, strict=True)
    jobs = [PartialsJob(result, part) for result, part in pairs if result is not None and part is not None]
    reduce_partials(jobs, upstream, factor)
    return results


def loss(call: LossCall, value: Tensor | None, out: Gradients, scales_later: bool = False) -> Tensor | None:
    """Cross-entropy's gradient needs a query's whole sum first. Where enough queries can meet the whole table in one
    chunk, they do so a batch at a time and their scores are computed once. Elsewhere they are computed twice."""
    if call.queries.shape[0] > _MOST_ROWS_IN_ONE_SUM and value is not None and value.dim() == 0:
        return _summed_by_torch(lambda call, losses: loss(call, losses, out), call, value)
    given, factor, has_gradients = call, None, bool(out.present())
    if call.reduction == "mean" and has_gradients and (call.weights is not None or call.starts is None):
        if scales_later and call.weights is None:
            factor = call.queries.new_empty((), dtype=torch.float32)
        else:
            call = with_mean_weights(call)
    if shape := _fused_shape(call):
        fused_loss(call, value, factor, out, shape)
        return factor
    workspace, is_forward = out.spare_bytes(call.entities), call.upstream is None
    route = route_for("softmax_chunks" if call.softmax else "bce_chunks", call)
    if route and METRICS[call.metric].is_product:
        workspace = min(workspace, route.chunk_bytes)
    chunked = _ChunkedLoss(call, value, out, workspace, factor)
    can_add = out.entities is None or out.entities.dtype == torch.float32
    if not (call.softmax and is_forward and has_gradients):
        chunked.run((SOFTMAX_SUMS if call.softmax else 1) * is_forward, has_gradients)
    elif chunked.chunks.count > 1 and can_add and (rows := chunked.chunks.queries_for_one_chunk()) >= _LEAST_BATCH:
        return _summed_by_torch(lambda call, losses: _in_batches(call, losses, out, rows, workspace), given, value)
    else:
        chunked.run_softmax()
    return factor


@lru_cache(maxsize=256)
def fitting_tile(tiles: tuple[tuple[int, int], ...], width: int, format_name: str, room: int) -> tuple[int, int] | None:
    """The first of the fused kernels' tiles that exists for this width and format, and fits `room` of shared memory."""
    size = partial(native.fused_shared_bytes.default, width, _FORMATS[format_name])
    return next((tile for tile in tiles if 0 < size(*tile) <= room), None)


def _fused_shape(call: LossCall) -> tuple[int, int, int] | None:
    """The tensor cores' input format and the tile, or None if the fused kernels do not serve this call."""
    if not METRICS[call.metric].is_product or call.exclude_ids is not None or len(call.queries) > _MOST_TENSOR_TERMS:
        return None
    # Float16, with a scale for each row, has the same eleven bits as tf32.
    dtype, entities = call.product_dtype, call.entities
    name = "bfloat16" if dtype == torch.bfloat16 else "float16" if dtype == torch.float16 or allows_tf32() else "split"
    route = route_for("split" if name == "split" else "fused", call)
    tile = route and fitting_tile(route.tiles, entities.shape[1], name, shared_bytes(entities.get_device()))
    return (_FORMATS[name], *tile) if tile else None


def fused_loss(
    call: LossCall, value: Tensor | None, mean_factor: Tensor | None, out: Gradients, shape: tuple[int, int, int]
) -> None:
    """A whole loss and its gradients by csrc/cuda/fused_loss.cu, whose blocks each occupy a whole multiprocessor."""
    queries, entities = call.queries, call.entities
    plan = *shape, card(entities.get_device()).multiprocessors, out.spare_bytes(entities), _MOST_TENSOR_TERMS
    scratch = queries.new_empty(native.fused_scratch_bytes.default(entities, len(queries), *plan), dtype=torch.uint8)
    arguments = call.softmax, queries, entities, call.bias, call.first_id, *native_loss(call, value, mean_factor)
    launch(native.fused_loss, scratch, *arguments, *out, *plan, scratch)


def _summed_by_torch(fill: Callable[[LossCall, Tensor | None], object], call: LossCall, value: Tensor | None) -> Any:
    """Has `fill` write each query's loss, for a scalar result that one block cannot add up."""
    if value is None or value.dim() > 0:
        return fill(call, value)
    call, losses = with_mean_weights(call), call.per_query(dtype=torch.float32)
    fill(replace(call, reduction="sum"), losses)
    total = losses.sum(dtype=torch.float64) * call.scale
    # The mean of no queries is 0 / 0.
    value.copy_(total / call.weights.any() if call.reduction == "mean" and call.weights is not None else total)
    return None


def _in_batches(call: LossCall, losses: Tensor | None, out: Gradients, most_rows: int, workspace: int) -> None:
    rows = even_piece(call.queries.shape[0], most_rows)
    for first in range(0, call.queries.shape[0], rows):
        span = slice(first, first + rows)
        value, d_queries = (None if part is None else part[span] for part in (losses, out.queries))
        _ChunkedLoss(call.for_queries(span), value, out._replace(queries=d_queries), workspace).run_softmax(first > 0)


class _ChunkedLoss:
    """One loss on some queries: its chunks and buffers, and the passes over them."""

    def __init__(
        self, call: LossCall, value: Tensor | None, out: Gradients, workspace: int, mean_factor: Tensor | None = None
    ) -> None:
        self.call, self.value, self.out, self.workspace, self.mean_factor = call, value, out, workspace, mean_factor
        metric, dtype, self.has_gradients = METRICS[call.metric], product_dtype(call), bool(out.present())
        num_queries, width = call.queries.shape
        self.is_scaled = self.has_gradients and dtype == torch.float16 and num_queries > 0
        # A float32 gradient of the scores overwrites them, unless it needs them. A 16-bit one has a separate buffer,
        # which leaves the scores' buffer free to stage the table's gradient.
        is_narrow = self.has_gradients and dtype != torch.float32
        stages = needs_staging(call, dtype, out, self.is_scaled and not (call.upstream is call.weights is None))
        self.staged_rows = width if stages and is_narrow else 0
        self.has_gradient_buffer = is_narrow or (self.has_gradients and metric.expands)
        pair_bytes = 6 if is_narrow else EXPANDED_PAIR_BYTES if self.has_gradient_buffer else 4
        row_bytes = 4 * max(width - num_queries, 0) if self.staged_rows else 4 * width * stages
        self.chunks = Chunks(call, dtype, pair_bytes, row_bytes, workspace)
        enough = min(round(card(call.entities.get_device()).multiprocessors / max(num_queries, 1)), _MOST_SLOTS)
        self.slots = max(min(enough, self.chunks.columns // _SLOT_SCORES), 1)  # the blocks that share a query's scores
        self.buffer: Tensor | None = None

    def run(self, sums: int, gradients: bool, accumulate: bool = False) -> None:
        """One pass over the chunks, which keeps `sums` doubles for each slot. A second pass goes backwards, because the
        last chunk's scores are still in the buffer."""
        chunks, call, weight, is_second = self.chunks, self.call, self.call.scale, self.buffer is not None
        buffer = self.buffer = chunks.buffer(torch.float32, self.staged_rows) if self.buffer is None else self.buffer
        partial_sums = call.per_query(self.slots * sums, dtype=torch.float64) if sums else None
        backward = gradient_buffer = None
        if gradients:
            factor, device_factor = 1.0, None
            if self.is_scaled:
                weight, factor = _HALF_WEIGHT, call.scale / _HALF_WEIGHT
                call, device_factor = _without_largest_upstream(call)
            scratch = buffer if self.staged_rows else None
            backward = ChunkBackward(chunks, self.out, accumulate, factor, device_factor, scratch)
            gradient_buffer = chunks.buffer(chunks.dtype) if self.has_gradient_buffer else None
        op = native.cross_entropy if call.softmax else native.bce_loss
        arguments, last = native_loss(call, self.value, self.mean_factor), chunks.count - 1
        for index in range(last, -1, -1) if is_second else range(chunks.count):
            chunk = chunks.chunk(index)
            values = chunks.view(buffer, chunk)
            if not (is_second and index == last):
                chunks.fill_values(chunk, values)
            gradient = values if gradient_buffer is None else chunks.view(gradient_buffer, chunk)
            scores = values, chunk.call.bias, chunk.call.first_id
            place = partial_sums, self.slots, sums > 0 and index == 0, sums > 0 and index == last
            launch(op, values, *scores, *arguments, *place, weight, gradient if gradients else None)
            if backward is not None:
                backward.add(chunk, gradient, values)
        if backward is not None:
            backward.finish()

    def run_softmax(self, accumulate: bool = False) -> None:
        """Cross-entropy with its gradients: in one pass if a block sees a query's every score, and else in two."""
        if self.chunks.count == self.slots == 1:
            return self.run(SOFTMAX_SUMS, gradients=True, accumulate=accumulate)
        if self.call.sums is None:
            self.call = replace(self.call, sums=softmax_sums(self.call))
        summing = self
        if self.chunks.count > _MOST_CHUNKS_TO_REUSE:
            summing = _ChunkedLoss(self.call, self.value, Gradients(), self.workspace, self.mean_factor)
        summing.run(SOFTMAX_SUMS, gradients=False)
        del summing  # and its buffer, before the second pass allocates one
        self.run(0, gradients=True, accumulate=accumulate)


def _without_largest_upstream(call: LossCall) -> tuple[LossCall, Tensor | None]:
    """The call with upstream gradients that, times the weights, are at most 1; and what they have been divided by."""
    if call.weights is None and (call.upstream is None or call.upstream.dim() == 0):
        return replace(call, upstream=None), call.upstream
    upstream: Any = 1.0 if call.upstream is None else call.upstream
    largest = (upstream if call.weights is None else upstream * call.weights).abs().max().clamp(min=1e-30)
    return replace(call, upstream=upstream / largest), largest
