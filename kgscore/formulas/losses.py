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


def softmax_labels(call: LossCall, rows: slice, is_answer: Tensor, scores: Tensor) -> Tensor:
    """Cross-entropy's smoothed labels for a tile. A masked entity has none."""
    (answer, base), is_masked = call.labels(), scores == -torch.inf
    shares = answer * is_answer.to(scores.dtype)
    if call.starts is None or call.ends is None:
        # As in torch, a query whose one target is masked costs infinity.
        return (shares + base).masked_fill(is_masked & (shares == 0), 0)
    counts = (call.ends[rows] - call.starts[rows])[:, None]
    return (shares / counts.clamp(min=1) + base).masked_fill(is_masked | (counts == 0), 0)


def softmax_loss(total: Tensor, mass: Tensor | float, gap: Tensor) -> Tensor:
    """A query's cross-entropy from three sums over the entities: of exp(score - peak), of the labels, and of
    label * (peak - score). The first includes the peak's 1, unless every entity is masked."""
    if not isinstance(mass, Tensor):
        return gap.add(total.clamp(min=1).log(), alpha=mass)
    return gap + mass * total.masked_fill((total == 0) | (mass == 0), 1).log()


def merged_sums(of_parts: Tensor) -> Tensor:
    """From the peak and those three sums [P, B, 4] on each part of a table to the whole table's [B, 4]."""
    peaks, sums, masses, gaps = of_parts.unbind(2)
    peak = peaks.amax(0)
    rises = peak - peaks
    gap = (gaps + torch.where(masses == 0, 0, masses * rises)).sum(0)
    return torch.stack([peak, (sums * (-rises).exp()).sum(0), masses.sum(0), gap], 1)


def softmax_losses(
    call: LossCall,
    max_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
    sum_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """Each query's -sum(label * log softmax(score)), measured from its highest score to keep its digits."""
    call = with_checked_ids(call, "target")

    def highest(tile: Tile) -> Tensor:
        # A finite peak keeps a wholly masked row from giving NaN.
        return pad(tile_scores(tile), (0, 1), value=torch.finfo(call.precision).min).amax(1)

    peak = max_of_shards(torch.cat(merge_tiles(call, highest, torch.maximum, floats_per_pair(call))))

    def formula(tile: Tile) -> Tensor:
        scores = tile_scores(tile)
        truth = softmax_labels(call, tile.rows, tile.mask(call), scores)
        gaps = (peak[tile.rows, None] - scores).masked_fill(scores == -torch.inf, torch.inf)
        gap = truth * gaps.masked_fill(truth == 0, 0)
        return torch.stack([(-gaps).exp().sum(1), truth.sum(1), gap.sum(1)], 1)

    return softmax_loss(*sum_of_shards(sum_tiles(call, formula, 3)).unbind(1))


def loss_formula(call: LossCall) -> Tensor:
    return reduced(softmax_losses(call) if call.softmax else bce_losses(call), call)
