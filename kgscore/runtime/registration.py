"""Registers functions as ops in torch's ``kgscore`` namespace, and routes each call to a kernel or to the reference.

`torch.library.custom_op` registers too, but imports the compiler stack on first use and costs more on every call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .backends import has_kernels
from .modes import is_transformed, is_watched

_library = torch.library.Library("kgscore", "FRAGMENT")

Call = TypeVar("Call", bound=tuple[Any, ...])


def _register(name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgscore::{name}", fake, lib=_library)
    return getattr(torch.ops.kgscore, name).default


def custom_op(name: str, *, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a helper with no derivative, which a compiler must treat as one step. The schema comes from the
    annotations; `fake` gives the outputs' shapes."""
    return lambda function: _register(name, torch.library.infer_schema(function, mutates_args=()), function, fake)


class Op(Generic[Call]):
    """An op that has kernels. It is called with one named tuple, a `call`, whose fields are the schema's arguments.

    Args:
        schema: its tensors come first, led by the `operands` float ones, which decide its device and precision.
        kernel: runs the call natively.
        fake: gives empty results of the right shapes, for the compiler.
        twin: gives the same results in plain PyTorch.
        rule: its `forward` takes (call, run, *operands), and `run(call)` gives the kernel's results. An op without a
            rule has the derivatives of its twin.
        differentiable: False if the results are not to carry a gradient at all.
    """

    def __init__(
        self,
        schema: str,
        call_type: Callable[..., Call],
        *,
        operands: int,
        kernel: Callable[[Call], Any],
        fake: Callable[[Call], Any],
        twin: Callable[[Call], Any],
        rule: type[torch.autograd.Function] | None = None,
        differentiable: bool = True,
    ) -> None:
        self.call_type, self.operands, self.differentiable = call_type, operands, differentiable
        self.kernel, self.twin, self.rule = kernel, twin, rule
        name, signature = schema[: schema.index("(")], schema[schema.index("(") :]
        self.tensors = signature[: signature.index(")")].count("Tensor")
        self.registered = _register(
            name,
            signature,
            lambda *arguments: kernel(call_type(*arguments)),
            lambda *arguments: fake(call_type(*arguments)),
        )
        if differentiable:
            _library.impl(name, self._under_autograd, "Autograd", with_keyset=True)

    def __call__(self, call: Call) -> Any:
        """The one fork between the kernels and the reference."""
        if not has_kernels(call[: self.operands]):
            return self.twin(call)
        if torch.compiler.is_compiling():
            return self.registered(*self._for_dispatch(call))
        tensors = [tensor for tensor in call[: self.tensors] if tensor is not None]
        if is_transformed(tensors):
            return self.twin(call) if self.differentiable else self.registered(*self._for_dispatch(call))
        if is_watched(tensors):
            return self.registered(*self._for_dispatch(call))
        # Two trips through the dispatcher and back into Python would double the cost of a small call.
        return self._recorded(call, tensors, self.kernel)

    def _for_dispatch(self, call: Call) -> Call:
        """The call, detached if the op has no derivative."""
        if self.differentiable:
            return call
        operands = [None if operand is None else operand.detach() for operand in call[: self.operands]]
        return self.call_type(*operands, *call[self.operands :])

    def _under_autograd(self, keys: Any, *arguments: Any) -> Any:
        """What the dispatcher runs first, also in a compiled or exported graph."""
        call = self.call_type(*arguments)
        tensors = [tensor for tensor in call[: self.tensors] if tensor is not None]
        if is_transformed(tensors):
            return self.twin(call)
        return self._recorded(call, tensors, partial(self._redispatch, keys.remove(keys.highestPriorityTypeId())))

    def _redispatch(self, keys: Any, call: Call) -> Any:
        return self.registered.redispatch(keys, *call)

    def _recorded(self, call: Call, tensors: list[Tensor], run: Callable[[Call], Any]) -> Any:
        """The results, with their derivatives recorded if autograd asks for that."""
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    if not self.differentiable:
                        return run(self._for_dispatch(call))
                    return self.twin(call) if self.rule is None else self.rule.apply(call, run, *call[: self.operands])
        return run(call)


def savable(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Autograd refuses to save a tensor that was made in inference mode, as one that served an evaluation may be."""
    if torch.compiler.is_dynamo_compiling():
        return tensors
    return [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors]


def save_call(ctx: Any, call: Any, tensors: int, *extra: Tensor | None) -> None:
    """Keeps a call, whose first so many fields are tensors, for the backward pass. Those go through
    `save_for_backward`, so that autograd sees a later change to one, frees them, and lets checkpointing drop them."""
    ctx.call_type, ctx.tensors, ctx.options = type(call), tensors, call[tensors:]
    ctx.save_for_backward(*savable(call[:tensors]), *extra)


def saved_call(ctx: Any) -> tuple[Any, ...]:
    """The call that `save_call` kept, followed by the extra tensors."""
    saved, tensors = ctx.saved_tensors, ctx.tensors
    return ctx.call_type._make(saved[:tensors] + ctx.options), *saved[tensors:]


def dense(upstream: Tensor) -> Tensor:
    """A sparse `embedding` or `gather` of an op's result hands it a sparse gradient."""
    return upstream if torch.compiler.is_compiling() or upstream.layout == torch.strided else upstream.to_dense()
