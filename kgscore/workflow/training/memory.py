"""Refuses a run that cannot fit. Linux grants more memory than it has, and then kills the process with no message."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from ..data.dataset import Dataset
from .recipe import Recipe

# The splits, the examples both ways, and an epoch's shuffled copy of those.
_BYTES_PER_TRIPLE = 100
# A name, as a Python string in a list.
_BYTES_PER_NAME = 100
# Python, torch and the kernels' workspace.
_FIXED_BYTES = 400_000_000
# The arrays with a row for each query: the lookups, the query map's terms, and their gradients.
_ARRAYS_PER_QUERY = 16
# An encoder keeps at least so many tables for its backward pass.
_ENCODER_TABLES = 6


def weight_bytes(dataset: Dataset, recipe: Recipe) -> int:
    return 4 * sum(map(math.prod, recipe.weight_shapes(dataset).values()))


def check_memory(dataset: Dataset, recipe: Recipe, device: torch.device, first_model: int = 0) -> None:
    """`first_model` is the bytes of a model that the run starts from. They are freed before the first epoch ends."""
    weights = weight_bytes(dataset, recipe)
    table, triples = 4 * len(dataset.entities) * recipe.dim, sum(map(len, dataset.splits))
    drawn = recipe.negatives if isinstance(recipe.negatives, int) else 0
    rows = _ARRAYS_PER_QUERY * min(recipe.batch_size, 2 * triples) + 3 * min(drawn, len(dataset.entities))
    on_device = {
        "the weights": weights,
        "Adagrad's sums": weights,
        "the gradients": 0 if recipe.updates_rows else weights,
        "the encoder's layers": 0 if recipe.encoder == "none" else _ENCODER_TABLES * table,
        "a step and validation": 4 * rows * recipe.dim + 32 * drawn + _FIXED_BYTES,
        "the graph": _BYTES_PER_TRIPLE * triples + _BYTES_PER_NAME * len(dataset.entities),
    }
    on_host = {"the first model": first_model} if first_model > weights else {"the best epoch's copy": weights}
    if device.type == "cuda":
        _check(recipe, on_device, "the GPU", torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    _check(recipe, on_device | on_host if device.type == "cpu" else on_host, "this machine", usable_bytes())


def _check(recipe: Recipe, parts: dict[str, int], place: str, usable: int) -> None:
    if (needed := sum(parts.values())) > usable:
        listed = ", ".join(f"{size / 1e9:,.1f} for {name}" for name, size in parts.items() if size >= needed / 100)
        hint = "; --negatives K keeps no gradients of whole tables" * (recipe.negatives == "all")
        raise MemoryError(
            f"dim {recipe.dim} needs {needed / 1e9:,.1f} GB, and {place} can give {usable / 1e9:,.1f}: {listed}{hint}"
        )


def usable_bytes() -> int:
    """The most that this process could hold: what other programs leave of the machine, within a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):  # only Linux has these files
        status = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        limits.append(1024 * sum(map(int, re.findall(r"(?:MemAvailable|SwapFree|RssAnon):\s+(\d+)", status))))
        for controller, group in re.findall(r"^\d+:(memory|):/(.*)", Path("/proc/self/cgroup").read_text(), re.M):
            for folder in (Path(group), *Path(group).parents):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
                    limits.append(int(Path("/sys/fs/cgroup", controller, folder, name).read_text()))
    return min(limits)
