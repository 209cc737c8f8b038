"""`aggregate`, by gathering each edge's rows and scattering its message to its target."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments.messages import MESSAGES, AggregateCall
from .piecewise import WHOLE, Piece, gathering_spans, piecewise


class EdgeList(NamedTuple):
    sources: Tensor
    targets: Tensor
    types: Tensor | None
    kept: Tensor | None  # False for a masked edge

    def part(self, span: slice) -> "EdgeList":
        return EdgeList._make(None if ids is None else ids[span] for ids in self)

    def masked(self, per_edge: Tensor, value: float = 0) -> Tensor:
        """Replaces the masked edges' rows. Multiplying them by 0 would let a NaN or an infinity through."""
        return per_edge if self.kept is None else torch.where(self.kept[:, None], per_edge, value)

    def messages(self, message: str, factors: Tensor, x: Tensor, relations: Tensor | None = None) -> Tensor:
        """Each edge's factor times its message, as [..., E, d]."""
        rows = self.masked(x.index_select(-2, self.sources))
        if relations is not None and self.types is not None:
            rows = MESSAGES[message](rows, self.masked(relations.index_select(-2, self.types)))
        return self.masked(factors[:, None] * rows)


def aggregation(call: AggregateCall) -> Tensor:
    targets = torch.repeat_interleave(call.offsets.diff(), output_size=call.sources.shape[0])
    edges = EdgeList(call.sources.clamp(min=0), targets, call.types, call.sources >= 0 if call.is_masked else None)
    factors = torch.ones_like(targets, dtype=call.precision) if call.factors is None else call.factors
    factors = factors if call.weights is None else factors * call.incoming.arranged(call.weights)
    inputs = [tensor.to(call.precision) for tensor in (factors, call.x, call.relations) if tensor is not None]
    if call.reduce == "sum":
        out = _sum_by_target(edges, call, lambda part, *tensors: part.messages(call.message, *tensors), inputs)
    else:
        out = _extreme_by_target(edges, call, inputs)
    return with_bias_and_relu(out, call.bias, call.relu).to(call.dtype)


def with_bias_and_relu(out: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    out = out if bias is None else out + bias
    return out.relu() if relu else out


def _edge_spans(call: AggregateCall) -> list[slice]:
    """Each span of edges makes a whole result and a whole gradient of x, so it may be as large as either."""
    *batch, targets, width = call.result_shape
    row = width * (batch[0] if batch else 1)
    return gathering_spans(call.sources.shape[0], row, call.x, call.precision, least=row * targets)


def _sum_by_target(edges: EdgeList, call: AggregateCall, term: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    """For each node, the sum of `term` over its incoming edges. `term` gives a row for each edge, from a part of the
    edge list and from `inputs`: the edges' factors, x, and the relations if there are any."""
    shape = call.result_shape

    def formula(part: EdgeList, factors: Tensor, x: Tensor, *relations: Tensor) -> Tensor:
        return x.new_zeros(shape).index_add(-2, part.targets, term(part, factors, x, *relations))

    tables = [WHOLE] * (len(inputs) - 1)
    pieces = [Piece(partial(formula, edges.part(span)), (span, *tables), WHOLE) for span in _edge_spans(call)]
    return piecewise(pieces, inputs, call.precision, shape)


def _extreme_by_target(edges: EdgeList, call: AggregateCall, inputs: list[Tensor]) -> Tensor:
    """For each node, the maximum or minimum of its incoming messages.

    The extremes are found on detached inputs, a part of the edges at a time. To give them a gradient, each message that
    equals its node's extreme then adds ``message - message.detach()``, whose value is 0 and whose derivative is 1.
    """
    (factors, x, *relations) = constants = [tensor.detach() for tensor in inputs]
    worst = -torch.inf if call.reduce == "max" else torch.inf
    best = x.new_full(call.result_shape, worst)
    for span in _edge_spans(call):
        part = edges.part(span)
        sent = part.masked(part.messages(call.message, factors[span], x, *relations), worst)
        best = best.scatter_reduce(-2, part.targets[:, None].expand_as(sent), sent, f"a{call.reduce}")

    def is_extreme(part: EdgeList, *tensors: Tensor) -> Tensor:
        sent = part.messages(call.message, *tensors)
        return part.masked((sent == best.index_select(-2, part.targets)).to(sent.dtype))

    def zero_with_gradient(part: EdgeList, *tensors: Tensor) -> Tensor:
        sent = part.messages(call.message, *tensors)
        return torch.where((sent == best.index_select(-2, part.targets)) & sent.isfinite(), sent - sent.detach(), 0)

    zeros = _sum_by_target(edges, call, zero_with_gradient, inputs)
    zeros = zeros / _sum_by_target(edges, call, is_extreme, constants).clamp(min=1) if call.shares_ties else zeros
    degrees = x.new_zeros(best.shape[-2], 1).index_add(0, edges.targets, edges.masked(x.new_ones(factors.shape[0], 1)))
    return torch.where(degrees > 0, best + zeros, call.empty)
