"""The graph kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...graph import Adjacency
from ...runtime.library import CUDA
from ...runtime.workspace import workspace_limit
from ..buffers import METRIC_CODES, EdgeStep
from .launch import even_piece, launch, native

_SEGMENT_EDGES = CUDA.number("segment_edges")


def aggregate(adjacency: Adjacency, x: Tensor, weights: Tensor | None, step: EdgeStep, out: Tensor) -> None:
    """The partial sums of nodes with many edges take scratch, so wide rows are aggregated some columns at a time."""
    segments, width = len(adjacency.neighbours) // _SEGMENT_EDGES * (len(x) if x.ndim == 3 else 1), x.shape[-1]
    if step.combination == "weight_gradient":
        segments = 0
    columns = even_piece(width, workspace_limit(x.device) // (4 * segments) if segments else width + 4, 4)
    partials = out.new_empty((segments, columns), dtype=torch.float32)

    def columns_from(first: int, whole: Any) -> Any:
        return whole if whole is None or columns >= width else whole[..., first : first + columns]

    for first in range(0, width, columns):
        cut = partial(columns_from, first)
        part = step._replace(bias=cut(step.bias), node_rows=cut(step.node_rows))
        launch(native.aggregate, out, *adjacency, cut(x), weights, *part.native(cut(out), cut), partials)


def edge_scores(adjacency: Adjacency, node_rows: Tensor, x: Tensor, metric: str, out: Tensor) -> None:
    launch(native.edge_scores, out, *adjacency, node_rows, x, METRIC_CODES[metric], out)
