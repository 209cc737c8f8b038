"""Runs a formula on one tile of the B x N pairs at a time. A tile is itself a call: all the queries against a slice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..answers import answer_mask, checked_ends
from ..arguments import METRICS, Slice
from ..arguments.calls import SliceWithIds
from ..runtime.checks import ids_in_range
from ..runtime.modes import without_autocast
from .piecewise import WHOLE, Piece, arguments_of, floats_per_piece, piecewise, spans

S = TypeVar("S", bound=Slice)
C = TypeVar("C", bound=SliceWithIds)


def id_mask(call: SliceWithIds, rows: slice, first_id: int, count: int) -> Tensor:
    """For these queries, which of the `count` entities from `first_id` on are in their id sets. The call must come from
    `with_checked_ids`."""
    if call.ids is None:
        return call.queries.new_zeros((call.queries[rows].shape[0], count), dtype=torch.bool)
    if call.starts is None or call.ends is None:
        return call.ids[rows, None] == first_id + torch.arange(count, device=call.ids.device)
    return answer_mask(call.starts[rows], call.ends[rows], call.ids, first_id, count)


def tile_mask(tile: SliceWithIds) -> Tensor:
    return id_mask(tile, WHOLE, tile.first_id, tile.entities.shape[0])


def with_checked_ids(call: C, name: str) -> C:
    """The same call. Using the result keeps the check in a compiled graph."""
    if call.ids is None:
        return call
    if call.starts is None or call.ends is None:
        return replace(call, ids=ids_in_range(name, call.ids, call.total_entities))
    return replace(call, ends=checked_ends(name, call.starts, call.ends, call.ids, call.total_entities))


def floats_per_pair(call: Slice) -> int:
    """The size of `tile_scores`' temporaries, which takes a distance by broadcasting."""
    return 1 if METRICS[call.metric].is_product else call.entities.shape[1]


def _tiles(call: S, formula: Callable[[S], Any], pair_floats: int, sums: bool) -> tuple[list[Piece], list[Tensor]]:
    """The pieces and their inputs. A piece's region is its entities, unless it `sums` over them."""

    def run(first: int, queries: Tensor, table: Tensor, bias: Tensor | None = None) -> Any:
        if bias is not None:  # a masked row could overflow, and inf - inf or 0 * inf would then give NaN
            table = table.masked_fill((bias == -torch.inf)[:, None], 0)
        first_id, total = call.first_id + first, call.total_entities
        return formula(replace(call, queries=queries, entities=table, bias=bias, first_id=first_id, whole_table=total))

    inputs = [tensor for tensor in (call.queries, call.entities, call.bias) if tensor is not None]
    floats_per_entity = max(call.queries.shape[0] * pair_floats, call.entities.shape[1], 1)
    size = max(floats_per_piece(call.precision, call.queries.device) // floats_per_entity, 1)
    slices = spans(call.entities.shape[0], size)
    return [Piece(partial(run, s.start), (WHOLE, s, s)[: len(inputs)], WHOLE if sums else s) for s in slices], inputs


def join_tiles(call: S, formula: Callable[[S], Tensor]) -> Tensor:
    """The formula's [B, entities] side by side, as [B, N]."""
    pieces, inputs = _tiles(call, lambda tile: formula(tile).t(), floats_per_pair(call), sums=False)
    return piecewise(pieces, inputs, call.precision, (call.entities.shape[0], call.queries.shape[0])).t().contiguous()


def sum_tiles(call: S, formula: Callable[[S], Tensor], *trailing: int) -> Tensor:
    """The formula's [B, *trailing], added up over the tiles."""
    pieces, inputs = _tiles(call, formula, floats_per_pair(call), sums=True)
    return piecewise(pieces, inputs, call.precision, (call.queries.shape[0], *trailing))


def merge_tiles(call: S, formula: Callable[[S], Any], merge: Callable[[Any, Any], Any], pair_floats: int = 1) -> Any:
    """The formula's results, merged in the order of the entities. No gradient flows."""
    pieces, inputs = _tiles(call, formula, pair_floats, sums=True)
    inputs = [tensor.detach() for tensor in inputs]  # `no_grad` would leave forward mode on
    with without_autocast(call.queries.device):
        return reduce(merge, (piece.formula(*arguments_of(piece, inputs, call.precision)) for piece in pieces))
