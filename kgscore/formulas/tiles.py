"""Cuts the B x N pairs into tiles, for formulas that are written for one tile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..answers import answer_mask, checked_ends
from ..arguments import METRICS, Slice
from ..arguments.calls import SameWithIds, SliceWithIds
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

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.queries.shape[0])

    def mask(self, call: SliceWithIds) -> Tensor:
        return id_mask(call, self.rows, self.first_id, self.entities.shape[0])


def id_mask(call: SliceWithIds, rows: slice, first_id: int, count: int) -> Tensor:
    """For these queries, which of the `count` entities from `first_id` on are in their id sets. The call must come from
    `with_checked_ids`."""
    if call.ids is None:
        return call.queries.new_zeros((call.queries[rows].shape[0], count), dtype=torch.bool)
    if call.starts is None or call.ends is None:
        return call.ids[rows, None] == first_id + torch.arange(count, device=call.ids.device)
    return answer_mask(call.starts[rows], call.ends[rows], call.ids, first_id, count)


def with_checked_ids(call: SameWithIds, name: str) -> SameWithIds:
    """The same call. Using the result keeps the check in a compiled graph."""
    if call.ids is None:
        return call
    if call.starts is None:
        return replace(call, ids=ids_in_range(name, call.ids, call.total_entities))
    return replace(call, ends=checked_ends(name, call.starts, call.ends, call.ids, call.total_entities))


def _inputs(call: Slice) -> list[Tensor]:
    return [tensor for tensor in (call.queries, call.entities, call.bias) if tensor is not None]


def _grid(call: Slice, formula: Callable[[Tile], Any], floats_per_pair: int) -> list[list[Piece]]:
    """The tiles of each chunk of queries. A tile's region is its rows and columns."""
    floats = floats_per_piece(call.precision, call.queries.device)
    pairs = max(floats // max(floats_per_pair, 1), 1)
    most_columns = min(
        pairs // max(min(call.queries.shape[0], int(pairs**0.5)), 1), floats // max(call.entities.shape[1], 1)
    )
    columns = max(min(most_columns, call.entities.shape[0]), 1)

    def run(first_row: int, first_id: int, queries: Tensor, table: Tensor, bias: Tensor | None = None) -> Any:
        first_id += call.first_id
        if bias is not None:  # a masked row could overflow, and inf - inf or 0 * inf would then give NaN
            table = table.masked_fill((bias == -torch.inf)[:, None], 0)
        return formula(Tile(queries, table, bias, call.metric, first_row, first_id))

    def piece(rows: slice, ids: slice) -> Piece:
        return Piece(partial(run, rows.start, ids.start), (rows, ids, ids)[: len(_inputs(call))], (rows, ids))

    return [
        [piece(rows, ids) for ids in spans(call.entities.shape[0], columns)]
        for rows in spans(call.queries.shape[0], pairs // columns)
    ]


def floats_per_pair(call: Slice) -> int:
    """The size of `tile_scores`' temporaries, which takes a distance by broadcasting."""
    return 1 if METRICS[call.metric].is_product else call.entities.shape[1]


def join_tiles(call: Slice, formula: Callable[[Tile], Tensor], dtype: torch.dtype) -> Tensor:
    """The formula's [rows, entities] side by side, as [B, N]."""
    pieces = [piece for row in _grid(call, formula, floats_per_pair(call)) for piece in row]
    shape = (call.queries.shape[0], call.entities.shape[0])
    return piecewise(pieces, _inputs(call), call.precision, shape, dtype)


def sum_tiles(call: Slice, formula: Callable[[Tile], Tensor], count: int) -> Tensor:
    """The formula's [rows, count] added up over the entities, as [B, count]."""
    grid = _grid(call, formula, floats_per_pair(call))
    pieces = [Piece(piece.formula, piece.rows, piece.region[:1]) for row in grid for piece in row]
    shape = (call.queries.shape[0], count)
    return piecewise(pieces, _inputs(call), call.precision, shape, call.precision)


def merge_tiles(
    call: Slice, formula: Callable[[Tile], Any], merge: Callable[[Any, Any], Any], floats_per_pair: int = 1
) -> list[Any]:
    """For each chunk of queries, the formula's results merged in the order of the entities. No gradient flows."""
    inputs = [tensor.detach() for tensor in _inputs(call)]  # `no_grad` would leave forward mode on
    with without_autocast(call.queries.device):
        return [
            reduce(merge, (piece.formula(*arguments_of(piece, inputs, call.precision)) for piece in row))
            for row in _grid(call, formula, floats_per_pair)
        ]
