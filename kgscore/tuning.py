"""The trials of `kgscore tune`. Each times one route's variants on a card, and checks the results of the fastest."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .answers import Answers
from .arguments import Slice
from .kernels.cuda.card import card, shared_bytes
from .kernels.cuda.losses import fitting_tile
from .kernels.cuda.routes import VARIANTS, route_for, taking
from .ops import bce_loss, cross_entropy, rank, score, topk
from .ops.self_check import results_of
from .runtime import backends, cards

Shape = tuple[int, int, int]  # B, N, d

_RANKINGS = ["rank", "topk", "topk by L2"]
# The ops and precisions in which each route is timed. A route has to beat those before it that have won.
TRIALS = {
    "bce_chunks": (["bce_loss"], ["float32", "autocast"]),
    "softmax_chunks": (["cross_entropy"], ["float32", "autocast"]),
    "split_product": (["score", "cross_entropy", "bce_loss"], ["float32"]),
    "split": (["cross_entropy", "bce_loss"], ["float32"]),
    "fused": (["cross_entropy", "bce_loss"], ["autocast", "tf32"]),
    "screen": (_RANKINGS, ["float32"]),
}
HARDSHIPS = ("ordinary", "positive", "norms from 1e-6 to 1e6", "tiny gradients")
_LEAST_MEAN_GAIN, _LEAST_GAIN = 1.1, 0.95  # a variant must gain a tenth on the whole, and lose no more than noise
# As a multiple of PyTorch's error. The emulator truncates sums more coarsely than tensor cores do.
MOST_ERROR = 4 if backends.CUDA_ON_HOST else 2
# PyTorch's error counts as at least this, because that of a single number may be near 0 by luck.
_ROUNDING = {"float32": 2**-22, "tf32": 2**-11, "autocast": 2**-8}


class Outcome(NamedTuple):
    """How the fastest variant of a route did on one class of shapes."""

    shape_class: str
    variant: str
    is_faster: bool
    # For each op and precision: the seconds of PyTorch, without the variant and with it; and the variant's error.
    rows: list[tuple[str, str, float, float, float, float]]


def shapes(device: int) -> dict[str, Shape]:
    """A shape of each class. The large one leaves eager PyTorch room for its scores, and the emulator's are tiny."""
    large = 512, min(1_000_000, card(device).memory // 32_000), 256
    usual = {"few": (32, 123182, 200), "wide": (1024, 14541, 1024), "small": (1024, 14541, 200), "large": large}
    return usual if device >= 0 else {name: (8, 40, 264 if name == "wide" else 64) for name in usual}


@contextmanager
def at_precision(precision: str, device_type: str) -> Iterator[None]:
    """Autocast's cache is off, since in training the table changes at every step and so is cast again."""
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        with torch.autocast(device_type, torch.bfloat16, enabled=precision == "autocast", cache_enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def seconds_of(call: Callable[[], object], device_type: str) -> float:
    """The best mean over a run of calls, in which the host works ahead of the card as it does in training."""

    def mean(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device_type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    mean(1)
    count = max(int(0.03 / mean(1)), 1)
    return min(mean(count) for _ in range(3))


def _replayed_and_eager_seconds(call: Callable[[], object], device_type: str) -> tuple[float, float]:
    """Replaying a CUDA graph times the card alone. The eager calls come first, as the warm-up that a capture needs."""
    eager = seconds_of(call, device_type)
    if device_type != "cuda":
        return eager, eager
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return seconds_of(graph.replay, device_type), eager


def hard_inputs(hardship: str, shape: Shape, device: torch.device | None = None) -> list[Tensor]:
    """Queries, entities and each query's upstream gradient. The scores stay of order one, or below."""
    queries, entities = (torch.randn(rows, shape[2], device=device) * shape[2] ** -0.25 for rows in shape[:2])
    upstream = torch.rand(shape[0], device=device)
    if hardship == "positive":  # truncation errors all point one way
        queries, entities = queries.abs() * shape[2] ** -0.25, entities.abs() * shape[2] ** -0.25
    elif hardship.startswith("norms"):
        queries, entities = queries * 1e-6, entities * 10 ** (12 * torch.rand_like(entities[:, :1]) - 6)
    elif hardship == "tiny gradients":
        upstream = upstream * 10 ** (-15 - 10 * torch.rand_like(upstream))
    return [queries, entities, upstream]


def row_error(actual: Tensor, exact: Tensor) -> float:
    """The root mean square of each row's relative error, so that small rows count as much as large ones."""
    actual, exact = (rows.double().reshape(len(rows) if rows.ndim else 1, -1) for rows in (actual, exact))
    return ((actual - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300)).square().mean().sqrt().item()


def _both_ways(op: str, shape: Shape, device: torch.device, upstream: Tensor | None = None) -> tuple[Any, Any]:
    """The op in kgscore and in eager PyTorch. A loss is summed or, with `upstream`, each query's is weighted."""
    rows = torch.arange(shape[0], device=device)
    target = rows * 7919 % shape[1]
    answers = Answers.from_pairs(rows, target, shape[0])

    def loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if upstream is None:
            return lambda q, e: function(q, e, reduction="sum")
        return lambda q, e: function(q, e, reduction="none").view(len(q), -1).sum(1) * upstream

    def dense_bce(q: Tensor, e: Tensor, reduction: str) -> Tensor:
        labels = q.new_zeros(shape[:2]).scatter_(1, target[:, None], 1)
        return F.binary_cross_entropy_with_logits(q @ e.T, labels, reduction=reduction)

    def dense_rank(q: Tensor, e: Tensor) -> Tensor:
        scores = q.detach() @ e.detach().T
        return (scores > scores.gather(1, target[:, None])).sum(1) + 1

    return {
        "score": (score, F.linear),
        "cross_entropy": (
            loss(partial(cross_entropy, target=target)),
            loss(lambda q, e, reduction: F.cross_entropy(q @ e.T, target, reduction=reduction)),
        ),
        "bce_loss": (loss(partial(bce_loss, answers=answers)), loss(dense_bce)),
        "rank": (partial(rank, target=target), dense_rank),
        "topk": (partial(topk, k=10), lambda q, e: (q.detach() @ e.detach().T).topk(10)),
        "topk by L2": (
            partial(topk, k=10, metric="l2"),
            lambda q, e: torch.cdist(q.detach(), e.detach()).topk(10, largest=False),
        ),
    }[op]


def _error(op: str, precision: str, shape: Shape, device: torch.device) -> float:
    """The largest error of the op's results and gradients against float64, as a multiple of PyTorch's. A ranking has
    to give the plain path's bits, so its error is 0 or infinite."""
    ratios = []
    for hardship in HARDSHIPS:
        *inputs, upstream = hard_inputs(hardship, shape, device)
        ours, theirs = _both_ways(op, shape, device, upstream if hardship == "tiny gradients" else None)
        with at_precision(precision, device.type):
            actual = results_of(ours, inputs)
            if op in _RANKINGS:
                with taking():
                    ratios.append(0.0 if all(map(torch.equal, actual, results_of(ours, inputs))) else np.inf)
                continue
            usual, exact = results_of(theirs, inputs), results_of(theirs, [rows.double() for rows in inputs])
        for mine, other, truth in zip(actual, usual, exact, strict=True):
            ratios.append(row_error(mine, truth) / max(_ROUNDING[precision], row_error(other, truth)))
        del actual, usual, exact, mine, other, truth
    return float(np.max(ratios))  # unlike `max`, this keeps a NaN


def _outcome(name: str, shape_class: str, shape: Shape, device: torch.device, earlier: list[str]) -> Outcome | None:
    """None if no variant of the route serves this shape on this card."""
    inputs, (ops, precisions) = hard_inputs("ordinary", shape, device)[:2], TRIALS[name]
    index, call = inputs[0].get_device(), Slice(inputs[0], inputs[1], "dot")
    jobs = list(product(ops, precisions if card(index).capability >= (8, 0) else ["float32"]))

    def serves(variant: str) -> bool:
        with taking(variant):
            route = route_for(name, call)
        if route is None or not route.tiles:
            return route is not None
        return bool(fitting_tile(route.tiles, shape[2], "split" if name == "split" else "float16", shared_bytes(index)))

    def seconds(*variants: str, in_pytorch: bool = False) -> np.ndarray:
        times = []
        for op, precision in jobs:
            step = partial(results_of, _both_ways(op, shape, device)[in_pytorch], inputs)
            with taking(*earlier, *variants), at_precision(precision, device.type):
                times.append(_replayed_and_eager_seconds(step, device.type))
        return np.array(times)

    def merit(variant: str) -> tuple[bool, float]:
        """A replay hides the host's time for each launch, so a variant must not lose in eager calls either."""
        gains = without / timed[variant]
        mean = np.exp(np.log(gains[:, 0]).mean())
        return bool(mean >= _LEAST_MEAN_GAIN and gains.min() >= _LEAST_GAIN), mean

    if not (variants := list(filter(serves, _variants_of(name)))):
        return None
    pytorch, without = seconds(in_pytorch=True), seconds()
    timed = {variant: seconds(variant) for variant in variants}
    without = np.minimum(without, seconds())  # timed twice, so that one busy moment cannot make a variant win
    best = max(timed, key=merit)
    checked = min(shape[0], card(index).memory // 200 // shape[1]), shape[1], shape[2]  # leaves room for float64
    with taking(*earlier, best):
        errors = [_error(*job, checked, device) for job in jobs]
    rows = [(*job, pytorch[i, 0], without[i, 0], timed[best][i, 0], errors[i]) for i, job in enumerate(jobs)]
    return Outcome(shape_class, best, merit(best)[0], rows)


def _variants_of(name: str) -> list[str]:
    return [variant for variant in VARIANTS if variant.startswith(f"{name} ")] or [name]


def trial(name: str, index: int, earlier: dict[str, list[str]]) -> list[Outcome]:
    """Tries a route on top of the `earlier` winners of each class of shapes. It is meant to have its process to itself,
    so it sets the seed, the device and the stream, and its first use of the card runs the self-check on the route."""
    device = torch.device("cpu" if index < 0 else f"cuda:{index}")
    torch.manual_seed(0)
    if index >= 0:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    with taking(name if name in VARIANTS else _variants_of(name)[0]):
        if problem := cards.problem_with(device):
            raise RuntimeError(problem)
    with backends.use_backend("native"):
        outcomes = [_outcome(name, key, shape, device, earlier[key]) for key, shape in shapes(index).items()]
    return [outcome for outcome in outcomes if outcome]


def in_new_process(function: Callable[[], Any], seconds: int = 900) -> Any:
    """An illegal address ends all of a process's use of a card. The alarm kills a process even if a kernel hangs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.alarm, (seconds,)) as pool:
        try:
            return pool.submit(function).result()
        except BrokenProcessPool:
            raise RuntimeError(f"its process crashed, or took over {seconds} seconds") from None
