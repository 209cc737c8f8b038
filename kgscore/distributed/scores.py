"""`score` and `score_candidates` on a sharded table. Each shard scores its own entities and leaves zeros for the rest,
so the results add up."""

import torch
from torch import Tensor

from .. import ops
from ..arguments import ACTIVATIONS, Bias, Operands, Slice
from ..ops.score import scores_of_slice
from ..runtime.checks import as_ids, check_choice, check_range, check_same_device
from .table import ShardedEntities, shard_call


def _own(bias: Bias, shard: Slice) -> Bias:
    """A vector as the caller gave it, since a sparse gradient cannot pass back through the checked one's cast."""
    return bias if isinstance(bias, Tensor) and bias.dim() else shard.bias


def score(
    queries: Tensor,
    entities: ShardedEntities,
    *,
    activation: str | None = None,
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score` on the whole table. Every process gets all B x N scores."""
    with shard_call("score", queries, entities, metric, bias) as call:
        check_choice("activation", activation, ACTIVATIONS)
        if among is not None:
            among = as_ids("among", among, ("M",))
            check_same_device("among", among, "queries", queries)
            check_range("among", among, len(entities))
        dtype = call.operands.following_autocast().dtype
        call.same(activation=activation, columns=among, scores_dtype=str(dtype))
    shard = call.operands.slice
    rows = entities.own_rows(torch.arange(len(entities), device=queries.device) if among is None else among)
    (columns,) = (rows >= 0).nonzero(as_tuple=True)
    chosen = None if among is None else rows[columns]
    part = Operands(
        shard.queries, shard.entities, metric, _own(bias, shard), chosen, keep_order=True, sparse_grad=sparse_grad
    )
    part = part.following_autocast()
    own = scores_of_slice(part.slice, activation, dtype)
    return entities.peers.sum(own.new_zeros((len(queries), len(rows))).index_copy(1, columns, own))


def score_candidates(
    queries: Tensor,
    entities: ShardedEntities,
    candidates: Tensor,
    *,
    metric: str = "dot",
    bias: Bias = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`kgscore.score_candidates` on the whole table."""
    with shard_call("score_candidates", queries, entities, metric, bias) as call:
        # Before the op's own check, which on CUDA is a device assertion and would end only one process.
        check_range("candidates", as_ids("candidates", candidates, ("B", "K")), len(entities), least=-1)
        candidates = call.operands.candidates(candidates)
        call.same(candidates=candidates)
    shard, rows = call.operands.slice, entities.own_rows(candidates)
    own = ops.score_candidates(
        shard.queries, shard.entities, rows, metric=metric, bias=_own(bias, shard), sparse_grad=sparse_grad
    )
    scores = entities.peers.sum(own.masked_fill(rows < 0, 0).to(call.operands.dtype))
    return scores.masked_fill(candidates < 0, -torch.inf)
