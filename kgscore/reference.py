"""Every op in pure PyTorch, whatever the backend in use: the fallback, and in float64 the test oracle.

Each function has the signature and the meaning of the op of the same name in `kgscore`.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from . import ops
from .runtime.backends import thread_choice

__all__ = ["aggregate", "bce_loss", "cross_entropy", "n3", "rank", "score", "score_candidates", "topk"]

P = ParamSpec("P")
R = TypeVar("R")


def _in_pytorch(op: Callable[P, R]) -> Callable[P, R]:
    @wraps(op, assigned=("__name__", "__qualname__", "__doc__"))
    def reference(*arguments: P.args, **options: P.kwargs) -> R:
        before, thread_choice.backend = thread_choice.backend, "reference"
        try:
            return op(*arguments, **options)
        finally:
            thread_choice.backend = before

    return reference


aggregate = _in_pytorch(ops.aggregate)
bce_loss = _in_pytorch(ops.bce_loss)
cross_entropy = _in_pytorch(ops.cross_entropy)
n3 = _in_pytorch(ops.n3)
rank = _in_pytorch(ops.rank)
score = _in_pytorch(ops.score)
score_candidates = _in_pytorch(ops.score_candidates)
topk = _in_pytorch(ops.topk)
