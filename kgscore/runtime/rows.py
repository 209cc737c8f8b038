"""Tables that are read and written a few rows at a time."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import embedding

from .registration import custom_op, library


def zeros_table(shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Float32 zeros. NumPy's take no memory until they are written, and are on huge pages, which spare each lookup in a
    large table a walk of the page tables."""
    if torch.device(device).type == "cpu":
        return torch.from_numpy(numpy.zeros(shape, "float32"))
    return torch.zeros(shape, dtype=torch.float32, device=device)


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """``table[ids] += rows``, where each repeat of an id counts, in a fixed order.

    `index_add_` adds with atomics on CUDA and `index_put_` does on the CPU, and atomics give other bits in each run.
    """
    if table.is_cpu:
        table.index_add_(0, ids, rows)
    else:
        table.index_put_((ids,), rows, accumulate=True)


def gather_rows(table: Tensor, ids: Tensor, sparse_grad: bool) -> Tensor:
    """``table[ids]``, for a matrix or a vector. The gradient of plain indexing would add with atomics."""
    # An expanded number has no rule for a sparse gradient, and neither has the view that makes a vector a matrix.
    sparse_grad = sparse_grad and (table.dim() == 2 or table.stride(0) != 0)
    if sparse_grad and torch.compiler.is_compiling():
        return sparse_gather(table, ids)
    if table.dim() == 2:
        return embedding(ids, table, sparse=sparse_grad)
    return table.gather(0, ids, sparse_grad=True) if sparse_grad else embedding(ids, table[:, None])[:, 0]


def sparse_rows(ids: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The sparse gradient of a table whose rows `ids` [M] have the gradients `rows`. Repeated ids stay apart."""
    indices = ids.unsqueeze(0)
    if type(rows) is not Tensor:
        # Inductor fails on a sparse tensor whose inputs one of its passes has rewritten. An opaque copy shields it.
        indices, rows = _opaque_copy(indices), _opaque_copy(rows)
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1, rows.ndim - 1, shape, indices, rows, dtype=rows.dtype, layout=torch.sparse_coo, device=rows.device
    )


@custom_op("opaque_copy", fake=lambda tensor: tensor.new_empty(tensor.shape))
def _opaque_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@custom_op("sparse_gather", fake=lambda table, ids: table.new_empty(*ids.shape, *table.shape[1:]))
def sparse_gather(table: Tensor, ids: Tensor) -> Tensor:
    """``table[ids]`` with a sparse gradient, where `embedding` gives none: in a compiled graph, or if it is complex."""
    return table[ids].contiguous()


def _keep_ids(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    table, ids = inputs
    ctx.shape = table.shape
    ctx.save_for_backward(ids)


def _sparse_gather_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
    (ids,) = ctx.saved_tensors
    return sparse_rows(ids.flatten(), upstream.reshape(ids.numel(), *ctx.shape[1:]), ctx.shape), None


torch.library.register_autograd("kgscore::sparse_gather", _sparse_gather_backward, setup_context=_keep_ids, lib=library)


def check_leaf(name: str, table: object) -> None:
    if isinstance(table, Tensor) and not table.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            f"sparse_grad needs {name} to be a leaf tensor, such as a Parameter, and not the result of an encoder, a "
            "view or a cast, since torch cannot pass a sparse gradient back through those; leave sparse_grad off"
        )
