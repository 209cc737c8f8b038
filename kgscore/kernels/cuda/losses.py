"""The losses. For each chunk of entities, a product or the tile kernel writes the scores, a loss kernel turns them into
sums and into their own gradient, and `Pullback` takes that to both sides. Calls on a fused route skip all that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.library import CUDA
from ..views import SOFTMAX_SUMS, Gradients, Loss, Tensors, empty_like, float_copy_fits
from .chunks import Chunks
from .deposits import Deposit, deposit
from .fused import fused_loss, fused_shape
from .launch import launch, native
from .products import product_dtype
from .pullback import EXPANDED_PAIR_BYTES, Pullback, needs_staging
from .tuning import (
    ENOUGH_LOSS_BLOCKS,
    LEAST_PANEL_ROWS,
    MOST_CHUNKS_TO_REUSE,
    MOST_LOSS_SLOTS,
    MOST_ROWS_IN_ONE_SUM,
    SEGMENTS_PER_SLOT,
    ceil_div,
    even_piece,
)

_SLOT_SCORES = SEGMENTS_PER_SLOT * CUDA.number("segment_scores")
# A float16 gradient of the scores is stored with its largest weight here, far from underflow. The loss's own scale and
# the upstream gradient's are applied after the products, in float32.
_HALF_WEIGHT = 2.0**14


def kept_dtype(operands: Slice) -> torch.dtype | None:
    entities = operands.entities
    # Bfloat16 has float32's range, so it can wait for a loss scale. Float16 would have underflowed by then.
    if entities.dtype == product_dtype(operands) == torch.bfloat16 and entities.shape[0] >= operands.queries.shape[0]:
        return torch.bfloat16
    return torch.float32 if float_copy_fits(entities) else None


def scale_gradients(kept: Tensors, upstream: Tensor, inputs: Tensors, reuse: bool) -> Tensors:
    """One launch scales all three, and narrows them to their inputs' dtypes."""
    results, jobs = [], []
    for part, source in zip(kept, inputs, strict=True):
        result = part
        if part is not None and source is not None:
            result = part if reuse and part.dtype == source.dtype else empty_like(part, source.dtype)
            jobs.append(Deposit(result, part))
        results.append(result)
    deposit(jobs, 1.0, upstream)
    return results


