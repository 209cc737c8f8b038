"""The 1-N kernels in plain PyTorch, for a device or a build that has no native ones.

They follow the native kernels' plan: a tile of scores at a time, dot products and L2 by matrix products, and a loss's
gradients in its forward pass. They work in float32, unless `amx` serves the call. The graph ops fall back on their
formulas.
"""

from .losses import loss, precomputed_dtype, scale_gradients  # noqa: F401
from .ranking import prepare, rank, target_scores, topk  # noqa: F401
from .scores import score, score_backward  # noqa: F401
