"""`bce_loss` and `cross_entropy`. A score of -inf is masked: it adds nothing, whatever its label."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ..answers import Answers
from ..arguments import Bias, Labels, Operands, Slice, check_loss_options, smoothed_labels
from .piecewise import taking_sparse_gradients
from .scoring import tile_scores
from .tiles import Tile, checked, floats_per_pair, merge_tiles, sum_tiles


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """weights * values, where a weight of 0 also silences an infinite value."""
    return weights * values.masked_fill((weights == 0) & values.isinf(), 0)


def reduce_losses(losses: Tensor, reduction: str, count: int) -> Tensor:
    if reduction == "none":
        return taking_sparse_gradients(losses)
    return losses.sum() / count if reduction == "mean" else losses.sum()


def bce_losses(operands: Slice, labels: Labels, reduction: str) -> Tensor:
    """The results on the shards of a table add up."""
    answers = checked("answers", labels.answers, operands)

    def formula(tile: Tile) -> Tensor:
        scores = tile_scores(tile)
        masked = scores == -torch.inf
        scores, truth = (
            scores.masked_fill(masked, 0),
            labels.answer * tile.mask(answers).to(scores.dtype) + labels.floor,
        )
        terms = -(_weighted(truth, logsigmoid(scores)) + _weighted(1 - truth, logsigmoid(-scores)))
        return terms.masked_fill(masked, 0).sum(1, keepdim=True)

    losses = sum_tiles(operands, formula, 1)[:, 0]
    return reduce_losses(losses, reduction, operands.queries.shape[0] * operands.total_entities)


def softmax_losses(
    operands: Slice,
    labels: Labels,
    reduction: str,
    max_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
    sum_of_shards: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """Minus the sum of label * log softmax(score), measured from each query's highest score to keep its digits."""
    answers = checked("target", labels.answers, operands)

    def highest(tile: Tile) -> Tensor:
        # A finite peak keeps a wholly masked row from giving NaN.
        return pad(tile_scores(tile), (0, 1), value=torch.finfo(operands.precision).min).amax(1)

    peak = max_of_shards(torch.cat(merge_tiles(operands, highest, torch.maximum, floats_per_pair(operands))))

    def formula(tile: Tile) -> Tensor:
        scores, is_answer = tile_scores(tile), tile.mask(answers)
        masked, shares = scores == -torch.inf, labels.answer * is_answer.to(scores.dtype)
        if answers.starts is None or answers.ends is None:
            # As in torch, a query whose one target is masked costs infinity.
            truth = (shares + labels.floor).masked_fill(masked & (shares == 0), 0)
        else:
            counts = tile.rows_of(answers.ends - answers.starts)[:, None]
            truth = (shares / counts.clamp(min=1) + labels.floor).masked_fill(masked | (counts == 0), 0)
        gaps = (tile.rows_of(peak)[:, None] - scores).masked_fill(masked, torch.inf)
        gap = truth * gaps.masked_fill(truth == 0, 0)
        return torch.stack([(-gaps).exp().sum(1), truth.sum(1), gap.sum(1)], 1)

    total, mass, gap = sum_of_shards(sum_tiles(operands, formula, 3)).unbind(1)
    losses = mass * total.masked_fill((mass == 0) | (total == 0), 1).log() + gap
    return reduce_losses(losses, reduction, operands.queries.shape[0])


def bce_loss(
    queries: Tensor,
    entities: Tensor,
    answers: Answers,
    *,
    label_smoothing: float = 0.0,
    smoothing_rule: str = "torch",
    reduction: str = "mean",
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    operands = Operands(queries, entities, metric, bias, among, sparse_grad=sparse_grad)
    sets = operands.answers("answers", answers)
    check_loss_options(label_smoothing, smoothing_rule, reduction)
    labels = Labels(sets, *smoothed_labels(label_smoothing, smoothing_rule, operands.slice.total_entities))
    return bce_losses(operands.slice, labels, reduction)


def cross_entropy(
    queries: Tensor,
    entities: Tensor,
    target: Tensor | Answers,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    operands = Operands(queries, entities, metric, bias, among, sparse_grad=sparse_grad)
    sets = operands.targets("target", target)
    check_loss_options(label_smoothing, "torch", reduction)
    labels = Labels(sets, *smoothed_labels(label_smoothing, "torch", operands.slice.total_entities))
    return softmax_losses(operands.slice, labels, reduction)
