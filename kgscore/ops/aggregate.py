"""`aggregate`: the sparse half of a graph convolution.

Each gradient is again a sum over edges, so it runs on the forward pass's kernel. For x the edges are grouped by their
source, and for the relations by their type. So nothing is sorted, and nothing is added atomically.
"""

from itertools import compress
from typing import Literal

import torch
from torch import Tensor

from ..arguments.messages import AggregateCall, aggregate_call, check_graph
from ..formulas.aggregation import aggregation, with_bias_and_relu
from ..graph import Adjacency, Graph, inverse_root
from ..kernels import Kernels
from ..kernels.buffers import EdgeStep, Gathered, dense_rows, empty_like
from ..options import Message, Reduce
from ..runtime.checks import check_choice
from ..runtime.registration import custom_op
from .dispatch import NativeOp, formula_gradients


def aggregate(
    graph: Graph,
    x: Tensor,
    *,
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Literal["relu"] | None = None,
    relations: Tensor | None = None,
    message: Message = "mul",
    reduce: Reduce = "sum",
    edge_mask: Tensor | None = None,
) -> Tensor:
    """``out[v] = activation(bias + reduce of norm(u, v) * edge_weight * message over the edges u -> v)``.

    Args:
        graph: the edges and their normalisation.
        x: a row for each source, [V, d] or a batch [B, V, d]. Without `relations`, that row is an edge's message.
        edge_weight: [E], in the order of the graph's ``edge_index``.
        bias: [d].
        activation: applied last.
        relations: [R, d], or [B, R, d], for a graph with edge types.
        message: how the source's row is joined with the row of the edge's type: ``"mul"``, ``"add"``, or ``"complex"``
            for the product of rows of (re, im, re, im, ...).
        reduce: how a node combines its messages. A node with no edge gets 0, and tied edges share the gradient.
        edge_mask: a boolean [E]. An edge marked False does not exist for this call, in degrees too.

    Returns:
        A row for each target, [V, d], or [B, V, d] if `x` or `relations` is a batch, in the inputs' promoted dtype.

    Examples:
        >>> graph = kgscore.Graph(torch.tensor([[0, 1], [2, 2]]), 3, norm="right")
        >>> kgscore.aggregate(graph, torch.tensor([[1.0], [3.0], [9.0]])).flatten()
        tensor([0., 0., 2.])
    """
    check_graph(graph)
    check_choice("activation", activation, (None, "relu"))
    check_choice("reduce", reduce, ("sum", "max", "min"))
    graph = graph if edge_mask is None else graph.masked(edge_mask)
    call = aggregate_call(graph, x, edge_weight, bias, relations, message)
    call.relu, call.reduce = activation == "relu", reduce
    return aggregated(graph, call)


def aggregated(graph: Graph, call: AggregateCall) -> Tensor:
    """The result of a checked call."""
    # The factors that a graph stores ignore the weights, and are only float32.
    if call.weights is not None and graph.norm == "weighted":
        _set_normalised_weights(call, _normalised_by_weight(graph, call.weights))
    elif call.dtype is torch.float64 and graph.norm != "none":
        factors = graph._edge_factors(torch.float64)
        _set_normalised_weights(call, factors if call.weights is None else factors * call.weights)
    elif call.weights is None:  # only weights are read in the user's order, and each tensor adds to a call's fixed cost
        call.edges = call.back_edges = call.type_edges = None
    if call.reduce == "sum":
        return AGGREGATE(call)
    # The backward pass finds the edges that reached an extreme by comparing with it, so it must be kept as it was.
    bias, relu, dtype = call.bias, call.relu, call.dtype
    call.bias, call.relu, call.dtype = None, False, call.precision
    return with_bias_and_relu(AGGREGATE(call), bias, relu).to(dtype)


def _set_normalised_weights(call: AggregateCall, weights: Tensor) -> None:
    call.weights, call.factors, call.back_factors, call.type_factors = weights, None, None, None


def _normalised_by_weight(graph: Graph, weights: Tensor) -> Tensor:
    """The weights under ``norm="weighted"``. The op sums the degrees, because torch's scatter adds with atomics."""
    call = aggregate_call(graph, weights.new_ones(graph.num_nodes, 1))
    _set_normalised_weights(call, weights)
    degrees = AGGREGATE(call)[:, 0]
    scales = inverse_root(degrees + _check_degrees(degrees.detach()))
    # Each device's gather whose gradient is added in a fixed order.
    if scales.is_cpu:
        return weights * (scales.index_select(0, graph.sources) * scales.index_select(0, graph.targets))
    return weights * (scales[graph.sources] * scales[graph.targets])


@custom_op("check_degrees", fake=lambda degrees: degrees.new_empty(()))
def _check_degrees(degrees: Tensor) -> Tensor:
    """Returns 0, to be added to the degrees so that a compiler keeps the check."""
    message = 'edge_weight gives a node a negative degree, which norm="weighted" cannot take the root of'
    if degrees.is_cuda:
        torch._assert_async(~(degrees < 0).any(), message)
    elif (degrees < 0).any():
        node = int((degrees < 0).nonzero()[0])
        raise ValueError(f"{message}: node {node} has {degrees[node].item():g}")
    return degrees.new_zeros(())


