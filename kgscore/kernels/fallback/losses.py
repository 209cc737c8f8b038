"""Both losses and their gradients. formulas/losses.py is their specification."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...arguments import LossCall
from ...formulas.losses import merged_sums, softmax_labels, softmax_loss, with_checked_labels, without_excluded
from ...formulas.piecewise import rows_of
from ...formulas.tiles import id_mask
from ..buffers import Gradients, Tensors, float_copy_fits, sums_dtype
from .tiles import LEAN_PAIR_BYTES, PAIR_BYTES, Tile, Tiles

_LOWEST = torch.finfo(torch.float32).min


def precomputed_dtype(call: LossCall) -> torch.dtype | None:
    return torch.float32 if float_copy_fits(call.entities) else None


def scale_gradients(
    gradients: Tensors, upstream: Tensor, factor: Tensor | None, dtypes: Sequence[torch.dtype], reuse: bool
) -> Tensors:
    """Precomputed gradients times a scalar. With `reuse` they may be overwritten. Autograd narrows them to `dtypes`."""
    if not reuse:
        return [None if part is None else part * upstream for part in gradients]
    if not (upstream.is_cpu and upstream.item() == 1):
        torch._foreach_mul_([part for part in gradients if part is not None], upstream)
    return gradients


def loss(call: LossCall, value: Tensor | None, out: Gradients, scales_later: bool = False) -> None:
    ignored, given = call.ignored(), call.weights
    if ignored is not None and ignored.is_cpu and not ignored.any():
        ignored = None
    weights = given if ignored is None else ~ignored if given is None else given.masked_fill(ignored, 0)
    call, divisor = with_checked_labels(call, ignored), None
    if weights is not None:
        divisor = weights.sum() if call.reduction == "mean" else None
        shares = weights.float() if divisor is None else (weights / divisor).nan_to_num_()
        call = replace(call, weights=shares, scale=1.0 if call.softmax or divisor is None else call.scale * len(shares))
    tiles = Tiles(call, LEAN_PAIR_BYTES if _has_one_label(call) else PAIR_BYTES, out.spare_bytes(call.entities))
    losses = (_cross_entropy if call.softmax else _bce)(call, tiles, out)
    if value is None:
        return
    losses = losses if given is None else (losses * given).masked_fill_(given == 0, 0)
    losses = losses if ignored is None else losses.masked_fill_(ignored, 0)
    result = _times(losses.sum(), call.scale) if value.dim() == 0 else losses
    value.copy_(result) if divisor is None else torch.div(result, divisor, out=value)


def _times(tensor: Tensor, factor: Tensor | float) -> Tensor:
    return tensor * factor if isinstance(factor, Tensor) or factor != 1 else tensor


def _has_one_label(call: LossCall) -> bool:
    """Whether each query has a single label that is not 0, so that no tile of labels is needed."""
    return call.starts is None and call.label_smoothing == 0 and call.entities.shape[0] > 0


def _weights(call: LossCall, tile: Tile) -> Tensor | float:
    """The factor on each query's gradient."""
    weights: Tensor | float = call.scale
    for part in call.weights, call.upstream:
        if part is not None:
            weights = _times(rows_of(part, tile.batch).unsqueeze(1) if part.dim() else part, weights)
    return weights


def _bce(call: LossCall, tiles: Tiles, out: Gradients) -> Tensor:
    """With s a score, y its label and t = sigmoid(-|s|), a term is ([s > 0] - y) s - log(1 - t), and its derivative is
    [s > 0] - y - sign(s) t. Neither cancels when a score is far on its label's side."""
    (answer, base), has_gradients = call.labels(), bool(out.present())
    losses = tiles.queries.new_zeros(len(tiles.queries), dtype=sums_dtype(tiles.queries))
    for tile in tiles:
        scores = without_excluded(call, tile.batch, tile.chunk.first_id, tile.scores(has_gradients))
        is_answer = id_mask(call, tile.batch, tile.chunk.first_id, scores.shape[1])
        errors = is_answer.float().mul_(-answer).sub_(base).add_(~scores.signbit())
        errors.masked_fill_(scores == -torch.inf, 0)
        tails = scores.abs().neg_().sigmoid_()
        if call.upstream is None:
            terms = (errors * scores).masked_fill_(errors == 0, 0)
            losses[tile.batch] += terms.sub_(tails.neg().log1p_()).sum(1)
        if has_gradients:
            tile.backward(errors.sub_(tails.copysign_(scores)).mul_(_weights(call, tile)), out)
    return losses


