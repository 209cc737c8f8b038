"""`score` and its gradients."""

import torch
from torch import Tensor

from ...arguments import METRICS, ScoreCall
from ..buffers import Gradients
from .tiles import LEAN_PAIR_BYTES, Tile, Tiles


def score(call: ScoreCall, scores: Tensor) -> None:
    tiles = Tiles(call, LEAN_PAIR_BYTES)
    for chunk in tiles.chunks():
        for batch in tiles.batches:
            out = scores[batch, chunk.span]
            in_place = out.dtype == torch.float32 and out.is_contiguous()
            tile = Tile(batch, tiles.queries[batch], chunk, out) if in_place else tiles.tile(batch, chunk)
            values = getattr(tile.scores(), f"{call.activation}_")() if call.activation else tile.scores()
            if not in_place:
                out.copy_(values)


def score_backward(call: ScoreCall, out: Gradients) -> None:
    assert call.upstream is not None
    tiles, expands = Tiles(call), METRICS[call.metric].expands
    for chunk in tiles.chunks():
        for batch in tiles.batches:
            tile, weights = tiles.tile(batch, chunk), call.upstream[batch, chunk.span].float()
            if call.result is not None:
                slope = getattr(torch.ops.aten, f"{call.activation}_backward")
                weights = slope(weights, call.result[batch, chunk.span].float())
            if expands:
                weights = tile.scores(for_backward=True).copy_(weights)
            tile.backward(weights, out, batch is tiles.batches[-1])
