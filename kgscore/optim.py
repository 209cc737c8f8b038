"""Drop-ins for `torch.optim.Adagrad` and `SparseAdam`, with their arguments, results and `state_dict`.

A sparse gradient is taken as it comes. One pass adds up each row's repeated gradients in a fixed order and updates the
row and its state, with no atomics, no copy of the rows, and no cost that depends on the size of the table.

The kernel serves contiguous float32 parameters on the CPU and CUDA. For any other, for an option that it lacks, and
under `torch.compile`, torch's code runs.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .kernels import KERNELS, Kernels
from .kernels.buffers import RowUpdate
from .runtime.backends import backend_for, chosen_backend
from .runtime.modes import is_being_traced

__all__ = ["Adagrad", "SparseAdam"]


def _kernels_for(parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> Kernels | None:
    """The kernels that can update this parameter and its state in place, if there are any."""
    for tensor in (parameter, *(value for name, value in state.items() if name != "step")):
        if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided or not tensor.is_contiguous():
            return None
        if (tensor.dtype, tensor.shape, tensor.device) != (torch.float32, parameter.shape, parameter.device):
            return None
    has_rows = gradient.sparse_dim() == 1 if gradient.is_sparse else gradient.layout is torch.strided
    if not has_rows or gradient.dtype is not torch.float32 or parameter.numel() == 0 or parameter.is_meta:
        return None
    name = backend_for(chosen_backend(), parameter)
    return None if name == "reference" else KERNELS[name]


class _RowOptimizer(torch.optim.Optimizer):
    """Takes the step of each parameter that has a kernel, and leaves the others to the torch class that it precedes."""

    # Torch wraps these two to hide them from its compiler. The wrapper imports that, which takes seconds.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def _serves(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> bool:
        """Whether the kernel has this group's options. It may create the parameter's state."""
        raise NotImplementedError

    def _next_update(self, group: dict[str, Any], state: dict[str, Any]) -> RowUpdate:
        """Counts a step, and gives its settings."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. A `closure` is called first, and its loss is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        updated, needs_torch, is_traced = [], False, is_being_traced()
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if not is_traced and self._update(group, parameter, gradient):
                    updated.append((parameter, gradient))
                else:
                    needs_torch = True
        if needs_torch:
            self._torch_step_without(updated)
        return loss

    def _update(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> bool:
        if not self._serves(group, parameter, gradient):
            return False
        if (kernels := _kernels_for(parameter, gradient, self.state[parameter])) is None:
            return False
        ids, rows = (
            (gradient._indices()[0].contiguous(), gradient._values()) if gradient.is_sparse else (None, gradient)
        )
        table = parameter.detach()
        if table.ndim != 2:  # a sparse gradient's ids count along the first axis, and a dense vector is one long row
            count = len(table) if table.ndim > 1 or ids is not None else 1
            table, rows = table.view(count, -1), rows.reshape(-1, table.numel() // count)
        kernels.update_rows(table, ids, rows.detach().contiguous(), self._next_update(group, self.state[parameter]))
        torch.autograd.graph.increment_version(parameter)  # so that autograd notices a stale graph
        return True

    def _torch_step_without(self, updated: list[tuple[Tensor, Tensor]]) -> None:
        step: Any = super().step.__func__  # type: ignore[attr-defined]
        try:
            for parameter, _ in updated:
                parameter.grad = None
            # Torch wraps a class's `step` to run the optimiser's hooks, and they are already running around this call.
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)
        finally:
            for parameter, gradient in updated:
                parameter.grad = gradient


class Adagrad(_RowOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with one pass over the rows of a sparse gradient, or over a dense one.

    Torch's code runs for `weight_decay`, `differentiable` and `fused`.

    Examples:
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = kgscore.optim.Adagrad(table.parameters(), lr=0.1)
        >>> table(torch.tensor([3, 7, 3])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[table.weight]["sum"][3, 0]
        tensor(4.)
    """

    def _serves(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> bool:
        return bool(self.state[parameter]) and not (group["weight_decay"] or group["differentiable"] or group["fused"])

    def _next_update(self, group: dict[str, Any], state: dict[str, Any]) -> RowUpdate:
        steps = state["step"].item()
        state["step"].fill_(steps + 1)
        rate = float(group["lr"]) / (1 + steps * group["lr_decay"])
        return RowUpdate("adagrad", state["sum"], None, -1.0 if group["maximize"] else 1.0, rate, group["eps"])


class SparseAdam(_RowOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, with one pass over the rows of the gradient.

    Examples:
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(1000, 1), freeze=False, sparse=True)
        >>> optimizer = kgscore.optim.SparseAdam(table.parameters(), lr=0.5)
        >>> table(torch.tensor([1])).sum().backward()
        >>> optimizer.step()
        >>> table.weight[:3, 0].detach()
        tensor([ 0.0000, -0.5000,  0.0000])
    """

    def _serves(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> bool:
        if gradient.is_sparse and not self.state[parameter]:
            averages = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter].update(step=0, **averages)
        return gradient.is_sparse

    def _next_update(self, group: dict[str, Any], state: dict[str, Any]) -> RowUpdate:
        state["step"] += 1
        (first, second), steps = map(float, group["betas"]), int(state["step"])
        rate = float(group["lr"]) * math.sqrt(1 - second**steps) / (1 - first**steps)
        sign = -1.0 if group.get("maximize") else 1.0
        return RowUpdate("adam", state["exp_avg_sq"], state["exp_avg"], sign, rate, group["eps"], 1 - first, 1 - second)


# PyKEEN lists every subclass of torch's Optimizer by its `__name__`, and cannot be imported if two share one.
Adagrad.__name__, SparseAdam.__name__ = "KgscoreAdagrad", "KgscoreSparseAdam"
