"""A directed graph, sorted once into the form that `aggregate` reads."""

from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from .options import Norm
from .runtime.checks import (
    as_ids,
    check_choice,
    check_count,
    check_length,
    check_range,
    check_same_device,
    check_tensor,
)
from .runtime.modes import can_be_kept

# Node and edge numbers are int32, which halves the traffic of a narrow aggregation.
MOST_EDGES = 2**31 - 1
# Each relation takes 8 bytes even if no edge has it, so a stray huge type would otherwise ask for gigabytes.
MOST_RELATIONS = 2**26

# A Graph's attributes: those that hold tensors, and the rest.
_PARTS = ("sources", "targets", "incoming", "outgoing", "types", "kept", "stand_ins")
_SETTINGS = ("num_sources", "num_targets", "num_edges", "num_relations", "norm", "self_loops")


class Adjacency(NamedTuple):
    """Edges grouped by one end (CSR)."""

    offsets: Tensor  # [V + 1]
    neighbours: Tensor  # the other end of each edge, or -1 for one that is masked
    edges: Tensor | None  # each edge's position in `edge_index`; None if the edges are already in that order
    factors: Tensor | None  # each edge's normalisation; None for ones

    @staticmethod
    def grouped_by(ends: Tensor, other_ends: Tensor, num_groups: int, within: Tensor | None = None) -> "Adjacency":
        """Sorts edges by `ends`, then by the key `within` if there is one, then by their position in `edge_index`."""
        order = (ends if within is None else ends.long() << 31 | within).argsort(stable=True)
        offsets = torch.nn.functional.pad(ends.bincount(minlength=num_groups).cumsum(0), (1, 0))
        return Adjacency(offsets, other_ends.index_select(0, order), order.int(), None)

    def arranged(self, per_edge: Tensor) -> Tensor:
        """Reorders one value for each edge from the order of `edge_index` to this adjacency's."""
        return per_edge if self.edges is None else per_edge.index_select(0, self.edges)

    def with_factors(self, per_edge: Tensor) -> "Adjacency":
        return self._replace(factors=self.arranged(per_edge))


class Types(NamedTuple):
    """The edge types of a graph, in each order that a kernel reads them."""

    of_edges: Tensor  # in the order of `edge_index`
    incoming: Tensor  # in the order of the graph's `incoming`
    outgoing: Tensor  # in the order of the graph's `outgoing`
    grouped: Adjacency  # the edges grouped by type, with their targets as the neighbours
    grouped_sources: Tensor  # the edges' sources, in the order of `grouped`


