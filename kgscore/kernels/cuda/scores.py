"""`score` and its gradients."""

import torch
from torch import Tensor

from ...arguments import METRICS, ScoreCall
from ..buffers import ACTIVATION_CODES, Gradients, native_slice
from .backward import EXPANDED_PAIR_BYTES, ChunkBackward, needs_staging
from .chunks import Chunks
from .launch import launch, native
from .products import is_split, product_dtype


def score(call: ScoreCall, scores: Tensor) -> None:
    queries, entities, bias, activation = call.queries, call.entities, call.bias, call.activation
    code, wide = ACTIVATION_CODES[activation or "none"], scores.dtype == torch.float32
    if not METRICS[call.metric].is_product:
        return launch(native.score, scores, *native_slice(call), code, scores)
    dtype = product_dtype(call)
    is_plain = activation is None and bias is None and dtype == scores.dtype
    if is_plain and queries.dtype == entities.dtype == scores.dtype and not (wide and is_split(call)):
        torch.mm(queries, entities.t(), out=scores)
        return
    # The bias and the activation see the float32 sum, so a 16-bit score is rounded only once.
    in_place = wide or is_plain
    chunks = Chunks(call, dtype, pair_bytes=0 if in_place else 4)
    buffer = None if in_place else chunks.buffer(torch.float32)
    for chunk in map(chunks.chunk, range(chunks.count)):
        out = scores[:, chunk.span]
        values = chunks.fill_values(chunk, out if buffer is None else chunks.view(buffer, chunk))
        if bias is not None or activation or not in_place:
            launch(native.finish_scores, out, values, chunk.call.bias, chunk.call.first_id, code, out)


def score_backward(call: ScoreCall, out: Gradients) -> None:
    metric, activation, scores, upstream = METRICS[call.metric], call.activation, call.result, call.upstream
    assert upstream is not None
    dtype = product_dtype(call) if upstream.dtype == call.product_dtype else torch.float32
    # The upstream gradient is read in place unless it has to be changed, or has a layout that cuBLAS would copy.
    in_rows = upstream.stride(1) == 1 and upstream.stride(0) >= upstream.shape[1]
    copies = bool(activation) or metric.expands or upstream.dtype != dtype or not in_rows or call.bias is not None
    pair_bytes = EXPANDED_PAIR_BYTES if metric.expands else dtype.itemsize * copies
    chunks = Chunks(call, dtype, pair_bytes, 4 * call.entities.shape[1] * needs_staging(call, dtype, out))
    backward = ChunkBackward(chunks, out)
    gradients = chunks.buffer(dtype) if copies else None
    values = chunks.buffer(torch.float32) if metric.expands else None
    for chunk in map(chunks.chunk, range(chunks.count)):
        gradient = upstream[:, chunk.span]
        if gradients is not None and activation and scores is not None:
            slope = getattr(torch.ops.aten, f"{activation}_backward")
            gradient = slope(gradient, scores[:, chunk.span], grad_input=chunks.view(gradients, chunk))
        elif gradients is not None:
            gradient = chunks.view(gradients, chunk).copy_(gradient)
        if chunk.call.bias is not None:
            gradient.masked_fill_(chunk.call.bias.isneginf(), 0)
        backward.add(chunk, gradient, None if values is None else chunks.fill_values(chunk, chunks.view(values, chunk)))
