"""What all the CUDA ops share: launching a kernel on torch's current stream, and dividing work into even pieces."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

native = torch.ops.kgscore_cuda
# Wide loads and tensor cores need a buffer's row length, and a product's number of entities, to be multiples of 8.
ALIGNMENT = 8

# cudaError_t values.
_OLD_DRIVER = (35, 222)
_NO_CODE_FOR_THE_CARD = (98, 209)

# The private call is what torch's compiled code uses. The public one builds a Stream object for every launch.
_stream_of: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def launch(op: Any, like: Tensor, *arguments: Any) -> None:
    """Raises if the launch fails. `like` gives the device, which is the CPU only in the tests' host build."""
    device = like.get_device()
    if device < 0:
        error = op.default(0, 0, *arguments)
    elif device == torch.cuda.current_device():
        error = op.default(device, _stream_of(device), *arguments)
    else:
        with torch.cuda.device(device):  # the native call makes its device current, and this undoes that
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


class PartialsJob(NamedTuple):
    """``out = sum of parts``, or ``out +=`` that; see csrc/cuda/reduce_partials.cu."""

    out: Tensor
    parts: Tensor
    add: bool = False


def reduce_partials(jobs: list[PartialsJob], factor: Tensor | None = None, second_factor: Tensor | None = None) -> None:
    """Finishes up to three gradients in one launch: adds their partial sums, scales them and narrows them."""
    if jobs:
        launch(native.reduce_partials, jobs[0].out, 1.0, factor, second_factor, *[part for job in jobs for part in job])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_piece(total: int, most: int, unit: int = 1) -> int:
    """The piece size, at most `most` (or one unit) and a multiple of `unit`, that cuts `total` most evenly."""
    units = max(ceil_div(total, unit), 1)
    if units * unit <= most:
        return units * unit
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit
