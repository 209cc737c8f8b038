"""Bare calls that show what this machine can do."""

import ctypes
import os
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .job import Call, Unavailable
from .memory import require_bytes


def _fastest(*calls: Call) -> Call:
    def seconds(call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(calls, key=lambda call: min(seconds(call) for _ in range(3)))


@cache
def _peak_library() -> ctypes.CDLL:
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *os.environ.get("CXX", "c++").split(),
            *flags,
            Path(__file__).with_name("peak.cpp"),
            "-o",
            f"{folder}/peak.so",
        ]
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise Unavailable("needs a C++ compiler with OpenMP") from None
        return ctypes.CDLL(f"{folder}/peak.so")


def bare_product(queries: Tensor, entities: Tensor) -> Call:
    """On the CPU, only its multiply-adds, since `torch.mm` runs at under half the limit on some processors."""
    if queries.is_cpu:
        library, count = _peak_library(), ctypes.c_int64(len(queries) * entities.numel())
        return lambda: library.multiply_adds(count, torch.get_num_threads(), ctypes.c_float(0.5))
    require_bytes(len(queries) * len(entities) * queries.element_size(), "cuda")
    out = queries.new_empty(len(queries), len(entities))
    return lambda: torch.mm(queries, entities.T, out=out)


def fastest_read(table: Tensor) -> Call:
    """Reads every byte once, with as little arithmetic as torch allows."""
    words = table.view(-1).view(torch.uint8)[: table.nbytes // 4 * 4].view(torch.float32)
    return (
        _fastest(words.sum, words.view(torch.int32).max, lambda: torch.dot(words, words)) if table.is_cpu else words.sum
    )
