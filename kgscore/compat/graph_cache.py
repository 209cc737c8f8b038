"""The sorted graphs of the adapters whose hosts pass raw edges at every call."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..runtime.modes import can_be_kept

# Edges that come for this number of calls in a row are expected to come again.
_CALLS_BEFORE_SORTING = 3


class _Entry(NamedTuple):
    graph: Any  # a `Graph`, or a function that holds some
    key: Any
    copies: list[Tensor]  # of the edge tensors, so that a change in place is seen
    frozen: tuple[Tensor, int] | None  # the first edge tensor and its version, if only the cache's owner holds it


class GraphCache:
    """The last `size` graphs that were sorted. A graph is found by the values of its edge tensors, and by a key that
    holds all else that it depends on, their device included."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self.entries: tuple[_Entry, ...] = ()  # the latest first; read and replaced whole, because threads share it
        self.misses: tuple[Any, int] = None, 0  # which other edges came last, and in how many calls in a row

    def find(self, key: Any, *edges: Tensor) -> Any:
        """The graph of these edges, or None if it is not cached."""
        for entry in (entries := self.entries):
            # Comparing values waits for a GPU, which an owner that has frozen its edges need not do.
            unchanged = entry.frozen and entry.frozen[0] is edges[0] and entry.frozen[1] == edges[0]._version
            if entry.key == key and (unchanged or all(map(torch.equal, entry.copies, edges))):
                self.entries, self.misses = (entry, *(old for old in entries if old is not entry)), (None, 0)
                return entry.graph
        return None

    def add(self, build: Callable[..., Any], key: Any, *edges: Tensor, frozen: bool = False) -> Any:
        """Caches and returns ``build(*edges)``. `frozen` says that only the cache's owner holds the edges."""
        with torch.inference_mode(False):
            copies = [tensor.clone() for tensor in edges]
            graph = build(*copies)
        # `torch.compile` repeats this assignment with real tensors. Any other tracer or transform would leave its own.
        if torch.compiler.is_dynamo_compiling() or all(map(can_be_kept, copies or [torch.empty(0)])):
            original = (edges[0], edges[0]._version) if frozen and not edges[0].is_inference() else None
            self.entries = (_Entry(graph, key, copies, original), *self.entries)[: self.size]
        return graph

    def expects_again(self, key: Any, edges: Tensor) -> bool:
        """Counts a call with edges [2, E] that are not cached, and says whether they are likely to come again."""
        # A sample is enough: mistaking new edges for old ones only brings a sort forward.
        sample = key, edges.shape[1], edges[:, :: edges.shape[1] // 16 + 1].tolist()
        self.misses = sample, self.misses[1] + 1 if sample == self.misses[0] else 1
        # Most layers only ever see one graph, so the first is expected again.
        return not self.entries or self.misses[1] >= _CALLS_BEFORE_SORTING or _may_be_replayed()


def _may_be_replayed() -> bool:
    """Activation checkpointing runs a call again and needs it to take the same path, whatever was sorted in between.

    It works through hooks on saved tensors, and torch refuses to disable those while some are in force.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probing"):
            return False
    except RuntimeError:
        return True


# Beside the modules and not in them, so that saving, copying or scripting a module leaves its sorted graph behind.
_CACHES: WeakKeyDictionary[torch.nn.Module, GraphCache] = WeakKeyDictionary()


def cache_of(module: torch.nn.Module) -> GraphCache:
    """A module's cache of one graph, which is freed with the module."""
    return _CACHES.get(module) or _CACHES.setdefault(module, GraphCache())
