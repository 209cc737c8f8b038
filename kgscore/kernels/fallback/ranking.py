"""`rank` and `topk`, with exact ties at the speed of a matrix product.

A pair's true score is that of `ordered_scores`. A tile's fast scores lie within a known bound of those, which decides
nearly every comparison. The remaining pairs are scored again.
"""

import torch
from torch import Tensor

from ...arguments import RankingCall
from ...formulas import ranking
from ...formulas.piecewise import floats_per_piece
from ...formulas.scoring import with_bias
from ...formulas.tiles import id_mask, with_checked_ids
from ..buffers import product_error
from .tiles import PAIR_BYTES, Chunk, Tile, Tiles, ordered_scores

# Top-k rescores this number of entities beyond the k best, or half of k if that is more.
_LEAST_SPARE = 5


def prepare(entities: Tensor, metric: str) -> None:
    """The fallback has no codes."""


def _pieces(items: Tensor, floats_each: int) -> tuple[Tensor, ...]:
    return items.split(max(floats_per_piece(torch.float32, items.device) // max(floats_each, 1), 1))


def _all_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The true scores, less the bias, of queries [B, 1, d] against all the entities."""
    return torch.cat([ordered_scores(queries, piece, metric) for piece in _pieces(entities, queries.numel())], 1)


def _pair_scores(call: RankingCall, rows: Tensor, columns: Tensor) -> Tensor:
    """The true scores of the queries `rows` against the entities `columns`, which are lists of one length."""
    queries, entities, width = call.queries, call.entities, call.queries.shape[1]
    parts = [
        ordered_scores(queries.index_select(0, i).float(), entities.index_select(0, j).float(), call.metric)
        for i, j in zip(_pieces(rows, width), _pieces(columns, width), strict=True)
    ]
    return with_bias(torch.cat(parts), None if call.bias is None else call.bias[columns])


def _error_bound(tile: Tile) -> Tensor:
    """[rows, 1]: how far a fast score of the tile can be from the true one. It is infinite or NaN if either may be."""

    def size(magnitudes: Tensor) -> Tensor:
        # The lower limit covers what underflows. Beyond the upper one, a sum of products or squares could overflow.
        return magnitudes.clamp(min=1e-10).masked_fill_(magnitudes > 1e18, torch.inf)

    width, chunk = tile.queries.shape[1], tile.chunk
    query, entity = size(torch.linalg.vector_norm(tile.queries, dim=1, keepdim=True)), size(chunk.norms.max())
    # Either sum of `width` terms errs by at most 2^-24 of their magnitudes for each term.
    rounding = (width + 8) * 2**-23
    if tile.metric.is_product:
        bound = query * (entity * (rounding + product_error(query.device)))
    elif tile.metric.expands:  # |q| + |e| is under 8 times the distance of a pair that is not near
        bound = (query + entity) * (8 * (rounding + product_error(query.device)))
    else:
        bound = (query + entity) * (width**0.5 * rounding)
    if chunk.bias is not None:
        bound += 2**-22 * size(chunk.bias.nan_to_num(torch.nan, torch.inf, 0).abs().max())
    return bound


def target_scores(call: RankingCall, scores: Tensor) -> None:
    scores.copy_(ranking.target_scores(call, ordered_scores))


def rank(call: RankingCall, scores: Tensor, counts: Tensor) -> None:
    call, target, tiles = with_checked_ids(call, "exclude"), call.target, Tiles(call, PAIR_BYTES // 2)
    assert target is not None
    counts.zero_()
    for chunk in tiles.chunks() if len(call.entities) else ():
        for batch in tiles.batches:
            tile = tiles.tile(batch, chunk)
            leads, bound = tile.scores().sub_(scores[batch, None]), _error_bound(tile)
            is_settled = leads.abs() > bound
            if call.ids is not None:
                is_excluded = id_mask(call, batch, chunk.first_id, leads.shape[1])
                is_settled |= is_excluded
                leads.masked_fill_(is_excluded, -torch.inf)
            counts[0, batch] += leads.gt_(bound).sum(1).long()
            # The target's own pair is never settled, since its lead is 0 to within the bound.
            for rows, columns in tile.pairs(is_settled.logical_not_().view(-1).nonzero()[:, 0]):
                rows, columns = rows + batch.start, columns + chunk.span.start
                is_counted = columns + call.first_id != target[rows]
                true_scores = _pair_scores(call, rows, columns)[:, None]
                counts.index_add_(1, rows, ranking.count_candidates(true_scores, scores[rows], is_counted[:, None]))


def topk(call: RankingCall, scores: Tensor, ids: Tensor) -> None:
    call, k = with_checked_ids(call, "exclude"), call.k
    tiles = Tiles(call, PAIR_BYTES // 4)
    listed = k + max(k // 2, _LEAST_SPARE) * (8 if product_error(scores.device) else 1)
    for batch in tiles.batches if k else ():
        rows = torch.arange(len(scores), device=scores.device)[batch]
        if 8 * listed <= min(tiles.columns, len(call.entities)):
            rows = _from_shortlists(call, tiles, batch, rows, listed, scores, ids)
        if len(rows):
            scores[rows], ids[rows] = ranking.best_entities(call.for_queries(rows), _all_scores)


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An unsorted `topk`. On the CPU that reads a score at a time, and `amax` a vector. So a long row is dealt into
    groups, and only the groups with the largest maxima are searched, with the columns that are left over."""
    columns = scores.shape[1]
    if not scores.is_cpu or (size := int((columns / count) ** 0.5) // 2) < 8:
        return scores.topk(count, sorted=False)
    dealt = columns - columns % size
    groups = scores[:, :dealt].unflatten(1, (size, -1)).amax(1).topk(count, sorted=False).indices
    places = (groups[:, :, None] + torch.arange(0, dealt, dealt // size)).flatten(1)
    places = torch.cat([places, torch.arange(dealt, columns).expand(len(scores), -1)], 1)
    found, order = scores.gather(1, places).topk(count, sorted=False)
    return found, places.gather(1, order)


def _from_shortlists(
    call: RankingCall, tiles: Tiles, batch: slice, rows: Tensor, listed: int, scores: Tensor, ids: Tensor
) -> Tensor:
    """Fills the batch's results from each query's `listed` best fast scores. Returns the queries for which an entity
    outside that shortlist might belong in the result, because of ties or scores that are not finite."""

    def shortlist(chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        tile = tiles.tile(batch, chunk)
        fast = tile.scores()
        if call.ids is not None:
            fast.masked_fill_(id_mask(call, batch, chunk.first_id, fast.shape[1]), -torch.inf)
        found, places = _largest(fast, min(listed, fast.shape[1]))
        return found, places + chunk.span.start, _error_bound(tile)[:, 0]

    shortlists = map(shortlist, tiles.chunks())
    best, columns, bound = next(shortlists)
    for more, more_columns, more_bound in shortlists:
        best, order = torch.cat([best, more], 1).topk(listed, sorted=False)
        columns, bound = torch.cat([columns, more_columns], 1).gather(1, order), torch.maximum(bound, more_bound)
    columns, order = columns.sort()  # so that a tie goes to the lower id
    true_scores = _pair_scores(call, rows.repeat_interleave(listed), columns.view(-1)).view_as(columns)
    # A complete list has k entities that are neither excluded nor masked, so those that are can simply sort last.
    true_scores.masked_fill_(best.gather(1, order) == -torch.inf, -torch.inf)
    true_scores, order = true_scores.sort(descending=True, stable=True)
    scores[batch], ids[batch] = true_scores[:, : call.k], columns.gather(1, order[:, : call.k]) + call.first_id
    return rows[~(best.amin(1) + bound < true_scores[:, call.k - 1])]
