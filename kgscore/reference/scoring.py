"""The metrics, `score` and `score_candidates`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from ..arguments import ACTIVATIONS, METRICS, Bias, Operands, Slice
from ..arguments.operands import candidate_operands
from ..runtime.checks import check_choice
from .piecewise import WHOLE, Piece, gathering_spans, piecewise, taking_sparse_gradients
from .tiles import Tile, join_tiles


def pair_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The metric along the last axis; the others broadcast. A pair at distance 0 has gradient 0."""
    return METRICS[metric].finish(METRICS[metric].terms(queries, entities).sum(-1))


def tile_scores(tile: Tile) -> Tensor:
    if METRICS[tile.metric].is_product:
        scores = tile.queries @ tile.entities.T
    else:
        scores = pair_scores(tile.queries[:, None], tile.entities, tile.metric)
    return scores if tile.bias is None else scores + tile.bias


def all_scores(operands: Slice, activation: str | None, dtype: torch.dtype) -> Tensor:
    def formula(tile: Tile) -> Tensor:
        return getattr(torch, activation)(tile_scores(tile)) if activation else tile_scores(tile)

    return taking_sparse_gradients(join_tiles(operands, formula, dtype))


def candidate_scores(operands: Slice, candidates: Tensor) -> Tensor:
    """In the operands' precision."""
    queries, table, bias, precision = operands.queries, operands.entities, operands.bias, operands.precision
    if table.shape[0] == 0:  # every slot is then empty, but still needs a row to stand in for it
        table, bias = pad(table, (0, 0, 0, 1)), None if bias is None else pad(bias, (0, 1))

    def formula(ids: Tensor, chunk: Tensor, table: Tensor) -> Tensor:
        # The rows of empty slots are blanked, so that a NaN in the row that stands in for them stays out.
        rows = embedding(ids.clamp(min=0), table).masked_fill(ids[..., None] < 0, 0)
        return pair_scores(chunk[:, None], rows, operands.metric)

    chunks = gathering_spans(queries.shape[0], candidates.shape[1] * table.shape[1], table, precision)
    pieces = [Piece(partial(formula, candidates[rows]), (rows, WHOLE), (rows,)) for rows in chunks]
    scores = piecewise(pieces, [queries, table.to(precision)], precision, candidates.shape, precision)
    if bias is not None:
        scores = scores + embedding(candidates.clamp(min=0), bias[:, None])[..., 0]
    return taking_sparse_gradients(scores.masked_fill(candidates < 0, -torch.inf))


def score(
    queries: Tensor,
    entities: Tensor,
    *,
    activation: str | None = None,
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    operands = Operands(queries, entities, metric, bias, among, keep_order=True, sparse_grad=sparse_grad)
    operands = operands.following_autocast()
    check_choice("activation", activation, ACTIVATIONS)
    return all_scores(operands.slice, activation, operands.dtype)


def score_candidates(
    queries: Tensor,
    entities: Tensor,
    candidates: Tensor,
    *,
    metric: str = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    operands, candidates = candidate_operands(queries, entities, candidates, metric, bias, sparse_grad)
    return candidate_scores(operands.slice, candidates).to(operands.dtype)
