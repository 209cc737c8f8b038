"""PyKEEN's LCWA losses that reduce to `bce_loss` or `cross_entropy`."""

from typing import Any

import torch
from pykeen import losses
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ...answers import Answers
from ...ops import bce_loss, cross_entropy
from ...runtime.modes import without_autocast
from ..stock import is_stock
from .fallback import NotFused
from .form import Form

# Below about -27.6, torch's `binary_cross_entropy` clamps a divisor and the gradient fades. Above about 16.6, a
# float32 sigmoid is exactly 1, where the loss jumps to 100 and the gradient is 0.
_UNSATURATED = (-27.0, 16.0)


def saturates(scores: Tensor) -> bool:
    """Whether `BCEAfterSigmoidLoss` would differ from the loss on logits."""
    least, most = map(float, scores.detach().aminmax())
    return not _UNSATURATED[0] < least <= most < _UNSATURATED[1]


def fused_loss(loss: Any, form: Form, answers: Answers, smoothing: float) -> Tensor:
    """Raises `NotFused` for a loss that needs the stored scores. `BCEAfterSigmoidLoss` is taken not to saturate."""
    kinds = (losses.CrossEntropyLoss, losses.BCEWithLogitsLoss, losses.BCEAfterSigmoidLoss, losses.SoftplusLoss)
    if not (is_stock(loss, *kinds) and loss.reduction in ("mean", "sum") and 0 <= smoothing <= 1):
        raise NotFused(f"{type(loss).__name__}, as it is set up, is no cross-entropy")
    if isinstance(loss, losses.SoftplusLoss) and (smoothing or not _is_plain_softplus(loss)):
        raise NotFused("with label smoothing or a margin, SoftplusLoss is no cross-entropy")
    queries, table, options = _logits(form)
    with without_autocast(table.device):
        if isinstance(loss, losses.CrossEntropyLoss):
            return cross_entropy(
                queries, table, answers, label_smoothing=smoothing, reduction=loss.reduction, **options
            )
        options.update(smoothing_rule="pykeen", reduction=loss.reduction)
        if getattr(loss, "pos_weight", None) is None:
            return bce_loss(queries, table, answers, label_smoothing=smoothing, **options)

        # A pair with the label y costs w y softplus(-s) + (1 - y) softplus(s). All the pairs that are no answers have
        # one label, so theirs is a multiple of the plain loss under another smoothing. The few answers are corrected.
        weight = float(loss.pos_weight) if loss.pos_weight.numel() == 1 else -1.0
        scale = 1 + (weight - 1) * smoothing / (len(table) - 1)
        if not (weight > 0 and weight * smoothing <= scale):
            raise NotFused("pos_weight is not one positive number, or its product with the label smoothing exceeds 1")
        plain = bce_loss(queries, table, answers, label_smoothing=weight * smoothing / scale, **options)
        rows, ids = answers.pairs()
        offset = None if form.offset is None else form.offset[rows]
        scores = form._replace(queries=form.queries.index_select(0, rows), offset=offset).scores(ids[:, None])
        correction = ((weight - scale) * softplus(-scores) + (1 - weight) * smoothing * softplus(scores)).sum()
        return scale * plain + correction / (len(queries) * len(table) if loss.reduction == "mean" else 1)


def _is_plain_softplus(loss: Any) -> bool:
    activation = loss.margin_activation
    return (
        loss.margin == 0 and is_stock(activation, nn.Softplus) and activation.beta == 1 and activation.threshold >= 20
    )


def _logits(form: Form) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Queries, a table and the keywords with which an op has the form's scores, offset and all."""
    (row, queries, offset, table, bias), metric = form, form.row.metric
    if row.squashes:
        raise NotFused("the scores pass through a clamp or an activation")
    if row.squared:
        offset, bias = -queries.square().sum(1), -table.square().sum(1)
        queries, metric = 2 * queries, "dot"
    if offset is not None:
        if metric != "dot":
            raise NotFused("each query adds a number of its own to a distance")
        queries, table = torch.cat([queries, offset[:, None]], 1), pad(table, (0, 1), value=1.0)
    return queries, table, {"metric": metric, "bias": bias}
