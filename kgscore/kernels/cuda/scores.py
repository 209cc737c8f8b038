"""`score` and its gradients."""

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ..views import ACTIVATION_CODES, Gradients, flat_slice
from .chunks import Chunks
from .launch import launch, native
from .products import is_split, product_dtype
from .pullback import EXPANDED_PAIR_BYTES, Pullback, needs_staging


def score(operands: Slice, activation: str | None, scores: Tensor) -> None:
    queries, entities, bias = operands.queries, operands.entities, operands.bias
    code, wide = ACTIVATION_CODES[activation or "none"], scores.dtype == torch.float32
    if not METRICS[operands.metric].is_product:
        return launch(native.score, scores, *flat_slice(operands), code, scores)
    dtype = product_dtype(operands)
    is_plain = activation is None and bias is None and dtype == scores.dtype
    if activation is None and queries.dtype == entities.dtype == scores.dtype and not (wide and is_split(operands)):
        if is_plain:
            torch.mm(queries, entities.t(), out=scores)
            return
        if bias is not None and wide:
            torch.addmm(bias, queries, entities.t(), out=scores)
            return
    # The bias and the activation see the float32 sum, so a 16-bit score is rounded only once.
    in_place = wide or is_plain
    chunks = Chunks(operands, dtype, pair_bytes=0 if in_place else 4)
    buffer = None if in_place else chunks.buffer(torch.float32)
    for chunk in chunks:
        out = chunk.columns_of(scores)
        values = chunks.measure(chunk, out if buffer is None else chunks.view(buffer, chunk))
        if bias is not None or activation or not in_place:
            launch(native.finish_scores, out, values, chunk.operands.bias, chunk.operands.first_id, code, out)


def score_backward(
    operands: Slice, activation: str | None, scores: Tensor | None, upstream: Tensor, out: Gradients
) -> None:
    metric = METRICS[operands.metric]
    dtype = product_dtype(operands) if upstream.dtype == operands.product_dtype else torch.float32
    # The upstream gradient is read in place unless it has to be changed, or has a layout that cuBLAS would copy.
    in_rows = upstream.stride(1) == 1 and upstream.stride(0) >= upstream.shape[1]
    copies = bool(activation) or metric.expands or upstream.dtype != dtype or not in_rows
    pair_bytes = EXPANDED_PAIR_BYTES if metric.expands else dtype.itemsize * copies
    chunks = Chunks(operands, dtype, pair_bytes, 4 * operands.entities.shape[1] * needs_staging(operands, dtype, out))
    pullback = Pullback(chunks, out)
    gradients = chunks.buffer(dtype) if copies else None
    values = chunks.buffer(torch.float32) if metric.expands else None
    for chunk in chunks:
        gradient = chunk.columns_of(upstream)
        if gradients is not None and activation and scores is not None:
            slope = getattr(torch.ops.aten, f"{activation}_backward")
            gradient = slope(gradient, chunk.columns_of(scores), grad_input=chunks.view(gradients, chunk))
        elif gradients is not None:
            gradient = chunks.view(gradients, chunk).copy_(gradient)
        pullback.add(chunk, gradient, None if values is None else chunks.measure(chunk, chunks.view(values, chunk)))
