"""Launches a CUDA kernel on torch's current stream, and turns its status into an exception."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

native = torch.ops.kgscore_cuda

# cudaError_t values.
_OLD_DRIVER = (35, 222)
_NO_CODE_FOR_THE_CARD = (98, 209)

# The private call is what torch's compiled code uses. The public one builds a Stream object for every launch.
_stream_of: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def on_device_of(device: int) -> AbstractContextManager[Any]:
    """A native call makes its device current, and this undoes that."""
    return nullcontext() if device < 0 else torch.cuda.device(device)


def launch(op: Any, like: Tensor, *arguments: Any) -> None:
    """`like` gives the device. It is the CPU only in the tests' host build of the kernels."""
    device = like.get_device()
    if device < 0:
        error = op.default(0, 0, *arguments)
    elif device == torch.cuda.current_device():
        error = op.default(device, _stream_of(device), *arguments)
    else:
        with on_device_of(device):
            error = op.default(device, _stream_of(device), *arguments)
    if error:
        raise RuntimeError(f"{op} failed: {native.error_text(error)}{advice(error, like.device)}")


def advice(error: int, device: torch.device) -> str:
    if error in _NO_CODE_FOR_THE_CARD and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f". This build of kgscore has no code for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
            f"try the wheel for the other CUDA version, or rebuild it with "
            f"TORCH_CUDA_ARCH_LIST={major}.{minor} pip install --no-build-isolation ."
        )
    if error in _OLD_DRIVER:
        return ". The driver is older than the CUDA that built kgscore; update it, or use a build for an older CUDA"
    return ""
