"""Counts what each op would cost on a GPU, beside eager PyTorch, without one: `make cuda-costs`.

It takes the Python path of CUDA tensors into the host build of the kernels, and runs none of the arithmetic.

- Launches: kgscore's own as the emulator counts them, and one for each of torch's ops that is not a view or an
  allocation. That undercounts a `sort`, a `topk` or a product that cuBLAS splits.
- Products: the multiply-adds of `mm` and its kin, in units of B * N * d.
- Bytes: each tensor that a launch reads or writes, once. Nothing is taken off for caches, or added for tiles.
- Host time: the same calls on tiny tensors, with the workspace shrunk to give as many chunks. It leaves out the
  driver's own time for a launch.
"""

import argparse
import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import kgscore
from kgscore.kernels.cuda import products
from kgscore.runtime import backends, checks, library, modes

from .harness.job import autocast_for
from .harness.markdown import markdown

Shape = tuple[int, int, int]
# Each shape, and the tiny one and workspace that stand in for it when the host is timed.
SHAPES: dict[str, tuple[Shape, Shape, int]] = {
    "small": ((1024, 14541, 200), (8, 29, 4), 256_000_000),
    "large": ((512, 1_000_000, 256), (8, 4000, 4), 250_000),
}
CARD_WORKSPACE = 4_000_000_000  # the default on a card of 80 GB
OPS = ("score", "bce_loss", "cross_entropy", "rank", "topk", "single_topk", "score_candidates", "aggregate")
CASES = [
    *((op, "dot", dtype) for op in OPS[:3] for dtype in (torch.float32, torch.bfloat16, torch.float16)),
    *(("cross_entropy", metric, torch.float32) for metric in ("l2", "l1")),
    *((op, "dot", torch.float32) for op in OPS[3:]),
]
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view")
# Arguments of kgscore's kernels of which a launch touches next to nothing.
_BARELY_TOUCHED = {"topk_append": ["keys"], "target_scores": ["entities"]}


@dataclass
class Cost:
    launches: int = 0
    multiply_adds: int = 0
    bytes: int = 0


def _emulator(name: str, kind: Any) -> Any:
    return kind.in_dll(ctypes.CDLL(library.library_path), f"kgscore_{name}")


