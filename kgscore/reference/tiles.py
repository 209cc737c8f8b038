"""Cuts the B x N pairs into tiles, for formulas that are written for one tile."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..answers import answer_mask, checked_ends
from ..arguments import METRICS, IdSets, Slice
from ..runtime.checks import ids_in_range
from ..runtime.modes import without_autocast
from .piecewise import Piece, arguments_of, floats_per_piece, piecewise, spans


class Tile(NamedTuple):
    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    metric: str
    first_row: int
    first_id: int

    def rows_of(self, per_query: Tensor) -> Tensor:
        return per_query[self.first_row : self.first_row + self.queries.shape[0]]

    def ids(self) -> Tensor:
        return self.first_id + torch.arange(self.entities.shape[0], device=self.entities.device)

    def mask(self, sets: IdSets) -> Tensor:
        """Which of the tile's pairs are in the sets, which must have been `checked`."""
        if sets.ids is None:
            return self.queries.new_zeros((self.queries.shape[0], self.entities.shape[0]), dtype=torch.bool)
        if sets.starts is None or sets.ends is None:
            return self.rows_of(sets.ids)[:, None] == self.ids()
        bounds = self.rows_of(sets.starts), self.rows_of(sets.ends)
        return answer_mask(*bounds, sets.ids, self.first_id, self.entities.shape[0])


def checked(name: str, sets: IdSets, operands: Slice) -> IdSets:
    """The same sets. Using the result keeps the check in a compiled graph."""
    if sets.ids is None:
        return sets
    if sets.starts is None or sets.ends is None:
        return IdSets(ids=ids_in_range(name, sets.ids, operands.total_entities))
    return IdSets(sets.starts, checked_ends(name, *sets, operands.total_entities), sets.ids)


def _inputs(operands: Slice) -> list[Tensor]:
    return [tensor for tensor in (operands.queries, operands.entities, operands.bias) if tensor is not None]


def _grid(operands: Slice, formula: Callable[[Tile], Any], floats_per_pair: int) -> list[list[Piece]]:
    """The tiles of each chunk of queries. A tile's region is its rows and columns."""
    floats = floats_per_piece(operands.precision)
    pairs = max(floats // max(floats_per_pair, 1), 1)
    most_columns = min(
        pairs // max(min(operands.queries.shape[0], int(pairs**0.5)), 1), floats // max(operands.entities.shape[1], 1)
    )
    columns = max(min(most_columns, operands.entities.shape[0]), 1)

    def run(first_row: int, first_id: int, queries: Tensor, table: Tensor, bias: Tensor | None = None) -> Any:
        first_id += operands.first_id
        return formula(Tile(queries, table, bias, operands.metric, first_row, first_id))

    def piece(rows: slice, ids: slice) -> Piece:
        return Piece(partial(run, rows.start, ids.start), (rows, ids, ids)[: len(_inputs(operands))], (rows, ids))

    return [
        [piece(rows, ids) for ids in spans(operands.entities.shape[0], columns)]
        for rows in spans(operands.queries.shape[0], pairs // columns)
    ]


def floats_per_pair(operands: Slice) -> int:
    """Of the differentiable metrics: a distance is taken by broadcasting."""
    return 1 if METRICS[operands.metric].is_product else operands.entities.shape[1]


def join_tiles(operands: Slice, formula: Callable[[Tile], Tensor], dtype: torch.dtype) -> Tensor:
    """The formula's [rows, entities] side by side, as [B, N]."""
    pieces = [piece for row in _grid(operands, formula, floats_per_pair(operands)) for piece in row]
    shape = (operands.queries.shape[0], operands.entities.shape[0])
    return piecewise(pieces, _inputs(operands), operands.precision, shape, dtype)


def sum_tiles(operands: Slice, formula: Callable[[Tile], Tensor], count: int) -> Tensor:
    """The formula's [rows, count] added up over the entities, as [B, count]."""
    grid = _grid(operands, formula, floats_per_pair(operands))
    pieces = [Piece(piece.formula, piece.rows, piece.region[:1]) for row in grid for piece in row]
    shape = (operands.queries.shape[0], count)
    return piecewise(pieces, _inputs(operands), operands.precision, shape, operands.precision)


def merge_tiles(
    operands: Slice, formula: Callable[[Tile], Any], merge: Callable[[Any, Any], Any], floats_per_pair: int = 1
) -> list[Any]:
    """For each chunk of queries, the formula's results merged in the order of the entities. No gradient flows."""
    inputs = [tensor.detach() for tensor in _inputs(operands)]  # `no_grad` would leave forward mode on
    with without_autocast(operands.queries.device):
        return [
            reduce(merge, (piece.formula(*arguments_of(piece, inputs, operands.precision)) for piece in row))
            for row in _grid(operands, formula, floats_per_pair)
        ]
