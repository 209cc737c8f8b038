"""The collectives that the sharded ops are made of. All work on gloo and on NCCL."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.modes import mode_of
from ..runtime.registration import dense


class Peers:
    """A process group, and the device on which this process talks to it."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group must include this process")

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, stacked in rank order."""
        parts = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather(list(parts), tensor.contiguous(), self.group)
        return parts

    def sum(self, part: Tensor) -> Tensor:
        """Every process goes on to compute the same from the sum, so each holds its whole gradient already."""
        return _Collective.apply(part, self._added, lambda upstream: upstream)

    def shared(self, tensor: Tensor, values: Tensor | None = None) -> Tensor:
        """Marks a tensor that every process holds and uses for its shard. Its gradient is the sum of theirs.
        `values` replace the tensor's, from which they may differ by rounding."""
        return _Collective.apply(tensor, lambda _: (tensor if values is None else values).detach(), self._added)

    def _added(self, part: Tensor) -> Tensor:
        wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
        total = part.to(wide, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(part.dtype)


def refuse_second_derivative(upstream: Tensor) -> None:
    """For a backward pass. Every process raises here, before any has begun to wait for the others."""
    if torch.is_grad_enabled():
        raise RuntimeError("the ops on a sharded table have no second derivative, so they refuse create_graph=True")
    if mode_of([upstream]) == "transformed":
        raise RuntimeError("the ops on a sharded table take no upstream gradient that has a tangent or a batch")


class _Collective(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_value: Callable[..., Any], on_gradient: Callable[..., Any]) -> Tensor:
        ctx.on_gradient = on_gradient
        return on_value(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative(upstream := dense(upstream))
        return ctx.on_gradient(upstream), None, None
