"""One record for each metric: all that Python knows of it. Its struct in csrc/math/metrics.h is the native side."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..runtime.checks import check_choice


class MetricFormula(NamedTuple):
    """A pair of rows scores ``finish(terms(query, entity).sum(-1))``."""

    terms: Callable[[Tensor, Tensor], Tensor]  # along the last axis; the other axes broadcast
    finish: Callable[[Tensor], Tensor]
    reals: int = 1  # how many reals make one term
    is_product: bool = False  # all the scores are one matrix product
    expands: bool = False  # |q - e|^2 = |q|^2 + |e|^2 - 2 q.e gives the scores and their gradients by products


def _root(squares: Tensor) -> Tensor:
    """The square root, with derivatives of 0 at 0, where the true ones are infinite."""
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def _pair_sums(reals: Tensor) -> Tensor:
    return reals[..., ::2] + reals[..., 1::2]


METRICS = {
    "dot": MetricFormula(lambda q, e: q * e, lambda total: total, is_product=True),
    "l1": MetricFormula(lambda q, e: (q - e).abs(), lambda total: -total),
    "l2": MetricFormula(lambda q, e: (q - e).square(), lambda total: -_root(total), expands=True),
    "modulus": MetricFormula(lambda q, e: _root(_pair_sums((q - e).square())), lambda total: -total, reals=2),
}


def check_metric(name: str, width: int) -> None:
    check_choice("metric", name, METRICS)
    if METRICS[name].reals > 1 and width % 2:
        raise ValueError(f"the metric {name!r} takes pairs of reals, so the width must be even, got {width}")
