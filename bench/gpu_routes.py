"""Judges one tensor-core route for `gpu_check`: python -m bench.gpu_routes cuda|cpu fused|split|screen

It runs the route's tests, measures its error against float64, times it beside the plain path with each tile, and ends
with a verdict. That is all that kgscore/kernels/cuda/routes.py needs to set a default. On "cpu" it takes the host build
and tiny shapes, and only shows that it runs.
"""

import sys
from collections.abc import Iterator
from statistics import geometric_mean

import torch

import kgscore
from kgscore.arguments import Slice
from kgscore.kernels.cuda.fused import fused_shape
from kgscore.kernels.cuda.routes import shared_bytes, taking
from tests.cuda.checks import assert_every_op, assert_ranks_as_in_float64
from tests.cuda.tensor_cores import HARDSHIPS, RESULTS, hard_inputs, row_error, split_errors
from tests.support import drawing_on_the_cpu, random_operands, value_and_gradients

from .gpu_timings import HALVES, STEPS, at_precision, seconds_of
from .harness.job import OURS, Setting, Shape
from .jobs import JOBS

TILES = ((8, 64), (8, 32), (4, 64), (4, 32), (2, 32))
PRECISIONS = {"fused": ("autocast", "bfloat16", "float16", "tf32"), "split": ("float32",), "screen": ("float32",)}
# A default must gain a tenth on the whole, and lose no more than noise on any shape.
LEAST_MEAN_GAIN, LEAST_GAIN = 1.1, 0.95


def shapes(name: str, device: str) -> list[Shape]:
    if device == "cpu":
        return [(8, 40, 64)]
    wide = [] if name == "fused" else [(1000, 14541, 2000 if name == "split" else 512)]
    return [(1024, 14541, 200), (128, 40943, 64), (16, 123182, 128), (4000, 2034, 256), (512, 1_000_000, 256), *wide]


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")


def fused_errors(precision: str, hardship: str, shape: Shape, device: str) -> list[tuple[float, float]]:
    """For the loss and both gradients: the error of the fused route, and of eager PyTorch in the same precision."""
    *inputs, upstream = hard_inputs(hardship, shape)
    target = torch.randint(shape[1], shape[:1])

    def plain(q: torch.Tensor, e: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(q @ e.T, target, reduction="none")

    exact = value_and_gradients(plain, [rows.double() for rows in inputs], upstream)
    with at_precision(precision, device), taking("fused"):
        ours = value_and_gradients(lambda q, e: kgscore.cross_entropy(q, e, target, reduction="none"), inputs, upstream)
        eager = value_and_gradients(plain, inputs, upstream)
    return [(row_error(a, truth), row_error(b, truth)) for a, b, truth in zip(ours, eager, exact, strict=True)]


def errors(name: str, device: str) -> Iterator[tuple[str, list[tuple[float, float]]]]:
    sizes = [(8, 40, 64)] if device == "cpu" else [(256, 14541, 64), (256, 14541, 200), (64, 1_000_000, 256)]
    for hardship in HARDSHIPS[: 1 if device == "cpu" else None]:
        for shape in sizes:
            # The CPU has no tf32 to compare with.
            for precision in ("autocast", "tf32")[: 1 + (device == "cuda")] if name == "fused" else ():
                yield f"{precision}, {hardship}, {shape}", fused_errors(precision, hardship, shape, device)
        for shape in [*sizes, (64, 200_000, 2000)][: 1 if device == "cpu" else None] if name == "split" else ():
            for op in ("score", "bce_loss", "cross_entropy"):
                yield f"{op}, {hardship}, {shape}", split_errors(op, hardship, shape)


def is_right(name: str, device: str) -> bool:
    """A wrong result raises. This says whether the errors stay within twice PyTorch's."""
    with taking(name):
        for shape in [(9, 70, 64)] if device == "cpu" else [(70, 2403, 72), (300, 1001, 256), (33, 700, 300)]:
            if name == "screen":
                for metric in ("dot", "l2"):
                    assert_ranks_as_in_float64(*random_operands(*shape)[:2], metric)
            for dtype in {"fused": HALVES.values(), "split": [torch.float32], "screen": []}[name]:
                assert_every_op(shape, dtype, "dot")
    print("The results equal the reference's.")
    worst = 0.0
    for index, (case, pairs) in enumerate(errors(name, device)):
        if index == 0:
            table("Error against float64 (PyTorch's)", *RESULTS)
        print(f"| {case} | {' | '.join(f'{ours:.1e} ({theirs:.1e})' for ours, theirs in pairs)} |")
        worst = max(worst, *(ours / max(theirs, 2**-24) if ours == ours else torch.inf for ours, theirs in pairs))
    return worst <= 2


def gains(name: str, device: str) -> list[float]:
    """The plain path's time over the route's, with the tile that the route would take, in each case."""
    tiles, results = () if name == "screen" else TILES, []
    table("Job", "Shape", "Precision", "Plain, ms", "Gain", *(f"With {tile}" for tile in tiles))
    for shape in shapes(name, device):
        for job in ("rank", "topk") if name == "screen" else STEPS:
            for precision in PRECISIONS[name][: 1 if device == "cpu" else None]:
                inputs = JOBS[job].inputs(Setting(shape, HALVES.get(precision, torch.float32), device))
                call = JOBS[job].contenders[OURS](inputs)
                dtype = torch.bfloat16 if precision == "autocast" else inputs.queries.dtype
                operands, cells = Slice(inputs.queries, inputs.entities, "dot", product_dtype=dtype), []
                with at_precision(precision, device):
                    with taking():
                        plain = seconds_of(call, device)
                    with taking(name):
                        results.append(plain / seconds_of(call, device))
                    for tile in tiles:
                        with taking(name, tiles=(tile,)):
                            cells.append(f"{plain / seconds_of(call, device):.2f}x" if fused_shape(operands) else "")
                row = [job, str(shape), precision, f"{plain * 1e3:.3f}", f"{results[-1]:.2f}x", *cells]
                print(f"| {' | '.join(row)} |")
    return results


def main(device: str, name: str) -> int:
    if not kgscore.backend(device).startswith("cuda") or not shared_bytes(0 if device == "cuda" else -1):
        print(f"**Verdict on {name}: none.** It needs sm_80 or later, or for a rehearsal the host build.")
        return 0
    torch.manual_seed(0)
    with torch.device(device), drawing_on_the_cpu(device):
        accurate = is_right(name, device)
    ratios = gains(name, device)
    mean, least = geometric_mean(ratios), min(ratios)
    if not accurate:
        verdict = "its error is over twice PyTorch's, so it must stay off"
    elif device == "cpu":
        verdict = "none, since the emulator's times mean nothing"
    elif mean >= LEAST_MEAN_GAIN:
        verdict = "make it the default" + (", apart from the shapes where it loses" if least < LEAST_GAIN else "")
    else:
        verdict = "keep it only for the shapes where it wins" if max(ratios) >= LEAST_MEAN_GAIN else "delete it"
    print(
        f"\n**Verdict on {name}: {verdict}.** It is {mean:.2f}x the plain path on the whole, and {least:.2f}x at worst."
    )
    return int(not accurate)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
