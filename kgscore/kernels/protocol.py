"""What each device's kernels offer. The caller allocates every output, and the kernels check every id."""

from typing import Protocol

import torch
from torch import Tensor

from ..arguments import IdSets, Slice
from ..graph import Adjacency
from ..prepared import Codes
from .views import PLAIN_SUM, Combining, Gradients, Loss, Tensors


class Kernels(Protocol):
    def score(self, operands: Slice, activation: str | None, scores: Tensor) -> None: ...

    def score_backward(
        self, operands: Slice, activation: str | None, scores: Tensor | None, upstream: Tensor, out: Gradients
    ) -> None:
        """`scores` is the forward pass's result, and is needed only under an activation."""

    def bce_loss(self, operands: Slice, loss: Loss, out: Gradients) -> None: ...

    def cross_entropy(self, operands: Slice, loss: Loss, out: Gradients) -> None: ...

    def kept_dtype(self, operands: Slice) -> torch.dtype | None:
        """The dtype in which a loss's forward pass keeps a 16-bit table's gradient, or None to leave that for later."""

    def scale_gradients(self, kept: Tensors, upstream: Tensor, inputs: Tensors, reuse: bool) -> Tensors:
        """The kept gradients times a scalar, for these inputs. With `reuse` they may be overwritten."""

    def target_scores(self, operands: Slice, targets: Tensor, scores: Tensor) -> None:
        """Writes the score of each query whose target lies in the slice."""

    def prepare(self, entities: Tensor, metric: str) -> Codes | None:
        """The codes of `rank` and `topk`, or None if they never screen such a table."""

    def rank(
        self, operands: Slice, exclude: IdSets, targets: Tensor, scores: Tensor, counts: Tensor, codes: Codes | None
    ) -> None:
        """Fills `counts` [3, B] with the rivals above the targets' `scores`, level with them, and unordered."""

    def topk(self, operands: Slice, exclude: IdSets, scores: Tensor, ids: Tensor, codes: Codes | None) -> None: ...

    def aggregate(
        self,
        adjacency: Adjacency,
        x: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
        relu: bool,
        metric: str,
        own: Tensor | None,
        out: Tensor,
        how: Combining = PLAIN_SUM,
    ) -> None:
        """Sums, for each node, the metric's gradient between its `own` row and each neighbour's row of `x`. For the
        dot product that is the neighbour's row itself. `how` chooses other messages and combinations. Rows may have a
        batch axis, and the weights' gradient is added to an `out` of zeros."""

    def edge_scores(self, adjacency: Adjacency, own: Tensor, other: Tensor, metric: str, out: Tensor) -> None: ...
