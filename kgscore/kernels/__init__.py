"""The Python side of the kernels: one object for each backend, with the methods of `Kernels`."""

from typing import Any

import torch

from ..runtime.backends import INSTRUCTION_SETS, backend
from . import cuda, fallback
from .cpu import CpuKernels

Kernels = CpuKernels  # the type that stands for any backend
KERNELS: dict[str, Any] = {
    **{name: CpuKernels(name) for name in INSTRUCTION_SETS},
    "cuda": cuda,
    "cuda-host": cuda,
    "reference": fallback,
}


def bfloat16_is_faster(device: torch.device) -> bool:
    """Whether a loss's dot products take less time on this device under bfloat16 autocast than in float32."""
    name = backend(device)
    if name == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return name in INSTRUCTION_SETS and KERNELS[name].has_bfloat16_products()
