"""Both losses and their gradients. formulas/losses.py is their specification."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ...arguments import LossCall
from ...formulas.losses import merged_sums, softmax_labels, softmax_loss
from ...formulas.piecewise import rows_of
from ...formulas.tiles import id_mask, with_checked_ids
from ..buffers import Gradients, Tensors, float_copy_fits, sums_dtype
from .tiles import LEAN_PAIR_BYTES, PAIR_BYTES, Tile, Tiles

_LOWEST = torch.finfo(torch.float32).min


def precomputed_dtype(call: LossCall) -> torch.dtype | None:
    return torch.float32 if float_copy_fits(call.entities) else None


def scale_gradients(gradients: Tensors, upstream: Tensor, dtypes: Sequence[torch.dtype], reuse: bool) -> Tensors:
    """Autograd narrows the results to their inputs' dtypes."""
    if reuse and upstream.is_cpu and upstream.item() == 1:
        return gradients
    return [None if part is None else part.mul_(upstream) if reuse else part * upstream for part in gradients]


def loss(call: LossCall, value: Tensor | None, out: Gradients) -> None:
    call = with_checked_ids(call, call.ids_name)
    tiles = Tiles(call, LEAN_PAIR_BYTES if _has_one_label(call) else PAIR_BYTES, out.spare_bytes(call.entities))
    losses = (_cross_entropy if call.softmax else _bce)(call, tiles, out)
    if value is not None:
        value.copy_(losses if value.dim() else losses.sum().mul_(call.scale))


def _has_one_label(call: LossCall) -> bool:
    """Whether each query has a single label that is not 0, so that no tile of labels is needed."""
    return call.starts is None and call.label_smoothing == 0 and call.entities.shape[0] > 0


def _weights(call: LossCall, tile: Tile) -> Tensor | float:
    """The factor on each query's gradient."""
    if call.upstream is None:
        return call.scale
    return call.scale * (call.upstream[tile.batch, None] if call.upstream.dim() else call.upstream)


def _bce(call: LossCall, tiles: Tiles, out: Gradients) -> Tensor:
    """With s a score, y its label and t = sigmoid(-|s|), a term is ([s > 0] - y) s - log(1 - t), and its derivative is
    [s > 0] - y - sign(s) t. Neither cancels when a score is far on its label's side."""
    (answer, base), has_gradients = call.labels(), bool(out.present())
    losses = tiles.queries.new_zeros(len(tiles.queries), dtype=sums_dtype(tiles.queries))
    for chunk in tiles.chunks():
        for batch in tiles.batches:
            tile = tiles.tile(batch, chunk)
            scores = tile.scores(has_gradients)
            is_answer = id_mask(call, batch, chunk.first_id, scores.shape[1])
            errors = is_answer.float().mul_(-answer).sub_(base).add_(~scores.signbit())
            errors.masked_fill_(scores == -torch.inf, 0)
            tails = scores.abs().neg_().sigmoid_()
            if call.upstream is None:
                terms = (errors * scores).masked_fill_(errors == 0, 0)
                losses[batch] += terms.sub_(tails.neg().log1p_()).sum(1)
            if has_gradients:
                gradient = errors.sub_(tails.copysign_(scores)).mul_(_weights(call, tile))
                tile.backward(gradient, out, batch is tiles.batches[-1])
    return losses


class _Softmax:
    """A tile's scores turned into exp(score - peak), and the four sums [rows, 1] of csrc/math/losses.h over them.

    Args:
        peak: each query's highest score in the whole table, if it is known. By default it is the tile's highest.
    """

    def __init__(self, call: LossCall, tile: Tile, for_backward: bool, peak: Tensor | None = None) -> None:
        scores, first_id = tile.scores(for_backward), tile.chunk.first_id
        if peak is None:  # it is kept finite, so that a wholly masked row does not give NaN
            peak = (
                scores.amax(1, True).clamp_(min=_LOWEST)
                if scores.shape[1]
                else scores.new_full((len(scores), 1), _LOWEST)
            )
        self.columns: Tensor | None = None
        self.labels: Tensor | float = 1.0
        if not _has_one_label(call):
            is_answer = id_mask(call, tile.batch, first_id, scores.shape[1])
            self.labels = labels = softmax_labels(call, tile.batch, is_answer, scores)
            gap = scores.sub_(peak).masked_fill(labels == 0, 0).mul_(labels).sum(1, True).neg_()
            mass: Tensor | float = labels.sum(1, True)
        else:
            assert call.ids is not None
            self.columns = columns = rows_of(call.ids, tile.batch).unsqueeze(1)
            if scores.shape[1] < call.total_entities:  # the target may lie in another chunk
                self.columns = (columns - first_id).clamp_(0, scores.shape[1] - 1)
                self.labels = (self.columns + first_id == columns).float()
            gap, mass = scores.sub_(peak).gather(1, self.columns).neg_(), self.labels
            gap = gap.masked_fill_(mass == 0, 0) if isinstance(mass, Tensor) else gap
        self.exponentials = scores.exp_()
        self.peak, self.total, self.mass, self.gap = peak, scores.sum(1, True), mass, gap

    def stacked(self) -> Tensor:
        sums = torch.cat([self.peak, self.total, torch.zeros_like(self.gap) + self.mass, self.gap], 1)
        return sums.to(sums_dtype(sums))

    def gradient(self, total: Tensor, mass: Tensor | float, weights: Tensor | float) -> Tensor:
        """weights * (mass * softmax - labels), given the `total` and the `mass` of the whole table."""
        gradient = self.exponentials.mul_(total.clamp(min=1).reciprocal_().mul_(mass * weights))
        if self.columns is None:
            return gradient.sub_(self.labels * weights)
        return gradient.scatter_add_(1, self.columns, torch.full_like(total, -1).mul_(self.labels * weights))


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
    for chunk in tiles.chunks() if has_gradients or sums is None else ():
        for batch in tiles.batches:
            tile = tiles.tile(batch, chunk)
            if sums is None:
                softmax = _Softmax(call, tile, has_gradients)
                total, mass = softmax.total, softmax.mass
                losses.append(softmax_loss(total, mass, softmax.gap).view(-1))
            else:
                peak, total, mass, _ = sums[batch].float().split(1, 1)
                softmax = _Softmax(call, tile, True, peak)
            if has_gradients:
                tile.backward(softmax.gradient(total, mass, _weights(call, tile)), out, batch is tiles.batches[-1])
    return torch.cat(losses) if len(losses) > 1 else losses[0]
