"""The losses on a sharded table. BCE's terms add up over the shards, and softmax's sums merge."""

from typing import Any

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import Bias, check_loss_options
from ..kernels import kernels_of
from ..kernels.views import SOFTMAX_SUMS, Gradients, Loss
from ..ops.bce_loss import BCE_LOSS
from ..ops.loss import LOSS_TENSORS, LossCall, loss_call, slice_and_labels
from ..reference.losses import reduce_losses, softmax_losses
from ..runtime.backends import has_kernels
from ..runtime.registration import dense, save_call, saved_call
from .peers import Peers, refuse_second_derivative
from .table import ShardedEntities, shard_call


def bce_loss(
    queries: Tensor,
    entities: ShardedEntities,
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
    """`kgscore.bce_loss` on the whole table."""
    with shard_call("bce_loss", queries, entities, metric, bias, among, sparse_grad) as call:
        sets = call.checked("answers", call.operands.answers("answers", answers))
        check_loss_options(label_smoothing, smoothing_rule, reduction)
        call.same(label_smoothing=float(label_smoothing), smoothing_rule=smoothing_rule, reduction=reduction)
    return entities.peers.sum(
        BCE_LOSS(loss_call(False, call.operands, sets, label_smoothing, smoothing_rule, reduction))
    )


def cross_entropy(
    queries: Tensor,
    entities: ShardedEntities,
    target: Tensor | Answers,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.cross_entropy` on the whole table."""
    with shard_call("cross_entropy", queries, entities, metric, bias, among, sparse_grad) as call:
        sets = call.checked("target", call.operands.targets("target", target))
        check_loss_options(label_smoothing, "torch", reduction)
        # The kernels and the reference exchange different things.
        native = has_kernels((queries, entities.local_rows, call.operands.slice.bias))
        call.same(label_smoothing=float(label_smoothing), reduction=reduction, backend=native)
    peers, loss = entities.peers, loss_call(True, call.operands, sets, label_smoothing, "torch", reduction)
    if not native:
        return softmax_losses(*slice_and_labels(loss), reduction, peers.max, peers.sum)
    losses = _Softmax.apply(loss, peers, loss.queries, loss.entities, loss.bias)
    return reduce_losses(losses, reduction, queries.shape[0]).float()


def merged_sums(of_shards: Tensor) -> Tensor:
    """From each shard's SoftmaxSums [P, B, 4] to the whole table's, as in csrc/math/losses.h."""
    peaks, sums, masses, gaps = of_shards.unbind(2)
    peak = peaks.amax(0)
    rises = peak - peaks
    gap = (gaps + torch.where(masses == 0, 0, masses * rises)).sum(0)
    return torch.stack([peak, (sums * (-rises).exp()).sum(0), masses.sum(0), gap], 1)


class _Softmax(torch.autograd.Function):
    """Each query's loss, in float64. The gradients need all the shards' sums, so the backward pass scores again."""

    @staticmethod
    def forward(ctx: Any, call: LossCall, peers: Peers, *inputs: Tensor | None) -> Tensor:
        shard, labels = slice_and_labels(call)
        sums = shard.per_query(SOFTMAX_SUMS, dtype=torch.float64)
        kernels_of(sums).cross_entropy(shard, Loss(labels, sums=sums), Gradients())
        sums = merged_sums(peers.gather(sums))
        save_call(ctx, call, LOSS_TENSORS, sums)
        _, total, mass, gap = sums.unbind(1)
        return torch.where(mass == 0, 0, mass * total.log()) + gap

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(upstream := dense(upstream))
        call, sums = saved_call(ctx)
        shard, labels = slice_and_labels(call)
        out = Gradients.allocate(shard.queries, shard.entities, ctx.needs_input_grad[2:], shard.entities.dtype)
        kernels_of(sums).cross_entropy(shard, Loss(labels, upstream=upstream.float(), sums=sums), out)
        return None, None, *out
