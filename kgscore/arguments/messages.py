"""The arguments of `aggregate`, checked and put in one form for the kernels and for the reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Graph, inverse_root
from ..runtime.checks import check_choice, check_floats, check_length, check_same_device
from ..runtime.registration import custom_op


class Message(NamedTuple):
    """What an edge sends, from its source's row and its relation's. csrc/math/messages.h is the native side."""

    formula: Callable[[Tensor, Tensor], Tensor]
    back: str  # the native message that gives either row's gradient, from the result's gradient and the other row


def _complex_product(x: Tensor, y: Tensor) -> Tensor:
    a, b, c, d = x[..., ::2], x[..., 1::2], y[..., ::2], y[..., 1::2]
    return torch.stack([a * c - b * d, a * d + b * c], -1).flatten(-2)


MESSAGES = {
    "mul": Message(torch.mul, "mul"),
    "add": Message(torch.add, "copy"),
    "complex": Message(_complex_product, "conjugate"),
}
REDUCTIONS = ("sum", "max", "min")


class Rule(NamedTuple):
    """How a node's edges are combined."""

    message: str = "mul"
    reduce: str = "sum"
    empty: float = 0.0  # the maximum or minimum of no edges
    shares_ties: bool = True  # or else each tied edge gets the whole gradient


class Messages:
    """`weights` is None or has one entry per edge, added loops included. It and `bias` are in `precision`. If either of
    `x` and `relations` has a batch axis, both do."""

    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        edge_weight: Tensor | None,
        bias: Tensor | None,
        activation: str | None,
        relations: Tensor | None,
        rule: Rule,
        edge_mask: Tensor | None,
    ) -> None:
        check_graph(graph)
        _check_rows("x", x, "V", graph.num_nodes, "node")
        check_same_device("x", x, "the graph", graph.sources)
        check_choice("activation", activation, (None, "relu"))
        check_choice("message", rule.message, MESSAGES)
        check_choice("reduce", rule.reduce, REDUCTIONS)
        self.graph = graph = graph if edge_mask is None else graph.masked(edge_mask)
        self.x, self.relations, self.rule, self.relu, self.dtype = x, relations, rule, activation == "relu", x.dtype
        if relations is not None:
            self._take_relations(relations)
        elif rule.message != "mul":
            raise ValueError(f"message={rule.message!r} needs relations")
        for name, vector, length, per in (
            ("edge_weight", edge_weight, graph.num_edges, "edge"),
            ("bias", bias, x.shape[-1], "column"),
        ):
            if vector is not None:
                check_floats(name, vector, (f"{per}s",))
                check_length(name, vector.shape[0], length, per)
                check_same_device(name, vector, "x", x)
                self.dtype = torch.promote_types(self.dtype, vector.dtype)
        self.precision = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.bias = None if bias is None else bias.to(self.precision)
        self.weights = None if edge_weight is None else edge_weight.to(self.precision)
        if self.weights is not None and graph.sources.shape[0] > graph.num_edges:
            self.weights = torch.nn.functional.pad(self.weights, (0, graph.sources.shape[0] - graph.num_edges), value=1)
        if self.weights is not None and graph.kept is not None:
            self.weights = torch.where(graph.kept, self.weights, 0)
            if graph.stand_ins is not None:
                self.weights = self.weights.masked_fill(graph.stand_ins, 1)

    def _take_relations(self, relations: Tensor) -> None:
        x, count = self.x, self.graph.num_relations
        if count is None:
            raise ValueError("relations need a graph with edge types; use Graph(edge_index, num_nodes, edge_type=...)")
        _check_rows("relations", relations, "R", count, "relation of the graph's num_relations")
        check_same_device("relations", relations, "x", x)
        if relations.shape[-1] != x.shape[-1]:
            raise ValueError(f"x has width {x.shape[-1]} but relations have width {relations.shape[-1]}")
        if self.rule.message == "complex" and x.shape[-1] % 2:
            raise ValueError(
                f"the message 'complex' takes pairs of reals, so the width must be even, got {x.shape[-1]}"
            )
        if x.ndim == relations.ndim == 3:
            check_length("relations", relations.shape[0], x.shape[0], "item of x's batch")
        elif x.ndim == 3:
            self.relations = relations.expand(x.shape[0], -1, -1)
        elif relations.ndim == 3:
            self.x = x.expand(relations.shape[0], -1, -1)
        self.dtype = torch.promote_types(self.dtype, relations.dtype)


def check_graph(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a kgscore.Graph, got {type(graph).__name__}; use Graph(edge_index, num_nodes)")


def _check_rows(name: str, rows: Tensor, axis: str, count: int, per: str) -> None:
    check_floats(name, rows, ("B", axis, "d") if getattr(rows, "ndim", 2) > 2 else (axis, "d"))
    check_length(name, rows.shape[-2], count, per)


@custom_op("check_degrees", fake=lambda degrees: degrees.new_empty(()))
def _check_degrees(degrees: Tensor) -> Tensor:
    """Returns 0, to be added to the degrees so that a compiler keeps the check."""
    message = 'edge_weight gives a node a negative degree, which norm="weighted" cannot take the root of'
    if degrees.is_cuda:
        torch._assert_async(~(degrees < 0).any(), message)
    elif (degrees < 0).any():
        node = int((degrees.flatten() < 0).nonzero()[0])
        raise ValueError(f"{message}: node {node} has {degrees.flatten()[node].item():g}")
    return degrees.new_zeros(())


def weighted_scales(degrees: Tensor) -> Tensor:
    """Each node's factor under ``norm="weighted"``."""
    return inverse_root(degrees + _check_degrees(degrees.detach()))
