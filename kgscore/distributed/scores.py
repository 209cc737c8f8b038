"""`score` and `score_candidates` on a sharded table. Each shard scores its own entities and leaves zeros for the rest,
so the results add up."""

import torch
from torch import Tensor

from .. import ops
from ..arguments import ScoreCall, Slice, check_operands, flattened
from ..ops.score import ACTIVATIONS, SCORE
from ..ops.score_candidates import checked_candidates
from ..options import Activation, Bias, Metric
from ..runtime.checks import as_ids, check_choice, check_range, check_same_device
from .table import ShardedEntities, checking_shard, local_rows


def _shard_bias(bias: Bias, call: Slice) -> Bias:
    """A vector as the caller gave it, since a sparse gradient cannot pass back through the checked one's cast."""
    return bias if isinstance(bias, Tensor) and bias.dim() else call.bias


def score(
    queries: Tensor,
    entities: ShardedEntities,
    *,
    activation: Activation | None = None,
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score` on the whole table. Every process gets all the scores [B, N]."""
    call = ScoreCall(queries, local_rows(entities), metric, activation=activation)
    with checking_shard("score", call, entities, bias, follows_autocast=True) as (agreement, _):
        check_choice("activation", activation, ACTIVATIONS)
        if among is not None:
            among = as_ids("among", among, ("M",))
            check_same_device("among", among, "queries", queries)
            check_range("among", among, len(entities))
        agreement.same(activation=activation, columns=among)
    rows = entities._local_ids(torch.arange(len(entities), device=queries.device) if among is None else among)
    (columns,), dtype = (rows >= 0).nonzero(as_tuple=True), call.dtype
    chosen, call.first_id, call.whole_table = None if among is None else rows[columns], 0, None
    check_operands(call, _shard_bias(bias, call), chosen, sparse_grad, keep_order=True, follows_autocast=True)
    call.dtype = dtype  # a number, expanded to a float32 vector, must not promote the scores
    part = SCORE(call)
    return call.shaped(entities.peers.sum(part.new_zeros((len(part), len(rows))).index_copy(1, columns, part)))


def score_candidates(
    queries: Tensor,
    entities: ShardedEntities,
    candidates: Tensor,
    *,
    metric: Metric = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score_candidates` on the whole table. Every process gets all the scores [B, K]."""
    call = Slice(queries, local_rows(entities), metric)
    with checking_shard("score_candidates", call, entities, bias) as (agreement, _):
        # Before the op's check, which on CUDA is a device assertion and would end only one process.
        ids = as_ids("candidates", flattened(call, "candidates", candidates, 1), ("B", "K"))
        check_range("candidates", ids, len(entities), least=-1)
        agreement.same(candidates=(candidates := checked_candidates(call, candidates)))
    rows, bias = entities._local_ids(candidates), _shard_bias(bias, call)
    part = ops.score_candidates(call.queries, call.entities, rows, metric=metric, bias=bias, sparse_grad=sparse_grad)
    scores = entities.peers.sum(part.masked_fill(rows < 0, 0).to(call.dtype))
    return call.shaped(scores.masked_fill(candidates < 0, -torch.inf))
