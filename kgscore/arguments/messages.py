"""The arguments of `aggregate`, checked and put in one form for the kernels and for the reference."""

import torch
from torch import Tensor

from ..graph import Graph, inverse_root
from ..runtime.checks import check_choice, check_floats, check_length, check_same_device
from ..runtime.registration import custom_op


class Messages:
    """`weights` is None or has one entry per edge, added loops included. It and `bias` are in `precision`."""

    def __init__(
        self, graph: Graph, x: Tensor, edge_weight: Tensor | None, bias: Tensor | None, activation: str | None
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(
                f"graph must be a kgscore.Graph, got {type(graph).__name__}; use Graph(edge_index, num_nodes)"
            )
        check_floats("x", x, ("V", "d"))
        check_length("x", x.shape[0], graph.num_nodes, "node")
        check_same_device("x", x, "the graph", graph.sources)
        check_choice("activation", activation, (None, "relu"))
        self.graph, self.x, self.relu, self.dtype = graph, x, activation == "relu", x.dtype
        for name, vector, length, per in (
            ("edge_weight", edge_weight, graph.num_edges, "edge"),
            ("bias", bias, x.shape[1], "column"),
        ):
            if vector is not None:
                check_floats(name, vector, (f"{per}s",))
                check_length(name, vector.shape[0], length, per)
                check_same_device(name, vector, "x", x)
                self.dtype = torch.promote_types(self.dtype, vector.dtype)
        self.precision = torch.promote_types(self.dtype, torch.float32)
        self.bias = None if bias is None else bias.to(self.precision)
        self.weights = None if edge_weight is None else edge_weight.to(self.precision)
        if self.weights is not None and graph.sources.shape[0] > graph.num_edges:
            self.weights = torch.nn.functional.pad(self.weights, (0, graph.sources.shape[0] - graph.num_edges), value=1)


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
