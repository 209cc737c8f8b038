"""Facts about a card, by its device index. The index is -1 in the tests' host build, which stands for an H100."""

import ctypes
import hashlib
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ...runtime.library import library_path
from .launch import native


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int  # in bytes


@cache
def card(device: int) -> Card:
    if device < 0:
        return Card("The emulator", (9, 0), 132, 80 * 10**9)
    found = torch.cuda.get_device_properties(device)
    return Card(found.name, (found.major, found.minor), found.multi_processor_count, found.total_memory)


@cache
def shared_bytes(device: int) -> int:
    """The most shared memory that a block may have, or 0 if the card or this build lacks the tensor-core kernels."""
    with torch.cuda.device(device):  # the native call makes its device current, and this undoes that
        return native.tensor_core_bytes.default(max(device, 0))


def describe_setup(device: int) -> str:
    """Everything that a verdict of `kgscore tune` depends on. Torch does not tell the driver's version."""
    driver, (name, _, multiprocessors, _) = ctypes.c_int(), card(device)
    if device >= 0:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))  # 12040 stands for 12.4
    build = hashlib.sha256(Path(library_path or "").read_bytes()).hexdigest()[:12]
    return (
        f"{name} with {multiprocessors} multiprocessors, a driver for CUDA {driver.value // 1000}."
        f"{driver.value % 1000 // 10}, torch {torch.__version__}, library {build}"
    )


def tuning_file(device: int) -> Path:
    """Each setup has a separate file, so a stale one is never read, and machines may share a home folder."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "kgscore", f"tuning-{hashlib.sha256(describe_setup(device).encode()).hexdigest()[:16]}.json")
