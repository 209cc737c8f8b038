"""Matrix products through torch, which keeps cuBLAS's rate and honours torch's tf32 setting. Their sums are float32."""

from functools import cache

import torch
from torch import Tensor

from ...arguments import METRICS, Slice
from .routes import route_for
from .split import SplitRows
from .tuning import ALIGNMENT


@cache
def _capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device >= 0 else (8, 0)  # the host build stands for sm_80


def product_dtype(call: Slice) -> torch.dtype:
    """The dtype of the products' inputs: 16 bits if the call allows that and torch can sum them into float32."""
    dtype = call.product_dtype
    if dtype == torch.float32:
        return dtype
    if dtype == torch.bfloat16:
        refused = _capability(call.entities.get_device()) < (8, 0)
    else:
        refused = torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.float32 if refused else dtype


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_split(call: Slice) -> bool:
    """Whether the call's float32 products are taken as split float16 ones."""
    route = route_for("split", call.entities, call.queries.shape[0])
    return route is not None and METRICS[call.metric].is_product and not allows_tf32()


def aligned_sizes(entities: Tensor) -> tuple[int, int] | None:
    """How to cut these rows for the tensor cores, or None to leave them whole. cuBLAS's fast kernels need the number
    of rows to be a multiple of eight, so the last few get separate small products."""
    rows, width = entities.shape
    if rows % ALIGNMENT == 0 or rows < ALIGNMENT or width % 4:
        return None
    if entities.dtype == torch.float32 and not allows_tf32():
        return None
    return rows - rows % ALIGNMENT, rows % ALIGNMENT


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
    elif out.dtype != a.dtype:
        widening_product(out, a, b, int(add), alpha)
    elif add or alpha != 1:
        out.addmm_(a, b, beta=int(add), alpha=alpha)
    else:
        torch.mm(a, b, out=out)
