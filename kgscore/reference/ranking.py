"""`rank` and `topk`, on scores that depend only on a pair's two rows and its bias."""

from operator import add

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..answers import Answers
from ..arguments import METRICS, TIES, Bias, IdSets, Operands, Slice, rank_from_counts
from ..prepared import Prepared, table_and_metric
from ..runtime.checks import check_choice, check_count
from ..runtime.registration import custom_op
from .tiles import Tile, checked, merge_tiles


def _zeros(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    return queries.new_zeros(torch.broadcast_shapes(queries.shape[:-1], entities.shape[:-1]))


@custom_op("chained_scores", fake=_zeros)
def _chained_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The metric along the last axis, one rounded operation at a time in ascending k.

    `mm` and `sum` choose their order by shape, so identical rows would not always tie. This is an op so that a
    compiler does not reorder it either.
    """
    total, record = _zeros(queries, entities, metric), METRICS[metric]
    # Stored column by column, so that each step reads contiguous memory.
    queries, entities = (tensor.movedim(-1, 0).contiguous().movedim(0, -1) for tensor in (queries, entities))
    for k in range(0, queries.shape[-1], record.reals):
        total += record.terms(queries[..., k : k + record.reals], entities[..., k : k + record.reals])[..., 0]
    return record.finish(total)


def _scores(queries: Tensor, entities: Tensor, bias: Tensor | None, metric: str) -> Tensor:
    return _chained_scores(queries, entities, metric) + (0.0 if bias is None else bias)


def target_scores(operands: Slice, target: Tensor) -> Tensor:
    """Each query's score against its target, or 0 if that lies outside the slice. Those of a table's shards add up."""
    ids = checked("target", IdSets(ids=target), operands).ids
    assert ids is not None
    queries, count = operands.queries.detach().to(operands.precision), operands.entities.shape[0]
    if count == 0:
        return queries.new_zeros(queries.shape[0])
    rows = (ids - operands.first_id).clamp(0, count - 1)
    entities, bias = operands.entities.detach()[rows], None if operands.bias is None else operands.bias.detach()[rows]
    scores = _scores(queries, entities.to(operands.precision), bias, operands.metric)
    return torch.where(rows + operands.first_id == ids, scores, 0)


def count_rivals(operands: Slice, excluded: IdSets, target: Tensor, own_scores: Tensor) -> Tensor:
    """What `rank_from_counts` takes. The counts on the shards of a table add up."""
    excluded = checked("exclude", excluded, operands)

    def formula(tile: Tile) -> Tensor:
        scores = _scores(tile.queries[:, None], tile.entities, tile.bias, tile.metric)
        own = tile.rows_of(own_scores)[:, None]
        rivals = ~tile.mask(excluded) & (tile.ids() != tile.rows_of(target)[:, None])
        return torch.stack([(kind & rivals).sum(1) for kind in (scores > own, scores == own, scores.isnan())])

    return torch.cat(merge_tiles(operands, formula, add), 1)


def ranks(operands: Slice, excluded: IdSets, target: Tensor, ties: str) -> Tensor:
    own_scores = target_scores(operands, target)
    return rank_from_counts(count_rivals(operands, excluded, target, own_scores), own_scores, ties)


def best_first(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k of each row by score, with empty slots (id -1) last. Ties keep their order."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    order = order.gather(1, (ids.gather(1, order) < 0).to(torch.uint8).argsort(dim=1, stable=True))[:, :k]
    return scores.gather(1, order), ids.gather(1, order)


def best_entities(operands: Slice, excluded: IdSets, k: int) -> tuple[Tensor, Tensor]:
    excluded = checked("exclude", excluded, operands)

    def formula(tile: Tile) -> tuple[Tensor, Tensor]:
        scores = _scores(tile.queries[:, None], tile.entities, tile.bias, tile.metric)
        hidden = tile.mask(excluded) if tile.bias is None else tile.mask(excluded) | (tile.bias == -torch.inf)
        return best_first(scores.masked_fill(hidden, -torch.inf), torch.where(hidden, -1, tile.ids()), k)

    def merge(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return best_first(torch.cat([a[0], b[0]], 1), torch.cat([a[1], b[1]], 1), k)

    chunks = merge_tiles(operands, formula, merge)
    scores, ids = torch.cat([chunk[0] for chunk in chunks]), torch.cat([chunk[1] for chunk in chunks])
    padding = (0, k - ids.shape[1])
    return pad(scores, padding, value=-torch.inf), pad(ids, padding, value=-1)


def rank(
    queries: Tensor,
    entities: Tensor | Prepared,
    target: Tensor,
    *,
    exclude: Answers | None = None,
    ties: str = "realistic",
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> Tensor:
    operands = Operands(queries, *table_and_metric(entities, metric), bias, among)
    check_choice("ties", ties, TIES)
    return ranks(operands.slice, operands.exclusions(exclude), operands.target("target", target), ties)


def topk(
    queries: Tensor,
    entities: Tensor | Prepared,
    k: int,
    *,
    exclude: Answers | None = None,
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    operands = Operands(queries, *table_and_metric(entities, metric), bias, among)
    check_count("k", k)
    scores, ids = best_entities(operands.slice, operands.exclusions(exclude), k)
    return scores, operands.global_ids(ids)
