"""`rank` and `topk` in plain torch, and helpers that the backends share. Identical rows always tie."""

from collections.abc import Callable
from operator import add

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..arguments import METRICS, RankingCall
from ..runtime.checks import ids_in_range
from ..runtime.registration import custom_op
from .scoring import with_bias
from .tiles import merge_tiles, tile_mask, with_checked_ids

# The share of the candidates that tie with the target which count against it.
TIE_SHARES = {"optimistic": 0.0, "realistic": 0.5, "pessimistic": 1.0}
TIES = (*TIE_SHARES, "bounds")
PairScores = Callable[[Tensor, Tensor, str], Tensor]  # from the queries, the entities and the metric


def _zeros(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    return queries.new_zeros(torch.broadcast_shapes(queries.shape[:-1], entities.shape[:-1]))


@custom_op("ordered_scores", fake=_zeros)
def _ordered_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The metric along the last axis, one rounded operation at a time from the first column on.

    `mm` and `sum` choose their order by shape, so identical rows would not always tie. This is an op so that a
    compiler does not reorder it either.
    """
    total, record = _zeros(queries, entities, metric), METRICS[metric]
    # Stored column by column, so that each step reads contiguous memory.
    queries, entities = (tensor.movedim(-1, 0).contiguous().movedim(0, -1) for tensor in (queries, entities))
    for k in range(0, queries.shape[-1], record.reals):
        total += record.terms(queries[..., k : k + record.reals], entities[..., k : k + record.reals])[..., 0]
    return record.finish(total)


def target_scores(call: RankingCall, scores_of: PairScores = _ordered_scores) -> Tensor:
    """Each query's score against its target, or 0 if the target is in another shard, so that shards can be summed."""
    assert call.target is not None
    ids = ids_in_range("target", call.target, call.total_entities)
    queries, count = call.queries.detach().to(call.precision), call.entities.shape[0]
    if count == 0:
        return queries.new_zeros(queries.shape[0])
    rows = (ids - call.first_id).clamp(0, count - 1)
    entities, bias = call.entities.detach()[rows], None if call.bias is None else call.bias.detach()[rows]
    scores = with_bias(scores_of(queries, entities.to(call.precision), call.metric), bias)
    return torch.where(rows + call.first_id == ids, scores, 0)


def count_candidates(scores: Tensor, of_targets: Tensor, is_counted: Tensor) -> Tensor:
    """[3, B]: how many of each query's counted `scores` [B, K] are above its target's, equal to it, and NaN."""
    tests = scores > of_targets[:, None], scores == of_targets[:, None], scores.isnan()
    return torch.stack([(test & is_counted).sum(1) for test in tests])


def candidate_counts(call: RankingCall, of_targets: Tensor) -> Tensor:
    """`count_candidates` over the slice. The counts on the shards of a table add up."""
    call, target = with_checked_ids(call, "exclude"), call.target
    assert target is not None

    def formula(tile: RankingCall) -> Tensor:
        scores = with_bias(_ordered_scores(tile.queries[:, None], tile.entities, tile.metric), tile.bias)
        ids = tile.first_id + torch.arange(scores.shape[1], device=scores.device)
        return count_candidates(scores, of_targets, ~tile_mask(tile) & (ids != target[:, None]))

    return merge_tiles(call, formula, add)


def rank_from_counts(counts: Tensor, of_targets: Tensor, ties: str) -> Tensor:
    """The ranks, from the result of `count_candidates` and the targets' scores."""
    above, equal, unordered = (counts.cpu() if counts.is_mps else counts).double()  # that device has no float64
    ranks = torch.stack([above, above + equal]) if ties == "bounds" else above.add(equal, alpha=TIE_SHARES[ties])
    return ranks.add_(1).masked_fill(unordered.logical_or(of_targets.isnan().to(ranks.device)), torch.nan)


def ranks(call: RankingCall) -> Tensor:
    of_targets = target_scores(call)
    return rank_from_counts(candidate_counts(call, of_targets), of_targets, call.ties)


def best_first(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k of each row by score, with empty slots (id -1) last. Ties keep their order."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    order = order.gather(1, (ids.gather(1, order) < 0).to(torch.uint8).argsort(dim=1, stable=True))[:, :k]
    return scores.gather(1, order), ids.gather(1, order)


def best_entities(call: RankingCall, scores_of: PairScores = _ordered_scores) -> tuple[Tensor, Tensor]:
    """Top-k by the metric that `scores_of` computes. An entity that is excluded or masked leaves an empty slot."""
    call, k = with_checked_ids(call, "exclude"), call.k

    def formula(tile: RankingCall) -> tuple[Tensor, Tensor]:
        scores = with_bias(scores_of(tile.queries[:, None], tile.entities, tile.metric), tile.bias)
        hidden = tile_mask(tile) if tile.bias is None else tile_mask(tile) | (tile.bias == -torch.inf)
        ids = tile.first_id + torch.arange(scores.shape[1], device=scores.device)
        return best_first(scores.masked_fill(hidden, -torch.inf), torch.where(hidden, -1, ids), k)

    def merge(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return best_first(torch.cat([a[0], b[0]], 1), torch.cat([a[1], b[1]], 1), k)

    scores, ids = merge_tiles(call, formula, merge)
    return pad(scores, (0, k - ids.shape[1]), value=-torch.inf), pad(ids, (0, k - ids.shape[1]), value=-1)
