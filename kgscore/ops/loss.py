"""What the two losses share: their call, their passes over the table and their autograd rule.

For a scalar loss, the forward pass also computes the gradients, while each tile of scores is at hand, and the backward
pass only scales them. The backward pass scores again instead when each query has its own upstream gradient, or when
the device would not keep a 16-bit table's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import IdSets, Labels, Operands, Slice, check_loss_options, smoothed_labels
from ..kernels import kernels_of
from ..kernels.views import SOFTMAX_SUMS, Gradients, Loss
from ..reference.losses import bce_losses, softmax_losses
from ..reference.piecewise import gradients_of
from ..runtime.modes import graph_is_retained, is_transformed
from ..runtime.registration import Op, dense, save_call, saved_call


class LossCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    ids: Tensor | None
    softmax: bool  # cross-entropy, or else BCE
    metric: str
    first_id: int
    whole_table: int | None
    autocast: torch.dtype | None
    label_smoothing: float
    smoothing_rule: str
    reduction: str


LOSS_TENSORS = LossCall._fields.index("softmax")


class PassCall(NamedTuple):
    """One pass over the table: forward, or backward if there is an `upstream` gradient. The rest is a `LossCall`."""

    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    ids: Tensor | None
    upstream: Tensor | None
    sums: Tensor | None
    softmax: bool
    metric: str
    first_id: int
    whole_table: int | None
    autocast: torch.dtype | None
    label_smoothing: float
    smoothing_rule: str
    reduction: str
    wanted: list[bool]  # which of the queries', the table's and the bias's gradients
    table_dtype: torch.dtype  # of the table's gradient


def loss_call(
    softmax: bool, operands: Operands, sets: IdSets, label_smoothing: float, smoothing_rule: str, reduction: str
) -> LossCall:
    check_loss_options(label_smoothing, smoothing_rule, reduction)
    queries, entities, bias, metric, first_id, whole_table, autocast = operands.following_autocast().slice
    options = float(label_smoothing), smoothing_rule, reduction
    return LossCall(queries, entities, bias, *sets, softmax, metric, first_id, whole_table, autocast, *options)


def _slice(call: LossCall | PassCall) -> Slice:
    return Slice(call.queries, call.entities, call.bias, call.metric, call.first_id, call.whole_table, call.autocast)


def slice_and_labels(call: LossCall | PassCall) -> tuple[Slice, Labels]:
    operands = _slice(call)
    answer, floor = smoothed_labels(call.label_smoothing, call.smoothing_rule, operands.total_entities)
    return operands, Labels(IdSets(call.starts, call.ends, call.ids), answer, floor)


def _empty_loss(call: LossCall | PassCall) -> Tensor:
    return call.queries.new_empty(call.queries.shape[:1] if call.reduction == "none" else (), dtype=torch.float32)


def _empty_results(
    call: LossCall | PassCall, wanted: Sequence[bool], table_dtype: torch.dtype, forward: bool
) -> tuple[Tensor | None, Tensor | None, Gradients]:
    """A forward pass gives the loss and the gradients or, if it leaves those for later, cross-entropy's sums."""
    out = Gradients.allocate(call.queries, call.entities, wanted, table_dtype)
    gives_sums = forward and call.softmax and True not in wanted
    sums = call.queries.new_empty((call.queries.shape[0], SOFTMAX_SUMS), dtype=torch.float64) if gives_sums else None
    return _empty_loss(call) if forward else None, sums, out


def _run(
    call: LossCall | PassCall, upstream: Tensor | None, sums: Tensor | None, value: Tensor | None, out: Gradients
) -> None:
    (operands, labels), scale = slice_and_labels(call), 1.0
    if call.reduction == "mean":
        count = call.queries.shape[0] * (1 if call.softmax else operands.total_entities)
        scale = 1 / count if count else torch.nan
    kernels, loss = kernels_of(call.queries), Loss(labels, scale, upstream, sums, value)
    (kernels.cross_entropy if call.softmax else kernels.bce_loss)(operands, loss, out)


def _loss(call: LossCall) -> Tensor:
    value = _empty_loss(call)
    _run(call, None, None, value, Gradients())
    return value


