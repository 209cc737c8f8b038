"""Tells an ordinary call from one that some part of torch transforms or watches.

Torch has no public way to ask most of this. Each private name has a slower stand-in, for a torch that lacks it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

_PLAIN = (Tensor, torch.nn.Parameter)

# Without this, a transformed tensor still gives itself away below by having no storage.
_in_torch_func: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)
_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_function_mode: Callable[[], bool] = getattr(torch._C, "_is_torch_function_mode_enabled", lambda: True)
_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)

# Whether the running backward pass may be run again. If not, its saved buffers may be overwritten.
graph_is_retained: Callable[[], bool] = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def mode_of(tensors: Sequence[Tensor | None]) -> Literal["ordinary", "watched", "transformed"]:
    """How an op on these tensors is being called.

    - "transformed": under `torch.func`, forward mode or a batched backward pass. A kernel would see only the values,
      and drop the tangents or the batch.
    - "watched": a compiler, a tracer, the profiler, a mode or a tensor subclass expects to see the op pass through the
      dispatcher.
    """
    if _in_torch_func():
        return "transformed"
    if is_dynamo_compiling():  # it traces this function, and its tensors have no data
        return "watched"
    is_watched, in_forward_mode = False, getattr(forward_ad, "_current_level", 0) >= 0
    for tensor in tensors:
        if tensor is None:
            continue
        if in_forward_mode and forward_ad.unpack_dual(tensor).tangent is not None:
            return "transformed"
        try:
            is_watched |= type(tensor) not in _PLAIN or (not tensor.data_ptr() and tensor.is_meta)
        except RuntimeError:  # a batched tensor has no storage
            return "transformed"
    if is_watched or _function_mode() or _dispatch_modes() or _is_tracing():
        return "watched"
    return "watched" if getattr(profiler, "_is_profiler_enabled", True) else "ordinary"


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of autocast on this tensor's device, or None if it is off."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For sums that must keep their inputs' precision, though they are written as a matrix product."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def is_being_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is recording what runs now."""
    return torch.compiler.is_compiling() or _is_tracing() or _dispatch_modes() > 0


def can_be_kept(tensor: Tensor) -> bool:
    """Whether what is computed from this tensor now may be cached, and will not belong to a trace or a transform."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(tensor) in _PLAIN and mode_of([tensor]) != "transformed"
