"""For a layer that is handed raw edges at every call: when to sort them into a `Graph`, and how to do without.

A sort costs as much as several unsorted passes over narrow features. It pays for edges that come again, and at once
for wide features. The bench job `gcn_conv_new_edges` times both sides of the limits on size below.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import Graph, inverse_root

# From these sizes on, one call repays the sort. Torch sorts fewer edges by comparison, at four times the cost of each.
_WIDE, _MANY_EDGES = 64, 2**15
# Otherwise, edges are sorted when they come for this many calls in a row.
_CALLS_BEFORE_SORTING = 3


class Form(NamedTuple):
    """All that a sorted graph depends on, beside its edges."""

    num_nodes: int
    device: torch.device
    flipped: bool  # row 0 holds the targets
    counted: bool  # the graph normalises by counting edges; otherwise any normalisation is in the weights
    looped: bool  # the self-loops give way to one for each node, which come last, as in PyG

    def graph(self, edges: Tensor) -> Graph:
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


class _Record(NamedTuple):
    graph: Graph
    form: Form
    edges: Tensor  # a copy, so that a change in place is seen
    frozen: tuple[Tensor, int] | None  # the original and its version, if only the layer holds it


@dataclass
class EdgeMemory:
    """The last graph that was sorted, and a count of the calls that have since brought one other set of edges."""

    last: _Record | None = None  # read and replaced whole, because threads may share a layer
    newcomer: Any = None
    sightings: int = 0

    def recall(self, edges: Tensor, form: Form) -> Graph | None:
        """The graph of these very edges, if it is the one remembered."""
        last = self.last
        if last is None or form != last.form:
            return None
        # Comparing values waits for a GPU, which a layer that has frozen its edges need not do.
        unchanged = last.frozen is not None and last.frozen[0] is edges and last.frozen[1] == edges._version
        if not (unchanged or torch.equal(last.edges, edges)):
            return None
        self.sightings = 0
        return last.graph

    def sort_pays(self, edges: Tensor, form: Form, width: int) -> bool:
        """For edges that were not recalled. Each such call counts as a sighting of them."""
        count = edges.shape[1]
        # A sample is enough: mistaking new edges for old ones only brings a sort forward.
        sample = form, count, edges[:, :: count // 16 + 1].tolist()
        self.newcomer, self.sightings = sample, self.sightings + 1 if sample == self.newcomer else 1
        # Most layers only ever see one graph, so the first is expected again.
        comes_again = self.last is None or self.sightings >= _CALLS_BEFORE_SORTING
        return comes_again or (width >= _WIDE and count >= _MANY_EDGES) or _may_be_replayed()

    def sort(self, edges: Tensor, form: Form, frozen: bool) -> Graph:
        """`frozen` says that only the layer holds the edges."""
        with torch.inference_mode(False):
            copy = edges.clone()
            graph = form.graph(copy)
        self.last = _Record(graph, form, copy, (edges, edges._version) if frozen and not edges.is_inference() else None)
        return graph


def _may_be_replayed() -> bool:
    """Activation checkpointing runs a call again and needs it to take the same path, whatever was sorted in between.

    It works through hooks on saved tensors, and torch refuses to disable those while some are in force.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probing"):
            return False
    except RuntimeError:
        return True
