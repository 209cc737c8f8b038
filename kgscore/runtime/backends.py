"""Decides, for each device, between the native library's kernels and the PyTorch fallback."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from . import cards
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
UNCHECKED = "unchecked"  # the self-check's choice: the CUDA kernels, without waiting for its own verdict


class _ThreadChoice(threading.local):
    def __init__(self) -> None:
        self.backend = ""  # overrides the process's choice in this thread, unless it is empty


thread_choice = _ThreadChoice()


def available_backends() -> tuple[str, ...]:
    """The backends that can run here, fastest first. The last is always ``"reference"``, the PyTorch fallback."""
    return (*(["cuda"] if _serves_cuda and torch.cuda.is_available() else []), *_cpu_backends, "reference")


def _checked_choice(name: str, source: str) -> str:
    if name != "auto" and name not in (choices := ("auto", "native", *available_backends())):
        cause = f"; kgscore has no kernels because {library_problem}" if library_problem else ""
        raise ValueError(f"{source} must be one of {', '.join(choices)} on this machine, got {name!r}{cause}")
    return name


process_choice = _checked_choice(os.environ.get("KGSCORE_BACKEND") or "auto", "KGSCORE_BACKEND")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a backend in the whole process, as the variable ``KGSCORE_BACKEND`` does.

    A backward pass runs on the backend of its forward pass, even after the block has ended.

    Args:
        name: one of `available_backends()`, ``"auto"``, or ``"native"`` to make the fallback an error.

    Examples:
        >>> with kgscore.use_backend("reference"):
        ...     kgscore.backend()
        'reference'
    """
    global process_choice
    before, process_choice = process_choice, _checked_choice(name, "backend")
    try:
        yield
    finally:
        process_choice = before


def chosen_backend() -> str:
    """What the user has asked for, which is usually "auto"."""
    return thread_choice.backend or process_choice


def _resolved(choice: str, device: torch.device) -> str:
    if choice != "reference" and device.type in ("cpu", "meta") and _cpu_backends:
        name = choice if choice in _cpu_backends else _cpu_backends[0]
    else:
        name = "cuda" if choice != "reference" and device.type == "cuda" and _serves_cuda else "reference"
    is_checked = name.startswith("cuda") and choice != UNCHECKED and device.type != "meta"
    return "reference" if is_checked and cards.problem_with(device) else name


def backend(device: torch.device | str = "cpu") -> str:
    """What runs float32, bfloat16 and float16 tensors on a device. A card that is new runs the self-check first.

    Returns:
        ``"avx512"``, ``"avx2"``, ``"neon"``, ``"baseline"``, ``"cuda"``, or ``"reference"`` for the PyTorch fallback.
    """
    return _resolved(chosen_backend(), torch.device(device))


def fallback_reason(device: torch.device) -> str:
    if device.type == "cuda" and not CUDA.built:
        return why_no_cuda()
    if (device.type == "cuda" and _serves_cuda) or (device.type == "cpu" and CUDA_ON_HOST):
        return cards.problem_with(device)
    return library_problem or f"this build has none for {device.type} tensors"


def backend_for(choice: str, tensor: Tensor) -> str:
    """The backend that runs an op on this tensor. A fallback that was not asked for is announced."""
    if choice == "auto" and tensor.is_cpu and _cpu_backends and not CUDA_ON_HOST:
        return _cpu_backends[0]
    name = _resolved(choice, tensor.device)
    if name != "reference" or choice == "reference" or tensor.is_meta:
        return name
    reason = fallback_reason(tensor.device)
    if choice == "native":
        raise RuntimeError(f"the backend is 'native', but kgscore has no kernels: {reason}")
    if not torch.compiler.is_compiling() and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"kgscore is using its slower PyTorch fallback: {reason}", stacklevel=4)
    return name
