"""`score` and its gradients."""

import torch
from torch import Tensor

from ...arguments import ScoreCall
from ..buffers import Gradients
from .tiles import LEAN_PAIR_BYTES, Tiles


def score(call: ScoreCall, scores: Tensor) -> None:
    for tile in Tiles(call, LEAN_PAIR_BYTES):
        out = scores[tile.batch, tile.chunk.span]
        if out.dtype == torch.float32 and out.is_contiguous():
            tile.buffer = out
        values = getattr(tile.scores(), f"{call.activation}_")() if call.activation else tile.scores()
        if tile.buffer is not out:
            out.copy_(values)


def score_backward(call: ScoreCall, out: Gradients) -> None:
    assert call.upstream is not None
    for tile in Tiles(call):
        weights = call.upstream[tile.batch, tile.chunk.span].float()
        if call.result is not None:
            slope = getattr(torch.ops.aten, f"{call.activation}_backward")
            weights = slope(weights, call.result[tile.batch, tile.chunk.span].float())
        tile.backward(tile.scores(for_backward=True).copy_(weights) if tile.metric.expands else weights, out)