def _over_edges(
    kernels: Kernels, call: AggregateCall, adjacency: Adjacency, rows: Tensor, step: EdgeStep, out: Tensor
) -> Tensor:
    if out.numel():
        kernels.aggregate(adjacency, rows, None if call.weights is None else call.weights.contiguous(), step, out)
    return out


def _forward(kernels: Kernels, call: AggregateCall) -> Tensor:
    x, bias = dense_rows(call.x), None if call.bias is None else call.bias.contiguous()
    if call.relations is not None:
        message, reads = call.message, [Gathered(dense_rows(call.relations), call.types)]
    else:  # a copy ignores its second row, but an extreme still reads one
        message, reads = "copy", [] if call.reduce == "sum" else [Gathered(x, call.sources)]
    step = EdgeStep(message, call.reduce, reads, call.empty, bias, call.relu)
    return _over_edges(kernels, call, call.incoming, x, step, x.new_empty(*call.result_shape, dtype=call.dtype))


def _keep(call: AggregateCall, out: Tensor) -> None:
    assert call.wanted is not None
    _, wants_relations, wants_weights, _ = call.wanted
    call.bias, call.result = None, out if call.relu or call.reduce != "sum" else None
    # Where only x's shape is needed, one unread row stands for it, so that the caller may change x in place or free it.
    if call.reduce == "sum" and not (wants_relations or wants_weights):
        call.x = call.x.new_empty_strided(call.x.shape, (0, 0, 1)[-call.x.ndim :])


def _backward(call: AggregateCall) -> list[Tensor]:
    """The ReLU's and the bias's gradients are torch's. The others are sums over edges."""
    assert call.upstream is not None and call.wanted is not None
    if call.relu:
        call.upstream = torch.ops.aten.threshold_backward(call.upstream, call.result, 0)
        call.relu, call.result = False, None
    upstream, (*others, wants_bias) = call.upstream, call.wanted
    d_bias = [upstream.sum(list(range(upstream.ndim - 1)), dtype=torch.float32)] if wants_bias else []
    call.wanted = [*others, False]
    return [*(AGGREGATE_BACKWARD(call) if True in others else ()), *d_bias]


def _edge_gradients(kernels: Kernels, call: AggregateCall) -> list[Tensor]:
    assert call.upstream is not None and call.wanted is not None
    wants_x, wants_relations, wants_weights, _ = call.wanted
    x, upstream, extremes = dense_rows(call.x), dense_rows(call.upstream), call.result
    # A copy ignores its second row, so without relations any row serves.
    relations, message = (x, "copy") if call.relations is None else (dense_rows(call.relations), call.message)

    def recomputing(combination: str, types: Tensor | None, sources: Tensor | None, targets: Tensor | None) -> EdgeStep:
        """A step that computes each edge's message again. The ids that the edges are grouped by are None."""
        reads = [Gathered(relations, sources if message == "copy" else types), Gathered(x, sources)]
        return EdgeStep(message, combination, reads if extremes is None else [*reads, Gathered(extremes, targets)])

    # A sum's gradient sends each target's upstream gradient, joined with the message's other row.
    backward = {"add": "copy", "complex": "conjugate"}.get(message, message)
    if extremes is not None and call.shares_ties:
        step = recomputing("ties", call.types, call.sources, None)
        ties = _over_edges(kernels, call, call.incoming, x, step, torch.empty_like(extremes))
        upstream = torch.div(upstream, ties.clamp_(min=1), out=ties)
    inputs = compress((call.x, call.relations, call.weights), call.wanted)
    outputs = iter(gradients := [empty_like(tensor, tensor.dtype) for tensor in inputs if tensor is not None])
    outgoing = Adjacency(call.back_offsets, call.back_targets, call.back_edges, call.back_factors)
    if wants_x:
        step = EdgeStep(backward, "sum", [] if backward == "copy" else [Gathered(relations, call.back_types)])
        if extremes is not None:
            step = recomputing("source_gradient", call.back_types, None, call.back_targets)
        _over_edges(kernels, call, outgoing, upstream, step, next(outputs))
    if wants_relations:
        step = EdgeStep(backward, "sum", [] if backward == "copy" else [Gathered(x, call.type_sources)])
        if extremes is not None:
            step = recomputing("relation_gradient", None, call.type_sources, call.type_targets)
        assert call.type_offsets is not None and call.type_targets is not None
        by_type = Adjacency(call.type_offsets, call.type_targets, call.type_edges, call.type_factors)
        _over_edges(kernels, call, by_type, upstream, step, next(outputs))
    if wants_weights:
        out = next(outputs).zero_()
        if not (out.numel() and x.numel()):
            return gradients
        if message != "copy" or extremes is not None or x.ndim == 3 or call.is_masked:
            step = recomputing("weight_gradient", call.back_types, None, call.back_targets)
            _over_edges(kernels, call, outgoing, upstream, step, out[None])
        else:  # a plain dot product for each edge, which has a faster kernel
            kernels.edge_scores(call.incoming, upstream, x, "dot", out)
    return gradients


AGGREGATE_BACKWARD = NativeOp(
    "aggregate_backward",
    AggregateCall,
    "Tensor[]",
    kernel=_edge_gradients,
    formula=lambda call: formula_gradients(aggregation, call),
)
AGGREGATE = NativeOp("aggregate", AggregateCall, kernel=_forward, formula=aggregation, keep=_keep, backward=_backward)
