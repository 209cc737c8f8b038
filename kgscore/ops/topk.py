"""`topk`: each query's best entities."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import Bias, IdSets, Operands, Slice
from ..kernels import kernels_of
from ..prepared import Prepared, table_and_metric
from ..reference.ranking import best_entities
from ..runtime.checks import check_count
from ..runtime.registration import Op
from .prepare import codes_of, packed_codes


def topk(
    queries: Tensor,
    entities: Tensor | Prepared,
    k: int,
    *,
    exclude: Answers | None = None,
    metric: str | None = None,
    bias: Bias = None,
    among: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scores [B, k] and ids [B, k] of the best entities, best first. The scores carry no gradient.

    Ties go to the lower id, and NaN comes first. An entity that is in `exclude` or has a bias of -inf is never
    listed, and the slots left empty hold -inf and id -1.
    """
    operands = Operands(queries, *table_and_metric(entities, metric), bias, among)
    check_count("k", k)
    scores, ids = best_of_slice(operands.slice, operands.exclusions(exclude), k, *codes_of(entities, among))
    return scores, operands.global_ids(ids)


def best_of_slice(
    operands: Slice, exclude: IdSets, k: int, codes: Tensor | None = None, maker: str = ""
) -> tuple[Tensor, Tensor]:
    queries, entities, bias, metric, first_id, whole_table, _ = operands
    return TOPK(TopKCall(queries, entities, bias, *exclude, codes, maker, metric, first_id, whole_table, k))


class TopKCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    ids: Tensor | None
    codes: Tensor | None
    maker: str
    metric: str
    first_id: int
    whole_table: int | None
    k: int

    def views(self) -> tuple[Slice, IdSets]:
        operands = Slice(self.queries, self.entities, self.bias, self.metric, self.first_id, self.whole_table)
        return operands, IdSets(self.starts, self.ends, self.ids)


def _empty_lists(call: TopKCall) -> tuple[Tensor, Tensor]:
    scores = call.queries.new_empty((call.queries.shape[0], call.k), dtype=torch.float32)
    return scores, torch.empty_like(scores, dtype=torch.int64)


def _topk(call: TopKCall) -> tuple[Tensor, Tensor]:
    best = _empty_lists(call)
    kernels_of(call.queries).topk(*call.views(), *best, packed_codes(call.codes, call.maker))
    return best


TOPK = Op(
    "topk(Tensor queries, Tensor entities, Tensor? bias, Tensor? starts, Tensor? ends, Tensor? ids, Tensor? codes, "
    "str maker, str metric, SymInt first_id, SymInt? whole_table, SymInt k) -> (Tensor, Tensor)",
    TopKCall,
    operands=3,
    kernel=_topk,
    fake=_empty_lists,
    twin=lambda call: best_entities(*call.views(), call.k),
    differentiable=False,
)
