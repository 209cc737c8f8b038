"""The tables of `gpu_check`'s timings part: python -m bench.gpu_timings cuda|cpu TABLE

They are the jobs of `make bench`, run without pytest so that each row is printed as soon as it is known. Every result
is checked first. A time is the best mean over a run of calls, so the host works ahead of the device as in training.
"""

import sys
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kgscore.tuning import at_precision, seconds_of

from .harness.job import LIMIT, OURS, UNSCREENED, Call, Job, Setting, Shape, Unavailable
from .harness.memory import peak_bytes
from .harness.products import LIBRARIES
from .jobs import JOBS

PRECISIONS = ("float32", "tf32", "autocast", "bfloat16", "float16")
# The other precisions have float32 inputs.
HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
STEPS = ("cross_entropy_step", "bce_step")


class Case(NamedTuple):
    job: str
    shape: Shape
    precision: str = "float32"
    compiles: bool = False


def cases(table: str, device: str) -> list[Case]:
    """The large table is four times the workspace limit."""
    small, large = ((1024, 14541, 200), (512, 1_000_000, 256)) if device == "cuda" else ((32, 301, 16), (16, 3000, 16))
    few = [(count, *shape[1:]) for shape in (small, large) for count in (1, 4)]
    return {
        "eager": [
            *(Case(job, shape, precision) for shape in (small, large) for job in STEPS for precision in PRECISIONS),
            *(Case(job, small, precision) for job in ("dot_scores", "sigmoid_scores") for precision in PRECISIONS[::3]),
            *(Case(job, shape) for shape in (small, large) for job in ("l2_scores", "l2_step", "l1_scores")),
            *(Case(job, small) for job in ("l1_step", "modulus_scores", "modulus_step")),
        ],
        "rankings": [
            *(Case(job, ("any", small[0])) for job in ("trained_rank", "trained_topk")),
            *(Case(job, shape) for job in ("rank", "topk") for shape in (small, large, *few)),
        ],
        "graphs": [
            *(Case(f"{metric}_candidates_step", (*small, 256)) for metric in ("dot", "modulus")),
            *(Case(job, ("power-law", 128 if device == "cuda" else 4)) for job in ("aggregate", "aggregate_step")),
            *(Case(job, ("power-law", 2, 64 if device == "cuda" else 4)) for job in ("relational", "relational_step")),
        ],
        "compiled": [
            *(Case(job, small, precision, True) for job in STEPS for precision in PRECISIONS[:4]),
            *(Case(job, small, compiles=True) for job in ("l1_step", "modulus_scores", "modulus_step", "rank")),
        ],
        "compiled_large": [Case(STEPS[0], large, precision, True) for precision in PRECISIONS[:4]],
    }[table]


def contenders(job: Job, case: Case) -> Iterator[tuple[str, Call]]:
    """The peers, then kgscore, then the bare arithmetic."""
    wanted = {name: make for name, make in job.contenders.items() if case.compiles or "compiled" not in name}
    yield from (
        (name, make)
        for name, make in wanted.items()
        if name not in ("FAISS", "compiled sparse", UNSCREENED, *LIBRARIES)
    )
    if job.limit:
        yield LIMIT, job.limit


def row(case: Case, device: str) -> list[str]:
    job, dtype = JOBS[case.job], HALVES.get(case.precision, torch.float32)
    inputs, expected, times, peaks, notes = job.inputs(Setting(case.shape, dtype, device)), None, {}, {}, []
    for name, make in contenders(job, case):
        try:
            with at_precision(case.precision, device):
                call = make(inputs)
                if name != LIMIT:
                    result = call()
                    expected = result if expected is None else expected
                    job.check(result, expected, torch.bfloat16 if case.precision == "autocast" else dtype)
                    del result
                times[name] = seconds_of(call, device) * (job.limit_count if name == LIMIT else 1)
                peaks[name] = peak_bytes(call, device) or 0
        except Exception as error:
            if name == OURS:
                raise
            # A peer's trouble must not cost kgscore its figure.
            notes.append(f"{name}: {error if isinstance(error, Unavailable) else type(error).__name__}")
        call = None
    ours, limit = times.pop(OURS), times.pop(LIMIT, None)
    return [
        case.job,
        ", ".join(map(str, case.shape)),
        case.precision,
        f"{ours * 1e3:.3f}",
        "; ".join(f"{seconds / ours:.2f}x {name}" for name, seconds in times.items()),
        f"{limit / ours:.0%}" if limit else "",
        f"{peaks[OURS] / 1e6:.0f}" + (f" ({peaks[min(times, key=times.get)] / 1e6:.0f})" if times else ""),
        "; ".join(notes),
    ]


def main(device: str, table: str) -> int:
    header = [
        "Job",
        "Shape",
        "Precision",
        "ms",
        "Against each peer",
        "Of limit",
        "Peak MB (peer)",
        "Not run",
    ]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    failed = False
    for case in cases(table, device):
        try:
            print(f"| {' | '.join(row(case, device))} |")
        except Exception:
            failed = True
            print(f"\nFAILED {case}\n```\n{traceback.format_exc()}```\n")
            if device == "cuda":
                torch.cuda.synchronize()  # after a fault in a kernel this raises too, and nothing more can be timed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
