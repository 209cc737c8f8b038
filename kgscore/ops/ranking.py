"""`rank` and `topk`, and `prepare`, which makes a snapshot of the table for them."""

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import RankingCall, check_operands, checked_targets, ids_of_answers
from ..arguments.metrics import check_metric
from ..arguments.subsets import Subset
from ..formulas.ranking import TIES, best_entities, rank_from_counts, ranks
from ..kernels import KERNELS, Kernels
from ..options import Bias, Metric, Ties
from ..prepared import Codes, Prepared
from ..runtime.backends import backend
from ..runtime.checks import check_choice, check_count, check_floats
from ..runtime.modes import can_be_kept
from .dispatch import Op


def rank(
    queries: Tensor,
    entities: Tensor | Prepared,
    target: Tensor,
    *,
    exclude: Answers | None = None,
    ties: Ties = "realistic",
    metric: Metric | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> Tensor:
    """Where each query's target stands among all entities.

    On a given backend, a pair's score depends only on its two rows and its bias. So identical rows tie exactly, and the
    result does not change with the batch size, the number of threads or autocast.

    Args:
        queries: [B, d], or [..., d] as in `score`.
        entities: the table [N, d], or the result of `prepare`.
        target: an id for each query [B].
        exclude: for each query, the entities that are not counted: the filter. It may hold the target.
        ties: whether the entities that tie with the target stand behind it (``"optimistic"``), before it
            (``"pessimistic"``), or half and half (``"realistic"``). ``"bounds"`` gives the first two at once.
        metric: as in `score`. By default it is a prepared table's metric, or else ``"dot"``.
        bias: as in `score`.
        among: the ids of the only entities to consider. It must hold the targets.

    Returns:
        The ranks from 1, as float64 [B], or [2, B] for ``"bounds"``. A rank is NaN if any score that counts is.

    Examples:
        >>> queries, entities = torch.ones(1, 1), torch.tensor([[3.0], [2.0], [2.0], [1.0]])
        >>> kgscore.rank(queries, entities, torch.tensor([1])).tolist()
        [2.5]
    """
    call, subset = _ranking_call(queries, entities, exclude, metric, bias, among)
    check_choice("ties", ties, TIES)
    call.target, call.ties = checked_targets(call, target, subset), ties
    return call.shaped(RANK(call), axis=-1)


def topk(
    queries: Tensor,
    entities: Tensor | Prepared,
    k: int,
    *,
    exclude: Answers | None = None,
    metric: Metric | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query's best entities, by the same scores as `rank`. Ties go to the lower id, and NaN comes first.

    Args:
        k: how many to list. The other arguments are those of `rank`.
        exclude: for each query, entities that are never listed. Nor is one whose bias is -inf.

    Returns:
        The float32 scores [B, k] and the ids [B, k], best first. A slot that is left empty holds -inf and the id -1.
            The scores carry no gradient; `score_candidates` on the ids gives one.

    Examples:
        >>> queries, entities = torch.ones(1, 1), torch.tensor([[1.0], [3.0], [2.0]])
        >>> kgscore.topk(queries, entities, 2)
        (tensor([[3., 2.]]), tensor([[1, 2]]))
    """
    call, subset = _ranking_call(queries, entities, exclude, metric, bias, among)
    check_count("k", k)
    call.k = k
    scores, ids = TOPK(call)
    ids = ids if subset is None else subset.table_ids(ids)
    return (scores, ids) if call.leading is None else (call.shaped(scores), call.shaped(ids))


def prepare(entities: Tensor, *, metric: Metric = "dot") -> Prepared:
    """A snapshot of the table, with its 8-bit codes, for serving a few queries at a time with `rank` and `topk`.

    Their results are the same, but a call reads a quarter of the bytes. With `among`, or where the backend or the
    metric has no screen, a prepared table is no faster than a tensor.

    Args:
        entities: the table [N, d]. Later changes to it do not reach the snapshot.
        metric: the only metric that the snapshot serves.

    Returns:
        What `rank` and `topk` take in the table's place. It has 1.3 times the size of a float32 table.

    Examples:
        >>> table = kgscore.prepare(torch.eye(3))
        >>> kgscore.topk(torch.tensor([[0.0, 1.0, 0.0]]), table, 1)[1]
        tensor([[1]])
    """
    check_floats("entities", entities, ("N", "d"))
    check_metric(metric, entities.shape[1])
    prepared = Prepared(entities.detach().clone(memory_format=torch.contiguous_format), metric)
    _codes_of(prepared)
    return prepared


def _ranking_call(
    queries: Tensor,
    entities: Tensor | Prepared,
    exclude: Answers | None,
    metric: Metric | None,
    bias: Bias,
    among: Tensor | None,
) -> tuple[RankingCall, Subset | None]:
    if isinstance(entities, Prepared):
        if metric not in (None, entities.metric):
            raise ValueError(f"entities were prepared for the metric {entities.metric!r}, got metric {metric!r}")
        call = RankingCall(queries, entities.entities, entities.metric)
        if among is None and (codes := _codes_of(entities)) is not None:
            call.codes, call.codes_maker = codes
    else:
        call = RankingCall(queries, entities, "dot" if metric is None else metric)
    subset = check_operands(call, bias, among)
    if exclude is not None:
        call.starts, call.ends, call.ids = ids_of_answers(call, "exclude", exclude, subset)
    return call, subset


def _codes_of(prepared: Prepared) -> Codes | None:
    """A prepared table's codes for the backend in use. They are made when first needed."""
    table = prepared.entities
    name = backend(table.device)
    codes = prepared.codes.get(name)
    if codes is None and table.dtype != torch.float64 and can_be_kept(table):
        codes = KERNELS[name].prepare(table, prepared.metric)
        if codes is not None:
            prepared.codes[name] = codes
    return codes


def _rank(kernels: Kernels, call: RankingCall) -> Tensor:
    scores = call.per_query(dtype=torch.float32)
    counts = scores.new_empty((3, call.queries.shape[0]), dtype=torch.int64)
    kernels.target_scores(call, scores)
    kernels.rank(call, scores, counts)
    return rank_from_counts(counts, scores, call.ties)


def _topk(kernels: Kernels, call: RankingCall) -> tuple[Tensor, Tensor]:
    scores = call.queries.new_empty(call.queries.shape[0], call.k, dtype=torch.float32)
    kernels.topk(call, scores, ids := torch.empty_like(scores, dtype=torch.int64))
    return scores, ids


RANK = Op("rank", RankingCall, kernel=_rank, formula=ranks, differentiable=False)
TOPK = Op("topk", RankingCall, "(Tensor, Tensor)", kernel=_topk, formula=best_entities, differentiable=False)
