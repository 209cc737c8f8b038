"""Runs a plain formula a piece at a time, forward and backward, so that memory stays within the workspace."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.modes import mode_of, without_autocast
from ..runtime.registration import dense, savable
from ..runtime.workspace import workspace_limit

# A formula and its backward pass hold up to 20 temporaries of a piece's size, and on the CPU malloc keeps as many
# again. Other devices' allocators reuse them, and large pieces spare those devices launches.
_PIECES_PER_WORKSPACE, _PIECES_PER_CPU_WORKSPACE = 24, 64

WHOLE = slice(None)


class Piece(NamedTuple):
    """``result[region] += formula(*(input[rows] for each input))``. The regions are all `WHOLE`, or consecutive."""

    formula: Callable[..., Tensor]
    rows: tuple[slice, ...]
    region: slice


def floats_per_piece(precision: torch.dtype, device: torch.device) -> int:
    pieces = _PIECES_PER_CPU_WORKSPACE if device.type == "cpu" else _PIECES_PER_WORKSPACE
    return max(workspace_limit(device) // (pieces * precision.itemsize), 1)


def spans(total: int, size: int) -> list[slice]:
    """At least one. Where one is enough it does not depend on `total`, so a compiled graph keeps its dynamic size."""
    return [slice(0, None)] if total <= size else [slice(first, first + size) for first in range(0, total, size)]


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    # The batched tensors of `is_grads_batched` have no rule for a slice that takes everything.
    takes_all = not rows.start and (rows.stop is None or rows.stop >= tensor.shape[0])
    return tensor if takes_all else tensor[rows]


def arguments_of(piece: Piece, inputs: Sequence[Tensor], precision: torch.dtype) -> list[Tensor]:
    return [rows_of(tensor, rows).to(precision) for tensor, rows in zip(inputs, piece.rows, strict=True)]


class _Recomputed(torch.autograd.Function):
    """One node for all the pieces. A checkpoint for each would leave small objects between the freed temporaries,
    which keeps malloc from reusing them, so that memory would grow as if nothing had been chunked."""

    @staticmethod
    def forward(ctx: Any, pieces: list[Piece], shape: Any, precision: torch.dtype, *inputs: Tensor) -> Tensor:
        ctx.pieces, ctx.precision = pieces, precision
        ctx.save_for_backward(*savable(inputs))
        result = inputs[0].new_zeros(shape, dtype=precision)
        for piece in pieces:
            result[piece.region].add_(piece.formula(*arguments_of(piece, inputs, precision)))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, upstream = ctx.saved_tensors, dense(upstream)
        gradients = [upstream.new_zeros(tensor.shape, dtype=ctx.precision) for tensor in inputs]
        with without_autocast(upstream.device):
            for piece in ctx.pieces:
                backward = torch.func.vjp(piece.formula, *arguments_of(piece, inputs, ctx.precision))[1]
                parts = backward(rows_of(upstream, piece.region))
                for gradient, rows, part in zip(gradients, piece.rows, parts, strict=True):
                    rows_of(gradient, rows).add_(part)
        return None, None, None, *gradients


class _DenseGradient(torch.autograd.Function):
    """The identity. Many of torch's own backward formulas refuse a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return dense(upstream)


def _is_recorded_plainly(inputs: Sequence[Tensor]) -> bool:
    """An autograd Function has no rule for `torch.func` or forward mode, and a trace that holds one cannot be saved."""
    return mode_of(inputs) != "transformed" and not torch.jit.is_tracing()


def taking_sparse_gradients(result: Any) -> Any:
    """A formula's result, made to accept a sparse upstream gradient."""
    if not (isinstance(result, Tensor) and result.requires_grad and result.ndim) or torch.compiler.is_compiling():
        return result
    return _DenseGradient.apply(result) if _is_recorded_plainly([result]) else result


def piecewise(pieces: list[Piece], inputs: Sequence[Tensor], precision: torch.dtype, shape: Sequence[int]) -> Tensor:
    """The sum of the pieces, with this shape. It is in `precision`, in which their formulas also see the inputs."""
    with without_autocast(inputs[0].device):
        if len(pieces) > 1 and _is_recorded_plainly(inputs):
            return _Recomputed.apply(pieces, shape, precision, *inputs)
        # Nothing is done in place here, because `torch.func.linearize` loses such writes.
        parts = (piece.formula(*arguments_of(piece, inputs, precision)) for piece in pieces)
        return reduce(torch.add, parts) if len(pieces) == 1 or pieces[0].region == WHOLE else torch.cat(list(parts))


def gathering_spans(count: int, width: int, table: Tensor, precision: torch.dtype, least: int = 0) -> list[slice]:
    """Cuts `count` rows of `width` floats that are gathered from a table. Each piece makes a gradient of the whole
    table, so it may be that large."""
    floats = max(floats_per_piece(precision, table.device), table.numel(), least)
    return spans(count, max(floats // max(width, 1), 1))


def gradients_of(formula: Any, inputs: Sequence[Any], wanted: Sequence[bool], upstream: Tensor) -> list[Tensor]:
    """The wanted inputs' gradients, by autograd. They can be differentiated in turn."""
    if True not in wanted:
        return []
    again, inputs = torch.is_grad_enabled(), list(inputs)
    with torch.enable_grad():
        # Aliases, because two inputs may be one tensor or be computed one from the other.
        for i, tensor in compress(enumerate(inputs), wanted):
            inputs[i] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        result, sources = formula(*inputs), list(compress(inputs, wanted))
        upstream = upstream.to(result.dtype)
        return list(torch.autograd.grad(result, sources, upstream, create_graph=again, materialize_grads=True))
