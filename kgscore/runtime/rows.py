"""Tables that are read and written a few rows at a time."""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor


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
