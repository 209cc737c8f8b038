"""The ops on a sharded table: each runs its kernel on this process's shard, and merges the shards' results.

Scores add up, because a shard leaves zeros for the other shards' entities. So do BCE's terms and a rank's counts of
candidates. Softmax's sums and top-k's lists are merged.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..answers import Answers
from ..arguments import LossCall, RankingCall, ScoreCall, Slice
from ..arguments.operands import check_operands, checked_targets, flattened, ids_of_answers
from ..formulas.losses import merged_sums, reduced, softmax_loss, softmax_losses
from ..formulas.piecewise import taking_sparse_gradients
from ..formulas.ranking import TIES, best_first, candidate_counts, rank_from_counts, target_scores
from ..kernels import KERNELS
from ..kernels.buffers import Gradients, softmax_sums
from ..ops.losses import BCE_LOSS, CROSS_ENTROPY, check_loss
from ..ops.ranking import TOPK
from ..ops.score import ACTIVATIONS, SCORE
from ..ops.score_candidates import checked_candidates
from ..options import Activation, Bias, Metric, Reduction, SmoothingRule, Ties
from ..runtime.backends import backend_for
from ..runtime.checks import check_choice, check_count, check_range
from ..runtime.registration import dense
from .peers import Peers, refuse_second_derivative
from .table import ShardedEntities, checking_shard, local_rows


def _shard_bias(bias: Bias, call: Slice) -> Bias:
    """A vector as the caller gave it, since a sparse gradient cannot pass back through the checked one's cast."""
    return bias if isinstance(bias, Tensor) and bias.dim() else call.bias


def score(
    queries: Tensor,
    entities: ShardedEntities,
    *,
    activation: Activation | None = None,
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score` on the whole table. Every process gets all the scores [B, N]."""
    call = ScoreCall(queries, local_rows(entities), metric, activation=activation)
    with checking_shard("score", call, entities, bias, follows_autocast=True) as (agreement, _):
        check_choice("activation", activation, ACTIVATIONS)
        among = None if among is None else entities._checked_ids("among", among, ("M",))
        agreement.same(columns=among)
    rows = entities._local_ids(torch.arange(len(entities), device=queries.device) if among is None else among)
    (columns,), dtype = (rows >= 0).nonzero(as_tuple=True), call.dtype
    chosen, call.first_id, call.whole_table = None if among is None else rows[columns], 0, None
    check_operands(call, _shard_bias(bias, call), chosen, sparse_grad, keep_order=True, follows_autocast=True)
    call.dtype = dtype  # a number, expanded to a float32 vector, must not promote the scores
    call.whole_table = len(rows)  # so that shards of any size take the same CUDA route
    part = SCORE(call)
    return call.shaped(entities.peers.sum(part.new_zeros((len(part), len(rows))).index_copy(1, columns, part)))


def score_candidates(
    queries: Tensor,
    entities: ShardedEntities,
    candidates: Tensor,
    *,
    metric: Metric = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score_candidates` on the whole table. Every process gets all the scores [B, K]."""
    call = Slice(queries, local_rows(entities), metric)
    with checking_shard("score_candidates", call, entities, bias) as (agreement, _):
        entities._checked_ids("candidates", flattened(call, "candidates", candidates, 1), ("B", "K"), least=-1)
        agreement.same(candidates=(candidates := checked_candidates(call, candidates)))
    rows, bias = entities._local_ids(candidates), _shard_bias(bias, call)
    part = ops.score_candidates(call.queries, call.entities, rows, metric=metric, bias=bias, sparse_grad=sparse_grad)
    scores = entities.peers.sum(part.masked_fill(rows < 0, 0).to(call.dtype))
    return call.shaped(scores.masked_fill(candidates < 0, -torch.inf))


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
    with checking_shard("bce_loss", call, entities, bias, among, sparse_grad, True) as (_, subset):
        check_loss(call, answers, subset, weights, exclude)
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
    with checking_shard("cross_entropy", call, entities, bias, among, sparse_grad, True) as (_, subset):
        check_loss(call, target, subset, weights, exclude, ignore_index)
    if call.dtype == torch.float64:
        losses = softmax_losses(call, lambda peaks: peers.gather(peaks).amax(0), peers.sum)
        return taking_sparse_gradients(call.shaped(reduced(losses, call)))
    inputs = CROSS_ENTROPY.inputs_of(call)
    call.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs]
    losses = _Softmax.apply(replace(call, weights=None, reduction="none"), peers, *inputs)
    return call.shaped(reduced(losses, call).float())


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


@torch.no_grad()
def rank(
    queries: Tensor,
    entities: ShardedEntities,
    target: Tensor,
    *,
    exclude: Answers | None = None,
    ties: Ties = "realistic",
    metric: Metric | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> Tensor:
    """`kgscore.rank` on the whole table. Every process gets all the ranks: float64 [B], or [2, B]."""
    call, peers = RankingCall(queries, local_rows(entities), metric or "dot", ties=ties), entities.peers
    with checking_shard("rank", call, entities, bias, among) as (_, subset):
        call.target = checked_targets(call, target, subset)
        check_range("target", call.target, call.total_entities)
        if exclude is not None:
            call.starts, call.ends, call.ids = ids_of_answers(call, "exclude", exclude, subset)
        check_choice("ties", ties, TIES)
    # Only the shard that holds a target gives it a score.
    if call.dtype != torch.float64:
        kernels = KERNELS[backend_for(call.backend, queries)]
        kernels.target_scores(call, scores := queries.new_zeros(len(call.queries), dtype=torch.float32))
        scores, counts = peers.sum(scores), call.target.new_empty((3, len(call.queries)))
        kernels.rank(call, scores, counts)
    else:
        scores = peers.sum(target_scores(call))
        counts = candidate_counts(call, scores)
    return call.shaped(rank_from_counts(peers.sum(counts), scores, ties), axis=-1)


@torch.no_grad()
def topk(
    queries: Tensor,
    entities: ShardedEntities,
    k: int,
    *,
    exclude: Answers | None = None,
    metric: Metric | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`kgscore.topk` on the whole table. Every process gets the best scores [B, k] and their global ids."""
    call = RankingCall(queries, local_rows(entities), metric or "dot")
    with checking_shard("topk", call, entities, bias, among) as (_, subset):
        if exclude is not None:
            call.starts, call.ends, call.ids = ids_of_answers(call, "exclude", exclude, subset)
        check_count("k", k)
        call.k = int(k)
    # The shards' lists stand in rank order, so a tie still goes to the lower id.
    scores, ids = (entities.peers.gather(part).transpose(0, 1).flatten(1) for part in TOPK(call))
    scores, ids = best_first(scores, ids, k)
    return call.shaped(scores), call.shaped(ids if subset is None else subset.table_ids(ids))
