"""The edges of PyG's `GCNConv`: sorted into a `Graph`, or summed over unsorted."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Graph, inverse_root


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
