"""Which calls take kgscore's tensor-core kernels, and which the plain path. docs/cuda.md describes each route.

A route becomes a default once `python -m bench.gpu_check --part routes` has passed it on a card and found it faster.
Until then only KGSCORE_TENSOR_CORES=1 turns it on.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from .launch import native, on_device_of


class Route(NamedTuple):
    default: bool
    least_queries: int = 5  # fewer are limited by reading the table, which the plain path does once
    least_width: int = 1
    # For the fused kernels: a block's warps, and the rows in each of its steps. The first that fits the card is taken.
    tiles: tuple[tuple[int, int], ...] = ()


ROUTES = {
    "fused": Route(default=False, tiles=((8, 64), (8, 32), (4, 32))),
    # In a narrower sum, float32 itself rounds too seldom for the split to stay within twice its error.
    "split": Route(default=False, least_width=64, tiles=((8, 32), (4, 32))),
    "screen": Route(default=False),
}


def switched_on() -> dict[str, Route]:
    switch = os.environ.get("KGSCORE_TENSOR_CORES") or "0"
    if switch not in ("0", "1"):
        raise ValueError(f"KGSCORE_TENSOR_CORES must be 0 or 1, got {switch!r}")
    return {name: route for name, route in ROUTES.items() if route.default or switch == "1"}


_taken = switched_on()


@contextmanager
def taking(*names: str, **changes: Any) -> Iterator[None]:
    """For tests and benchmarks: turns on these routes and no others, in the whole process, with some fields changed."""
    global _taken
    before, _taken = _taken, {name: ROUTES[name]._replace(**changes) for name in names}
    try:
        yield
    finally:
        _taken = before


@cache
def shared_bytes(device: int) -> int:
    """The most shared memory that a block may have, or 0 if the card or this build lacks the tensor-core kernels."""
    with on_device_of(device):
        return native.tensor_core_bytes.default(max(device, 0))


def route_for(name: str, entities: Tensor, num_queries: int | None = None) -> Route | None:
    """The route, if it is on and serves such a call."""
    route = _taken.get(name)
    if route is None or entities.shape[0] == 0 or entities.shape[1] < route.least_width:
        return None
    has_enough = num_queries is None or num_queries >= route.least_queries
    return route if has_enough and shared_bytes(entities.get_device()) else None
