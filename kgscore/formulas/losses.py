"""`bce_loss` and `cross_entropy`. A score of -inf is masked: it adds nothing, whatever its label."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ..arguments import LossCall
from .scoring import tile_scores
from .tiles import Tile, floats_per_pair, merge_tiles, sum_tiles, with_checked_ids


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """weights * values, where a weight of 0 also silences an infinite value."""
    return weights * values.masked_fill((weights == 0) & values.isinf(), 0)


def reduced(losses: Tensor, call: LossCall) -> Tensor:
    """From each query's loss to the call's result."""
    if call.reduction == "none":
        return losses
    return losses.sum() / call.mean_count() if call.reduction == "mean" else losses.sum()


def bce_losses(call: LossCall) -> Tensor:
    """Each query's loss. The results on the shards of a table add up."""
    call, (answer, base) = with_checked_ids(call, "answers"), call.labels()

    def formula(tile: Tile) -> Tensor:
        scores = tile_scores(tile)
        masked = scores == -torch.inf
        scores, truth = scores.masked_fill(masked, 0), answer * tile.mask(call).to(scores.dtype) + base
        terms = -(_weighted(truth, logsigmoid(scores)) + _weighted(1 - truth, logsigmoid(-scores)))
        return terms.masked_fill(masked, 0).sum(1, keepdim=True)

    return sum_tiles(call, formula, 1)[:, 0]


def softmax_losses(
    call: LossCall,
    max_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
    sum_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """Each query's -sum(label * log softmax(score)), measured from its highest score to keep its digits."""
    call, (answer, base) = with_checked_ids(call, "target"), call.labels()

    def highest(tile: Tile) -> Tensor:
        # A finite peak keeps a wholly masked row from giving NaN.
        return pad(tile_scores(tile), (0, 1), value=torch.finfo(call.precision).min).amax(1)

    peak = max_of_shards(torch.cat(merge_tiles(call, highest, torch.maximum, floats_per_pair(call))))

    def formula(tile: Tile) -> Tensor:
        scores, is_answer = tile_scores(tile), tile.mask(call)
        masked, shares = scores == -torch.inf, answer * is_answer.to(scores.dtype)
        if call.starts is None or call.ends is None:
            # As in torch, a query whose one target is masked costs infinity.
            truth = (shares + base).masked_fill(masked & (shares == 0), 0)
        else:
            counts = tile.rows_of(call.ends - call.starts)[:, None]
            truth = (shares / counts.clamp(min=1) + base).masked_fill(masked | (counts == 0), 0)
        gaps = (tile.rows_of(peak)[:, None] - scores).masked_fill(masked, torch.inf)
        gap = truth * gaps.masked_fill(truth == 0, 0)
        return torch.stack([(-gaps).exp().sum(1), truth.sum(1), gap.sum(1)], 1)

    total, mass, gap = sum_of_shards(sum_tiles(call, formula, 3)).unbind(1)
    return mass * total.masked_fill((mass == 0) | (total == 0), 1).log() + gap


def loss_formula(call: LossCall) -> Tensor:
    return reduced(softmax_losses(call) if call.softmax else bce_losses(call), call)
