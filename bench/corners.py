"""Looks for slow corners: python -m bench.corners [--cases N] [--seed S] [--backend NAME]

It draws decoders, ops, sizes, dtypes and thread counts at random, times each beside eager PyTorch, and lists the worst
ratios. `make bench` then shows any of them beside every peer.
"""

import argparse
import math
import random
import time
from statistics import median

import torch
from tqdm import trange

import kgscore

from .harness.job import DTYPES, OURS, Call, Setting, Unavailable, autocast_for
from .harness.markdown import markdown
from .jobs.decoders import DECODERS, OPS, decoder_job

# Beyond these the peers take seconds, or the table gigabytes.
MOST_PAIRS, MOST_ELEMENTS = 4e7, 2e8
LEAST_SECONDS = 200e-6


def best_seconds(call: Call) -> float:
    times: list[float] = []
    while not times or (len(times) < 2 and times[0] < 0.5) or (sum(times) < 0.05 and len(times) < 50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def draw_shape(draw: random.Random, decoder: str, most_work: float) -> tuple[int, int, int]:
    while True:
        b, n, d = (round(math.exp(draw.uniform(*map(math.log, span)))) for span in ((1, 8192), (104, 5e6), (16, 2000)))
        work = b * n * d * (10 if decoder == "transe-l1" else 1)
        if work < most_work and b * n < MOST_PAIRS and n * d < min(MOST_ELEMENTS, most_work / 30):
            return b, n, d + d % 2 * (decoder == "complex")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto", choices=["auto", *kgscore.available_backends()])
    parser.add_argument("--dtype", action="append", choices=list(DTYPES), help="default: all")
    parser.add_argument("--most-work", type=float, default=6e9, help="the largest B * N * d")
    parser.add_argument("--show", type=int, default=10)
    options = parser.parse_args()
    draw, thread_counts, results = random.Random(options.seed), (1, torch.get_num_threads()), []
    for _ in trange(options.cases, disable=None):
        decoder, threads = draw.choice(list(DECODERS)), draw.choice(thread_counts)
        job, dtype = decoder_job(decoder, draw.choice(OPS)), draw.choice(options.dtype or list(DTYPES))
        shape = draw_shape(draw, decoder, options.most_work)
        torch.set_num_threads(threads)
        inputs = job.inputs(Setting(shape, DTYPES[dtype], "cpu"))
        try:
            with kgscore.use_backend(options.backend), autocast_for(dtype, "cpu"):
                eager, ours = (best_seconds(job.contenders[name](inputs)) for name in ("eager", OURS))
        except Unavailable:
            continue
        if ours > LEAST_SECONDS:
            results.append(
                (eager / ours, [job.name, ",".join(map(str, shape)), dtype, str(threads), f"{ours * 1e3:.2f}"])
            )
    ratios = [ratio for ratio, _ in results]
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"{len(ratios)} cases over {LEAST_SECONDS * 1e6:.0f} us: median {median(ratios):.2f}x, {slower} slower\n")
    lines = [[*line, f"{ratio:.2f}x"] for ratio, line in sorted(results)[: options.show]]
    print(markdown(["Job", "B,N,d", "dtype", "Threads", "ms", "vs eager"], lines))


if __name__ == "__main__":
    main()
