"""Sizes at which 32-bit offsets overflow, or a stored score matrix would show."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest
import torch

import kgscore
from kgscore.kernels import cpu

from .support import differentiable_calls, random_operands, threads, value_and_gradients

pytestmark = pytest.mark.slow


def test_a_table_of_more_than_two_to_the_31_elements(native):
    count = 2**23 + 16
    # Untouched pages of an anonymous mapping are zero and take no memory.
    entities = torch.zeros(count, 256, dtype=torch.bfloat16) if native == "cuda" else _lazy_zeros(count, 256)
    entities[-1] = 1
    queries = torch.ones(1, 256)
    scores, ids = kgscore.topk(queries, entities, 2)
    assert (scores.tolist(), ids.tolist()) == ([[256, 0]], [[count - 1, 0]])
    assert kgscore.rank(queries, entities, torch.tensor([count - 1]), ties="pessimistic").item() == 1


def _lazy_zeros(rows, width):

    return torch.from_numpy(numpy.zeros((rows, width), numpy.int16)).view(torch.bfloat16)


MEASURE = """
import sys, torch, kgscore
from bench.harness.memory import peak_bytes
backend, rows, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
queries, entities = torch.randn(rows, 4, requires_grad=True), torch.randn(count, 4, requires_grad=True)
target = torch.randint(count, (rows,))
answers = kgscore.Answers.from_pairs(torch.arange(rows), target, rows)
def run(queries, entities, target, answers):
    torch.autograd.grad(kgscore.bce_loss(queries, entities, answers), (queries, entities))
    torch.autograd.grad(kgscore.cross_entropy(queries, entities, target, metric="l2"), (queries, entities))
    kgscore.rank(queries, entities, target, exclude=answers, metric="l1")
    kgscore.topk(queries, entities, 10, exclude=answers)
with kgscore.use_backend(backend):
    run(queries[:8], entities, target[:8], answers[:8])
    print(peak_bytes(lambda: run(queries, entities, target, answers)) - entities.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("backend", "shape"), [("auto", (1024, 1_000_000)), ("reference", (512, 140_000))])
def test_memory_stays_within_the_workspace(backend, shape):
    command = [sys.executable, "-c", MEASURE, backend, *map(str, shape)]
    peak = int(subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, check=True).stdout)
    assert peak <= 256_000_000 < 4 * shape[0] * shape[1]


MEASURE_CASE = """
import sys, tempfile, torch, kgscore
from bench.harness.memory import peak_bytes
case, threads, (rows, count, width) = sys.argv[1], int(sys.argv[2]), map(int, sys.argv[3:])
torch.set_num_threads(threads)
kgscore.set_workspace_limit(64_000_000)
queries, entities = torch.randn(rows, width, requires_grad=True), torch.randn(count, width, requires_grad=True)
target, zeros = torch.randint(count, (rows,)), torch.zeros(rows, dtype=torch.int64)
# Every query has the same answers, so together they have far more than the ids' own length.
shared = kgscore.Answers(zeros, zeros + (count // 2 if case != "steps" else 1), torch.arange(0, count, 2))
def steps():
    for loss in (kgscore.bce_loss, kgscore.cross_entropy):
        torch.autograd.grad(loss(queries, entities, shared), (queries, entities))
def among():
    triples = torch.stack([zeros, zeros, target], 1)
    known = kgscore.AnswerIndex(torch.nn.functional.pad(shared.ids[:, None], (2, 0)))
    kgscore.evaluate(kgscore.DistMult(), entities, queries, triples, known=known, among=torch.arange(count))
def sharded():
    kgscore.distributed.rank(queries, table, target, exclude=shared)
def reference():
    kgscore.reference.rank(queries[:512], entities, target[:512], exclude=shared[:512])
with tempfile.TemporaryDirectory() as folder:
    if case == "sharded":
        store = torch.distributed.FileStore(f"{folder}/store", 1)
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        table = kgscore.distributed.ShardedEntities(entities)
    kgscore.cross_entropy(queries[:64], entities[:2000], zeros[:64]).backward()  # starts the threads
    print(peak_bytes(globals()[case]) - entities.nbytes - queries.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("case", "threads", "shape"),
    [
        ("steps", 64, (128, 8000, 2000)),
        ("steps", 64, (32, 4000, 4096)),
        ("steps", 2, (1_000_000, 100, 8)),
        ("among", 2, (2048, 40000, 4)),
        ("sharded", 2, (2048, 40000, 4)),
        ("reference", 2, (2048, 40000, 4)),
    ],
    ids=str,
)
def test_many_threads_queries_or_answers_stay_within_the_workspace(case, threads, shape):
    command = [sys.executable, "-c", MEASURE_CASE, case, str(threads), *map(str, shape)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, check=True)
    assert int(result.stdout) <= 64_000_000


def endless_call(op):
    """A call that would take from many seconds to hours, on small inputs."""
    target = torch.zeros(20_000, dtype=torch.int64)
    if op.startswith("aggregate"):
        edges = torch.zeros(2, 4_000_000, dtype=torch.int64)
        edges[1] = 0 if op == "aggregate_a_hub" else torch.arange(4_000_000) % 64
        graph, x = kgscore.Graph(edges, 64), torch.ones(64, 1024).expand(50, -1, -1)
        return lambda: kgscore.aggregate(graph, x, reduce="max")
    if op == "score_candidates":
        rows, candidates = torch.ones(1, 4_000_000), torch.zeros(1, 4_000_000, dtype=torch.int64)
        return lambda: kgscore.score_candidates(rows, rows, candidates)
    queries, entities = torch.ones(20_000, 64, requires_grad=True), torch.ones(1, 64).expand(2**32 - 1, 64)
    argument = {"bce_loss": kgscore.Answers(target, target, target), "topk": 3}.get(op, target)
    return lambda: getattr(kgscore, op)(queries, entities, argument)


@pytest.mark.parametrize(
    "op", ["bce_loss", "cross_entropy", "rank", "topk", "score_candidates", "aggregate", "aggregate_a_hub"]
)
def test_a_signal_cancels_a_long_kernel(op, request, monkeypatch):
    # A process that was started in the background ignores Ctrl-C's signal, and this test would then never end.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    call, statuses, run = endless_call(op), [], cpu._interruptible

    def interrupted(kernel, *arguments):
        def recording(*inputs):
            if op != "rank" or statuses:  # a rank first scores its targets
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            statuses.append(kernel(*inputs))
            return statuses[-1]

        return run(recording, *arguments)

    monkeypatch.setattr(cpu, "_interruptible", interrupted)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert statuses[-1] == cpu._STATUSES["cancelled"]


def test_a_long_call_gives_the_bits_of_a_short_one_and_outlives_a_harmless_signal(monkeypatch):
    call, inputs = differentiable_calls(300, 20000)["cross_entropy"], random_operands(300, 20000, 64)
    with threads(3):
        expected = value_and_gradients(lambda *xs: call(kgscore, *xs), inputs)
        monkeypatch.setattr(kgscore.kernels.cpu, "_LONG_CALL", 0)
        before = signal.signal(signal.SIGUSR1, lambda *_: None)
        timer = threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGUSR1))
        timer.start()
        actual = value_and_gradients(lambda *xs: call(kgscore, *xs), inputs)
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    assert all(map(torch.equal, actual, expected))
