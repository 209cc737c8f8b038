"""PyKEEN's LCWA losses that reduce to `bce_loss` or `cross_entropy`."""

from functools import partial
from typing import Any

import torch
from pykeen import losses
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ...answers import Answers
from ...ops import bce_loss, cross_entropy
from ...runtime.modes import without_autocast
from ..unmodified import agree, is_unmodified
from .formula import MAX_CANCELLATION, LazyScores
from .guards import SAMPLE_ENTITIES, NotFused, failures_as_reasons

# Below about -27.6, torch's `binary_cross_entropy` clamps a divisor and the gradient fades. Above about 16.6, a
# float32 sigmoid is exactly 1, where the loss jumps to 100 and the gradient is 0.
_UNSATURATED = (-27.0, 16.0)
_REDUCTIONS: dict[Any, str] = {torch.mean: "mean", torch.sum: "sum"}


def saturates(scores: Tensor) -> bool:
    """Whether `BCEAfterSigmoidLoss` would differ from the loss on logits."""
    least, most = map(float, scores.detach().aminmax())
    return not _UNSATURATED[0] < least <= most < _UNSATURATED[1]


def fused_loss(loss: Any, scores: LazyScores, answers: Answers, weights: Tensor | None, smoothing: float) -> Tensor:
    """The value of PyKEEN's loss on the scores, which are never stored. `BCEAfterSigmoidLoss` must not saturate.

    Raises `NotFused` for a loss that needs the stored scores.
    """
    options: dict[str, Any] = {"metric": scores.metric, "bias": scores.bias, "reduction": _reduction(loss, smoothing)}
    queries, table = _operands(scores)
    if weights is not None:
        options.update(weights=_factors(loss, weights, queries, len(table)), reduction="sum")
    with without_autocast(table.device):
        if isinstance(loss, losses.CrossEntropyLoss):
            return cross_entropy(queries, table, answers, label_smoothing=smoothing, **options)
        bce = partial(bce_loss, queries, table, answers, smoothing_rule="pykeen", **options)
        if not isinstance(loss, losses.BCEWithLogitsLoss) or loss.pos_weight is None:
            return bce(label_smoothing=smoothing)

        # A pair with the label y costs w y softplus(-s) + (1 - y) softplus(s). All the pairs that are no answers have
        # one label, so their cost is a multiple of the plain loss under another smoothing. The answers are
        # then corrected.
        weight = float(loss.pos_weight) if loss.pos_weight.numel() == 1 else -1.0
        scale = 1 + (weight - 1) * smoothing / (len(table) - 1)
        if not (MAX_CANCELLATION * weight >= 1 and weight * smoothing <= scale):
            raise NotFused("pos_weight is not one constant between 1/16 and the inverse of the label smoothing")
        rows, ids = answers.pairs()
        logits = scores.of_queries(rows).compute(ids[:, None])
        corrections = (weight - scale) * softplus(-logits) + (1 - weight) * smoothing * softplus(logits)
        factors = _factors(loss, queries.new_ones(len(queries), 1) if weights is None else weights, queries, len(table))
        return scale * bce(label_smoothing=weight * smoothing / scale) + (factors[rows, None] * corrections).sum()


def _factors(loss: Any, weights: Tensor, queries: Tensor, num_entities: int) -> Tensor:
    """Each query's factor [B] in a sum that gives PyKEEN's weighted loss. Its losses take the mean in two ways."""
    is_constant = (weights.shape, weights.dtype) == ((len(queries), 1), queries.dtype) and not weights.requires_grad
    if not (is_constant and loss.reduction in ("mean", "sum")):
        raise NotFused("the weights are not one constant for each query, in the scores' dtype")
    if loss.reduction == "sum":
        return weights[:, 0]
    if isinstance(loss, (losses.CrossEntropyLoss, losses.SoftplusLoss)):
        return weights[:, 0] / weights.sum().clamp(min=torch.finfo(weights.dtype).eps)
    return weights[:, 0] / (len(queries) * num_entities)


def loss_agrees(loss: Any, is_weighted: bool, smoothing: float, num_entities: int, device: torch.device) -> bool:
    """Whether the fused loss and its gradient are PyKEEN's.

    The scores are made up and span -6 to 6, because those of a new model are all near 0, where different losses agree.
    The three queries have different numbers of answers.
    """
    _reduction(loss, smoothing)
    count = min(num_entities, SAMPLE_ENTITIES)
    ids = torch.arange(count, device=device)
    labels = torch.stack([ids == 1, ids % 2 == 0, ids % 5 == 0])
    weights = torch.tensor([[0.5], [2.0], [0.25]], device=device) if is_weighted else None
    with torch.enable_grad(), failures_as_reasons():
        scores = (6 * torch.arange(3.0 * count, device=device).sin()).view(3, count).requires_grad_()
        lazy = LazyScores(scores, torch.eye(count, device=device))
        fused = fused_loss(loss, lazy, Answers.from_dense(labels), weights, smoothing)
        expected = loss.process_lcwa_scores(scores, labels.float(), smoothing, num_entities=count, weights=weights)
        gradients = [torch.autograd.grad(value, scores)[0] for value in (fused, expected)]
    return agree(fused.detach(), expected.detach()) and agree(*gradients)


def _reduction(loss: Any, smoothing: float) -> Any:
    """The reduction that the loss applies. Raises `NotFused` unless the loss is a cross-entropy."""
    kinds = (losses.CrossEntropyLoss, losses.BCEWithLogitsLoss, losses.BCEAfterSigmoidLoss, losses.SoftplusLoss)
    reduction = loss.reduction if is_unmodified(loss, *kinds) else None
    if reduction and isinstance(loss, losses.SoftplusLoss):
        activation = loss.margin_activation
        plain = is_unmodified(activation, nn.Softplus) and activation.beta == 1 and activation.threshold >= 20
        if smoothing or not plain or isinstance(loss.margin, Tensor) or loss.margin != 0:
            raise NotFused("with label smoothing or a margin, SoftplusLoss is no cross-entropy")
        # This loss chooses its reduction when it is built, and ignores a later change of the attribute.
        reduction = _REDUCTIONS.get(getattr(loss, "_reduction_method", None))
    if not (reduction in ("mean", "sum") and 0 <= smoothing <= 1):
        raise NotFused(f"{type(loss).__name__}, as it is set up, is no cross-entropy")
    return reduction


def _operands(scores: LazyScores) -> tuple[Tensor, Tensor]:
    """The queries and the table for a loss kernel. An offset becomes one more column of each."""
    if scores.activations:
        raise NotFused("the scores pass through a clamp or an activation")
    if scores.squared:  # as a dot product, the square would cancel for near pairs
        raise NotFused("the loss kernels have no squared distance")
    if scores.offset is None:
        return scores.queries, scores.table
    if scores.metric != "dot":
        raise NotFused("each query adds its own term to a distance")
    return torch.cat([scores.queries, scores.offset[:, None]], 1), pad(scores.table, (0, 1), value=1.0)
