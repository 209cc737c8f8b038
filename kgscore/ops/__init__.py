"""The fused ops. Each file holds its ops from top to bottom: the public function, then the forward and backward passes.

A call goes from there through `dispatch.Op`, which picks its route, to a backend's method in `kgscore.kernels`.
"""

from . import self_check  # noqa: F401 (importing it installs the check)
from .aggregate import aggregate
from .lookups import n3
from .losses import bce_loss, cross_entropy
from .ranking import prepare, rank, topk
from .score import score
from .score_candidates import score_candidates

__all__ = ["aggregate", "bce_loss", "cross_entropy", "n3", "prepare", "rank", "score", "score_candidates", "topk"]
