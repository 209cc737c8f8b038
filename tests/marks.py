"""Marks that limit a test to the cases in which it applies."""

from pathlib import Path

import pytest
import torch


def only_if(condition):
    """Marks a test whose cases exist only where `condition` holds. Its arguments name the parameters that it needs."""
    return pytest.mark.only_if(holds=condition)


on_cpu = only_if(lambda backend: not backend.startswith("cuda"))
on_cuda = only_if(lambda backend: backend.startswith("cuda"))


def has_screen(backend, metric="dot"):
    """Where a screen is due. It is stated here, and not asked of kgscore, so that a missing one fails."""
    if backend == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return False
    if backend == "avx512" and "avx512_vnni" not in Path("/proc/cpuinfo").read_text():
        return False
    if backend.startswith("cuda"):
        return metric in ("dot", "l2")
    return backend in ("avx2", "avx512") and metric in ("dot", "l1", "l2")
