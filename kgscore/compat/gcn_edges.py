"""When PyG's `GCNConv` sorts its edges into a `Graph`, and how it sums over them unsorted.

A sort costs as much as several unsorted passes over narrow features. Sorting is faster for edges that come again,
and at once for wide features. The bench job `gcn_conv_new_edges` times both sides of the limits on size below.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Graph, inverse_root
from .graph_cache import GraphCache

# From these sizes on, sorting is faster even for one call. Torch sorts fewer edges by comparison, four times slower.
_WIDE, _MANY_EDGES = 64, 2**15
# Otherwise, edges are sorted when they come for this number of calls in a row.
_CALLS_BEFORE_SORTING = 3


class GraphOptions(NamedTuple):
    """All that a sorted graph depends on, beside its edges."""

    num_nodes: int
    device: torch.device
    flipped: bool  # row 0 holds the targets
    counted: bool  # the graph normalises by counting edges; otherwise any normalisation is in the weights
    looped: bool  # the self-loops give way to one for each node, which come last, as in PyG

    def graph(self, edges: Tensor) -> Graph:
        """The edges [2, E], sorted."""
        edges = self._between_nodes(edges)
        if self.looped:
            edges = torch.cat([edges, torch.arange(self.num_nodes, device=self.device).expand(2, -1)], 1)
        return Graph(edges, self.num_nodes, norm="weighted" if self.counted else "none")

    def unsorted_sum(self, edges: Tensor, x: Tensor) -> Tensor:
        """`aggregate` on a counted graph, with no sort. It scales the nodes, where PyG scales each edge's message."""
        sources, targets = self._between_nodes(edges).long()
        scales = inverse_root(targets.bincount(minlength=self.num_nodes).float() + self.looped)[:, None]
        x = x * scales
        messages = x.index_select(0, sources)
        sums = x.clone() if self.looped else torch.zeros_like(x)
        return sums.scatter_add_(0, targets[:, None].expand_as(messages), messages).mul_(scales)

    def _between_nodes(self, edges: Tensor) -> Tensor:
        """As (source, target), and without the self-loops that are to be replaced."""
        if self.looped and not (kept := edges[0] != edges[1]).all():
            edges = edges.gather(1, kept.nonzero().T.expand(2, -1))
        return edges.flip(0) if self.flipped else edges


def should_sort(cache: GraphCache, edges: Tensor, options: GraphOptions, width: int) -> bool:
    """Whether to sort edges that are not in the cache. The cache counts the calls in a row that bring them."""
    # A sample is enough: mistaking new edges for old ones only brings a sort forward.
    sample = options, edges.shape[1], edges[:, :: edges.shape[1] // 16 + 1].tolist()
    cache.misses = sample, cache.misses[1] + 1 if sample == cache.misses[0] else 1
    # Most layers only ever see one graph, so the first is expected again.
    comes_again = not cache.entries or cache.misses[1] >= _CALLS_BEFORE_SORTING
    return comes_again or (width >= _WIDE and edges.shape[1] >= _MANY_EDGES) or _may_be_replayed()


def _may_be_replayed() -> bool:
    """Activation checkpointing runs a call again and needs it to take the same path, whatever was sorted in between.

    It works through hooks on saved tensors, and torch refuses to disable those while some are in force.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probing"):
            return False
    except RuntimeError:
        return True
