"""What each backend's kernels offer. The caller allocates every output, and the kernels check every id."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..arguments import LossCall, N3Call, QueryCall, RankingCall, ScoreCall
from ..graph import Adjacency
from ..prepared import Codes
from .buffers import EdgeStep, Gradients, RowUpdate, Tensors


class Kernels(Protocol):
    def score(self, call: ScoreCall, scores: Tensor) -> None: ...

    def score_backward(self, call: ScoreCall, out: Gradients) -> None: ...

    def loss(self, call: LossCall, value: Tensor | None, out: Gradients, scales_later: bool = False) -> Tensor | None:
        """Fills `value`, in float32, with each query's weighted loss, or with their reduction.

        A mean divides by the number of queries that are not ignored, and counting them first would cost CUDA a launch.
        So with `scales_later`, the gradients may lack a factor, which is returned for `scale_gradients`.
        """

    def precomputed_dtype(self, call: LossCall) -> torch.dtype | None:
        """The dtype in which a loss's forward pass keeps a 16-bit table's gradient, or None to leave that for later.

        Scaling a 16-bit gradient would round it twice, so the backward pass computes such a one again unless its
        upstream gradient is a power of two. Only the CPU can look at that without waiting.
        """

    def scale_gradients(
        self, gradients: Tensors, upstream: Tensor, factor: Tensor | None, dtypes: Sequence[torch.dtype], reuse: bool
    ) -> Tensors:
        """Precomputed gradients times a scalar, for inputs of these dtypes. With `reuse` they may be overwritten."""

    def target_scores(self, call: RankingCall, scores: Tensor) -> None:
        """Writes the score of each query whose target lies in the slice."""

    def prepare(self, entities: Tensor, metric: str) -> Codes | None:
        """The codes of `rank` and `topk`, or None if they never screen such a table."""

    def rank(self, call: RankingCall, scores: Tensor, counts: Tensor) -> None:
        """Fills `counts` [3, B] with the candidates that score above the targets' `scores`, the same, and NaN."""

    def topk(self, call: RankingCall, scores: Tensor, ids: Tensor) -> None: ...


class NativeKernels(Protocol):
    """The native backends also have these. The fallback runs their ops by the formulas."""

    def aggregate(self, adjacency: Adjacency, x: Tensor, weights: Tensor | None, step: EdgeStep, out: Tensor) -> None:
        """Combines, for each node, its neighbours' rows of `x`. Rows may have a batch axis. The weights' gradient is
        added to an `out` of zeros."""

    def edge_scores(self, adjacency: Adjacency, node_rows: Tensor, x: Tensor, metric: str, out: Tensor) -> None:
        """For each edge, in the user's order: its factor times the metric of its node's row and its neighbour's."""

    def query_map(
        self, call: QueryCall, queries: Tensor, d_entities: Tensor | None, d_relations: Tensor | None
    ) -> None:
        """Fills `queries` or, from their gradient given in their place, a row of each table's gradient for each id."""

    def n3(self, call: N3Call, sums: Tensor | None, gradient: Tensor | None) -> None:
        """Fills each id's sum, or its row of the gradient."""

    def update_rows(self, table: Tensor, ids: Tensor | None, gradient: Tensor, update: RowUpdate) -> None:
        """An optimiser's step on contiguous float32 matrices. Without `ids` the gradient is dense."""
