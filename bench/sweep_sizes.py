"""Times the sizes that the CUDA path leaves to a choice: python -m bench.sweep_sizes cuda

The chunk is set by the workspace limit. The tile is set by the batch: none for up to 4 queries, 32 of them up to
64, and 128 beyond.
"""

import sys

import torch

import kgscore
from kgscore.tuning import seconds_of

from .harness.job import OURS, Setting
from .harness.markdown import markdown
from .jobs import JOBS


def milliseconds(job: str, shape: tuple[int, int, int], device: str) -> str:
    call = JOBS[job].contenders[OURS](JOBS[job].inputs(Setting(shape, torch.float32, device)))
    return f"{seconds_of(call, device) * 1e3:.3f}"


def main(device: str) -> None:
    queries, entities, width = (1024, 123182, 200) if device == "cuda" else (64, 2000, 32)
    batches = (1, 4, 5, 16, 32, 64, 65, 128, 256, 1024)
    lines = [
        [str(size), *(milliseconds(job, (size, entities, width), device) for job in ("rank", "topk"))]
        for size in batches
    ]
    print(markdown(["B", "rank, ms", "topk, ms"], lines), end="\n\n")
    jobs, lines = ("bce_step", "cross_entropy_step", "l1_step", "topk"), []
    for megabytes in (16, 32, 64, 128, 256, 1024):
        kgscore.set_workspace_limit(megabytes * 10**6)
        lines.append([str(megabytes), *(milliseconds(job, (queries, entities, width), device) for job in jobs)])
    print(markdown(["Workspace, MB", *(f"{job}, ms" for job in jobs)], lines))


if __name__ == "__main__":
    main(sys.argv[1])
