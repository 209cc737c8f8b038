"""A directed graph, sorted once into the form that `aggregate` reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from .runtime.checks import as_ids, check_choice, check_count, check_range
from .runtime.modes import can_be_kept

NORMS = ("both", "right", "none", "weighted")

# Node and edge numbers are int32, which halves the traffic of a narrow aggregation.
MOST_EDGES = 2**31 - 1


class Adjacency(NamedTuple):
    """Edges grouped by one end (CSR). Within a group they keep the user's order."""

    offsets: Tensor  # [V + 1]
    neighbours: Tensor  # the other end of each edge
    edges: Tensor | None  # each edge's position in the user's order; None if that is this order
    factors: Tensor | None  # each edge's normalisation; None for ones

    @staticmethod
    def grouped_by(ends: Tensor, other_ends: Tensor, num_nodes: int) -> "Adjacency":
        order = ends.argsort(stable=True)
        offsets = torch.nn.functional.pad(ends.bincount(minlength=num_nodes).cumsum(0), (1, 0))
        return Adjacency(offsets, other_ends.index_select(0, order), order.int(), None)

    def with_factors(self, own: Tensor, neighbour: Tensor) -> "Adjacency":
        """An edge's factor becomes the product of one number for each of its ends."""
        per_edge = own.repeat_interleave(self.offsets.diff(), output_size=self.neighbours.shape[0])
        return self._replace(factors=per_edge * neighbour.index_select(0, self.neighbours))

    def unnormalised(self) -> "Adjacency":
        return Adjacency(self.offsets, self.neighbours, self.edges, None)

    def to(self, device: torch.device | str) -> "Adjacency":
        edges, factors = (None if part is None else part.to(device) for part in (self.edges, self.factors))
        return Adjacency(self.offsets.to(device), self.neighbours.to(device), edges, factors)


class Graph:
    """Edges [2, E] as (source, target). They are followed as given, and repeats each count.

    Args:
        norm: the factor on an edge u -> v. ``"both"``: (out-degree(u) * in-degree(v)) ** -0.5. ``"right"``:
            1 / in-degree(v), the mean. ``"none"``: 1, the sum. These count edges and ignore weights. ``"weighted"``:
            (deg(u) * deg(v)) ** -0.5, with deg the sum of a node's incoming weights, and 0 where that is 0.
        self_loops: gives a loop of weight 1 to each node that has none.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int, *, norm: str = "both", self_loops: bool = False) -> None:
        edge_index = as_ids("edge_index", edge_index, ("2", "E"))
        if edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, E], as source and target, got {list(edge_index.shape)}")
        check_count("num_nodes", num_nodes)
        check_choice("norm", norm, NORMS)
        self.num_nodes, self.num_edges, self.norm = int(num_nodes), edge_index.shape[1], norm
        if self.num_nodes + self.num_edges > MOST_EDGES:
            raise ValueError(
                f"a Graph holds at most {MOST_EDGES} nodes and edges, got {num_nodes} and {self.num_edges}"
            )
        check_range("edge_index", edge_index, self.num_nodes)
        # Ordinary tensors even in inference mode, so that a graph cached there can be trained on later.
        with torch.inference_mode(False):
            edges = edge_index.int()
            if self_loops:
                lacking = edges.new_ones(self.num_nodes, dtype=torch.bool)
                lacking[edges[0, edges[0] == edges[1]]] = False
                edges = torch.cat([edges, lacking.nonzero().T.int().expand(2, -1)], 1)
            # The user's edges, then the added loops.
            self.sources, self.targets = edges[0], edges[1]
            self.incoming = Adjacency.grouped_by(self.targets, self.sources, self.num_nodes)
            self.outgoing = Adjacency.grouped_by(self.sources, self.targets, self.num_nodes)
            self._normalise()
        self._reversed: Graph | None = None

    @property
    def device(self) -> torch.device:
        return self.sources.device

    def to(self, device: torch.device | str) -> "Graph":
        with torch.inference_mode(False):
            return self._with(*(part.to(device) for part in (self.sources, self.targets, self.incoming, self.outgoing)))

    def reversed(self) -> "Graph":
        """The same edges, in the same order, pointing the other way. Nothing is sorted again."""
        if self._reversed is not None:
            return self._reversed
        graph = self._with(self.targets, self.sources, self.outgoing, self.incoming)
        if self.norm in ("right", "weighted"):  # the other norms treat both ends alike
            graph._normalise()
        factors = graph.incoming.factors
        if can_be_kept(graph.sources if factors is None else factors) and not torch.is_inference_mode_enabled():
            self._reversed = graph
        return graph

    def _with(self, *parts: Tensor | Adjacency) -> "Graph":
        graph = object.__new__(type(self))  # torch 2.10 cannot trace copy.copy
        graph.num_nodes, graph.num_edges, graph.norm = self.num_nodes, self.num_edges, self.norm
        graph.sources, graph.targets, graph.incoming, graph.outgoing = parts  # type: ignore[assignment]
        graph._reversed = None
        return graph

    def _normalise(self) -> None:
        if self.norm == "none":
            return
        in_degree, out_degree = self.incoming.offsets.diff().float(), self.outgoing.offsets.diff().float()
        if self.norm == "both":
            source, target = inverse_root(out_degree), inverse_root(in_degree)
        elif self.norm == "right":
            source, target = torch.ones_like(in_degree), in_degree.reciprocal()
        else:
            source = target = inverse_root(in_degree)
        self.incoming = self.incoming.with_factors(target, source)
        self.outgoing = self.outgoing.with_factors(source, target)

    def __repr__(self) -> str:
        return f"Graph({self.num_nodes} nodes, {self.num_edges} edges, norm={self.norm!r}, device={self.device})"


def inverse_root(degrees: Tensor) -> Tensor:
    """degree ** -0.5, and 0, with gradient 0, where the degree is 0."""
    empty = degrees == 0
    return degrees.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0)
