"""The graph kernels."""

import torch
from torch import Tensor

from ...graph import Adjacency
from ...runtime.library import CUDA
from ...runtime.workspace import workspace_limit
from ..views import METRIC_CODES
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
) -> None:
    """The partial sums of long rows take scratch, so a wide graph goes some columns at a time."""

    segments, width = len(adjacency.neighbours) // _SEGMENT_EDGES, x.shape[1]
    columns = even_piece(width, workspace_limit() // max(4 * segments, 1), 4)
    partials = out.new_empty((segments, columns), dtype=torch.float32)
    for first in range(0, width, columns):
        some_x, some_bias, some_own, some_out = (
            whole if whole is None or columns >= width else whole[..., first : first + columns]
            for whole in (x, bias, own, out)
        )
        launch(
            native.aggregate,
            out,
            *adjacency,
            some_x,
            weights,
            some_bias,
            relu,
            METRIC_CODES[metric],
            some_own,
            some_out,
            partials,
        )


def edge_scores(adjacency: Adjacency, own: Tensor, other: Tensor, metric: str, out: Tensor) -> None:
    launch(native.edge_scores, out, *adjacency, own, other, METRIC_CODES[metric], out)