class Graph:
    """A directed graph, sorted once for [`aggregate`][kgscore.aggregate] and the encoders.

    | `norm` | Factor on an edge u → v |
    |---|---|
    | `"both"` | (out-degree(u) · in-degree(v))^-½, counting edges and ignoring their weights |
    | `"right"` | 1 / in-degree(v), counting edges, which gives the mean |
    | `"none"` | 1, which gives the sum |
    | `"weighted"` | PyG's rule: (deg(u) · deg(v))^-½, where deg is the sum of a node's incoming weights |

    Under `"weighted"` a degree of 0 gives a factor of 0, and a negative degree raises.

    Args:
        edge_index: ids [2, E], as source and target. Edges are followed in that direction, and repeats each count.
        num_nodes: V, or the numbers of sources and of targets of a rectangular (bipartite) graph. Where the two
            differ, `self_loops` and `norm="weighted"` have no meaning and raise.
        norm: the factor on each edge, as in the table.
        self_loops: gives a loop of weight 1 to each node that has none. It cannot go with `edge_type`.
        edge_type: each edge's relation, as ids [E], for the `relations` of `aggregate`.
        num_relations: by default, one more than the highest type.

    Examples:
        >>> graph = kgscore.Graph(torch.tensor([[0, 1], [2, 2]]), num_nodes=3, norm="right")
        >>> kgscore.aggregate(graph, torch.tensor([[2.0], [4.0], [9.0]])).flatten()
        tensor([0., 0., 3.])
    """

    # The defaults also serve a graph that an earlier version saved without these attributes.
    types: Types | None = None
    num_relations: int | None = None
    self_loops: bool = False
    kept: Tensor | None = None  # of a masked graph: which edges exist, added loops included
    # Of a masked graph with `self_loops`: the masked loops that are reused as a node's added loop of weight 1.
    stand_ins: Tensor | None = None
    _reversed: "Graph | None" = None

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        *,
        norm: Norm = "both",
        self_loops: bool = False,
        edge_type: Tensor | None = None,
        num_relations: int | None = None,
    ) -> None:
        edge_index = as_ids("edge_index", edge_index, ("2", "E"))
        if edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, E], as source and target, got {list(edge_index.shape)}")
        sizes = num_nodes if isinstance(num_nodes, tuple) and len(num_nodes) == 2 else (num_nodes, num_nodes)
        for ends, size in zip(edge_index, sizes, strict=True):
            check_count("num_nodes", size)
            check_range("edge_index", ends, size)
        check_choice("norm", norm, get_args(Norm))
        self.num_sources, self.num_targets = map(int, sizes)
        self.num_edges, self.norm, self.self_loops = edge_index.shape[1], norm, self_loops
        if max(self.num_sources, self.num_targets) + self.num_edges > MOST_EDGES:
            raise ValueError(f"a Graph holds at most {MOST_EDGES} nodes and edges, got {num_nodes}, {self.num_edges}")
        if self.num_sources != self.num_targets and (self_loops or norm == "weighted"):
            raise ValueError(f'self_loops and norm="weighted" need as many sources as targets, got {num_nodes}')
        if edge_type is not None:
            edge_type, self.num_relations = self._checked_types(edge_type, num_relations, edge_index)
        elif num_relations is not None:
            raise ValueError("num_relations was given without edge_type")
        # Ordinary tensors even in inference mode, so that a graph cached there can be trained on later.
        with torch.inference_mode(False):
            edges = edge_index.int()
            if self_loops:
                lacking = edges.new_ones(self.num_targets, dtype=torch.bool)
                lacking[edges[0, edges[0] == edges[1]]] = False
                edges = torch.cat([edges, lacking.nonzero().T.int().expand(2, -1)], 1)
            # The edges of `edge_index`, then the added loops.
            self.sources, self.targets = edges[0], edges[1]
            # A node's edges of one type lie together, so that the type's row is still in the nearest cache.
            types = None if edge_type is None else edge_type.int()
            self.incoming = Adjacency.grouped_by(self.targets, self.sources, self.num_targets, types)
            self.outgoing = Adjacency.grouped_by(self.sources, self.targets, self.num_sources, types)
            if types is not None:
                grouped = Adjacency.grouped_by(types, self.targets, self.num_relations or 0, self.sources)
                sides = self.incoming.arranged(types), self.outgoing.arranged(types)
                self.types = Types(types, *sides, grouped, grouped.arranged(self.sources))
            self._normalise()

    def _checked_types(self, edge_type: Tensor, num_relations: int | None, edge_index: Tensor) -> tuple[Tensor, int]:
        edge_type = as_ids("edge_type", edge_type, ("E",))
        check_length("edge_type", edge_type.shape[0], self.num_edges, "edge")
        check_same_device("edge_type", edge_type, "edge_index", edge_index)
        if self.self_loops:
            raise ValueError("self_loops would add edges that have no type; add them to edge_index and edge_type")
        if num_relations is None:
            num_relations = max(int(edge_type.max()) + 1, 0) if self.num_edges else 0
        check_count("num_relations", num_relations)
        if num_relations > MOST_RELATIONS:
            raise ValueError(f"a Graph holds at most {MOST_RELATIONS} relations, got {num_relations}")
        check_range("edge_type", edge_type, num_relations)
        return edge_type, int(num_relations)

    @property
    def num_nodes(self) -> int:
        """V. A rectangular graph has only `num_sources` and `num_targets`."""
        if self.num_sources != self.num_targets:
            raise ValueError(f"this needs as many sources as targets, got {self.num_sources} and {self.num_targets}")
        return self.num_targets

    @property
    def device(self) -> torch.device:
        """The device that holds the edges."""
        return self.sources.device

    def to(self, device: torch.device | str) -> "Graph":
        """The graph on another device, without sorting it again."""
        graph = self._copy()
        with torch.inference_mode(False):
            for name in _PARTS:
                setattr(graph, name, _moved(getattr(self, name), device))
        return graph

    def reversed(self) -> "Graph":
        """The graph with every edge turned around, in the same order and of the same type. Nothing is sorted again."""
        if self._reversed is not None:
            return self._reversed
        graph = self._copy()
        graph.num_sources, graph.sources, graph.outgoing = self.num_targets, self.targets, self.incoming
        graph.num_targets, graph.targets, graph.incoming = self.num_sources, self.sources, self.outgoing
        if self.types is not None:
            of_edges, incoming, outgoing, grouped, sources = self.types
            graph.types = Types(of_edges, outgoing, incoming, grouped._replace(neighbours=sources), grouped.neighbours)
        if self.norm in ("right", "weighted"):  # the other norms treat both ends alike
            graph._normalise()
        factors = graph.incoming.factors
        if can_be_kept(graph.sources if factors is None else factors) and not torch.is_inference_mode_enabled():
            self._reversed = graph
        return graph

    def masked(self, edge_mask: Tensor) -> "Graph":
        """The graph without the edges that the boolean `edge_mask` [E] marks False, in the degrees too.

        Nothing is sorted again, and edge weights and further masks still have the length and order of `edge_index`.
        """
        check_tensor("edge_mask", edge_mask, ("E",))
        if edge_mask.dtype != torch.bool:
            raise TypeError(f"edge_mask must be boolean, got {edge_mask.dtype}; numbers go in edge_weight")
        check_length("edge_mask", edge_mask.shape[0], self.num_edges, "edge")
        check_same_device("edge_mask", edge_mask, "the graph", self.sources)
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # as in `__init__`
                return self.masked(edge_mask)
        kept = torch.nn.functional.pad(edge_mask, (0, self.sources.shape[0] - self.num_edges), value=True)
        if self.kept is not None:
            kept = kept & self.kept if self.stand_ins is None else kept & self.kept & ~self.stand_ins
        graph = self._copy()
        if self.self_loops or self.sources.shape[0] > self.num_edges:
            graph.stand_ins = self._last_loops(kept)
            kept = kept | graph.stand_ins

        def neighbours(adjacency: Adjacency, ends: Tensor) -> Tensor:
            return adjacency.arranged(torch.where(kept, ends, -1))

        graph.kept = kept
        graph.incoming = self.incoming._replace(neighbours=neighbours(self.incoming, self.sources))
        graph.outgoing = self.outgoing._replace(neighbours=neighbours(self.outgoing, self.targets))
        if self.types is not None:
            grouped = self.types.grouped._replace(neighbours=neighbours(self.types.grouped, self.targets))
            graph.types = self.types._replace(grouped=grouped, grouped_sources=neighbours(grouped, self.sources))
        graph._normalise()
        return graph

    def _last_loops(self, kept: Tensor) -> Tensor:
        """Marks one loop of each node whose loops are all masked."""
        loops, positions = self.sources == self.targets, torch.arange(kept.shape[0], device=kept.device)
        # A kept loop gets a number above every position, so that no masked loop of its node is chosen.
        ranks = torch.where(loops, torch.where(kept, kept.shape[0], positions), -1)
        best = positions.new_full((self.num_targets,), -1).scatter_reduce(0, self.targets.long(), ranks, "amax")
        return best.index_select(0, self.targets) == positions

    def degrees(self) -> tuple[Tensor, Tensor]:
        """Each target's number of incoming edges and each source's of outgoing ones, added loops included."""
        if self.kept is None:
            return self.incoming.offsets.diff(), self.outgoing.offsets.diff()
        ones = self.kept.long()
        received, sent = ones.new_zeros(self.num_targets), ones.new_zeros(self.num_sources)
        return received.index_add(0, self.targets, ones), sent.index_add(0, self.sources, ones)

    def _copy(self) -> "Graph":
        graph = object.__new__(type(self))  # torch 2.10 cannot trace copy.copy
        for name in _PARTS + _SETTINGS:
            setattr(graph, name, getattr(self, name))
        return graph

    def _edge_factors(self, dtype: torch.dtype) -> Tensor:
        """Each edge's normalisation, in the user's order, for edges that all weigh 1."""
        in_degree, out_degree = (degree.to(dtype) for degree in self.degrees())
        if self.norm == "both":
            source, target = inverse_root(out_degree), inverse_root(in_degree)
        elif self.norm == "right":
            source, target = torch.ones_like(out_degree), in_degree.clamp(min=1).reciprocal()
        else:
            source = target = inverse_root(in_degree)
        return source.index_select(0, self.sources) * target.index_select(0, self.targets)

    def _normalise(self) -> None:
        if self.norm != "none":
            self._set_factors(self._edge_factors(torch.float32))

    def _set_factors(self, factors: Tensor) -> None:
        self.incoming, self.outgoing = self.incoming.with_factors(factors), self.outgoing.with_factors(factors)
        if self.types is not None:
            self.types = self.types._replace(grouped=self.types.grouped.with_factors(factors))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "num_nodes" in state:  # saved by version 0.2.0 or earlier, whose graphs were all square
            self.num_sources = self.num_targets = state.pop("num_nodes")
        vars(self).update(state)

    def __repr__(self) -> str:
        types = "" if self.types is None else f" of {self.num_relations} types"
        nodes = self.num_targets if self.num_sources == self.num_targets else (self.num_sources, self.num_targets)
        return f"Graph({nodes} nodes, {self.num_edges} edges{types}, norm={self.norm!r}, device={self.device})"


def _moved(part: Any, device: torch.device | str) -> Any:
    """A tensor, a named tuple of parts, or None, on the device."""
    if isinstance(part, tuple):
        return type(part)(*(_moved(inner, device) for inner in part))
    return None if part is None else part.to(device)


def inverse_root(degrees: Tensor) -> Tensor:
    """degree ** -0.5, and 0, with gradient 0, where the degree is 0."""
    empty = degrees == 0
    return degrees.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0)
