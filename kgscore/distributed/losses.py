"""The losses on a sharded table. BCE's terms add up over the shards, and softmax's sums merge."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import LossCall
from ..formulas.losses import merged_sums, reduced, softmax_loss, softmax_losses
from ..formulas.piecewise import taking_sparse_gradients
from ..kernels import KERNELS
from ..kernels.buffers import Gradients, softmax_sums
from ..ops.losses import BCE_LOSS, CROSS_ENTROPY, check_loss
from ..options import Bias, Metric, Reduction, SmoothingRule
from ..runtime.backends import backend_for
from ..runtime.registration import dense
from .agreement import Agreement
from .peers import Peers, refuse_second_derivative
from .table import ShardedEntities, agree_on_ids, checking_shard, local_rows


def bce_loss(
    queries: Tensor,
    entities: ShardedEntities,
    answers: Answers,
    *,
    weights: Tensor | None = None,
    exclude: Answers | None = None,
    label_smoothing: float = 0.0,
    smoothing_rule: SmoothingRule = "torch",
    reduction: Reduction = "mean",
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.bce_loss` on the whole table. Every process gets the whole loss."""
    call = LossCall(queries, local_rows(entities), metric, label_smoothing=label_smoothing, reduction=reduction)
    call.smoothing_rule = smoothing_rule
    with checking_shard("bce_loss", call, entities, bias, among, sparse_grad, True) as (agreement, subset):
        check_loss(call, answers, subset, weights, exclude)
        _agree_on_loss(agreement, call)
    return call.shaped(entities.peers.sum(BCE_LOSS(call)))


def cross_entropy(
    queries: Tensor,
    entities: ShardedEntities,
    target: Tensor | Answers,
    *,
    ignore_index: int = -100,
    weights: Tensor | None = None,
    exclude: Answers | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.cross_entropy` on the whole table. Every process gets the whole loss."""
    call = LossCall(queries, local_rows(entities), metric, label_smoothing=label_smoothing, reduction=reduction)
    call.softmax, peers = True, entities.peers
    with checking_shard("cross_entropy", call, entities, bias, among, sparse_grad, True) as (agreement, subset):
        check_loss(call, target, subset, weights, exclude, ignore_index)
        _agree_on_loss(agreement, call)
    if call.dtype == torch.float64:
        return taking_sparse_gradients(call.shaped(reduced(softmax_losses(call, peers.max, peers.sum), call)))
    inputs = CROSS_ENTROPY.inputs_of(call)
    call.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs]
    losses = _Softmax.apply(replace(call, weights=None, reduction="none"), peers, *inputs)
    return call.shaped(reduced(losses, call).float())


def _agree_on_loss(agreement: Agreement, call: LossCall) -> None:
    agree_on_ids(agreement, call, call.ids_name)
    agree_on_ids(agreement, call.exclusions, "exclude")
    agreement.same(weights=call.weights, ignore_index=call.ignore_index, reduction=call.reduction)
    agreement.same(label_smoothing=call.label_smoothing, smoothing_rule=call.smoothing_rule)


class _Softmax(torch.autograd.Function):
    """Each query's loss, in float64. The gradients need all the shards' sums, so the backward pass scores again."""

    @staticmethod
    def forward(ctx: Any, call: LossCall, peers: Peers, *inputs: Tensor | None) -> Tensor:
        ctx.kernels, call.sums = KERNELS[backend_for(call.backend, call.queries)], softmax_sums(call)
        ctx.kernels.loss(call, None, Gradients())
        call.sums = merged_sums(peers.gather(call.sums))
        CROSS_ENTROPY.save(ctx, call)
        return softmax_loss(*call.sums[:, 1:].unbind(1))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(upstream := dense(upstream))
        call = CROSS_ENTROPY.restore(ctx, ctx.saved_tensors, upstream.float())
        ctx.kernels.loss(call, None, out := Gradients.allocate(call))
        return None, None, *out
