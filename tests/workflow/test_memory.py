"""A run that cannot fit is refused at its start."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from kgscore.workflow.training import checkpoint, memory

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

LIMITED_RUN = """
import re, resource, sys, kgscore.cli
kind, counted = sys.argv[1:3]
used = 1024 * int(re.search(counted + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(getattr(resource, kind), (used + 900_000_000, resource.RLIM_INFINITY))
for dim in ("3000000", "4"):
    kgscore.cli.main(["train", sys.argv[3], "--dim", dim, "--epochs", "1", "--batch-size", "1"])
"""

MEASURED_RUN = """
import dataclasses, re, sys, torch
from kgscore.workflow import Dataset, Recipe, TrainedModel, Trainer
from kgscore.workflow.training import memory
memory._check = lambda recipe, parts, *_: print(sum(parts.values()) - memory._FIXED_BYTES)
entities, count, dim = map(int, sys.argv[1:4])
for entities, count in ((10, 600), (entities, count)):  # the small run loads the code that the large one needs
    triples = torch.randint(entities, (count, 3))
    triples[:, 1] %= 50
    held_out = min(count // 100, entities, 4000_000 // entities)
    splits = triples[2 * held_out :], triples[:held_out], triples[held_out : 2 * held_out]
    dataset = Dataset(list(map(str, range(entities))), list(map(str, range(50))), *splits)
    if "weighted" in sys.argv[4]:
        dataset = dataclasses.replace(dataset, weights=torch.rand(len(dataset.train), dtype=torch.float64))
    trainer = Trainer(dataset, Recipe(dim=dim, negatives=10, loss=sys.argv[4].split()[-1], encoder=sys.argv[5]))
    for _ in range(2):
        trainer.run_epoch(lambda batches: batches[:1])
        trainer.validate()
    TrainedModel(trainer.model, dataset).evaluate()
    print(1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
"""


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_a_run_that_cannot_fit_is_refused_with_the_figures(run, graph, monkeypatch):
    assert 1e8 < memory.usable_bytes() < 1e14
    monkeypatch.setattr(memory, "usable_bytes", lambda: 10**9)
    error = run("train", graph, "--dim", 10**7, "--batch-size", 1, status=1).err
    assert "needs 4.9 GB, and this machine can give 1.0: 1.0 for the weights" in error


@needs_linux
@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")], ids=["-v", "-d"])
def test_ulimit_is_taken_into_account(graph, limit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = python(LIMITED_RUN, *limit, graph)
    assert re.search(r"dim 3000000 needs [12]\.\d GB, and this machine can give [01]\.\d", result.stderr)
    assert result.stdout.count("epoch 1:") == 1


@needs_linux
def test_a_model_file_is_not_mapped_while_its_tensors_are_copied(model, monkeypatch):
    read, is_mapped = checkpoint._Archive._read_tensor, []

    def watched(archive, name, *arguments):
        is_mapped.append(str(model) in Path("/proc/self/maps").read_text())
        return read(archive, name, *arguments)

    monkeypatch.setattr(checkpoint._Archive, "_read_tensor", watched)
    checkpoint.load_checkpoint(model)
    assert set(is_mapped) == {False}


@needs_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "loss", "encoder"),
    [
        ((1000, 1_000_000, 4), "ce", "none"),
        ((10_000, 1_000_000, 4), "bce", "none"),
        ((10_000, 1_000_000, 4), "weighted bce", "none"),
        ((1000, 1_000_000, 4), "weighted ce", "none"),
        ((1000, 1_000_000, 4), "ce", "compgcn"),
        ((150_000, 100_000, 64), "ce", "gcn"),
        ((150_000, 100_000, 64), "ce", "compgcn"),
    ],
    ids=str,
)
def test_the_estimate_covers_the_peak(sizes, loss, encoder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")  # what malloc keeps for reuse is in the fixed allowance
    _, at_start, estimate, peak = map(int, python(MEASURED_RUN, *sizes, loss, encoder).stdout.split())
    assert estimate / 2 < peak - at_start < estimate
