"""The general form of `aggregate`: any message and reduction, on a batch or a masked graph.

Each gradient is again a sum over edges, so it runs on the forward pass's kernel. For x the edges are grouped by their
source, and for the relations by their type. So nothing is sorted, and nothing is added atomically.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments.messages import MESSAGES, Messages, Rule
from ..graph import Adjacency
from ..kernels import kernels_of
from ..kernels.views import Combining, Gathered, dense_rows, empty_like
from ..reference.aggregation import EdgeList, combined_messages
from ..reference.piecewise import gradients_of
from ..runtime.registration import Op, dense, save_call, saved_call


class CombineCall(NamedTuple):
    """A forward pass or, with `upstream`, a backward one."""

    x: Tensor
    relations: Tensor | None
    weights: Tensor | None
    upstream: Tensor | None
    extremes: Tensor | None  # the forward pass's result, if it is not a sum
    # The edges grouped by their target, by their source and by their type. Each has a further id for each edge.
    offsets: Tensor
    sources: Tensor
    edges: Tensor | None
    factors: Tensor | None
    types: Tensor | None
    back_offsets: Tensor
    back_targets: Tensor
    back_edges: Tensor | None
    back_factors: Tensor | None
    back_types: Tensor | None
    type_offsets: Tensor | None
    type_targets: Tensor | None
    type_edges: Tensor | None
    type_factors: Tensor | None
    type_sources: Tensor | None
    message: str
    reduce: str
    empty: float
    shares_ties: bool
    dtype: torch.dtype
    # Which gradients a backward pass gives. `torch.jit.trace` cannot record them as a list.
    wants_x: bool
    wants_relations: bool
    wants_weights: bool

    @property
    def wanted(self) -> tuple[bool, bool, bool]:
        return self.wants_x, self.wants_relations, self.wants_weights

    @property
    def backward_reads_x(self) -> bool:
        return self.reduce != "sum" or self.wants_relations or self.wants_weights

    @property
    def incoming(self) -> Adjacency:
        return Adjacency(self.offsets, self.sources, self.edges, self.factors)

    @property
    def outgoing(self) -> Adjacency:
        return Adjacency(self.back_offsets, self.back_targets, self.back_edges, self.back_factors)

    @property
    def by_type(self) -> Adjacency:
        assert self.type_offsets is not None and self.type_targets is not None
        return Adjacency(self.type_offsets, self.type_targets, self.type_edges, self.type_factors)


_ARGUMENTS = (
    "(Tensor x, Tensor? relations, Tensor? weights, Tensor? upstream, Tensor? extremes, "
    "Tensor offsets, Tensor sources, Tensor? edges, Tensor? factors, Tensor? types, "
    "Tensor back_offsets, Tensor back_targets, Tensor? back_edges, Tensor? back_factors, Tensor? back_types, "
    "Tensor? type_offsets, Tensor? type_targets, Tensor? type_edges, Tensor? type_factors, Tensor? type_sources, "
    "str message, str reduce, float empty, bool shares_ties, ScalarType dtype, "
    "bool wants_x, bool wants_relations, bool wants_weights)"
)


def combined(messages: Messages, weights: Tensor | None, normalised: bool, dtype: torch.dtype) -> Tensor:
    graph, types = messages.graph, None if messages.relations is None else messages.graph.types

    def group(adjacency: Adjacency, ids: Tensor | None) -> tuple[Any, ...]:
        return *(adjacency if normalised else adjacency.unnormalised()), ids

    groups = (
        *group(graph.incoming, None if types is None else types.incoming),
        *group(graph.outgoing, None if types is None else types.outgoing),
        *((None, None, None, None, None) if types is None else group(types.grouped, types.grouped_sources)),
    )
    fields = messages.x, messages.relations, weights, None, None, *groups, *messages.rule, dtype, False, False, False
    return COMBINE(CombineCall._make(fields))


def _run(call: CombineCall, adjacency: Adjacency, rows: Tensor, how: Combining, out: Tensor) -> Tensor:
    if out.numel() and rows.numel():
        weights = None if call.weights is None else call.weights.contiguous()
        kernels_of(out).aggregate(adjacency, rows, weights, None, False, "dot", None, out, how)
        return out
    return out.zero_()


def _rows(call: CombineCall) -> tuple[Tensor, Tensor | None, str]:
    """x, the relations and the message, as the kernels take them."""
    x = dense_rows(call.x) if call.upstream is None or call.backward_reads_x else call.x
    return (x, None, "copy") if call.relations is None else (x, dense_rows(call.relations), call.message)


def _empty_rows(call: CombineCall) -> Tensor:
    return empty_like(call.x, call.dtype)


def _combine(call: CombineCall) -> Tensor:
    x, relations, message = _rows(call)
    # A copy ignores its second row, but an extreme still reads one.
    second = Gathered(x, call.sources) if relations is None else Gathered(relations, call.types)
    reads = () if message == "copy" and call.reduce == "sum" else (second,)
    return _run(call, call.incoming, x, Combining(message, call.reduce, reads, call.empty), _empty_rows(call))


def _twin(call: CombineCall) -> Tensor:
    targets = torch.repeat_interleave(call.offsets.diff(), output_size=call.sources.shape[0])
    factors = torch.ones_like(targets, dtype=torch.float32) if call.factors is None else call.factors
    factors = factors if call.weights is None else factors * call.incoming.arranged(call.weights)
    edges = EdgeList(call.sources.clamp(min=0), targets, call.types, call.sources >= 0)
    rule = Rule(call.message, call.reduce, call.empty, call.shares_ties)
    return combined_messages(edges, factors, call.x, call.relations, rule).to(call.dtype)


def _empty_gradients(call: CombineCall) -> list[Tensor]:
    inputs = zip((call.x, call.relations, call.weights), call.wanted, strict=True)
    return [empty_like(tensor, tensor.dtype) for tensor, wanted in inputs if wanted and tensor is not None]


def _backward(call: CombineCall) -> list[Tensor]:
    assert call.upstream is not None
    (x, relations, message), upstream, extremes = _rows(call), dense_rows(call.upstream), call.extremes

    def selecting(name: str, types: Tensor | None, sources: Tensor | None, targets: Tensor | None) -> Combining:
        """For a combination that computes each message again. The ids that the edges are grouped by are None."""
        source = Gathered(x, sources)
        reads = source if relations is None else Gathered(relations, types), source
        return Combining(message, name, reads if extremes is None else (*reads, Gathered(extremes, targets)))

    def summing(other: Tensor | None, ids: Tensor | None) -> Combining:
        back = "copy" if relations is None else MESSAGES[message].back
        return Combining(back, "sum", () if other is None or back == "copy" else (Gathered(other, ids),))

    if extremes is not None and call.shares_ties:
        ties = _run(
            call, call.incoming, x, selecting("ties", call.types, call.sources, None), torch.empty_like(extremes)
        )
        upstream = torch.div(upstream, ties.clamp_(min=1), out=ties)
    gradients = _empty_gradients(call)
    outputs = iter(gradients)
    if call.wants_x:
        selected = selecting("source_gradient", call.back_types, None, call.back_targets)
        _run(
            call,
            call.outgoing,
            upstream,
            summing(relations, call.back_types) if extremes is None else selected,
            next(outputs),
        )
    if call.wants_relations:
        selected = selecting("relation_gradient", None, call.type_sources, call.type_targets)
        _run(
            call, call.by_type, upstream, summing(x, call.type_sources) if extremes is None else selected, next(outputs)
        )
    if call.wants_weights:
        selected = selecting("weight_gradient", call.back_types, None, call.back_targets)
        _run(call, call.outgoing, upstream, selected, next(outputs).zero_()[None])
    return gradients


def _backward_twin(call: CombineCall) -> list[Tensor]:
    def forward(x: Tensor, relations: Tensor | None, weights: Tensor | None) -> Tensor:
        return _twin(call._replace(x=x, relations=relations, weights=weights))

    assert call.upstream is not None
    return gradients_of(forward, (call.x, call.relations, call.weights), call.wanted, call.upstream)


class FusedCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CombineCall, run: Callable[[CombineCall], Tensor], *_: Tensor | None) -> Tensor:
        out, (wants_x, wants_relations, wants_weights) = run(call), ctx.needs_input_grad[2:]
        call = call._replace(wants_x=wants_x, wants_relations=wants_relations, wants_weights=wants_weights)
        if not call.backward_reads_x:  # so that the caller may change x in place, or free it
            call = call._replace(x=call.x.new_zeros(()).expand(call.x.shape))
        save_call(ctx, call, COMBINE.tensors, None if call.reduce == "sum" else out)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, extremes = saved_call(ctx)
        gradients = iter(COMBINE_BACKWARD(call._replace(upstream=dense(upstream), extremes=extremes)))
        return None, None, *[next(gradients) if want else None for want in call.wanted]


COMBINE = Op(
    f"combine{_ARGUMENTS} -> Tensor",
    CombineCall,
    operands=3,
    kernel=_combine,
    fake=_empty_rows,
    twin=_twin,
    rule=FusedCombine,
)
COMBINE_BACKWARD = Op(
    f"combine_backward{_ARGUMENTS} -> Tensor[]",
    CombineCall,
    operands=4,
    kernel=_backward,
    fake=_empty_gradients,
    twin=_backward_twin,
)
