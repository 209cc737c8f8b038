"""The ops on rows that are looked up by id: `n3`, and the query map behind `Decoder.query_ids`.

A backward kernel gives one row of gradient for each id. Those rows are the table's sparse gradient as they stand.
"""

from functools import partial
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..arguments import N3Call, QueryCall
from ..formulas.lookups import looked_up, n3_of_rows, queries_of_rows
from ..formulas.piecewise import gradients_of
from ..kernels import Kernels
from ..options import Layout
from ..runtime.checks import as_ids, check_choice, check_floats, check_same_device
from ..runtime.rows import add_rows, check_leaf, sparse_rows
from .dispatch import NativeOp, placed

C = TypeVar("C", bound=QueryCall | N3Call)

_GAP = 16  # floats: one cache line


def n3(table: Tensor, ids: Tensor, *, complex: Layout | None = None, sparse_grad: bool = False) -> Tensor:
    """The N3 penalty (Lacroix et al., 2018) of some rows: the sum of their numbers' cubed moduli, with no gather.

    Args:
        table: real vectors [N, d].
        ids: the rows, in any shape. A repeated id counts again.
        complex: None if each real is a number. ``"interleaved"`` for rows of (re, im, re, im, ...), or ``"halves"`` for
            all the real parts and then all the imaginary parts.
        sparse_grad: gives the table a sparse gradient, so that no cost depends on N. The table must be a leaf tensor.

    Returns:
        A scalar in float32, or in float64 for such a table.

    Examples:
        >>> table = torch.tensor([[3.0, 4.0], [1.0, -2.0]])
        >>> kgscore.n3(table, torch.tensor([1])), kgscore.n3(table, torch.tensor([0, 0]), complex="interleaved")
        (tensor(9.), tensor(250.))
    """
    check_floats("table", table, ("N", "d"))
    ids = as_ids("ids", ids.flatten() if isinstance(ids, Tensor) else ids, ("B",))
    check_same_device("ids", ids, "table", table)
    if sparse_grad:
        check_leaf("table", table)
    check_choice("complex", complex, (None, "interleaved", "halves"))
    if complex and table.shape[1] % 2:
        raise ValueError(f"complex rows have pairs of reals, so the width must be even, got {table.shape[1]}")
    return N3(N3Call(table, ids, complex, sparse_grad, dtype=table.dtype))


def _empty_rows(call: QueryCall | N3Call, table: Tensor, ids: Tensor) -> Tensor:
    """A gradient for each id. Those that will be added up here stay in float32 until then."""
    if not call.sparse_grad:
        return table.new_empty(ids.shape[0], table.shape[1], dtype=torch.float32)
    # Autograd adds up a table's sparse gradients. On the CPU, torch joins two with one copy if either has gaps between
    # its rows, and otherwise fills a buffer with zeros and adds each row to it, which takes three times as long.
    return table.new_empty_strided((ids.shape[0], table.shape[1]), (table.shape[1] + _GAP * table.is_cpu, 1))


def _table_gradient(call: QueryCall | N3Call, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    if call.sparse_grad:
        return sparse_rows(ids, rows if rows.dtype is table.dtype else rows.to(table.dtype), table.shape)
    add_rows(gradient := rows.new_zeros(table.shape), ids, rows)
    return gradient


def _lookup_op(name: str, record: type[C], kernel: Any, gradient_kernel: Any, of_rows: Any) -> NativeOp[C]:
    """An op whose formula is `of_rows`. Its `gradient_kernel` fills each table's rows of gradient, unless None."""

    def row_gradients(kernels: Kernels, call: Any) -> list[Tensor]:
        rows = [_empty_rows(call, table, ids) for _, table, ids in compress(call.lookups(), call.wanted)]
        gradient_kernel(kernels, call, *(rows if all(call.wanted) else placed(rows, call.wanted)))
        return rows

    def row_gradients_formula(call: Any) -> list[Tensor]:
        return gradients_of(partial(of_rows, call), list(looked_up(call)), call.wanted, call.upstream)

    def backward(call: Any) -> list[Tensor]:
        rows, lookups = iter(backward_op(call)), compress(call.lookups(), call.wanted)
        return [_table_gradient(call, table, ids, next(rows)) for _, table, ids in lookups]

    backward_op = NativeOp(f"{name}_backward", record, "Tensor[]", kernel=row_gradients, formula=row_gradients_formula)
    return NativeOp(name, record, kernel=kernel, formula=lambda c: of_rows(c, *looked_up(c)), backward=backward)


def _n3(kernels: Kernels, call: N3Call) -> Tensor:
    kernels.n3(call, sums := call.ids.new_empty(call.ids.shape, dtype=torch.float32), None)
    return sums.sum()


def _queries(kernels: Kernels, call: QueryCall) -> Tensor:
    queries = call.entities.new_empty(call.anchors.shape[0], call.entities.shape[1], dtype=call.dtype)
    kernels.query_map(call, queries, None, None)
    return queries


def _query_gradients(kernels: Kernels, call: Any, *rows: Tensor | None) -> None:
    kernels.query_map(call, call.upstream, *rows)


N3 = _lookup_op("n3", N3Call, _n3, lambda kernels, call, rows: kernels.n3(call, None, rows), n3_of_rows)
QUERY = _lookup_op("query_ids", QueryCall, _queries, _query_gradients, queries_of_rows)
