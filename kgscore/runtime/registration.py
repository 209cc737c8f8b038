"""Registers functions as ops in torch's ``kgscore`` namespace, and what their autograd rules share.

`torch.library.custom_op` registers too, but imports the compiler stack on first use and costs more on every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

library = torch.library.Library("kgscore", "FRAGMENT")


def register(name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgscore::{name}", fake, lib=library)
    return getattr(torch.ops.kgscore, name).default


def custom_op(name: str, *, fake: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator for a helper with no derivative, which a compiler must treat as one step. The schema comes from the
    annotations; `fake` gives the outputs' shapes."""
    return lambda function: register(name, torch.library.infer_schema(function, mutates_args=()), function, fake)


def savable(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Autograd refuses to save a tensor that was made in inference mode, as one that served an evaluation may be."""
    for tensor in () if torch.compiler.is_dynamo_compiling() else tensors:
        if tensor is not None and tensor.is_inference():
            return [part.clone() if part is not None and part.is_inference() else part for part in tensors]
    return tensors


def dense(upstream: Tensor) -> Tensor:
    """An upstream gradient as a dense tensor. A sparse `embedding` or `gather` of an op's result gives a sparse one."""
    return upstream if torch.compiler.is_dynamo_compiling() or upstream.layout is torch.strided else upstream.to_dense()
