"""The 1-N ops on an entity table that is sharded across the processes of a torch.distributed group.

The signatures are those of the ops in `kgscore`, with `ShardedEntities` as the table and this process's slice of any
bias. Every process makes the same calls with the same queries and ids, and gets the whole result.
"""

from .ops import bce_loss, cross_entropy, rank, score, score_candidates, topk
from .table import ShardedEntities

__all__ = ["ShardedEntities", "bce_loss", "cross_entropy", "rank", "score", "score_candidates", "topk"]
