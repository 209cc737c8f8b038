"""Runs a plain formula a piece at a time, forward and backward, so that memory stays within the workspace."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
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
    """``result[region] += formula(*(input[rows] for each input))``. Pieces are listed in the order of their regions."""

    formula: Callable[..., Tensor]
    rows: tuple[slice, ...]
    region: tuple[Any, ...]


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


def _region(tensor: Tensor, region: tuple[slice, ...]) -> Tensor:
    rows = rows_of(tensor, region[0])
    return rows if len(region) == 1 else rows_of(rows.t(), region[1]).t()


def arguments_of(piece: Piece, inputs: Sequence[Tensor], precision: torch.dtype) -> list[Tensor]:
    return [rows_of(tensor, rows).to(precision) for tensor, rows in zip(inputs, piece.rows, strict=True)]


def _summed(pieces: list[Piece], shape: Any, dtype: torch.dtype, precision: torch.dtype, *inputs: Tensor) -> Tensor:
    result = inputs[0].new_zeros(shape, dtype=dtype)
    for piece in pieces:
        _region(result, piece.region).add_(piece.formula(*arguments_of(piece, inputs, precision)).to(dtype))
    return result


def _joined(pieces: list[Piece], dtype: torch.dtype, precision: torch.dtype, inputs: Sequence[Tensor]) -> Tensor:
    """The same as `_summed` with nothing done in place, for transforms: `torch.func.linearize` loses such writes."""
    rows = []
    for _, same_rows in groupby(pieces, lambda piece: piece.region[0]):
        parts = (piece.formula(*arguments_of(piece, inputs, precision)).to(dtype) for piece in same_rows)
        rows.append(torch.cat(list(parts), 1) if len(pieces[0].region) == 2 else reduce(torch.add, parts))
    return torch.cat(rows)


class _Recomputed(torch.autograd.Function):
    """One node for all the pieces. A checkpoint for each would leave small objects between the freed temporaries,
    which keeps malloc from reusing them, so that memory would grow as if nothing had been chunked."""

    @staticmethod
    def forward(ctx: Any, pieces: list[Piece], shape: Any, dtype: Any, precision: Any, *inputs: Tensor) -> Tensor:
        ctx.pieces, ctx.precision = pieces, precision
        ctx.save_for_backward(*savable(inputs))
        return _summed(pieces, shape, dtype, precision, *inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, upstream = ctx.saved_tensors, dense(upstream)
        gradients = [upstream.new_zeros(tensor.shape, dtype=ctx.precision) for tensor in inputs]
        with without_autocast(upstream.device):
            for piece in ctx.pieces:
                backward = torch.func.vjp(piece.formula, *arguments_of(piece, inputs, ctx.precision))[1]
                parts = backward(_region(upstream, piece.region).to(ctx.precision))
                for gradient, rows, part in zip(gradients, piece.rows, parts, strict=True):
                    rows_of(gradient, rows).add_(part)
        return None, None, None, None, *gradients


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
    wraps = (
        isinstance(result, Tensor)
        and result.requires_grad
        and result.ndim
        and not torch.compiler.is_compiling()
        and _is_recorded_plainly([result])
    )
    return _DenseGradient.apply(result) if wraps else result


def piecewise(
    pieces: list[Piece], inputs: Sequence[Tensor], precision: torch.dtype, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """The sum of the pieces, with this shape and dtype. Their formulas see the inputs in `precision`."""
    with without_autocast(inputs[0].device):
        if len(pieces) == 1:
            return pieces[0].formula(*arguments_of(pieces[0], inputs, precision)).to(dtype)
        if _is_recorded_plainly(inputs):
            return _Recomputed.apply(pieces, shape, dtype, precision, *inputs)
        return _joined(pieces, dtype, precision, inputs)


def gathering_spans(num_rows: int, floats_per_row: int, table: Tensor, precision: torch.dtype) -> list[slice]:
    """For rows that gather from a table. Each piece makes a gradient of the whole table, so it may be that large."""
    return spans(
        num_rows, max(max(floats_per_piece(precision, table.device), table.numel()) // max(floats_per_row, 1), 1)
    )


def gradients_of(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor | None], wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor]:
    """The wanted inputs' gradients, by autograd. They can be differentiated in turn."""
    if True not in wanted:
        return []
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, because two inputs may be one tensor or be computed one from the other.
        aliases = [
            tensor
            if tensor is None or not want
            else tensor.view_as(tensor)
            if tensor.requires_grad
            else tensor.detach().requires_grad_()
            for tensor, want in zip(inputs, wanted, strict=True)
        ]
        result = formula(*aliases)
        sources = [alias for alias, want in zip(aliases, wanted, strict=True) if want and alias is not None]
        return list(
            torch.autograd.grad(result, sources, upstream.to(result.dtype), create_graph=again, materialize_grads=True)
        )