class _Walk:
    """One loss on some queries: its chunks and buffers, and the walk over them."""

    def __init__(self, op: Any, operands: Slice, loss: Loss, out: Gradients, workspace: int) -> None:
        self.op, self.loss, self.out = op, loss, out
        metric, dtype, wanted = METRICS[operands.metric], product_dtype(operands), out.any()
        num_queries, width = operands.queries.shape
        self.scaled = wanted and dtype == torch.float16 and num_queries > 0
        # A float32 gradient overwrites the values, unless it needs them. A 16-bit one has a buffer of its own, which
        # leaves the values' buffer free to stage the table's gradient.
        narrow = wanted and dtype != torch.float32
        stages = needs_staging(operands, dtype, out, self.scaled and loss.upstream is not None)
        self.staged_rows = width if stages and narrow else 0
        self.apart = narrow or (wanted and metric.expands)
        pair_bytes = 6 if narrow else EXPANDED_PAIR_BYTES if self.apart else 4
        row_bytes = 4 * max(width - num_queries, 0) if self.staged_rows else 4 * width * stages
        self.chunks = Chunks(operands, dtype, pair_bytes, row_bytes, workspace)
        enough = min(ceil_div(ENOUGH_LOSS_BLOCKS, max(num_queries, 1)), MOST_LOSS_SLOTS)
        self.slots = max(min(enough, self.chunks.columns // _SLOT_SCORES), 1)
        self.buffer: Tensor | None = None

    def run(self, sums: int, gradients: bool, accumulate: bool = False) -> None:
        """Goes over the chunks once, keeping `sums` doubles for each slot. A second walk goes backwards, because the
        last chunk's values are still there."""
        chunks, loss, weight, again = self.chunks, self.loss, self.loss.scale, self.buffer is not None
        buffer = self.buffer = chunks.buffer(torch.float32, self.staged_rows) if self.buffer is None else self.buffer
        partial_sums = chunks.operands.per_query(self.slots * sums, dtype=torch.float64) if sums else None
        pullback = own_buffer = None
        if gradients:
            factor, device_factor = 1.0, None
            if self.scaled:
                weight, factor = _HALF_WEIGHT, loss.scale / _HALF_WEIGHT
                loss, device_factor = _without_largest_upstream(loss)
            pullback = Pullback(
                chunks, self.out, accumulate, factor, device_factor, buffer if self.staged_rows else None
            )
            own_buffer = chunks.buffer(chunks.dtype) if self.apart else None
        arguments, last = loss.flat(chunks.operands), chunks.count - 1
        for index in range(last, -1, -1) if again else range(chunks.count):
            chunk = chunks.chunk(index)
            values = chunks.view(buffer, chunk)
            if not (again and index == last):
                chunks.measure(chunk, values)
            gradient = values if own_buffer is None else chunks.view(own_buffer, chunk)
            scores = values, chunk.operands.bias, chunk.operands.first_id
            place = partial_sums, self.slots, sums > 0 and index == 0, sums > 0 and index == last
            launch(self.op, values, *scores, *arguments, *place, weight, gradient if gradients else None)
            if pullback is not None:
                pullback.add(chunk, gradient, values)
        if pullback is not None:
            pullback.finish()


def _without_largest_upstream(loss: Loss) -> tuple[Loss, Tensor | None]:
    """The loss with weights of at most 1, and what they have been divided by."""
    if loss.upstream is None or loss.upstream.dim() == 0:
        return loss._replace(upstream=None), loss.upstream
    largest = loss.upstream.abs().max().clamp(min=1e-30)
    return loss._replace(upstream=loss.upstream / largest), largest


def _summed_by_torch(run: Callable[[Loss], None], operands: Slice, loss: Loss) -> None:
    """Has `run` fill each query's loss, for a result that one block cannot add up."""
    if loss.value is None or loss.value.dim() > 0:
        return run(loss)
    losses = operands.per_query(dtype=torch.float32)
    run(loss._replace(value=losses))
    loss.value.copy_(losses.sum(dtype=torch.float64) * loss.scale)


def _is_too_long_to_sum(operands: Slice, loss: Loss) -> bool:
    return operands.queries.shape[0] > MOST_ROWS_IN_ONE_SUM and loss.value is not None and loss.value.dim() == 0


def bce_loss(operands: Slice, loss: Loss, out: Gradients) -> None:
    if _is_too_long_to_sum(operands, loss):
        return _summed_by_torch(lambda each: bce_loss(operands, each, out), operands, loss)
    if shape := fused_shape(operands):
        return fused_loss(False, operands, loss, out, shape)
    walk = _Walk(native.bce_loss, operands, loss, out, out.spare_bytes(operands.entities))
    walk.run(sums=int(loss.upstream is None), gradients=out.any())


def cross_entropy(operands: Slice, loss: Loss, out: Gradients) -> None:
    """The gradient needs a row's whole sum first. Where enough queries can meet the whole slice in one chunk, they do
    so a panel at a time and their scores are computed once. Elsewhere they are computed twice."""
    if _is_too_long_to_sum(operands, loss):
        return _summed_by_torch(lambda each: cross_entropy(operands, each, out), operands, loss)
    if shape := fused_shape(operands):
        return fused_loss(True, operands, loss, out, shape)
    workspace = out.spare_bytes(operands.entities)
    walk = _Walk(native.cross_entropy, operands, loss, out, workspace)
    if loss.upstream is not None or not out.any():
        return walk.run(sums=SOFTMAX_SUMS * (loss.upstream is None), gradients=out.any())
    if walk.chunks.count == 1 or (out.entities is not None and out.entities.dtype != torch.float32):
        return _sums_and_gradients(walk, workspace)
    rows = walk.chunks.rows_for_one_chunk()
    if rows < LEAST_PANEL_ROWS:
        return _sums_and_gradients(walk, workspace)
    _summed_by_torch(lambda each: _in_panels(operands, each, out, rows, workspace), operands, loss)


def _in_panels(operands: Slice, loss: Loss, out: Gradients, most_rows: int, workspace: int) -> None:
    def rows_of(per_query: Tensor | None) -> Tensor | None:
        return None if per_query is None else per_query[span]

    rows = even_piece(operands.queries.shape[0], most_rows)
    for first in range(0, operands.queries.shape[0], rows):
        span = slice(first, first + rows)
        labels = loss.labels._replace(answers=loss.labels.answers.rows(span))
        panel_loss = loss._replace(labels=labels, sums=rows_of(loss.sums), value=rows_of(loss.value))
        panel, panel_out = operands._replace(queries=operands.queries[span]), out._replace(queries=rows_of(out.queries))
        _sums_and_gradients(_Walk(native.cross_entropy, panel, panel_loss, panel_out, workspace), workspace, first > 0)


def _sums_and_gradients(walk: _Walk, workspace: int, accumulate: bool = False) -> None:
    if walk.chunks.count == walk.slots == 1:
        return walk.run(SOFTMAX_SUMS, gradients=True, accumulate=accumulate)
    operands = walk.chunks.operands
    if walk.loss.sums is None:
        walk.loss = walk.loss._replace(sums=operands.per_query(SOFTMAX_SUMS, dtype=torch.float64))
    if walk.chunks.count > MOST_CHUNKS_TO_REUSE:
        _Walk(walk.op, operands, walk.loss, Gradients(), workspace).run(SOFTMAX_SUMS, gradients=False)
    else:
        walk.run(SOFTMAX_SUMS, gradients=False)
    walk.run(0, gradients=True, accumulate=accumulate)
