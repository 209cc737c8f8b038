"""What kgscore's Python achieves alone, beside eager PyTorch: a call's fixed cost, and the fallback."""

from typing import Any

import torch.nn.functional as F

import kgscore

from ..harness.job import OURS, Job
from .one_to_n import SHAPES, Inputs, distances, dot, forward, step


def steps(name: str, shapes: list[Any], ops: Any, metric: str = "dot") -> Job:
    scores = dot if metric == "dot" else distances(2)
    eager = step(lambda x, q, e: F.cross_entropy(scores(x, q, e), x.target), 4)
    ours = step(lambda x, q, e: ops.cross_entropy(q, e, x.target, metric=metric))
    return Job(name, "B,N,d", shapes, Inputs, {"eager": eager, OURS: ours})


def top_ten(name: str, shapes: list[Any], ops: Any) -> Job:
    eager, ours = forward(lambda x, q, e: (q @ e.T).topk(10)[0], 1), forward(lambda x, q, e: ops.topk(q, e, 10)[0])
    return Job(name, "B,N,d", shapes, Inputs, {"eager": eager, OURS: ours})


FALLBACK_SHAPES = [SHAPES[0], SHAPES[1], *SHAPES[4:]]
JOBS = [
    steps("tiny_step", [(4, 16, 8)], kgscore),
    top_ten("tiny_topk", [(1, 16, 8)], kgscore),
    steps("fallback_step", FALLBACK_SHAPES, kgscore.reference),
    steps("fallback_l2_step", FALLBACK_SHAPES, kgscore.reference, "l2"),
    top_ten("fallback_topk", FALLBACK_SHAPES, kgscore.reference),
]
