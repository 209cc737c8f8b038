"""The Python side of the kernels: one object for each backend, all with the methods of `Kernels`."""

from ..runtime.backends import INSTRUCTION_SETS
from . import cuda
from .cpu import CpuKernels
from .protocol import Kernels

KERNELS: dict[str, Kernels] = {**{name: CpuKernels(name) for name in INSTRUCTION_SETS}, "cuda": cuda, "cuda-host": cuda}
