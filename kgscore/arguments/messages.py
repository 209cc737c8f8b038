"""The record of `aggregate`, and the checks that fill it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import Adjacency, Graph
from ..runtime.checks import check_choice, check_floats, check_length, check_same_device
from .calls import Call


def _complex_product(x: Tensor, y: Tensor) -> Tensor:
    a, b, c, d = x[..., ::2], x[..., 1::2], y[..., ::2], y[..., 1::2]
    return torch.stack([a * c - b * d, a * d + b * c], -1).flatten(-2)


# What an edge sends, from its source's row and its relation's. csrc/math/messages.h is the native side.
MESSAGES: dict[str, Callable[..., Tensor]] = {"mul": torch.mul, "add": torch.add, "complex": _complex_product}


@dataclass
class AggregateCall(Call):
    """If either of `x` and `relations` has a batch axis, both do."""

    INPUTS = ("x", "relations", "weights", "bias")

    x: Tensor
    # The parts of three `Adjacency`s, each with one further id for each edge. The edges are grouped by their target,
    # and for the gradients by their source and by their type.
    offsets: Tensor
    sources: Tensor
    edges: Tensor | None
    factors: Tensor | None
    back_offsets: Tensor
    back_targets: Tensor
    back_edges: Tensor | None
    back_factors: Tensor | None
    types: Tensor | None = None
    back_types: Tensor | None = None
    type_offsets: Tensor | None = None
    type_targets: Tensor | None = None
    type_edges: Tensor | None = None
    type_factors: Tensor | None = None
    type_sources: Tensor | None = None
    is_masked: bool = False  # whether some neighbours may be -1

    relations: Tensor | None = None
    weights: Tensor | None = None  # in `precision` and in the user's order, added loops included
    bias: Tensor | None = None  # in `precision`
    relu: bool = False
    message: str = "mul"
    reduce: str = "sum"
    empty: float = 0.0  # the maximum or minimum of no edges
    shares_ties: bool = True  # or else each edge that ties for an extreme gets the whole gradient

    @property
    def result_shape(self) -> tuple[int, ...]:
        *batch, _, width = self.x.shape
        return *batch, self.offsets.shape[0] - 1, width

    @property
    def incoming(self) -> Adjacency:
        return Adjacency(self.offsets, self.sources, self.edges, self.factors)


def check_graph(graph: Graph, square: bool = False) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a kgscore.Graph, got {type(graph).__name__}; use Graph(edge_index, num_nodes)")
    if square and graph.num_sources != graph.num_targets:
        raise ValueError(f"an encoder needs as many sources as targets, got {graph}")


def aggregate_call(
    graph: Graph,
    x: Tensor,
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    relations: Tensor | None = None,
    message: str = "mul",
) -> AggregateCall:
    """The checked record of a sum along the graph's edges."""
    _check_rows("x", x, "V", graph.num_sources, "node")
    check_same_device("x", x, "the graph", graph.sources)
    check_choice("message", message, MESSAGES)
    call = AggregateCall(x, *graph.incoming, *graph.outgoing)
    call.dtype, call.message, call.is_masked = x.dtype, message, graph.kept is not None
    if relations is not None:
        _set_relations(call, graph, relations)
    elif message != "mul":
        raise ValueError(f"message={message!r} needs relations")
    for name, vector, per in (("edge_weight", edge_weight, "edge"), ("bias", bias, "column")):
        if vector is not None:
            check_floats(name, vector, (f"{per}s",))
            check_length(name, vector.shape[0], graph.num_edges if per == "edge" else x.shape[-1], per)
            check_same_device(name, vector, "x", x)
            call.dtype = torch.promote_types(call.dtype, vector.dtype)
    call.bias = None if bias is None else bias.to(call.precision)
    if edge_weight is not None:
        weights = edge_weight.to(call.precision)
        if graph.sources.shape[0] > graph.num_edges:  # the added loops weigh 1
            weights = torch.nn.functional.pad(weights, (0, graph.sources.shape[0] - graph.num_edges), value=1)
        weights = weights if graph.kept is None else torch.where(graph.kept, weights, 0)
        call.weights = weights if graph.stand_ins is None else weights.masked_fill(graph.stand_ins, 1)
    return call


def _set_relations(call: AggregateCall, graph: Graph, relations: Tensor) -> None:
    x = call.x
    if graph.types is None or graph.num_relations is None:
        raise ValueError("relations need a graph with edge types; use Graph(edge_index, num_nodes, edge_type=...)")
    _check_rows("relations", relations, "R", graph.num_relations, "relation of the graph's num_relations")
    check_same_device("relations", relations, "x", x)
    if relations.shape[-1] != x.shape[-1]:
        raise ValueError(f"x has width {x.shape[-1]} but relations have width {relations.shape[-1]}")
    if call.message == "complex" and x.shape[-1] % 2:
        raise ValueError(f"the message 'complex' takes pairs of reals, so the width must be even, got {x.shape[-1]}")
    if x.ndim == relations.ndim == 3:
        check_length("relations", relations.shape[0], x.shape[0], "item of x's batch")
    elif x.ndim == 3:
        relations = relations.expand(x.shape[0], -1, -1)
    elif relations.ndim == 3:
        call.x = x.expand(relations.shape[0], -1, -1)
    call.relations, call.dtype = relations, torch.promote_types(call.dtype, relations.dtype)
    _, call.types, call.back_types, by_type, call.type_sources = graph.types
    call.type_offsets, call.type_targets, call.type_edges, call.type_factors = by_type


def _check_rows(name: str, rows: Tensor, axis: str, count: int, per: str) -> None:
    check_floats(name, rows, ("B", axis, "d") if getattr(rows, "ndim", 2) > 2 else (axis, "d"))
    check_length(name, rows.shape[-2], count, per)
