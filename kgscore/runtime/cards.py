"""Keeps the verdict of the self-check for each card. A card that fails it takes the fallback."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from .modes import is_being_traced

# Runs the kernels on a device, and says what went wrong, or "". It needs the ops, so ops/self_check.py sets it.
self_check: Callable[[torch.device], str] | None = None

_checked: set[int] = set()
_problems: dict[int, str] = {}  # apart from `_checked`, so that a card's passing does not invalidate a compiled graph
_lock = threading.Lock()


def problem_with(device: torch.device) -> str:
    """Why the CUDA kernels must not run on this device, or "". The device is the CPU only in the tests' host build."""
    if device.type == "cuda" and device.index is None:
        if not torch.cuda.is_available():
            return "torch finds no CUDA device"
        device = torch.device("cuda", torch.cuda.current_device())
    index = device.index if device.type == "cuda" else -1
    if not torch.compiler.is_compiling() and index not in _checked and not _is_recording(device):
        # Running out of memory says nothing about the kernels, so a later call tries again.
        with _lock, suppress(torch.OutOfMemoryError):
            if index not in _checked and self_check is not None and (problem := self_check(device)):
                _problems[index] = f"on {device}, {problem}"
            _checked.add(index)
    return _problems.get(index, "")


def _is_recording(device: torch.device) -> bool:
    """The check waits for the card, which would break a graph capture, and it has no place in a trace."""
    return is_being_traced() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
