"""The 1-N kernels in plain PyTorch, for a device or a build that has no native ones.

They follow the native kernels' plan: a tile of scores at a time, dot products and L2 by matrix products, and a loss's
gradients in its forward pass. They work in float32, also under autocast. The graph ops fall back on their formulas.
"""

from .losses import loss, precomputed_dtype, scale_gradients
from .ranking import prepare, rank, target_scores, topk
from .scores import score, score_backward

__all__ = [
    "loss",
    "precomputed_dtype",
    "prepare",
    "rank",
    "scale_gradients",
    "score",
    "score_backward",
    "target_scores",
    "topk",
]
