"""Routes each call of an op: to a backend's kernel, to the plain formula, or through torch's dispatcher."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..arguments import Call
from ..formulas.piecewise import gradients_of, taking_sparse_gradients
from ..kernels import KERNELS, Kernels
from ..runtime import backends
from ..runtime.backends import backend_for
from ..runtime.modes import mode_of
from ..runtime.registration import dense, library, register, savable

C = TypeVar("C", bound=Call)

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    torch.dtype: "ScalarType",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    list[bool]: "bool[]",
}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}


class Differentiated(torch.autograd.Function):
    """The autograd rule of an op that has `keep` and `backward`."""

    @staticmethod
    def forward(ctx: Any, routed: "Routed[Call]", *inputs: Tensor | None) -> Any:
        op, call, kernels, keys = routed
        result = op.kernel(kernels, call) if keys is None else op.dispatched(call, keys)
        op.keep(call, result)
        op.save(ctx, call)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.op.restore(ctx, ctx.saved_tensors, dense(upstream))
        wanted = call.wanted
        return None, *placed(ctx.op.backward(call), wanted)


class _NoKernels:
    """Stands for a backend while the compiler works out shapes. Its methods leave their outputs empty."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


NO_KERNELS: Any = _NoKernels()


class Op(Generic[C]):
    """An op that has kernels. It is called with one record, whose fields are the arguments of its schema.

    Args:
        returns: the results in the schema.
        kernel: allocates the results, and has a backend's kernels fill them.
        fake: gives empty results of the right shapes, for the compiler. By default `kernel` does, on `NO_KERNELS`.
        formula: gives the same results in plain PyTorch.
        keep: changes a finished call into what its backward pass needs.
        backward: gives the wanted gradients of a call that has an `upstream` gradient.
        rule: the autograd Function. An op with neither this nor `backward` has the derivatives of its formula.
        differentiable: False if the results are not to carry a gradient at all.
    """

    has_fallback_kernel = True

    def __init__(
        self,
        name: str,
        record: type[C],
        returns: str = "Tensor",
        *,
        kernel: Callable[[Any, C], Any],
        fake: Callable[[C], Any] | None = None,
        formula: Callable[[C], Any],
        keep: Callable[[C, Tensor], None] = lambda call, result: None,
        backward: Callable[[C], Sequence[Tensor]] | None = None,
        rule: type[torch.autograd.Function] | None = None,
        differentiable: bool = True,
    ) -> None:
        self.record, self.kernel, self.formula, self.keep, self.backward = record, kernel, formula, keep, backward
        self.differentiable, rule = differentiable, rule or (Differentiated if backward else None)
        # `Function.apply` would first spend microseconds on `torch.func`, which `__call__` has ruled out by then.
        self.apply = None if rule is None else super(torch.autograd.Function, rule).apply  # type: ignore[misc]
        types = {field.name: _SCHEMA_TYPES[field.type] for field in fields(record)}
        tensors = [name for name, kind in types.items() if kind.startswith("Tensor")]
        options = [name for name in types if name not in tensors]
        self.names = (*tensors, *options)
        self.tensors_of, self.options_of = attrgetter(*tensors), attrgetter(*options)
        inputs = attrgetter(*record.INPUTS)
        self.inputs_of: Callable[[C], Any] = inputs if len(record.INPUTS) > 1 else lambda call: (inputs(call),)
        self.registered = register(
            name,
            f"({', '.join(f'{types[name]} {name}' for name in self.names)}) -> {returns}",
            self._under_dispatcher,
            lambda *arguments: (fake or partial(kernel, NO_KERNELS))(self._record_of(arguments)),
        )
        if differentiable:
            library.impl(name, self._under_autograd, "Autograd", with_keyset=True)

    def __call__(self, call: C, keys: Any = None) -> Any:
        """The one fork between the kernels and the formula. `keys` are the dispatcher's, if the call came from it."""
        call.backend = call.backend or backends.thread_choice.backend or backends.process_choice
        if is_dynamo_compiling():  # it traces this method, but not `attrgetter`, and its tensors have no data
            inputs = tensors = tuple(getattr(call, name) for name in call.INPUTS)
            mode = mode_of(())
        else:
            inputs, tensors = self.inputs_of(call), self.tensors_of(call)
            mode = mode_of(tensors)
        if (
            call.dtype is torch.float64
            or (mode == "transformed" and self.differentiable)
            or ((backend := backend_for(call.backend, inputs[0])) == "reference" and not self.has_fallback_kernel)
        ):
            return taking_sparse_gradients(self.formula(call))
        if not self.differentiable:
            # No backward pass has to agree with this one, so an exported program takes the backend where it runs.
            call.backend = backends.thread_choice.backend
            for name in call.INPUTS:
                if (tensor := getattr(call, name)) is not None and (tensor.requires_grad or mode != "ordinary"):
                    setattr(call, name, tensor.detach())
        # An ordinary call skips the dispatcher, because two trips through it would double the cost of a small one.
        if mode != "ordinary" and keys is None:
            return self.dispatched(call)
        kernels = KERNELS[backend]
        if self.differentiable and torch.is_grad_enabled():
            wanted = [tensor is not None and tensor.requires_grad for tensor in (inputs if self.apply else tensors)]
            if True in wanted:
                if self.apply is None:
                    return self.formula(call)
                call.wanted = wanted
                return self.apply((self, call, kernels, keys), *inputs)
        return self.kernel(kernels, call) if keys is None else self.dispatched(call, keys)

    def dispatched(self, call: C, keys: Any = None) -> Any:
        """The results by way of the dispatcher, where tracers and the profiler see the op."""
        arguments = [getattr(call, name) for name in self.names]
        return self.registered(*arguments) if keys is None else self.registered.redispatch(keys, *arguments)

    def _record_of(self, arguments: Sequence[Any]) -> C:
        return self.record(**dict(zip(self.names, arguments, strict=True)))

    def _under_dispatcher(self, *arguments: Any) -> Any:
        call = self._record_of(arguments)
        backend = backend_for(call.backend or backends.chosen_backend(), self.inputs_of(call)[0])
        if backend == "reference" and not self.has_fallback_kernel:  # a traced graph has met a device without kernels
            return self.formula(call)
        return self.kernel(KERNELS[backend], call)

    def _under_autograd(self, keys: Any, *arguments: Any) -> Any:
        """What the dispatcher runs first, also in a compiled or exported graph."""
        return self(self._record_of(arguments), keys.remove(keys.highestPriorityTypeId()))

    def save(self, ctx: Any, call: C, *extra: Tensor | None) -> None:
        """Keeps a call for the backward pass. Its tensors go through `save_for_backward`, so that autograd sees a later
        change to one, frees them, and lets checkpointing drop them. Any `extra` tensors are saved first."""
        ctx.op, ctx.options = self, self.options_of(call)
        ctx.save_for_backward(*extra, *savable(self.tensors_of(call)))

    def restore(self, ctx: Any, tensors: Sequence[Tensor | None], upstream: Tensor) -> C:
        """The backward pass of the call that `save` kept, given that call's saved tensors."""
        call = self._record_of((*tensors, *ctx.options))
        call.upstream = upstream
        return call


class NativeOp(Op[C]):
    """An op that only the native backends have kernels for. Any other device runs its formula."""

    has_fallback_kernel = False


# What an autograd rule gets: the op, its call, the backend's kernels, and the dispatcher's keys or None.
Routed = tuple[Op[C], C, Kernels, Any]


def placed(present: Sequence[Tensor], wanted: Sequence[bool] | None) -> list[Tensor | None]:
    """An op cannot return None, so a backward op lists only the wanted gradients. This puts each in its place."""
    remaining = iter(present)
    return [next(remaining) if want else None for want in wanted or ()]


def formula_gradients(formula: Callable[[C], Tensor], call: C) -> list[Tensor]:
    """The formula of a backward op: the wanted gradients of the forward formula, by autograd."""
    assert call.wanted is not None and call.upstream is not None

    def forward(*inputs: Any) -> Tensor:
        return formula(replace(call, **dict(zip(call.INPUTS, inputs, strict=True))))

    return gradients_of(forward, [getattr(call, name) for name in call.INPUTS], call.wanted, call.upstream)
