"""The Python side of the kernels: one object for each backend, with the methods of `Kernels`."""

from typing import Any

from ..runtime.backends import INSTRUCTION_SETS
from . import cuda, fallback
from .cpu import CpuKernels
from .protocol import Kernels, NativeKernels

__all__ = ["KERNELS", "Kernels", "NativeKernels"]

KERNELS: dict[str, Any] = {
    **{name: CpuKernels(name) for name in INSTRUCTION_SETS},
    "cuda": cuda,
    "cuda-host": cuda,
    "reference": fallback,
}
