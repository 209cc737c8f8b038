"""The CUDA kernels, joined with torch's matrix products into the methods of `Kernels`.

Nothing here waits for the device, so a CUDA graph can capture it all. Every size depends only on the shapes, the card,
its stored routes and the workspace limit, so results repeat.
"""

# ruff: noqa: F401

from ..fallback import precomputed_dtype
from .graphs import aggregate, edge_scores
from .losses import loss, scale_gradients
from .ranking import prepare, rank, target_scores, topk
from .scores import score, score_backward
from .training import join_candidates, n3, query_map, update_rows