def _bytes(*trees: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


class Counter(TorchDispatchMode):
    """Counts each op in place of running it. Its results are uninitialised, so their pages are never touched."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = op.name().partition("::")[2].partition(".")[0], keywords or {}
        named = {**dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=False)), **keywords}
        if op.namespace == "kgscore":  # a helper, which is a few of torch's ops: `ids_in_range` has four
            self.cost.launches += 3
        if op.namespace == "kgscore_cuda":
            self.cost.bytes += _bytes(self._touched(name, named))
        if op.namespace == "kgscore_cuda" or op.is_view or name in _ALLOCATIONS:
            return op(*arguments, **keywords)
        self.cost.launches += 1
        if name in ("mm", "addmm", "addmm_", "bmm"):
            a, b = arguments[:2] if name.endswith("bmm") or name == "mm" else arguments[1:3]
            self.cost.multiply_adds += a.numel() * b.shape[-1]
        # An output that is written in place is also read, unless it is an `out` or a product's with a beta of 0.
        reads = {
            key: value for key, value in named.items() if key != "out" and (key != "self" or named.get("beta") != 0)
        }
        if op._schema.is_mutable:
            result = named.get("out", arguments[0])
        else:
            on_meta = tree_map_only(
                Tensor,
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
                (arguments, keywords),
            )
            result = op(*on_meta[0], **{**on_meta[1], **({"device": "meta"} if "device" in keywords else {})})
            result = tree_map_only(Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), result)
        if name in (
            "gather",
            "embedding",
            "index_select",
            "index",
            "nll_loss_forward",
            "index_put_",
            "nll_loss_backward",
        ):
            reads.pop("weight" if name == "embedding" else "self")  # they read only what they pick
        self.cost.bytes += _bytes(reads, None if name == "index_put_" else result)
        return result

    @staticmethod
    def _touched(name: str, named: dict[str, Any]) -> list[Any]:
        if name == "reduce_partials":  # it leaves at once a gradient that is to be scaled in place by 1
            jobs = [(named.get(f"out_{job}"), named.get(f"parts_{job}")) for job in "abc"]
            return [job for job in jobs if job[0] is not job[1]]
        if name == "fused_loss":
            # Two passes read the table. Unless it is read in place, each first writes a rounded copy, and reads that.
            table, split = named["entities"], named["format"] == library.CUDA.enum("formats")["split"]
            copy = torch.empty(table.shape, dtype=torch.float32 if split else torch.float16, device="meta")
            # Each block of the first pass writes partial gradients of its queries, which are then read.
            partial_sums = torch.empty(2, named["blocks"] * named["warps"] * 16, table.shape[1], device="meta")
            del named["scratch"]
            return [named, table, partial_sums, [copy] * (4 if table.dtype == torch.float32 else 0)]
        if name == "distance_backward":  # each side reads the weights, unless only near pairs are left to it
            weights = named.pop("weights")
            return [named, [weights] * 2] if named.pop("near_weights") is None else [named]
        if name in ("aggregate", "edge_scores"):  # a row for each edge
            rows = named.pop("x" if name == "aggregate" else "neighbour_rows")
            return [named, torch.empty(len(named["neighbours"]), rows.shape[1], dtype=rows.dtype, device="meta")]
        return [value for key, value in named.items() if key not in _BARELY_TOUCHED.get(name, ())]


def calls(op: str, metric: str, dtype: torch.dtype, shape: Shape) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The op in kgscore and in eager PyTorch. Losses, candidates and aggregation include their gradients."""
    b, n, d = (1, *shape[1:]) if op == "single_topk" else shape
    make = torch.randn if n * d < 100_000 else torch.empty
    trains = op not in ("score", "rank", "topk", "single_topk")
    q, e = (make(rows, d, dtype=dtype, requires_grad=trains) for rows in (b, n))
    target, rows, labels = torch.randint(n, (b,)), torch.arange(b), make(b, n, dtype=dtype)
    answers, candidates = kgscore.Answers.from_pairs(rows, target, b), torch.randint(n, (b, min(256, b)))
    edges = torch.randint(n, (2, 10 * n if op == "aggregate" else 0))
    graph, factors = kgscore.Graph(edges, n), torch.ones(edges.shape[1], 1)

    def scores() -> Tensor:
        return q @ e.T if metric == "dot" else -torch.cdist(q, e, p=int(metric[1]))

    def rank() -> Tensor:
        all_scores = scores()
        own = all_scores.gather(1, target[:, None])
        all_scores[rows, target] = -torch.inf
        return 1 + ((all_scores > own).sum(1) + (all_scores >= own).sum(1)) / 2

    def step(
        forward: Callable[[], Tensor], leaves: tuple[Tensor, ...] = (q, e), upstream: Any = None
    ) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(), leaves, upstream)

    slots, features = make(candidates.shape), make(n, d)
    return {
        "score": (lambda: kgscore.score(q, e, metric=metric), scores),
        "bce_loss": (
            step(lambda: kgscore.bce_loss(q, e, answers, metric=metric)),
            step(lambda: F.binary_cross_entropy_with_logits(scores(), labels)),
        ),
        "cross_entropy": (
            step(lambda: kgscore.cross_entropy(q, e, target, metric=metric)),
            step(lambda: F.cross_entropy(scores(), target)),
        ),
        "rank": (lambda: kgscore.rank(q, e, target, exclude=answers, metric=metric), rank),
        "topk": (lambda: kgscore.topk(q, e, 10, metric=metric), lambda: scores().topk(10)),
        "score_candidates": (
            step(lambda: kgscore.score_candidates(q, e, candidates, metric=metric), upstream=slots),
            step(lambda: (F.embedding(candidates, e) @ q[..., None])[..., 0], upstream=slots),
        ),
        "aggregate": (
            step(lambda: kgscore.aggregate(graph, e), (e,), features),
            step(
                lambda: torch.zeros_like(e).index_add_(0, edges[1], factors * e.index_select(0, edges[0])),
                (e,),
                features,
            ),
        ),
    }[op.removeprefix("single_")]


@contextmanager
def _without_kernels(widening_product: Callable[..., Any]) -> Iterator[None]:
    kgscore.backend()  # runs the self-check, which skipped launches would fail
    skips = _emulator("skips_launches", ctypes.c_bool)
    skips.value = True
    try:
        with patch.object(products, "widening_product", widening_product):
            yield
    finally:
        skips.value = False


