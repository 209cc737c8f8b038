"""What a benchmark is made of: a job, the inputs it runs on, and the contenders that do it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]
Shape = tuple[Any, ...]

OURS = "kgscore"
LIMIT = "limit"
UNSCREENED = "unscreened"  # kgscore too, so it is no peer


class Setting(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: str


class Unavailable(Exception):
    """A contender cannot run here. The message goes in the table."""


def assert_same(actual: Any, expected: Any, dtype: torch.dtype) -> None:
    """Element by element, to a small share of each tensor's largest element."""
    tolerance = 2e-3 if dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest" else 8e-2
    for ours, theirs in zip(actual, expected, strict=True):
        error = (ours.float() - theirs.float()).abs_().max().item()
        assert error <= tolerance * theirs.abs().max().item()


@dataclass(frozen=True)
class Job:
    """Each contender takes the inputs and returns the call to time, which gives a tuple of tensors.

    The first contender is a peer, and every other's result is checked against its result. `limit` does the
    bare arithmetic or traffic that the job cannot avoid; `limit_count` of its calls make the hardware limit.
    """

    name: str
    axes: str
    shapes: list[Shape]
    inputs: Callable[[Setting], Any]
    contenders: dict[str, Callable[[Any], Call]]
    limit: Callable[[Any], Call] | None = None
    limit_count: float = 1
    check: Callable[[Any, Any, torch.dtype], None] = field(default=assert_same)
    slow_shapes: tuple[Shape, ...] = ()  # where the peers take many seconds


# `autocast` has float32 inputs, under bfloat16 autocast.
DTYPES = {"float32": torch.float32, "autocast": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def autocast_for(dtype: str, device: str) -> torch.autocast:
    """Without autocast's cache: in training the table changes at every step, and so is cast again."""
    return torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast", cache_enabled=False)


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unavailable("not installed") from None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled afresh for the shape at hand, which is the compiler's best case."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)
