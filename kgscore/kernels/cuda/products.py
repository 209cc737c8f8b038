"""Matrix products with float32 sums: through torch, which keeps cuBLAS's rate and honours torch's tf32 setting, or on
the route "split_product" from split float16 rows, by csrc/cuda/split_product.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from ...runtime.library import CUDA
from .card import card
from .launch import ALIGNMENT, PartialsJob, ceil_div, launch, native, reduce_partials
from .routes import route_for

_BLOCK_ROWS, _BLOCK_COLUMNS = CUDA.number("split_rows"), CUDA.number("max_fused_width")
# A split-K product gives each part at least this number of terms, or writing its partial result would take longer.
_LEAST_DEPTH = 256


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
        room_on_card = card(out.get_device()).multiprocessors // blocks  # a block occupies a whole multiprocessor
        count = min(room_on_card, left.shape[1] // _LEAST_DEPTH, self.room // out.nbytes)
        if self.transposed or count <= 1:
            return launch(native.split_product, out, left, self.parts, self.units, self.transposed, out, 1, add)
        partial_sums = out.new_empty((count * out.shape[0], out.shape[1]))
        launch(native.split_product, out, left, self.parts, self.units, False, partial_sums, count, False)
        reduce_partials([PartialsJob(out, partial_sums, add)])


def product_dtype(call: Slice) -> torch.dtype:
    """The dtype of the products' inputs: 16 bits if the call allows that and torch can sum them into float32."""
    dtype = call.product_dtype
    if dtype == torch.float32:
        return dtype
    if dtype == torch.bfloat16:
        refused = card(call.entities.get_device()).capability < (8, 0)
    else:
        refused = torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.float32 if refused else dtype


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_split(call: Slice) -> bool:
    """Whether the call's float32 products are taken as split float16 ones."""
    return route_for("split_product", call) is not None and METRICS[call.metric].is_product and not allows_tf32()


def widening_product(out: Tensor, a: Tensor, b: Tensor, beta: int, alpha: float) -> None:
    """The same as `multiply`, from 16-bit inputs to a float32 output."""
    if out.is_cpu:  # the host build: torch has this product for CUDA only
        out.addmm_(a.float(), b.float(), beta=beta, alpha=alpha)
    else:
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)


def multiply(out: Tensor, a: Tensor, b: Tensor | SplitRows, add: bool = False, alpha: float = 1.0) -> None:
    """``out = alpha * a @ b``, or ``out +=`` that. Autocast leaves a product with a given output alone."""
    if isinstance(b, SplitRows):
        b.multiply(out, a, add)  # only 16-bit products have an `alpha`
    elif out.dtype != a.dtype and add and out.shape[0] == 1:
        # Torch would take a single row for a bias, and with TunableOp on it refuses a bias in a widening product.
        widening_product(part := torch.empty_like(out), a, b, 0, alpha)
        out.add_(part)
    elif out.dtype != a.dtype:
        widening_product(out, a, b, int(add), alpha)
    elif add or alpha != 1:
        out.addmm_(a, b, beta=int(add), alpha=alpha)
    else:
        torch.mm(a, b, out=out)