def count(call: Callable[[], Any]) -> Cost:
    def as_on_a_gpu(out: Tensor, a: Tensor, b: Tensor, beta: int, alpha: float) -> None:
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)

    launches = _emulator("launches", ctypes.c_int64)
    with (
        _without_kernels(as_on_a_gpu),
        # Seen by kgscore, the counter would send each op the way of a traced call.
        patch.object(modes, "_dispatch_modes", lambda: 0),
        # Only CPU tensors have their ids read by the host.
        patch("kgscore.ops.score_candidates.check_range", checks.ids_in_range),
        Counter() as counter,
    ):
        before = launches.value
        call()
    counter.cost.launches += launches.value - before
    return counter.cost


def launches_of(call: Callable[[], Any]) -> tuple[int, list[str]]:
    """Runs a call that needs its real results, and gives its launches and the names of its torch ops."""
    names = []
    # These touch only the host. The optimisers use `fill_` for their count of steps.
    on_host = (
        "promote_types",
        "sparse_dim",
        "_sparse_coo_tensor_with_dims_and_tensors",
        "_local_scalar_dense",
        "fill_",
    )

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            name = op.name().partition("::")[2].partition(".")[0]
            # Autograd clones a sparse gradient only because this mode holds a reference to it.
            if op.namespace == "aten" and not op.is_view and not (name == "clone" and arguments[0].is_sparse):
                names.append(name)
            return op(*arguments, **keywords or {})

    launches = _emulator("launches", ctypes.c_int64)
    before = launches.value
    with patch.object(modes, "_dispatch_modes", lambda: 0), Recorder():
        call()
    return launches.value - before + sum(name not in _ALLOCATIONS + on_host for name in names), names


def host_microseconds(*rivals: Callable[[], Any]) -> list[float]:
    """Each call's best mean over a short run. They take turns."""
    out, a, b = torch.zeros(3, 2, 2)

    def same_overhead(_out: Tensor, _a: Tensor, _b: Tensor, beta: int, alpha: float) -> None:
        torch.addmm(out, a, b, beta=beta, alpha=alpha, out=out)

    best = [math.inf] * len(rivals)
    with _without_kernels(same_overhead):
        for _ in range(60):
            for index, call in enumerate(rivals):
                start = time.perf_counter()
                for _ in range(20):
                    call()
                best[index] = min(best[index], (time.perf_counter() - start) / 20 * 1e6)
    return best


def line(op: str, metric: str, dtype: torch.dtype, size: str) -> list[str]:
    shape, tiny, tiny_limit = SHAPES[size]
    kgscore.set_workspace_limit(CARD_WORKSPACE)
    ours, eager = map(count, calls(op, metric, dtype, shape))
    unit = math.prod(shape[op == "single_topk" :])
    kgscore.set_workspace_limit(tiny_limit)
    # Eager PyTorch makes the same calls at any size.
    stand_ins = calls(op, metric, dtype, SHAPES["small"][1])
    if count(stand_ins[0]).launches != ours.launches:
        stand_ins = calls(op, metric, dtype, tiny)[0], stand_ins[1]
    stands_in = abs(count(stand_ins[0]).launches - ours.launches) <= max(ours.launches / 8, 1)
    own_time, eager_time = host_microseconds(*stand_ins)
    kgscore.set_workspace_limit(None)
    return [
        f"{op}{'' if metric == 'dot' else f', {metric}'}",
        str(dtype).removeprefix("torch."),
        size,
        f"{ours.launches} ({eager.launches})",
        f"{ours.multiply_adds / unit:.2g} ({eager.multiply_adds / unit:.2g})",
        f"{ours.bytes / 1e9:.3g} ({eager.bytes / 1e9:.3g})",
        f"{f'{own_time:.0f}' if stands_in else '?'} ({eager_time:.0f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--op", action="append", choices=OPS, help="default: all")
    parser.add_argument("--size", action="append", choices=list(SHAPES), help="default: both")
    parser.add_argument("--autocast", action="store_true", help="run the float32 cases under bfloat16 autocast")
    options = parser.parse_args()
    if not backends.CUDA_ON_HOST:
        parser.exit(1, "this needs the host build of the CUDA kernels; `make cuda-costs` builds and loads it\n")
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up would be most of a tiny 16-bit product's time
    cases = [case for case in CASES if case[0] in (options.op or OPS)]
    with autocast_for("autocast" if options.autocast else "", "cpu"):
        lines = [line(*case, size) for size in options.size or SHAPES for case in cases]
    print("Counted without a GPU. Eager PyTorch's figures are in brackets.\n")
    print(markdown(["Op", "dtype", "Shape", "Launches", "Products", "GB moved", "Host time, µs"], lines))


if __name__ == "__main__":
    main()
