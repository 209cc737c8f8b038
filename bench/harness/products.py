"""Matrix products from other libraries than torch's BLAS, which takes a slow path on AMD processors.

Each allocates its output, as kgscore does, and has a gradient by the same library.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .job import Unavailable

Product = Callable[[Tensor, Tensor], Tensor]


def _differentiable(name: str, product: Product) -> Product:
    """``a @ b.T`` as an op, so that the compiler can fuse what surrounds it."""
    op = torch.library.custom_op(f"kgscore_bench::{name}", product, mutates_args=())
    op.register_fake(lambda a, b: a.new_empty(len(a), len(b)))

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        # The large matrix is never the one that has to be transposed in memory.
        return op(upstream, b.T), op(a.T, upstream.T).T

    op.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return op


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


def _openblas(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's wheels carry OpenBLAS."""
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy().T)


LIBRARIES = {"oneDNN": _differentiable("onednn", _onednn), "OpenBLAS": _differentiable("openblas", _openblas)}


def product_by(library: str, like: Tensor) -> Product:
    if not like.is_cpu or like.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        raise Unavailable("CPU float32 only")
    if library == "oneDNN" and not torch.backends.mkldnn.is_available():
        raise Unavailable("not in this torch")
    return LIBRARIES[library]