class _Softmax:
    """A tile's scores turned into exp(score - peak), and the four sums [rows, 1] of csrc/math/losses.h over them.

    Args:
        peak: each query's highest score in the whole table, if it is known. By default it is the tile's highest.
    """

    def __init__(self, call: LossCall, tile: Tile, for_backward: bool, peak: Tensor | None = None) -> None:
        first_id = tile.chunk.first_id
        scores = without_excluded(call, tile.batch, first_id, tile.scores(for_backward))
        if peak is None:  # it is kept finite, so that a wholly masked row does not give NaN
            peak = (scores if scores.shape[1] else pad(scores, (0, 1), value=_LOWEST)).amax(1, True).clamp_(min=_LOWEST)
        self.columns: Tensor | None = None
        self.labels: Tensor | float = 1.0
        if not _has_one_label(call):
            is_answer = id_mask(call, tile.batch, first_id, scores.shape[1])
            self.labels = labels = softmax_labels(call, tile.batch, is_answer, scores)
            minus_gap = scores.sub_(peak).masked_fill(labels == 0, 0).mul_(labels).sum(1, True)
            mass: Tensor | float = labels.sum(1, True)
        else:
            assert call.ids is not None
            self.columns = columns = rows_of(call.ids, tile.batch).unsqueeze(1)
            if scores.shape[1] < call.total_entities:  # the target may lie in another chunk
                self.columns = (columns - first_id).clamp_(0, scores.shape[1] - 1)
                self.labels = (self.columns + first_id == columns).float()
            minus_gap, mass = scores.sub_(peak).gather(1, self.columns), self.labels
            minus_gap = minus_gap.masked_fill_(mass == 0, 0) if isinstance(mass, Tensor) else minus_gap
        self.exponentials = scores.exp_()
        self.peak, self.total, self.mass, self.minus_gap = peak, scores.sum(1, True), mass, minus_gap

    def stacked(self) -> Tensor:
        sums = torch.cat([self.peak, self.total, torch.zeros_like(self.total) + self.mass, -self.minus_gap], 1)
        return sums.to(sums_dtype(sums))

    def gradient(self, total: Tensor, mass: Tensor | float, weights: Tensor | float) -> Tensor:
        """weights * (mass * softmax - labels), given the `total` and the `mass` of the whole table."""
        weights = weights if isinstance(weights, Tensor) and weights.dim() else torch.ones_like(total).mul_(weights)
        gradient = self.exponentials.mul_(_times(weights, mass) / total)
        if self.columns is None:
            return gradient.sub_(self.labels * weights)
        return gradient.scatter_add_(1, self.columns, _times(-weights, self.labels))


def _cross_entropy(call: LossCall, tiles: Tiles, out: Gradients) -> Tensor:
    """Where one chunk holds the table, a tile gives its queries' sums and gradients at once. Elsewhere a first pass
    over the table takes the sums."""
    has_gradients, sums = bool(out.present()), call.sums
    if call.upstream is None and (sums is not None or not tiles.is_one_chunk):
        of_chunks = (
            torch.cat([_Softmax(call, tiles.tile(batch, chunk), False).stacked() for batch in tiles.batches])
            for chunk in tiles.chunks()
        )
        found = reduce(lambda a, b: merged_sums(torch.stack([a, b])), of_chunks)
        sums = found if sums is None else sums.copy_(found)
    losses = [] if sums is None else [softmax_loss(*sums[:, 1:].unbind(1))]
    for tile in tiles if has_gradients or sums is None else ():
        if sums is None:
            softmax = _Softmax(call, tile, has_gradients)
            total, mass = softmax.total.clamp_(min=1), softmax.mass  # it is 0 if every entity is masked
            losses.append(_times(total.log(), mass).sub_(softmax.minus_gap).view(-1))
        else:
            peak, total, mass, _ = sums[tile.batch].float().split(1, 1)
            softmax, total = _Softmax(call, tile, True, peak), total.clamp(min=1)
        if has_gradients:
            tile.backward(softmax.gradient(total, mass, _weights(call, tile)), out)
    return torch.cat(losses) if len(losses) > 1 else losses[0]
