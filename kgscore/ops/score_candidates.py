"""`score_candidates`: each query against its own short list of entities.

Queries and candidates form a bipartite graph, so this runs on the kernels of `aggregate`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import METRICS, Bias, Slice
from ..arguments.operands import candidate_operands
from ..graph import Adjacency
from ..kernels import kernels_of
from ..kernels.views import Gradients, dense_rows
from ..reference.piecewise import gradients_of
from ..reference.scoring import candidate_scores
from ..runtime.registration import Op, dense, savable


def score_candidates(
    queries: Tensor,
    entities: Tensor,
    candidates: Tensor,
    *,
    metric: str = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    """The scores [B, K] of the entities whose ids are in `candidates` [B, K], without gathering their rows.

    The id -1 marks an empty slot, which scores -inf and has no gradient. With `sparse_grad`, the table and the bias
    get sparse gradients, so that no cost depends on N. Each distinct candidate's row is then gathered, once.
    """
    operands, candidates = candidate_operands(queries, entities, candidates, metric, bias, sparse_grad)
    candidates, entities, bias = candidates.int(), operands.slice.entities, operands.slice.bias
    queries = queries.double() if operands.dtype == torch.float64 else queries
    scores = SCORE_CANDIDATES(CandidatesCall(queries, entities, candidates, metric))
    if bias is not None:
        # The bias as a table of width 1, because the gradient of torch's own gather adds with atomics.
        ones = bias.new_ones(queries.shape[0], 1)
        scores = scores + SCORE_CANDIDATES(CandidatesCall(ones, bias[:, None], candidates, "dot"))
    return scores.to(operands.dtype)


def _by_query(candidates: Tensor) -> Adjacency:
    offsets = torch.arange(len(candidates) + 1, device=candidates.device) * candidates.shape[1]
    return Adjacency(offsets, candidates.contiguous().flatten(), None, None)


def _by_entity(candidates: Tensor, num_entities: int) -> Adjacency:
    """Sorting lets one owner add up each entity's gradient, in place of atomics. Empty slots sort before all groups."""
    ids, order = candidates.flatten().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(num_entities + 1, dtype=ids.dtype, device=ids.device))
    slots = order.int()
    return Adjacency(offsets, slots.div(max(candidates.shape[1], 1), rounding_mode="trunc"), slots, None)


class CandidatesCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    candidates: Tensor
    metric: str


def _empty_scores(call: CandidatesCall) -> Tensor:
    return call.queries.new_empty(call.candidates.shape, dtype=torch.float32)


def _scores(call: CandidatesCall) -> Tensor:
    scores, rows = _empty_scores(call), (dense_rows(call.queries), dense_rows(call.entities))
    if scores.numel():
        kernels_of(scores).edge_scores(_by_query(call.candidates), *rows, call.metric, scores)
    return scores


def _twin(call: CandidatesCall) -> Tensor:
    return candidate_scores(Slice(call.queries, call.entities, None, call.metric), call.candidates)


class FusedCandidates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CandidatesCall, run: Callable[[CandidatesCall], Tensor], *_: Tensor) -> Tensor:
        scores, ctx.metric = run(call), call.metric
        # A copy, so that the caller may mask the scores in place.
        values = scores.clone() if METRICS[call.metric].expands else None
        ctx.save_for_backward(*savable((call.queries, call.entities, call.candidates)), values)
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (queries, entities, candidates, values), wanted = ctx.saved_tensors, [*ctx.needs_input_grad[2:], False]
        call = BackwardCall(queries, entities, dense(upstream), values, candidates, ctx.metric, wanted)
        out = Gradients.placed(SCORE_CANDIDATES_BACKWARD(call), wanted)
        return None, None, out.queries, out.entities


SCORE_CANDIDATES = Op(
    "score_candidates(Tensor queries, Tensor entities, Tensor candidates, str metric) -> Tensor",
    CandidatesCall,
    operands=2,
    kernel=_scores,
    fake=_empty_scores,
    twin=_twin,
    rule=FusedCandidates,
)


class BackwardCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    upstream: Tensor
    values: Tensor | None  # the scores, if the metric's gradient needs them
    candidates: Tensor
    metric: str
    wanted: list[bool]

    def empty_gradients(self) -> Gradients:
        return Gradients.allocate(self.queries, self.entities, self.wanted, self.entities.dtype)


def _backward(call: BackwardCall) -> list[Tensor]:
    out, weights, metric = call.empty_gradients(), call.upstream, call.metric
    if call.values is not None:
        weights = (weights / -call.values).masked_fill_(call.values == 0, 0)
    kernels, weights = kernels_of(weights), weights.contiguous()
    queries, entities = dense_rows(call.queries), dense_rows(call.entities)
    # A distance's gradient depends on both rows of a pair, and a product's only on the other one.
    own_query, own_entity = (None, None) if METRICS[metric].is_product else (queries, entities)
    if out.queries is not None and queries.numel():
        kernels.aggregate(_by_query(call.candidates), entities, weights, None, False, metric, own_query, out.queries)
    if out.entities is not None and entities.numel():
        by_entity = _by_entity(call.candidates, len(entities))
        kernels.aggregate(by_entity, queries, weights, None, False, metric, own_entity, out.entities)
    return out.present()


def _backward_twin(call: BackwardCall) -> list[Tensor]:
    def scores(queries: Tensor, entities: Tensor) -> Tensor:
        return _twin(CandidatesCall(queries, entities, call.candidates, call.metric))

    return gradients_of(scores, (call.queries, call.entities), call.wanted[:2], call.upstream)


SCORE_CANDIDATES_BACKWARD = Op(
    "score_candidates_backward(Tensor queries, Tensor entities, Tensor upstream, Tensor? values, Tensor candidates, "
    "str metric, bool[] wanted) -> Tensor[]",
    BackwardCall,
    operands=3,
    kernel=_backward,
    fake=lambda call: call.empty_gradients().present(),
    twin=_backward_twin,
)
