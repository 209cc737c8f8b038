"""The metrics, `score` and `score_candidates`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from ..arguments import METRICS, CandidatesCall, ScoreCall, Slice
from .piecewise import WHOLE, Piece, gathering_spans, piecewise
from .tiles import join_tiles


def pair_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The metric along the last axis; the others broadcast. A pair at distance 0 has gradient 0."""
    return METRICS[metric].finish(METRICS[metric].terms(queries, entities).sum(-1))


def with_bias(values: Tensor, bias: Tensor | None) -> Tensor:
    """A masked entity scores -inf even if its value has overflowed, and passes no gradient on."""
    return values if bias is None else (values + bias).masked_fill(bias == -torch.inf, -torch.inf)


def tile_scores(tile: Slice) -> Tensor:
    if METRICS[tile.metric].is_product:
        scores = tile.queries @ tile.entities.T
    else:
        scores = pair_scores(tile.queries[:, None], tile.entities, tile.metric)
    return with_bias(scores, tile.bias)


def all_scores(call: ScoreCall) -> Tensor:
    activation = getattr(torch, call.activation) if call.activation else lambda scores: scores
    return join_tiles(call, lambda tile: activation(tile_scores(tile))).to(call.dtype)


def candidate_scores(call: CandidatesCall) -> Tensor:
    """Without the bias, and in the call's precision."""
    queries, table, candidates, precision = call.queries, call.entities, call.candidates, call.precision
    if table.shape[0] == 0:  # every slot is then empty, but still needs a row to stand in for it
        table = pad(table, (0, 0, 0, 1))

    def formula(ids: Tensor, chunk: Tensor, table: Tensor) -> Tensor:
        # The rows of empty slots are blanked, so that a NaN in the row that stands in for them stays out.
        rows = embedding(ids.clamp(min=0), table).masked_fill(ids[..., None] < 0, 0)
        return pair_scores(chunk[:, None], rows, call.metric)

    chunks = gathering_spans(queries.shape[0], candidates.shape[1] * table.shape[1], table, precision)
    pieces = [Piece(partial(formula, candidates[rows]), (rows, WHOLE), rows) for rows in chunks]
    scores = piecewise(pieces, [queries, table.to(precision)], precision, candidates.shape)
    return scores.masked_fill(candidates < 0, -torch.inf)
