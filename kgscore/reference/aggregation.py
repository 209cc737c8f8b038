"""`aggregate`, by gathering and scattering along the edge list."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments.messages import MESSAGES, Messages, Rule, weighted_scales
from ..graph import Graph
from .piecewise import WHOLE, Piece, gathering_spans, piecewise, taking_sparse_gradients


class EdgeList(NamedTuple):
    sources: Tensor
    targets: Tensor
    types: Tensor | None = None
    kept: Tensor | None = None  # False for a masked edge

    def part(self, span: slice) -> "EdgeList":
        return EdgeList._make(None if ids is None else ids[span] for ids in self)

    def blanked(self, per_edge: Tensor, value: float = 0) -> Tensor:
        """A masked edge must add nothing, even if one of its rows is not finite."""
        return per_edge if self.kept is None else torch.where(self.kept[:, None], per_edge, value)

    def sent(self, message: str, factors: Tensor, x: Tensor, relations: Tensor | None = None) -> Tensor:
        """Each edge's factor times its message, as [..., E, d]."""
        rows = self.blanked(x.index_select(-2, self.sources))
        if relations is not None and self.types is not None:
            rows = MESSAGES[message].formula(rows, self.blanked(relations.index_select(-2, self.types)))
        return self.blanked(factors[:, None] * rows)


def _edge_factors(graph: Graph, weights: Tensor) -> Tensor:
    """Each edge's weight times its normalisation."""
    received, sent = (degrees.clamp(min=1).to(weights.dtype) for degrees in graph.degrees())
    if graph.norm == "both":
        return weights * (sent.index_select(0, graph.sources) * received.index_select(0, graph.targets)).rsqrt()
    if graph.norm == "right":
        return weights / received.index_select(0, graph.targets)
    if graph.norm == "weighted":
        scales = weighted_scales(weights.new_zeros(graph.num_nodes).index_add(0, graph.targets, weights))
        return weights * scales.index_select(0, graph.sources) * scales.index_select(0, graph.targets)
    return weights


def _summed(edges: EdgeList, term: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    """For each node, the sum of term(some edges, their factors, x, any relations) over its edges."""

    def formula(part: EdgeList, factors: Tensor, x: Tensor, *relations: Tensor) -> Tensor:
        return x.new_zeros(x.shape).index_add(-2, part.targets.long(), term(part, factors, x, *relations))

    x = inputs[1]
    pieces = [
        Piece(partial(formula, edges.part(span)), (span, *[WHOLE] * (len(inputs) - 1)), (WHOLE,))
        for span in _spans(edges, x)
    ]
    return piecewise(pieces, inputs, x.dtype, x.shape, x.dtype)


def _spans(edges: EdgeList, x: Tensor) -> list[slice]:
    return gathering_spans(edges.sources.shape[0], x.shape[-1] * (x.shape[0] if x.ndim == 3 else 1), x, x.dtype)


def _extremes(edges: EdgeList, rule: Rule, inputs: list[Tensor]) -> Tensor:
    """The extremes are found without a gradient. Terms that are 0 then carry it to the edges that reached them."""
    (factors, x, *relations) = constants = [tensor.detach() for tensor in inputs]
    worst = -torch.inf if rule.reduce == "max" else torch.inf
    best = x.new_full(x.shape, worst)
    for span in _spans(edges, x):
        part = edges.part(span)
        sent = part.blanked(part.sent(rule.message, factors[span], x, *relations), worst)
        best = best.scatter_reduce(-2, part.targets.long()[:, None].expand_as(sent), sent, f"a{rule.reduce}")

    def ties(part: EdgeList, *tensors: Tensor) -> Tensor:
        sent = part.sent(rule.message, *tensors)
        return part.blanked((sent == best.index_select(-2, part.targets)).to(sent.dtype))

    def carriers(part: EdgeList, *tensors: Tensor) -> Tensor:
        sent = part.sent(rule.message, *tensors)
        return torch.where((sent == best.index_select(-2, part.targets)) & sent.isfinite(), sent - sent.detach(), 0)

    zeros = _summed(edges, carriers, inputs)
    zeros = zeros / _summed(edges, ties, constants).clamp(min=1) if rule.shares_ties else zeros
    degrees = x.new_zeros(x.shape[-2], 1).index_add(0, edges.targets, edges.blanked(torch.ones_like(factors)[:, None]))
    return torch.where(degrees > 0, best + zeros, rule.empty)


def combined_messages(edges: EdgeList, factors: Tensor, x: Tensor, relations: Tensor | None, rule: Rule) -> Tensor:
    """``out[v] = reduce of factor * message(x[u], relations[r]) over the edges u -> v``, in the factors' dtype."""
    inputs = [tensor.to(factors.dtype) for tensor in (factors, x, relations) if tensor is not None]
    if rule.reduce != "sum":
        return _extremes(edges, rule, inputs)
    return _summed(edges, lambda part, *tensors: part.sent(rule.message, *tensors), inputs)


def finished(out: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    out = out if bias is None else out + bias
    return out.relu() if relu else out


def aggregate_messages(messages: Messages) -> Tensor:
    graph, weights = messages.graph, messages.weights
    if weights is None:
        weights = (torch.ones_like(graph.sources) if graph.kept is None else graph.kept).to(messages.precision)
    edges = EdgeList(graph.sources, graph.targets, None if graph.types is None else graph.types.of_edges, graph.kept)
    out = combined_messages(edges, _edge_factors(graph, weights), messages.x, messages.relations, messages.rule)
    return taking_sparse_gradients(finished(out, messages.bias, messages.relu).to(messages.dtype))


def aggregate(
    graph: Graph,
    x: Tensor,
    *,
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    relations: Tensor | None = None,
    message: str = "mul",
    reduce: str = "sum",
    edge_mask: Tensor | None = None,
) -> Tensor:
    rule = Rule(message, reduce)
    return aggregate_messages(Messages(graph, x, edge_weight, bias, activation, relations, rule, edge_mask))
