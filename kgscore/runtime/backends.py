"""Decides, for each device, between the native library's kernels and the reference."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .library import CPU, CUDA, library_problem, why_no_cuda

INSTRUCTION_SETS = CPU.enum("instruction_sets")  # best first
# The tests' build of the CUDA kernels for the host. It takes the place of the CPU kernels.
CUDA_ON_HOST = bool(CUDA.number("emulated"))
_cpu_backends = (
    ("cuda-host",)
    if CUDA_ON_HOST
    else tuple(name for name, isa in INSTRUCTION_SETS.items() if torch.ops.kgscore_cpu.supports(isa))
)
_serves_cuda = CUDA.built and not CUDA_ON_HOST and torch.version.hip is None
_warned: set[str] = set()


def available_backends() -> tuple[str, ...]:
    """The backends that this build can run on this machine, fastest first."""
    return (*(["cuda"] if _serves_cuda and torch.cuda.is_available() else []), *_cpu_backends, "reference")


def _checked_choice(name: str, source: str) -> str:
    if name != "auto" and name not in (choices := ("auto", "native", *available_backends())):
        cause = f"; kgscore has no kernels because {library_problem}" if library_problem else ""
        raise ValueError(f"{source} must be one of {', '.join(choices)} on this machine, got {name!r}{cause}")
    return name


_choice = _checked_choice(os.environ.get("KGSCORE_BACKEND") or "auto", "KGSCORE_BACKEND")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a backend in the whole process, as ``KGSCORE_BACKEND`` does. Keep the backward pass inside too."""
    global _choice
    before, _choice = _choice, _checked_choice(name, "backend")
    try:
        yield
    finally:
        _choice = before


def _backend_of(device_type: str) -> str:
    if _choice != "reference" and device_type == "cpu" and _cpu_backends:
        return cpu_backend()
    return "cuda" if _choice != "reference" and device_type == "cuda" and _serves_cuda else "reference"


def backend(device: torch.device | str = "cpu") -> str:
    """What runs float32, bfloat16 and float16 tensors on this device: an instruction set, "cuda" or "reference"."""
    return _backend_of(torch.device(device).type)


def cpu_backend() -> str:
    """The CPU kernels to call, also in a backward pass that outlives `use_backend`."""
    choice = _choice  # another thread may change it
    return choice if choice in _cpu_backends else _cpu_backends[0]


def fallback_reason(device_type: str) -> str:
    if device_type == "cuda" and not library_problem and not CUDA.built:
        return why_no_cuda()
    return library_problem or f"this build has none for {device_type} tensors"


def has_kernels(operands: Sequence[Tensor | None]) -> bool:
    """Whether an op on these float tensors runs natively. An unrequested fallback is announced."""
    if _choice == "reference":
        return False
    for operand in operands:
        if operand is not None and operand.dtype == torch.float64:
            return False
    first = operands[0]
    assert first is not None
    if (first.is_cuda and _serves_cuda) or (first.is_cpu and _cpu_backends) or first.is_meta:
        return True
    device_type = first.device.type
    if _choice == "native":
        raise RuntimeError(f"the backend is 'native', but kgscore has no kernels: {fallback_reason(device_type)}")
    if not torch.compiler.is_compiling() and device_type not in _warned:
        _warned.add(device_type)
        warnings.warn(f"kgscore is using its slower PyTorch fallback: {fallback_reason(device_type)}", stacklevel=4)
    return False
