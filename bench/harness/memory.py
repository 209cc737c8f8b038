"""The most memory that a call holds at once."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from .job import Unavailable


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def peak_bytes(call: Callable[[], object], device: str = "cpu") -> int | None:
    """The rise during the call, its results included: of resident memory on Linux, of torch's allocations on CUDA."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        # Hand back freed pages, which the call could otherwise reuse unseen, and reset the high-water mark.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    before = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - before


def require_bytes(needed: float, device: str) -> None:
    """Raises `Unavailable` rather than let a peer run the machine out of memory."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > 0.6 * (torch.cuda.mem_get_info()[1] if device == "cuda" else total):
        raise Unavailable(f"needs {needed / 1e9:.0f} GB")