def _loss_twin(call: LossCall | PassCall) -> Tensor:
    return (softmax_losses if call.softmax else bce_losses)(*slice_and_labels(call), call.reduction)


def _listed(value: Tensor | None, sums: Tensor | None, out: Gradients) -> list[Tensor]:
    return [tensor for tensor in (value, sums, *out) if tensor is not None]


def _fake_pass(call: PassCall) -> list[Tensor]:
    return _listed(*_empty_results(call, call.wanted, call.table_dtype, call.upstream is None))


def _pass(call: PassCall) -> list[Tensor]:
    value, sums, out = _empty_results(call, call.wanted, call.table_dtype, call.upstream is None)
    _run(call, call.upstream, sums if call.sums is None else call.sums.contiguous(), value, out)
    return _listed(value, sums, out)


def _pass_twin(call: PassCall) -> list[Tensor]:
    """Only a backward pass is ever transformed or differentiated."""

    def loss(queries: Tensor, entities: Tensor, bias: Tensor | None) -> Tensor:
        return _loss_twin(call._replace(queries=queries, entities=entities, bias=bias))

    assert call.upstream is not None
    return gradients_of(loss, (call.queries, call.entities, call.bias), call.wanted, call.upstream)


LOSS_PASS = Op(
    "loss_pass(Tensor queries, Tensor entities, Tensor? bias, Tensor? starts, Tensor? ends, Tensor? ids, "
    "Tensor? upstream, Tensor? sums, bool softmax, str metric, SymInt first_id, SymInt? whole_table, "
    "ScalarType? autocast, float label_smoothing, str smoothing_rule, str reduction, "
    "bool[] wanted, ScalarType table_dtype) -> Tensor[]",
    PassCall,
    operands=3,
    kernel=_pass,
    fake=_fake_pass,
    twin=_pass_twin,
)


def _pass_of(
    call: LossCall, wanted: Sequence[bool], table_dtype: torch.dtype, upstream: Tensor | None, sums: Tensor | None
) -> PassCall:
    return PassCall(upstream=upstream, sums=sums, wanted=list(wanted), table_dtype=table_dtype, **call._asdict())


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LossCall, run: Callable[[LossCall], Tensor], *_: Tensor | None) -> Tensor | None:
        wanted = ctx.needs_input_grad[2:]
        is_narrow = wanted[1] and call.entities.dtype != torch.float32
        dtype = kernels_of(call.queries).kept_dtype(_slice(call)) if is_narrow else torch.float32
        ctx.keeps, ctx.traced = call.reduction != "none" and dtype is not None, run is not _loss
        kept, dtype = wanted if ctx.keeps else (False, False, False), dtype or torch.float32
        if ctx.traced:
            value, *rest = LOSS_PASS.registered(*_pass_of(call, kept, dtype, None, None))
            sums, out = rest[0] if rest and not ctx.keeps else None, Gradients.placed(rest, kept)
        else:
            value, sums, out = _empty_results(call, kept, dtype, forward=True)
            _run(call, None, sums, value, out)
        save_call(ctx, call, LOSS_TENSORS, sums, *out)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (call, sums, *kept), upstream = saved_call(ctx), dense(upstream)
        # The kept gradients are constants, so they will not do if they are to be differentiated again.
        if not ctx.keeps or torch.is_grad_enabled():
            wanted = ctx.needs_input_grad[2:]
            backward = _pass_of(call, wanted, call.entities.dtype, upstream, sums)
            return None, None, *Gradients.placed(_pass_twin(backward) if ctx.keeps else LOSS_PASS(backward), wanted)
        if ctx.traced or type(upstream) is not Tensor or is_transformed([upstream]):
            return None, None, *[None if part is None else part * upstream for part in kept]
        inputs = call.queries, call.entities, call.bias
        return None, None, *kernels_of(upstream).scale_gradients(kept, upstream, inputs, not graph_is_retained())


def loss_op(schema: str) -> Op[LossCall]:
    return Op(schema, LossCall, operands=3, kernel=_loss, fake=_empty_loss, twin=_loss_twin, rule=FusedLoss)
