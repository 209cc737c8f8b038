"""`aggregate`: the sparse half of a graph convolution.

A plain sum of rows takes two ops, and each is the other's derivative: ``aggregate`` sums rows along edges, and
``edge_dots`` takes the dot product of each edge's two rows. Relations, extremes, batches and masks take combine.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments.messages import Messages, Rule, weighted_scales
from ..graph import Adjacency, Graph
from ..kernels import kernels_of
from ..kernels.views import dense_rows, empty_like
from ..reference.aggregation import EdgeList, aggregate_messages, combined_messages, finished
from ..runtime.backends import has_kernels
from ..runtime.registration import Op, dense, save_call, saved_call
from .combine import combined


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
    """``out[v] = activation(bias + reduce of norm(u, v) * edge_weight * message over the edges u -> v)``.

    Args:
        x: [V, d], or a batch [B, V, d]. An edge's message is its source's row, unless there are `relations`.
        edge_weight: one per edge, in the order of the graph's ``edge_index``.
        activation: None or ``"relu"``.
        relations: [R, d], or [B, R, d]. The `message` then joins the source's row with that of the edge's type, by
            ``"mul"``, ``"add"``, or ``"complex"`` for the product of rows of (re, im, re, im, ...).
        reduce: ``"sum"``, ``"max"`` or ``"min"``. A node with no edge gets 0, and tied edges share the gradient.
        edge_mask: a boolean [E]. An edge marked False does not exist for this call, in degrees too.
    """
    return aggregated(Messages(graph, x, edge_weight, bias, activation, relations, Rule(message, reduce), edge_mask))


def aggregated(messages: Messages) -> Tensor:
    graph, x, weights, bias = messages.graph, messages.x, messages.weights, messages.bias
    # The reference works from the edge list, because a graph's stored factors are only float32.
    if not has_kernels((x, messages.relations, weights, bias)):
        return aggregate_messages(messages)
    incoming, outgoing = graph.incoming, graph.outgoing
    in_weights = weights is not None and graph.norm == "weighted"  # whether the normalisation goes into the weights
    if weights is not None and in_weights:
        # Built from the two ops, because torch's own scatter and gather add with atomics, forward or backward.
        # A masked edge takes part, with its weight of 0.
        incoming = (
            incoming._replace(neighbours=incoming.arranged(graph.sources)) if graph.kept is not None else incoming
        )
        outgoing = (
            outgoing._replace(neighbours=outgoing.arranged(graph.targets)) if graph.kept is not None else outgoing
        )
        incoming, outgoing = incoming.unnormalised(), outgoing.unnormalised()
        scales = weighted_scales(
            _summed(weights.new_ones(graph.num_nodes, 1), weights, incoming, outgoing, torch.float32)
        )
        weights = weights * EDGE_DOTS(EdgeDotsCall(scales, scales, *incoming, *outgoing))
    if x.ndim == 2 and messages.relations is None and messages.rule.reduce == "sum" and graph.kept is None:
        return AGGREGATE(AggregateCall(x, weights, bias, *incoming, *outgoing, messages.relu, messages.dtype))
    # Extremes stay float32, because the backward pass finds their edges by comparing with them.
    dtype = messages.dtype if bias is None and messages.rule.reduce == "sum" else torch.float32
    out = combined(messages, weights, not in_weights, dtype)
    return finished(out, bias, messages.relu).to(messages.dtype)


class AggregateCall(NamedTuple):
    x: Tensor
    weights: Tensor | None
    bias: Tensor | None
    # The edges grouped by the node that they enter, and then, for the derivatives, by the node that they leave.
    offsets: Tensor
    neighbours: Tensor
    edges: Tensor | None
    factors: Tensor | None
    back_offsets: Tensor
    back_neighbours: Tensor
    back_edges: Tensor | None
    back_factors: Tensor | None
    relu: bool
    dtype: torch.dtype


class EdgeDotsCall(NamedTuple):
    """For each edge u -> v, in the user's order: its factor times ``own[v] . other[u]``."""

    own: Tensor
    other: Tensor
    offsets: Tensor
    neighbours: Tensor
    edges: Tensor | None
    factors: Tensor | None
    back_offsets: Tensor
    back_neighbours: Tensor
    back_edges: Tensor | None
    back_factors: Tensor | None


def _incoming(call: AggregateCall | EdgeDotsCall) -> Adjacency:
    return Adjacency(call.offsets, call.neighbours, call.edges, call.factors)


def _outgoing(call: AggregateCall | EdgeDotsCall) -> Adjacency:
    return Adjacency(call.back_offsets, call.back_neighbours, call.back_edges, call.back_factors)


