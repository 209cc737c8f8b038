"""The graph kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...graph import Adjacency
from ...runtime.library import CUDA
from ...runtime.workspace import workspace_limit
from ..views import METRIC_CODES, PLAIN_SUM, Combining
from .launch import launch, native
from .tuning import even_piece

_SEGMENT_EDGES = CUDA.number("segment_edges")


def aggregate(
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
    """The partial sums of long rows take scratch, so a wide graph goes some columns at a time."""
    segments, width = len(adjacency.neighbours) // _SEGMENT_EDGES * (len(x) if x.ndim == 3 else 1), x.shape[-1]
    if how.combination == "weight_gradient":
        segments = 0
    columns = even_piece(width, workspace_limit() // (4 * segments) if segments else width + 4, 4)
    partials = out.new_empty((segments, columns), dtype=torch.float32)

    def part(first: int, whole: Any) -> Any:
        return whole if whole is None or columns >= width else whole[..., first : first + columns]

    for first in range(0, width, columns):
        cut = partial(part, first)
        operands = cut(x), weights, cut(bias), relu, METRIC_CODES[metric], cut(own), cut(out)
        launch(native.aggregate, out, *adjacency, *operands, *how.flat(cut), partials)


def edge_scores(adjacency: Adjacency, own: Tensor, other: Tensor, metric: str, out: Tensor) -> None:
    launch(native.edge_scores, out, *adjacency, own, other, METRIC_CODES[metric], out)
