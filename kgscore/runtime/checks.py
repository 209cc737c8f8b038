"""Checks of single arguments. Each error names the argument, what was expected and what came."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .registration import custom_op

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in tuple(choices):  # a dict would raise its own error for an unhashable value
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: Any, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_tensor(name: str, value: Any, axes: Sequence[str]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(value.shape)}")


def check_floats(name: str, value: Any, axes: Sequence[str]) -> None:
    is_floats = isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES
    if not (is_floats and value.ndim == len(axes) and value.layout is torch.strided):
        check_tensor(name, value, axes)
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")


def as_ids(name: str, value: Any, axes: Sequence[str]) -> Tensor:
    """The tensor as contiguous int64."""
    is_ids = isinstance(value, Tensor) and value.dtype in ID_DTYPES
    if not (is_ids and value.ndim == len(axes) and value.layout is torch.strided):
        check_tensor(name, value, axes)
        raise TypeError(f"{name} must hold integer ids, got {value.dtype}")
    return (value if value.dtype is torch.int64 else value.long()).contiguous()


def as_triples(name: str, value: Any) -> Tensor:
    triples = as_ids(name, value, ("T", "3"))
    if triples.shape[1] != 3:
        raise ValueError(f"{name} must have shape [T, 3], as head, relation, tail, got {list(triples.shape)}")
    return triples


def check_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if not (value.is_cpu and other.is_cpu) and value.device != other.device:
        raise ValueError(f"{name} must be on the device of {other_name}, {other.device}, got {value.device}")


def check_length(name: str, length: int, expected: int, per: str) -> None:
    if length != expected:
        raise ValueError(f"{name} must have one entry per {per} ({expected}), got {length}")


def check_range(name: str, ids: Tensor, limit: int, least: int = 0) -> None:
    """Raises IndexError unless every id is in [least, limit). It reads the ids, so it waits for their device."""
    if ids.numel():
        low, high = map(int, ids.aminmax())
        if low < least or high >= limit:
            raise IndexError(f"{name} holds the id {low if low < least else high}, outside [{least}, {limit})")


@custom_op("ids_in_range", fake=lambda name, ids, *limits: torch.empty_like(ids))
def ids_in_range(name: str, ids: Tensor, limit: int, least: int = 0) -> Tensor:
    """`check_range` for code that may be compiled or captured: use the result in place of `ids`."""
    if not ids.is_cuda or limit <= least:
        check_range(name, ids, limit, least)
        return ids.clone()
    inside = ids.clamp(least, limit - 1)
    torch._assert_async((inside == ids).all(), f"{name} holds an id outside [{least}, {limit})")
    return inside