def _edge_list(call: AggregateCall | EdgeDotsCall) -> tuple[Tensor, Tensor, Tensor]:
    """Each edge's source, target and factor, in the user's order."""
    targets = torch.repeat_interleave(call.offsets.diff(), output_size=call.neighbours.shape[0])
    factors = torch.ones_like(targets, dtype=torch.float32) if call.factors is None else call.factors
    places = slice(None) if call.edges is None else call.edges.argsort()
    return call.neighbours[places], targets[places], factors[places]


def _summed(x: Tensor, weights: Tensor | None, incoming: Adjacency, outgoing: Adjacency, dtype: torch.dtype) -> Tensor:
    return AGGREGATE(AggregateCall(x, weights, None, *incoming, *outgoing, False, dtype))


def _empty_rows(call: AggregateCall) -> Tensor:
    return empty_like(call.x, call.dtype)


def _aggregate(call: AggregateCall) -> Tensor:
    out = _empty_rows(call)
    if out.numel():
        weights = None if call.weights is None else call.weights.contiguous()
        bias = None if call.bias is None else call.bias.contiguous()
        kernels_of(out).aggregate(_incoming(call), dense_rows(call.x), weights, bias, call.relu, "dot", None, out)
    return out


def _aggregate_twin(call: AggregateCall) -> Tensor:
    sources, targets, factors = _edge_list(call)
    factors = factors if call.weights is None else factors * call.weights
    out = combined_messages(EdgeList(sources, targets), factors, call.x, None, Rule())
    return finished(out, call.bias, call.relu).to(call.dtype)


class FusedAggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: AggregateCall, run: Callable[[AggregateCall], Tensor], *_: Tensor | None) -> Tensor:
        out, ctx.x_dtype, ctx.wanted = run(call), call.x.dtype, ctx.needs_input_grad[2:]
        # Only the weights' gradient needs x, and nothing needs the bias.
        needed = call._replace(x=call.x if ctx.wanted[1] else None, bias=None)  # type: ignore[arg-type]
        save_call(ctx, needed, AGGREGATE.tensors, out if call.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (call, out), (wants_x, wants_weights, wants_bias), gradient = saved_call(ctx), ctx.wanted, dense(upstream)
        gradient = dense_rows(gradient) if out is None else torch.ops.aten.threshold_backward(gradient, out, 0)
        incoming, outgoing = _incoming(call), _outgoing(call)
        return (
            None,
            None,
            _summed(gradient, call.weights, outgoing, incoming, ctx.x_dtype) if wants_x else None,
            EDGE_DOTS(EdgeDotsCall(gradient, call.x, *incoming, *outgoing)) if wants_weights else None,
            gradient.sum(0, dtype=torch.float32) if wants_bias else None,
        )


AGGREGATE = Op(
    "aggregate(Tensor x, Tensor? weights, Tensor? bias, Tensor offsets, Tensor neighbours, Tensor? edges, "
    "Tensor? factors, Tensor back_offsets, Tensor back_neighbours, Tensor? back_edges, Tensor? back_factors, "
    "bool relu, ScalarType dtype) -> Tensor",
    AggregateCall,
    operands=3,
    kernel=_aggregate,
    fake=_empty_rows,
    twin=_aggregate_twin,
    rule=FusedAggregate,
)


def _zero_dots(call: EdgeDotsCall) -> Tensor:
    return call.own.new_zeros(call.neighbours.shape, dtype=torch.float32)


def _edge_dots(call: EdgeDotsCall) -> Tensor:
    out = _zero_dots(call)
    if out.numel() and call.own.numel():
        kernels_of(out).edge_scores(_incoming(call), dense_rows(call.own), dense_rows(call.other), "dot", out)
    return out


def _edge_dots_twin(call: EdgeDotsCall) -> Tensor:
    sources, targets, factors = _edge_list(call)
    return factors * (call.own.float().index_select(0, targets) * call.other.float().index_select(0, sources)).sum(1)


class FusedEdgeDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: EdgeDotsCall, run: Callable[[EdgeDotsCall], Tensor], *_: Tensor) -> Tensor:
        save_call(ctx, call, EDGE_DOTS.tensors)
        return run(call)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (call,) = saved_call(ctx)
        incoming, outgoing = _incoming(call), _outgoing(call)
        d_own = _summed(call.other, upstream, incoming, outgoing, call.own.dtype)
        return None, None, d_own, _summed(call.own, upstream, outgoing, incoming, call.other.dtype)


EDGE_DOTS = Op(
    "edge_dots(Tensor own, Tensor other, Tensor offsets, Tensor neighbours, Tensor? edges, Tensor? factors, "
    "Tensor back_offsets, Tensor back_neighbours, Tensor? back_edges, Tensor? back_factors) -> Tensor",
    EdgeDotsCall,
    operands=2,
    kernel=_edge_dots,
    fake=_zero_dots,
    twin=_edge_dots_twin,
    rule=FusedEdgeDots,
)
