"""`aggregate`, by gathering and scattering along the edge list."""

from functools import partial

import torch
from torch import Tensor

from ..arguments.messages import Messages, weighted_scales
from ..graph import Graph
from .piecewise import WHOLE, Piece, gathering_spans, piecewise, taking_sparse_gradients


def _edge_factors(graph: Graph, weights: Tensor) -> Tensor:
    """Each edge's weight times its normalisation."""

    def degrees(ends: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(graph.num_nodes).index_add(0, ends, values)

    def edge_counts(ends: Tensor) -> Tensor:
        return degrees(ends, torch.ones_like(ends)).index_select(0, ends).to(weights.dtype)

    if graph.norm == "both":
        return weights * (edge_counts(graph.sources) * edge_counts(graph.targets)).rsqrt()
    if graph.norm == "right":
        return weights / edge_counts(graph.targets)
    if graph.norm == "weighted":
        scales = weighted_scales(degrees(graph.targets, weights))
        return weights * scales.index_select(0, graph.sources) * scales.index_select(0, graph.targets)
    return weights


def _scatter(sources: Tensor, targets: Tensor, factors: Tensor, x: Tensor) -> Tensor:
    return x.new_zeros(x.shape).index_add(0, targets.long(), factors[:, None] * x.index_select(0, sources.long()))


def summed_messages(
    sources: Tensor, targets: Tensor, factors: Tensor, x: Tensor, bias: Tensor | None, relu: bool
) -> Tensor:
    """``out[v] = relu?(bias + sum of factor * x[u] over the edges u -> v)``, in the dtype of the factors."""
    x = x.to(factors.dtype)
    pieces = [
        Piece(partial(_scatter, sources[edges], targets[edges]), (edges, WHOLE), (WHOLE,))
        for edges in gathering_spans(factors.shape[0], x.shape[1], x, x.dtype)
    ]
    out = piecewise(pieces, [factors, x], x.dtype, x.shape, x.dtype)
    out = out if bias is None else out + bias
    return out.relu() if relu else out


def aggregate_messages(messages: Messages) -> Tensor:
    graph, weights = messages.graph, messages.weights
    if weights is None:
        weights = torch.ones_like(graph.sources, dtype=messages.precision)
    factors = _edge_factors(graph, weights)
    out = summed_messages(graph.sources, graph.targets, factors, messages.x, messages.bias, messages.relu)
    return taking_sparse_gradients(out.to(messages.dtype))


def aggregate(
    graph: Graph,
    x: Tensor,
    *,
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    return aggregate_messages(Messages(graph, x, edge_weight, bias, activation))
