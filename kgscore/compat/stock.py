"""What an adapter must show before it skips any of its host's code.

A fused path computes what the host's own classes compute. It is right only if nobody has changed them, and there are
too many ways of doing so to list. So these functions look for proof that a thing is as its makers wrote it.
"""

import inspect
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

_MAKERS = ("torch", "pykeen", "torch_geometric", "kgscore")
_UNCHECKED_BASES = ("builtins", "abc", "typing", nn.Module.__module__)  # torch's own tools patch Module, harmlessly
CALL_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
# Torch has no public way to list the hooks that apply to every module. If these move, assume that there are some.
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global_{name}", True) for name in CALL_HOOKS]


def is_stock(thing: Any, *kinds: type, apart_from: tuple[str, ...] = ()) -> bool:
    """Whether `thing` runs only the code of one of `kinds`, which list a subclass before its base.

    No method may be overridden by a subclass, patched on a class or replaced on the instance, and a module may have
    no hook or parametrisation. `apart_from` names methods that play no part in what is fused.
    """
    # A tracer would record this call's choice of path, and whatever was cached for it, for all later inputs.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    kind = next((kind for kind in kinds if isinstance(thing, kind)), None)
    if kind is None or (isinstance(thing, nn.Module) and _is_hooked(thing)):
        return False
    methods = _methods(kind, apart_from)
    for name in methods.intersection(vars(thing)):
        # PyG binds the class's own method to the instance when an explainer has finished with it.
        bound = vars(thing)[name]
        if not (inspect.ismethod(bound) and bound.__self__ is thing and bound.__func__ is getattr(type(thing), name)):
            return False
    for base in type(thing).__mro__:
        if base.__module__ not in _UNCHECKED_BASES:
            defined = list(filter(methods.__contains__, vars(base)))
            if defined and not (base in kind.__mro__ and are_stock_functions(*map(vars(base).get, defined))):
                return False
    return True


def library_class(thing: Any) -> type:
    """The first of its classes that torch, a host or kgscore defines, for `is_stock` to compare it with."""
    return next((base for base in type(thing).__mro__ if base.__module__.partition(".")[0] in _MAKERS), object)


@lru_cache(maxsize=256)
def are_stock_functions(*functions: Any) -> bool:
    """Whether each runs code from torch or a host. It goes by their globals, which `functools.wraps` leaves alone."""
    for function in functions:
        if isinstance(function, (partial, property)):
            function = function.func if isinstance(function, partial) else function.fget
        function = getattr(function, "__func__", function)
        home = (
            function.__module__ if inspect.isbuiltin(function) else getattr(function, "__globals__", {}).get("__name__")
        )
        if (home or "").partition(".")[0] not in _MAKERS:
            return False
        if hasattr(function, "__wrapped__") and not are_stock_functions(function.__wrapped__):
            return False
    return True


def is_lookup(embedding: Any) -> bool:
    """Whether calling this module gives rows of its `weight` as they are."""
    return is_stock(embedding, nn.Embedding) and embedding.max_norm is None


def is_dense(tensor: Any, axes: int, dtypes: Collection[torch.dtype]) -> bool:
    """Whether this is an ordinary tensor of that form. A tensor subclass may redefine any operation."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.dim() == axes and tensor.dtype in dtypes


def are_ids(ids: Any, limit: int, axes: int = 1) -> bool:
    """Whether there are some ids, all in [0, limit). The host decides what any others mean, or which error is due."""
    if not (is_dense(ids, axes, (torch.int64, torch.int32)) and ids.numel()):
        return False
    least, most = map(int, ids.aminmax())
    return least >= 0 and most < limit


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two sets of scores are the same up to float32 rounding, at the scale of the largest."""
    scale = float(theirs.nan_to_num(0, 0, 0).abs().max())
    same_form = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return same_form and torch.allclose(ours, theirs, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _is_hooked(module: nn.Module) -> bool:
    # By suffix, because PyG keeps further hooks, for each stage of message passing, under names of the same form.
    own = any(map(vars(module).get, _hook_names(*vars(module))))
    return own or any(_GLOBAL_HOOKS) or "parametrizations" in module._modules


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
