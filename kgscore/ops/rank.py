"""`rank`: where each query's target stands among all entities."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import TIES, Bias, IdSets, Operands, Slice, rank_from_counts
from ..kernels import kernels_of
from ..prepared import Prepared, table_and_metric
from ..reference.ranking import ranks
from ..runtime.checks import check_choice
from ..runtime.registration import Op
from .prepare import codes_of, packed_codes


def rank(
    queries: Tensor,
    entities: Tensor | Prepared,
    target: Tensor,
    *,
    exclude: Answers | None = None,
    ties: str = "realistic",
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> Tensor:
    """Each target's rank, from 1, as float64 [B]. It is NaN if the target's score or a rival's is.

    Args:
        exclude: entities that do not count as rivals. It may hold the target.
        ties: whether rivals level with the target stand behind it (``"optimistic"``), before it
            (``"pessimistic"``), or half and half (``"realistic"``).
            ``"bounds"`` gives the first two at once, as [2, B].
        metric: by default a prepared table's own, or else ``"dot"``.
    """
    operands = Operands(queries, *table_and_metric(entities, metric), bias, among)
    check_choice("ties", ties, TIES)
    queries, table, bias, metric, *_ = operands.slice
    (codes, maker), sets = codes_of(entities, among), operands.exclusions(exclude)
    return RANK(RankCall(queries, table, bias, *sets, operands.target("target", target), codes, maker, metric, ties))


class RankCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    ids: Tensor | None
    target: Tensor
    codes: Tensor | None
    maker: str
    metric: str
    ties: str

    def views(self) -> tuple[Slice, IdSets]:
        return Slice(self.queries, self.entities, self.bias, self.metric), IdSets(self.starts, self.ends, self.ids)


def _rank(call: RankCall) -> Tensor:
    kernels, (operands, exclude) = kernels_of(call.queries), call.views()
    scores, counts = operands.per_query(dtype=torch.float32), call.target.new_empty((3, call.queries.shape[0]))
    kernels.target_scores(operands, call.target, scores)
    kernels.rank(operands, exclude, call.target, scores, counts, packed_codes(call.codes, call.maker))
    return rank_from_counts(counts, scores, call.ties)


def _empty_ranks(call: RankCall) -> Tensor:
    count = call.queries.shape[0]
    return call.queries.new_empty((2, count) if call.ties == "bounds" else count, dtype=torch.float64)


RANK = Op(
    "rank(Tensor queries, Tensor entities, Tensor? bias, Tensor? starts, Tensor? ends, Tensor? ids, Tensor target, "
    "Tensor? codes, str maker, str metric, str ties) -> Tensor",
    RankCall,
    operands=3,
    kernel=_rank,
    fake=_empty_ranks,
    twin=lambda call: ranks(*call.views(), call.target, call.ties),
    differentiable=False,
)
