"""`rank` and `topk` on a sharded table. Counts of candidates add up over the shards, and their best k merge."""

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import RankingCall, checked_targets, ids_of_answers
from ..formulas.ranking import TIES, best_first, candidate_counts, rank_from_counts, target_scores
from ..kernels import KERNELS
from ..ops.ranking import TOPK
from ..options import Bias, Metric, Ties
from ..runtime.backends import backend_for
from ..runtime.checks import check_choice, check_count, check_range
from .table import ShardedEntities, agree_on_ids, checking_shard, local_rows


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
    call, peers = RankingCall(queries, local_rows(entities), metric or "dot"), entities.peers
    with checking_shard("rank", call, entities, bias, among) as (agreement, subset):
        call.target = checked_targets(call, target, subset)
        check_range("target", call.target, call.total_entities)
        if exclude is not None:
            call.starts, call.ends, call.ids = ids_of_answers(call, "exclude", exclude, subset)
        check_choice("ties", ties, TIES)
        agreement.same(target=call.target, ties=ties)
        agree_on_ids(agreement, call, "exclude")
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
    call = RankingCall(queries, local_rows(entities), metric or "dot", k=k)
    with checking_shard("topk", call, entities, bias, among) as (agreement, subset):
        if exclude is not None:
            call.starts, call.ends, call.ids = ids_of_answers(call, "exclude", exclude, subset)
        agree_on_ids(agreement, call, "exclude")
        check_count("k", k)
        agreement.same(k=int(k))
    # The shards' lists stand in rank order, so a tie still goes to the lower id.
    scores, ids = (entities.peers.gather(part).transpose(0, 1).flatten(1) for part in TOPK(call))
    scores, ids = best_first(scores, ids, k)
    return call.shaped(scores), call.shaped(ids if subset is None else subset.table_ids(ids))
