"""Times a training step in one process and sharded over two, each of one thread: python -m bench.sharded [B N d]"""

import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice

import torch
import torch.distributed as dist

import kgscore
from kgscore.distributed import ShardedEntities

from .harness.markdown import markdown


def steps(loss: str, sharded: bool, b: int, n: int, d: int) -> Iterator[tuple[float, float]]:
    """Each step's time and loss. A step is the lookup, the loss, its backward pass and Adagrad's update."""
    torch.manual_seed(0)
    rows, relations = 0.1 * torch.randn(n, d), torch.randn(b, d, requires_grad=True)
    heads, tails = torch.randint(n, (2, b))
    labels = tails if loss == "cross_entropy" else kgscore.Answers.from_pairs(torch.arange(b), tails, b)
    rows = (rows.chunk(2)[dist.get_rank()].clone() if sharded else rows).requires_grad_()
    table = ShardedEntities(rows) if sharded else rows
    op = getattr(kgscore.distributed if sharded else kgscore, loss)
    optimizer = torch.optim.Adagrad([rows, relations], fused=True)
    while True:
        start = time.perf_counter()
        optimizer.zero_grad()
        anchors = (
            table.lookup(heads, sparse=True) if sharded else torch.nn.functional.embedding(heads, rows, sparse=True)
        )
        value = op(anchors * relations, table, labels)
        value.backward()
        optimizer.step()
        if sharded:
            dist.barrier()
        yield time.perf_counter() - start, value.item()


def run(rank: int, store: str, shape: tuple[int, int, int]) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    lines = []
    for loss in ("cross_entropy", "bce_loss"):
        sharded, whole, one, two = steps(loss, True, *shape), steps(loss, False, *shape), math.inf, math.inf
        # They take turns, so that a slow spell of the machine falls on both.
        for seconds, value in islice(sharded, 7):
            two = min(two, seconds)
            if rank == 0:
                seconds, expected = next(whole)
                assert math.isclose(value, expected, rel_tol=1e-4)
                one = min(one, seconds)
            dist.barrier()
        lines.append([loss, f"{one * 1e3:.0f}", f"{two * 1e3:.0f}", f"{one / two:.2f}x"])
    if rank == 0:
        print(markdown(["Loss", "One process, ms", "Two, ms", "Ratio"], lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store", tuple(map(int, sys.argv[1:])) or (256, 1_000_000, 200)), 2)
