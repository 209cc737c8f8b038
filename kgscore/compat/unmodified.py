"""What an adapter must show before it skips any of its host's code.

A fused path computes what the host's classes compute. It is right only if nobody has changed them, and there are too
many ways of doing so to list. So these functions look for proof that an object runs only its library's code.
"""

import inspect
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = ("torch", "pykeen", "torch_geometric", "kgscore")
_UNCHECKED_BASES = ("builtins", "abc", "typing", nn.Module.__module__)  # torch's tools patch Module, harmlessly
CALL_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
# Torch has no public way to list the hooks that apply to every module. If these move, assume that there are some.
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global_{name}", True) for name in CALL_HOOKS]


def is_unmodified(instance: Any, *kinds: type, apart_from: tuple[str, ...] = ()) -> bool:
    """Whether `instance` runs only the code of one of `kinds`, which list a subclass before its base.

    No method may be overridden by a subclass, patched on a class or replaced on the instance, and a module may have
    no hook or parametrisation. `apart_from` names methods that play no part in what is fused.
    """
    # A tracer would record this call's choice of path, and whatever was cached for it, for all later inputs.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    kind = next((kind for kind in kinds if isinstance(instance, kind)), None)
    if kind is None or (isinstance(instance, nn.Module) and _is_hooked(instance)):
        return False
    methods = _methods(kind, apart_from)
    for name in methods.intersection(vars(instance)):
        # PyG binds the class's method to the instance when an explainer has finished with it.
        bound, method = vars(instance)[name], getattr(type(instance), name)
        if not (inspect.ismethod(bound) and bound.__self__ is instance and bound.__func__ is method):
            return False
    for base in type(instance).__mro__:
        if base.__module__ not in _UNCHECKED_BASES:
            defined = list(filter(methods.__contains__, vars(base)))
            if defined and not (base in kind.__mro__ and are_library_functions(*map(vars(base).get, defined))):
                return False
    return True


def library_class(instance: Any) -> type:
    """The first of an object's classes that torch, a host or kgscore defines, to compare it with."""
    return next((base for base in type(instance).__mro__ if base.__module__.partition(".")[0] in _LIBRARIES), object)


@lru_cache(maxsize=256)
def are_library_functions(*functions: Any) -> bool:
    """Whether each function runs code from torch or a host."""
    # This goes by a function's globals, which `functools.wraps` leaves alone.
    for function in functions:
        if isinstance(function, (partial, property)):
            function = function.func if isinstance(function, partial) else function.fget
        function = getattr(function, "__func__", function)
        scope = getattr(function, "__globals__", {})
        home = function.__module__ if inspect.isbuiltin(function) else scope.get("__name__")
        if (home or "").partition(".")[0] not in _LIBRARIES:
            return False
        if hasattr(function, "__wrapped__") and not are_library_functions(function.__wrapped__):
            return False
    return True


def is_lookup(embedding: Any) -> bool:
    """Whether calling this module gives rows of its `weight` as they are."""
    return is_unmodified(embedding, nn.Embedding) and embedding.max_norm is None


def is_dense(tensor: Any, axes: int, dtypes: Collection[torch.dtype]) -> bool:
    """Whether this is a strided tensor with these axes and dtypes, and no subclass, which may redefine any op."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.dim() == axes and tensor.dtype in dtypes


def are_ids(ids: Any, limit: int, axes: int = 1) -> bool:
    """Whether there are some ids, all in [0, limit). The host decides what any others mean, or which error is due."""
    if not (is_dense(ids, axes, (torch.int64, torch.int32)) and ids.numel()):
        return False
    least, most = map(int, ids.aminmax())
    return least >= 0 and most < limit


def agree(fused: Tensor, expected: Tensor) -> bool:
    """Whether two sets of scores are the same up to float32 rounding, at the scale of the largest."""
    tolerance = 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max())
    alike = (fused.shape, fused.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(fused, expected, rtol=0, atol=tolerance, equal_nan=True)


def _is_hooked(module: nn.Module) -> bool:
    # By suffix, because PyG keeps further hooks, for each stage of message passing, under names of the same form.
    hooked = any(map(vars(module).get, _hook_names(*vars(module))))
    return hooked or any(_GLOBAL_HOOKS) or "parametrizations" in module._modules


@lru_cache(maxsize=256)
def _hook_names(*attributes: str) -> list[str]:
    return [name for name in attributes if name.endswith(CALL_HOOKS)]


@lru_cache(maxsize=256)
def _methods(kind: type, apart_from: tuple[str, ...]) -> frozenset[str]:
    """The names of a class's methods and properties, less those that only build, print or store an object."""
    inert = {"__init__", "__init_subclass__", "__repr__", "__getstate__", "__setstate__", "extra_repr", *apart_from}
    members = {name: inspect.getattr_static(kind, name, None) for name in dir(kind) if name not in inert}
    return frozenset(
        name
        for name, member in members.items()
        if (callable(member) or hasattr(member, "__get__"))
        and not (inspect.isclass(member) or inspect.isgetsetdescriptor(member))
    )
