"""`rank` and `topk` on a sharded table. Counts of rivals add up over the shards, and their best k merge."""

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import TIES, Bias, IdSets, rank_from_counts
from ..kernels import kernels_of
from ..ops.topk import best_of_slice
from ..reference.ranking import best_first, count_rivals, target_scores
from ..runtime.backends import has_kernels
from ..runtime.checks import check_choice, check_count
from .table import ShardedEntities, shard_call


@torch.no_grad()
def rank(
    queries: Tensor,
    entities: ShardedEntities,
    target: Tensor,
    *,
    exclude: Answers | None = None,
    ties: str = "realistic",
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> Tensor:
    """`kgscore.rank` on the whole table."""
    with shard_call("rank", queries, entities, metric, bias, among) as call:
        operands = call.operands
        target = operands.target("target", target)
        call.checked("target", IdSets(ids=target))
        excluded = call.checked("exclude", operands.exclusions(exclude))
        check_choice("ties", ties, TIES)
        call.same(ties=ties)
    # Only the shard that holds a target gives it a score.
    peers, shard = entities.peers, operands.slice
    if has_kernels((shard.queries, shard.entities, shard.bias)):
        kernels, scores = kernels_of(queries), queries.new_zeros(len(queries), dtype=torch.float32)
        kernels.target_scores(shard, target, scores)
        scores, counts = peers.sum(scores), target.new_empty((3, len(queries)))
        kernels.rank(shard, excluded, target, scores, counts, None)
    else:
        scores = peers.sum(target_scores(shard, target))
        counts = count_rivals(shard, excluded, target, scores)
    return rank_from_counts(peers.sum(counts), scores, ties)


@torch.no_grad()
def topk(
    queries: Tensor,
    entities: ShardedEntities,
    k: int,
    *,
    exclude: Answers | None = None,
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`kgscore.topk` on the whole table."""
    with shard_call("topk", queries, entities, metric, bias, among) as call:
        operands = call.operands
        excluded = call.checked("exclude", operands.exclusions(exclude))
        check_count("k", k)
        call.same(k=int(k))
    best = best_of_slice(operands.slice, excluded, k)
    # The shards' lists stand in rank order, so a tie still goes to the lower id.
    scores, ids = (entities.peers.gather(part).transpose(0, 1).flatten(1) for part in best)
    scores, ids = best_first(scores, ids, k)
    return scores, operands.global_ids(ids)
