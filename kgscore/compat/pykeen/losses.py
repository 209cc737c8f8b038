"""PyKEEN's LCWA losses that reduce to `bce_loss` or `cross_entropy`."""

from typing import Any

import torch
from pykeen import losses
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ...answers import Answers
from ...ops import bce_loss, cross_entropy
from ...runtime.modes import without_autocast
from ..stock import agree, is_stock
from .fallback import NotFused
from .form import MOST_CANCELLATION, Form
from .queries import CHECKED_ENTITIES, failures_as_reasons

# Below about -27.6, torch's `binary_cross_entropy` clamps a divisor and the gradient fades. Above about 16.6, a
# float32 sigmoid is exactly 1, where the loss jumps to 100 and the gradient is 0.
_UNSATURATED = (-27.0, 16.0)


def saturates(scores: Tensor) -> bool:
    """Whether `BCEAfterSigmoidLoss` would differ from the loss on logits."""
    least, most = map(float, scores.detach().aminmax())
    return not _UNSATURATED[0] < least <= most < _UNSATURATED[1]


def fused_loss(loss: Any, form: Form, answers: Answers, smoothing: float) -> Tensor:
    """Raises `NotFused` for a loss that needs the stored scores. `BCEAfterSigmoidLoss` is taken not to saturate."""
    reduction = _reduction(loss, smoothing)
    queries, table, options = _logits(form)
    with without_autocast(table.device):
        if isinstance(loss, losses.CrossEntropyLoss):
            return cross_entropy(queries, table, answers, label_smoothing=smoothing, reduction=reduction, **options)
        options.update(smoothing_rule="pykeen", reduction=reduction)
        if not isinstance(loss, losses.BCEWithLogitsLoss) or loss.pos_weight is None:
            return bce_loss(queries, table, answers, label_smoothing=smoothing, **options)

        # A pair with the label y costs w y softplus(-s) + (1 - y) softplus(s). All the pairs that are no answers have
        # one label, so theirs is a multiple of the plain loss under another smoothing. The few answers are corrected.
        weight = float(loss.pos_weight) if loss.pos_weight.numel() == 1 else -1.0
        scale = 1 + (weight - 1) * smoothing / (len(table) - 1)
        if not (MOST_CANCELLATION * weight >= 1 and weight * smoothing <= scale):
            raise NotFused("pos_weight is not one constant between 1/16 and the inverse of the label smoothing")
        plain = bce_loss(queries, table, answers, label_smoothing=weight * smoothing / scale, **options)
        rows, ids = answers.pairs()
        scores = form.select(rows).scores(ids[:, None])
        correction = ((weight - scale) * softplus(-scores) + (1 - weight) * smoothing * softplus(scores)).sum()
        return scale * plain + correction / (len(queries) * len(table) if reduction == "mean" else 1)


def loss_agrees(loss: Any, smoothing: float, num_entities: int, device: torch.device) -> bool:
    """Whether the fused loss and its gradient are PyKEEN's.

    The scores are made up and span -6 to 6, because those of a new model are all near 0, where different losses agree.
    The three queries have different numbers of answers.
    """
    _reduction(loss, smoothing)
    count = min(num_entities, CHECKED_ENTITIES)
    ids = torch.arange(count, device=device)
    labels = torch.stack([ids == 1, ids % 2 == 0, ids % 5 == 0])
    with torch.enable_grad(), failures_as_reasons():
        scores = (6 * torch.arange(3.0 * count, device=device).sin()).view(3, count).requires_grad_()
        ours = fused_loss(loss, Form(scores, torch.eye(count, device=device)), Answers.from_dense(labels), smoothing)
        theirs = loss.process_lcwa_scores(scores, labels.float(), label_smoothing=smoothing, num_entities=count)
        gradients = [torch.autograd.grad(value, scores)[0] for value in (ours, theirs)]
    return agree(ours.detach(), theirs.detach()) and agree(*gradients)


def _reduction(loss: Any, smoothing: float) -> Any:
    """The reduction that the loss applies. Raises `NotFused` unless the loss is a cross-entropy."""
    kinds = (losses.CrossEntropyLoss, losses.BCEWithLogitsLoss, losses.BCEAfterSigmoidLoss, losses.SoftplusLoss)
    reduction = loss.reduction if is_stock(loss, *kinds) else None
    if reduction and isinstance(loss, losses.SoftplusLoss):
        activation = loss.margin_activation
        plain = is_stock(activation, nn.Softplus) and activation.beta == 1 and activation.threshold >= 20
        if smoothing or not plain or isinstance(loss.margin, Tensor) or loss.margin != 0:
            raise NotFused("with label smoothing or a margin, SoftplusLoss is no cross-entropy")
        # This loss chooses its reduction when it is built, and ignores a later change of the attribute.
        reduction = {torch.mean: "mean", torch.sum: "sum"}.get(getattr(loss, "_reduction_method", None))
    if not (reduction in ("mean", "sum") and 0 <= smoothing <= 1):
        raise NotFused(f"{type(loss).__name__}, as it is set up, is no cross-entropy")
    return reduction


def _logits(form: Form) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Queries, a table and the keywords with which an op has the form's scores, offset and all."""
    queries, table, metric, offset = form.queries, form.table, form.metric, form.offset
    if form.squashes:
        raise NotFused("the scores pass through a clamp or an activation")
    if form.squared:  # as a dot product, the square would cancel for near pairs
        raise NotFused("the loss kernels have no squared distance")
    if offset is not None:
        if metric != "dot":
            raise NotFused("each query adds a number of its own to a distance")
        queries, table = torch.cat([queries, offset[:, None]], 1), pad(table, (0, 1), value=1.0)
    return queries, table, {"metric": metric, "bias": form.bias}
