"""Float32 products from split float16 ones, by csrc/cuda/split_product.cu, for the calls that keep their scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.library import CUDA
from .launch import launch, native
from .partial_sums import PartialsJob, reduce_partials
from .tuning import ALIGNMENT, ENOUGH_TENSOR_BLOCKS, LEAST_SPLIT_DEPTH, ceil_div

_BLOCK_ROWS, _BLOCK_COLUMNS = CUDA.number("split_rows"), CUDA.number("max_fused_width")


class SplitRows(NamedTuple):
    """The right side of a product: rows of a high and a low float16 for each number, with a scale for each row."""

    parts: Tensor
    units: Tensor
    room: int  # bytes, for the partial sums of a product with few outputs
    transposed: bool = False

    @staticmethod
    def of(rows: Tensor, room: int) -> "SplitRows":
        parts = rows.new_empty((rows.shape[0], 2 * ceil_div(rows.shape[1], ALIGNMENT) * ALIGNMENT), dtype=torch.float16)
        units = rows.new_empty(rows.shape[0], dtype=torch.float32)
        launch(native.split_rows, parts, rows, parts, units)
        return SplitRows(parts, units, room)

    def t(self) -> "SplitRows":
        return self._replace(transposed=not self.transposed)

    def multiply(self, out: Tensor, left: Tensor, add: bool) -> None:
        """``out = left @ self``, or ``out +=`` that. A long sum with few outputs is shared among several blocks."""
        blocks = ceil_div(out.shape[0], _BLOCK_ROWS) * ceil_div(out.shape[1], _BLOCK_COLUMNS)
        count = min(ENOUGH_TENSOR_BLOCKS // blocks, left.shape[1] // LEAST_SPLIT_DEPTH, self.room // out.nbytes)
        if self.transposed or count <= 1:
            return launch(native.split_product, out, left, self.parts, self.units, self.transposed, out, 1, add)
        partial_sums = out.new_empty((count * out.shape[0], out.shape[1]))
        launch(native.split_product, out, left, self.parts, self.units, False, partial_sums, count, False)
        reduce_partials([PartialsJob(out, partial_sums, add)])
