"""Refuses a run that cannot fit. Linux grants more memory than it has, and then kills the process with no message."""

import math
import os
import re
import resource
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

from ..data.dataset import Dataset
from .recipe import Device, Recipe

# The splits, the examples both ways, and an epoch's shuffled copy of those or the test's search for training triples.
_BYTES_PER_TRIPLE = 130
# BCE keeps an index of the examples' answers, and an encoder its graph.
_ANSWER_BYTES_PER_TRIPLE = 40
_GRAPH_BYTES_PER_TRIPLE = 70
# Weighted triples have their weights, and the examples and their shuffled copy have a further column.
_WEIGHT_BYTES_PER_TRIPLE = 32
# Sorting takes more memory for a moment. Building the answers' index or the graph sorts all the triples, and building
# a ranking's filter sorts those that can answer its queries.
_SORTING_BYTES_PER_TRIPLE = {"answers": 140, "weighted answers": 280, "graph": 40, "filter": 140}
# A name, as a Python string in a list.
_BYTES_PER_NAME = 100
# Python, torch and the kernels' workspace.
_FIXED_BYTES = 400_000_000
# The arrays with a row for each query: the lookups, the query map's terms, and their gradients.
_ARRAYS_PER_QUERY = 16
# The most tables that an encoder's forward and backward passes hold at once.
_ENCODER_TABLES = 7
# torch gives a thread no fewer elements than this.
_ELEMENTS_FOR_A_THREAD = 1 << 15


def is_out_of_memory(error: Exception) -> bool:
    """Whether the error is a failed allocation. torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error))


def weight_bytes(dataset: Dataset, recipe: Recipe) -> int:
    """The size of one copy of the model's weights."""
    return 4 * sum(map(math.prod, recipe.weight_shapes(dataset).values()))


def check_memory(dataset: Dataset, recipe: Recipe, device: Device, first_model: int = 0) -> None:
    """Raises MemoryError, with the figures, if the run would not fit.

    `first_model` is the bytes of a model that the run starts from, which are freed before the first epoch ends.
    """
    recipe, device, weights = recipe.for_graph(dataset, device), torch.device(device), weight_bytes(dataset, recipe)
    table, triples = 4 * len(dataset.entities) * recipe.dim, sum(map(len, dataset.splits))
    drawn = recipe.negatives if isinstance(recipe.negatives, int) else 0
    rows = _ARRAYS_PER_QUERY * min(recipe.batch_size, 2 * triples) + 3 * min(drawn, len(dataset.entities))
    on_device = {
        "the weights": weights,
        "Adagrad's sums": weights,
        "the weights' average": weights if recipe.average else 0,
        "the gradients": 0 if recipe.updates_rows else weights,
        "the encoder's layers": 0 if recipe.encoder == "none" else _ENCODER_TABLES * table,
        "a step and validation": 4 * rows * recipe.dim + 32 * drawn + _FIXED_BYTES,
        "the graph": _graph_bytes(dataset, recipe),
    }
    on_host = {"the first model": first_model} if first_model > weights else {"the best epoch's copy": weights}
    if device.type == "cuda":
        _check(recipe, on_device, "the GPU", torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    _check(recipe, on_device | on_host if device.type == "cpu" else on_host, "this machine", usable_bytes())


def _graph_bytes(dataset: Dataset, recipe: Recipe) -> int:
    """The most that the names and the triples take, in all their forms."""
    triples = sum(map(len, (*dataset.splits, dataset.ancestry.train, dataset.ancestry.valid)))
    with_answers, with_graph = triples * (recipe.loss == "bce"), triples * (recipe.encoder != "none")
    kept = _BYTES_PER_TRIPLE * triples + _ANSWER_BYTES_PER_TRIPLE * with_answers + _GRAPH_BYTES_PER_TRIPLE * with_graph
    kept += _WEIGHT_BYTES_PER_TRIPLE * triples * (is_weighted := dataset.weights is not None)
    filtered = max(len(dataset.triples_about(split[:, ::2], split[:, 1])) for split in (dataset.valid, dataset.test))
    sorted_triples = {
        "weighted answers" if is_weighted else "answers": with_answers,
        "graph": with_graph,
        "filter": filtered,
    }
    sorting = max(_SORTING_BYTES_PER_TRIPLE[purpose] * count for purpose, count in sorted_triples.items())
    return kept + sorting + _BYTES_PER_NAME * len(dataset.entities)


def _check(recipe: Recipe, parts: dict[str, int], place: str, usable: int) -> None:
    if (needed := sum(parts.values())) > usable:
        listed = ", ".join(f"{size / 1e9:,.1f} for {name}" for name, size in parts.items() if size >= needed / 100)
        hint = "; --negatives K keeps no gradients of whole tables" * (recipe.negatives == "all")
        hint += "; --loss ce needs less for the graph" * (recipe.loss == "bce")
        raise MemoryError(
            f"dim {recipe.dim} needs {needed / 1e9:,.1f} GB, and {place} can give {usable / 1e9:,.1f}: {listed}{hint}"
        )


def usable_bytes() -> int:
    """The most that this process could hold: what other programs leave, within its `ulimit` and a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    # `ulimit` counts the address space of each thread's stack and heap, so all of torch's threads are started first.
    torch.ones(torch.get_num_threads(), _ELEMENTS_FOR_A_THREAD, device="cpu").sum(1)
    with suppress(OSError):  # only Linux has these files
        status = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        size = defaultdict(int, {name: 1024 * int(kb) for name, kb in re.findall(r"(\w+):\s+(\d+) kB", status)})
        held = size["RssAnon"]
        limits.append(size["MemAvailable"] + size["SwapFree"] + held)
        for kind, counted in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - size[counted] + held)
        for controller, group in re.findall(r"^\d+:(memory|):/(.*)", Path("/proc/self/cgroup").read_text(), re.M):
            for level in (Path(group), *Path(group).parents):
                folder = Path("/sys/fs/cgroup", controller, level)
                with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
                    limits.append(int((folder / ("memory.limit_in_bytes" if controller else "memory.max")).read_text()))
                    used = re.findall(r"^(?:anon|total_rss) (\d+)", (folder / "memory.stat").read_text(), re.M)
                    limits[-1] -= max(sum(map(int, used)) - held, 0)  # by the group's other processes
    return min(limits)
