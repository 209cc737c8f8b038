"""The Python side of the native kernels: one object for each backend, all with the methods of `Kernels`."""

from torch import Tensor

from ..runtime.backends import CUDA_ON_HOST, INSTRUCTION_SETS, cpu_backend
from . import cuda
from .cpu import CpuKernels
from .protocol import Kernels

_CPU = {name: CpuKernels(name) for name in INSTRUCTION_SETS}


def kernels_of(tensor: Tensor) -> Kernels:
    """Ask once for each op. Another thread may switch backends at any time, and their roundings differ."""
    return cuda if tensor.is_cuda or CUDA_ON_HOST else _CPU[cpu_backend()]
