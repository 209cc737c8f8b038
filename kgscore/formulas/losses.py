"""`bce_loss` and `cross_entropy`. A score of -inf is masked: it adds nothing, whatever its label."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ..arguments import LossCall
from .piecewise import WHOLE
from .scoring import tile_scores
from .tiles import floats_per_pair, id_mask, merge_tiles, sum_tiles, tile_mask, with_checked_ids


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """weights * values, where a weight of 0 also silences an infinite value."""
    return weights * values.masked_fill((weights == 0) & values.isinf(), 0)


def reduced(losses: Tensor, call: LossCall) -> Tensor:
    """From each query's loss to the call's result."""
    if (weights := call.query_weights()) is not None:
        losses = (weights * losses).masked_fill(weights == 0, 0)
    if call.reduction != "mean":
        return losses.sum() if call.reduction == "sum" else losses
    return losses.sum() / ((losses.shape[0] if weights is None else weights.sum()) * call.terms_per_query)


def with_mean_weights(call: LossCall) -> LossCall:
    """Under "mean", the same call with weights whose mean is 1, so that `scale` is the gradients' only other factor."""
    if call.reduction != "mean" or (weights := call.query_weights()) is None:
        return call
    return replace(call, weights=(weights / weights.mean()).where(weights != 0, 0))


def with_checked_labels(call: LossCall, ignored: Tensor | None) -> LossCall:
    """`with_checked_ids` for a loss's two sets of ids. An `ignored` target becomes 0, which can be read."""
    if ignored is not None and call.ids is not None:
        call = replace(call, ids=call.ids.masked_fill(ignored, 0))
    if call.exclude_ids is not None:
        call = replace(call, exclude_ends=with_checked_ids(call.exclusions, "exclude").ends)
    return with_checked_ids(call, call.ids_name)


def without_excluded(call: LossCall, rows: slice, first_id: int, scores: Tensor) -> Tensor:
    """A tile's scores, with -inf for each query's excluded entities that are not its answers."""
    if call.exclude_ids is None:
        return scores
    is_excluded, is_answer = (id_mask(sets, rows, first_id, scores.shape[1]) for sets in (call.exclusions, call))
    return scores.masked_fill(is_excluded & ~is_answer, -torch.inf)


def _scores(tile: LossCall) -> Tensor:
    return without_excluded(tile, WHOLE, tile.first_id, tile_scores(tile))


def bce_losses(call: LossCall) -> Tensor:
    """Each query's loss. The results on the shards of a table add up."""
    call, (answer, base) = with_checked_labels(call, call.ignored()), call.labels()

    def formula(tile: LossCall) -> Tensor:
        scores = _scores(tile)
        masked = scores == -torch.inf
        scores, truth = scores.masked_fill(masked, 0), answer * tile_mask(tile).to(scores.dtype) + base
        terms = -(_weighted(truth, logsigmoid(scores)) + _weighted(1 - truth, logsigmoid(-scores)))
        return terms.masked_fill(masked, 0).sum(1)

    return sum_tiles(call, formula)


def softmax_labels(call: LossCall, rows: slice, is_answer: Tensor, scores: Tensor) -> Tensor:
    """Cross-entropy's smoothed labels for a tile. A masked entity has none."""
    (answer, base), is_masked = call.labels(), scores == -torch.inf
    shares = answer * is_answer.to(scores.dtype)
    if call.starts is None or call.ends is None:
        # As in torch, a query whose one target is masked costs infinity.
        return (shares + base).masked_fill(is_masked & (shares == 0), 0)
    counts = (call.ends[rows] - call.starts[rows])[:, None]
    return (shares / counts.clamp(min=1) + base).masked_fill(is_masked | (counts == 0), 0)


def softmax_loss(total: Tensor, mass: Tensor, gap: Tensor) -> Tensor:
    """A query's cross-entropy from three sums over the entities: of exp(score - peak), of the labels, and of
    label * (peak - score). The first includes the peak's 1, unless every entity is masked."""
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
    call = with_checked_labels(call, call.ignored())

    def highest(tile: LossCall) -> Tensor:
        # A finite peak keeps a wholly masked row from giving NaN.
        return pad(_scores(tile), (0, 1), value=torch.finfo(call.precision).min).amax(1)

    peak = max_of_shards(merge_tiles(call, highest, torch.maximum, floats_per_pair(call)))

    def formula(tile: LossCall) -> Tensor:
        scores = _scores(tile)
        truth = softmax_labels(call, WHOLE, tile_mask(tile), scores)
        gaps = (peak[:, None] - scores).masked_fill(scores == -torch.inf, torch.inf)
        gap = truth * gaps.masked_fill(truth == 0, 0)
        return torch.stack([(-gaps).exp().sum(1), truth.sum(1), gap.sum(1)], 1)

    return softmax_loss(*sum_of_shards(sum_tiles(call, formula, 3)).unbind(1))


def loss_formula(call: LossCall) -> Tensor:
    return reduced(softmax_losses(call) if call.softmax else bce_losses(call), call)
