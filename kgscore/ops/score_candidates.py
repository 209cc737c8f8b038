"""`score_candidates`: each query against its own short list of entities.

Queries and candidates form a bipartite graph, so this runs on the kernels of `aggregate`.
"""

import torch
from torch import Tensor

from ..arguments import METRICS, CandidatesCall, Slice, check_operands, flattened
from ..arguments.subsets import distinct_candidates
from ..formulas.scoring import candidate_scores
from ..graph import MOST_EDGES, Adjacency
from ..kernels import Kernels
from ..kernels.buffers import EdgeStep, Gradients, dense_rows
from ..options import Bias, Metric
from ..runtime.checks import as_ids, check_length, check_range, check_same_device, ids_in_range
from ..runtime.modes import mode_of
from .dispatch import NativeOp, formula_gradients


def score_candidates(
    queries: Tensor,
    entities: Tensor,
    candidates: Tensor,
    *,
    metric: Metric = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Scores each query against its own candidates, with no [B, K, d] gather: for sampled negatives and reranking.

    Args:
        queries: [B, d].
        entities: the table [N, d].
        candidates: ids [B, K]. The id -1 marks an empty slot, which scores -inf and has no gradient.
        metric: as in `score`.
        bias: as in `score`.
        sparse_grad: the table and the bias get sparse gradients, so that no cost depends on N. Each distinct
            candidate's row is then gathered, once.

    Returns:
        The scores [B, K], in the inputs' promoted dtype.

    Examples:
        >>> entities = torch.tensor([[1.0], [2.0], [3.0]])
        >>> kgscore.score_candidates(torch.ones(1, 1), entities, torch.tensor([[2, 0, -1]]))
        tensor([[3., 1., -inf]])
    """
    call = CandidatesCall(queries, entities, metric, candidates=candidates)
    check_operands(call, None if sparse_grad else bias)
    candidates = checked_candidates(call, candidates)
    if sparse_grad:
        among, candidates = distinct_candidates(candidates)
        check_operands(call, bias, among, sparse_grad, keep_order=True)
    call.candidates, vector, call.bias = candidates.int(), call.bias, None
    if vector is None:
        return call.shaped(SCORE_CANDIDATES(call).to(call.dtype))
    # The bias as a table of width 1, because the gradient of torch's gather adds with atomics.
    ones = vector.new_ones(call.queries.shape[0], 1)

    def biases(table: Tensor) -> Tensor:
        return SCORE_CANDIDATES(CandidatesCall(ones, table, "dot", candidates=call.candidates, dtype=call.dtype))

    # A masked candidate becomes an empty slot, so that its row is never read and its bias gets no gradient.
    call.candidates = call.candidates.masked_fill(biases(vector.detach()[:, None]).isneginf(), -1)
    return call.shaped((SCORE_CANDIDATES(call) + biases(vector[:, None])).to(call.dtype))


def checked_candidates(call: Slice, candidates: Tensor) -> Tensor:
    if isinstance(candidates, Tensor) and max(candidates.numel(), call.total_entities) >= MOST_EDGES:
        raise ValueError(f"candidates and entities must each number under {MOST_EDGES}")
    candidates = as_ids("candidates", flattened(call, "candidates", candidates, 1), ("B", "K"))
    check_length("candidates", candidates.shape[0], call.queries.shape[0], "query")
    check_same_device("candidates", candidates, "queries", call.queries)
    if not (candidates.is_cpu and mode_of([candidates]) == "ordinary"):
        return ids_in_range("candidates", candidates, call.total_entities, least=-1)
    check_range("candidates", candidates, call.total_entities, least=-1)  # in half the time of that op
    return candidates


def _by_query(candidates: Tensor) -> Adjacency:
    offsets = torch.arange(0, candidates.numel() + 1, candidates.shape[1], device=candidates.device)
    return Adjacency(offsets, candidates.contiguous().flatten(), None, None)


def _by_entity(candidates: Tensor, num_entities: int) -> Adjacency:
    """Sorting lets one thread add up each entity's gradient, in place of atomics. Empty slots sort first."""
    ids, order = candidates.flatten().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(num_entities + 1, dtype=ids.dtype, device=ids.device))
    slots = order.int()
    return Adjacency(offsets, slots.div(candidates.shape[1], rounding_mode="trunc"), slots, None)


def _forward(kernels: Kernels, call: CandidatesCall) -> Tensor:
    scores = call.queries.new_empty(call.candidates.shape, dtype=torch.float32)
    rows = dense_rows(call.queries), dense_rows(call.entities)
    if scores.numel():
        kernels.edge_scores(_by_query(call.candidates), *rows, call.metric, scores)
    return scores


def _keep(call: CandidatesCall, scores: Tensor) -> None:
    """L2's gradient needs the distances. They are copied, so that the caller may mask the scores in place."""
    call.result = scores.clone() if METRICS[call.metric].expands else None


def _backward(kernels: Kernels, call: CandidatesCall) -> list[Tensor]:
    assert call.upstream is not None
    out, weights = Gradients.allocate(call), call.upstream.contiguous()
    if not (weights.numel() and call.queries.numel() and call.entities.numel()):
        return [gradient.zero_() for gradient in out.present()]
    if call.result is not None:
        weights = (weights / -call.result).masked_fill_(call.result == 0, 0)
    queries, entities = dense_rows(call.queries), dense_rows(call.entities)
    # A distance's gradient depends on both rows of a pair, so each step also gets its node's rows.
    by_query, by_entity = (EdgeStep(metric=call.metric, node_rows=rows) for rows in (queries, entities))
    if out.queries is not None:
        kernels.aggregate(_by_query(call.candidates), entities, weights, by_query, out.queries)
    if out.entities is not None:
        kernels.aggregate(_by_entity(call.candidates, len(entities)), queries, weights, by_entity, out.entities)
    return out.present()


SCORE_CANDIDATES_BACKWARD = NativeOp(
    "score_candidates_backward",
    CandidatesCall,
    "Tensor[]",
    kernel=_backward,
    fake=lambda call: Gradients.allocate(call).present(),
    formula=lambda call: formula_gradients(candidate_scores, call),
)
SCORE_CANDIDATES = NativeOp(
    "score_candidates",
    CandidatesCall,
    kernel=_forward,
    formula=candidate_scores,
    keep=_keep,
    backward=SCORE_CANDIDATES_BACKWARD,
)
