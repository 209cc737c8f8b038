"""Which calls leave the plain path, and for which route. docs/cuda.md describes each.

A route is off unless `kgscore tune` has stored it for the card, or KGSCORE_TENSOR_CORES=1 turns it on.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from ...arguments import Slice
from .card import shared_bytes, tuning_file


class Route(NamedTuple):
    least_queries: int = 5  # fewer are limited by reading the table, which the plain path does once
    least_width: int = 1
    # For the fused kernels: a block's warps, and the rows in each of its steps. The first that fits the card is taken.
    tiles: tuple[tuple[int, int], ...] = ()
    chunk_bytes: int = 0  # for a loss on the plain kernels: a limit on its chunks, so that they stay in the L2 cache


ROUTES = {
    # In a narrower sum, float32 itself rounds too seldom for the split to stay within twice its error.
    "split_product": Route(least_width=64),
    "split": Route(least_width=64, tiles=((8, 32), (4, 32))),
    "fused": Route(tiles=((8, 64), (8, 32), (4, 32))),
    "screen": Route(),
}
# A variant is named by its route, and then by any size that it fixes. Only those of ROUTES use the tensor cores.
VARIANTS = ROUTES | {
    f"{name} {warps}x{step}": ROUTES[name]._replace(tiles=((warps, step),))
    for name in ("split", "fused")
    for warps, step in ((8, 64), (8, 32), (4, 64), (4, 32), (2, 32))
}
VARIANTS |= {
    f"{name} {megabytes}MB": Route(chunk_bytes=megabytes * 10**6)
    for name in ("bce_chunks", "softmax_chunks")
    for megabytes in (32, 128, 512)
}
SHAPE_CLASSES = ("few", "wide", "small", "large")

SWITCH = os.environ.get("KGSCORE_TENSOR_CORES", "")
if SWITCH not in ("", "0", "1"):
    raise ValueError(f"KGSCORE_TENSOR_CORES must be 0 or 1, got {SWITCH!r}")

_forced: dict[str, str] | None = None
_changes: dict[str, Any] = {}


def _by_route(variants: Iterable[str]) -> dict[str, str]:
    return {variant.partition(" ")[0]: variant for variant in variants}


@contextmanager
def taking(*variants: str, **changes: Any) -> Iterator[None]:
    """For tests and timings: turns on these routes and no others, in the whole process, with some fields changed."""
    global _forced, _changes
    before, _forced, _changes = (_forced, _changes), _by_route(variants), changes
    try:
        yield
    finally:
        _forced, _changes = before


def stored_variants(device: int) -> dict[str, list[str]] | None:
    """What `kgscore tune` chose for each class of shapes, or None if its file is missing, unreadable or damaged."""
    try:
        stored = json.loads(tuning_file(device).read_bytes())["variants"]
        is_whole = all(variant in VARIANTS for shape_class in SHAPE_CLASSES for variant in stored[shape_class])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return stored if is_whole else None


@cache
def _default_variants(device: int) -> dict[str, dict[str, str]]:
    stored = stored_variants(device)
    chosen = {shape_class: _by_route(stored[shape_class] if stored else ()) for shape_class in SHAPE_CLASSES}
    for variants in chosen.values() if SWITCH else ():
        for name in ROUTES:
            variants.pop(name, None)
        variants.update(_by_route(ROUTES if SWITCH == "1" and shared_bytes(device) else ()))
    return chosen


def variants_in_use(device: int) -> dict[str, dict[str, str]]:
    """For each class of shapes, the variant of each route that is on. Removing an entry turns its route off."""
    return _default_variants(device) if _forced is None else dict.fromkeys(SHAPE_CLASSES, _forced)


def route_for(name: str, call: Slice) -> Route | None:
    """The route, if it is on and serves the call. A shard is classed by the whole table, as the other shards are."""
    num_queries, (rows, width), device = call.queries.shape[0], call.entities.shape, call.entities.get_device()
    by_rows = "small" if call.total_entities < 120_000 else "large"
    variant = variants_in_use(device)["few" if num_queries < 128 else "wide" if width > 256 else by_rows].get(name)
    if variant is None or rows == 0 or (name in ROUTES and not shared_bytes(device)):
        return None
    route = VARIANTS[variant]._replace(**_changes)
    return route if num_queries >= route.least_queries and width >= route.least_width else None
