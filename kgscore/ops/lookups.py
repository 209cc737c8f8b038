"""The ops on rows that are looked up by id: `n3`, and the query map behind `Decoder.query_ids`.

A backward kernel gives one row of gradient for each id. Those rows are the table's sparse gradient as they stand.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..arguments import N3Call, QueryCall
from ..formulas import lookups as formulas
from ..formulas.piecewise import gradients_of
from ..kernels import NativeKernels
from ..options import Layout
from ..runtime.checks import as_ids, check_choice, check_floats, check_same_device
from ..runtime.rows import add_rows, check_leaf, sparse_rows
from .dispatch import NativeOp, placed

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
    ids = checked_lookup("table", table, "ids", ids.flatten() if isinstance(ids, Tensor) else ids, sparse_grad)
    check_choice("complex", complex, (None, "interleaved", "halves"))
    if complex and table.shape[1] % 2:
        raise ValueError(f"complex rows have pairs of reals, so the width must be even, got {table.shape[1]}")
    return N3(N3Call(table, ids, complex, sparse_grad, dtype=table.dtype))


def checked_lookup(table_name: str, table: Tensor, name: str, ids: Tensor, sparse_grad: bool) -> Tensor:
    """The ids as int64. The kernels check their range."""
    check_floats(table_name, table, ("N", "d"))
    ids = as_ids(name, ids, ("B",))
    check_same_device(name, ids, table_name, table)
    if sparse_grad:
        check_leaf(table_name, table)
    return ids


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


def _n3_forward(kernels: NativeKernels, call: N3Call) -> Tensor:
    kernels.n3(call, sums := call.ids.new_empty(call.ids.shape, dtype=torch.float32), None)
    return sums.sum()


def _n3_row_gradients(kernels: NativeKernels, call: N3Call) -> Tensor:
    kernels.n3(call, None, rows := _empty_rows(call, call.table, call.ids))
    return rows


def _n3_row_gradients_formula(call: N3Call) -> Tensor:
    assert call.upstream is not None
    rows = formulas.looked_up("ids", call.table, call.ids, call)
    return gradients_of(partial(formulas.n3_of_rows, call), [rows], [True], call.upstream)[0]


def _n3_backward(call: N3Call) -> list[Tensor]:
    return [_table_gradient(call, call.table, call.ids, N3_BACKWARD(call))]


N3_BACKWARD = NativeOp("n3_backward", N3Call, kernel=_n3_row_gradients, formula=_n3_row_gradients_formula)
N3 = NativeOp("n3", N3Call, kernel=_n3_forward, formula=formulas.n3_penalty, backward=_n3_backward)


def _query_forward(kernels: NativeKernels, call: QueryCall) -> Tensor:
    queries = call.entities.new_empty(call.anchors.shape[0], call.entities.shape[1], dtype=call.dtype)
    kernels.query_map(call, queries, None, None)
    return queries


def _wanted_lookups(call: QueryCall) -> list[tuple[Tensor, Tensor]]:
    lookups = (call.entities, call.anchors), (call.relations, call.relation_ids)
    return [lookup for lookup, is_wanted in zip(lookups, call.wanted or (), strict=True) if is_wanted]


def _query_row_gradients(kernels: NativeKernels, call: QueryCall) -> list[Tensor]:
    assert call.upstream is not None
    rows = [_empty_rows(call, *lookup) for lookup in _wanted_lookups(call)]
    kernels.query_map(call, call.upstream, *placed(rows, call.wanted))
    return rows


def _query_row_gradients_formula(call: Any) -> list[Tensor]:
    return gradients_of(partial(formulas.queries_of_rows, call), formulas.query_rows(call), call.wanted, call.upstream)


def _query_backward(call: QueryCall) -> list[Tensor]:
    gradients = zip(_wanted_lookups(call), QUERY_BACKWARD(call), strict=True)
    return [_table_gradient(call, *lookup, rows) for lookup, rows in gradients]


QUERY_BACKWARD = NativeOp(
    "query_ids_backward", QueryCall, "Tensor[]", kernel=_query_row_gradients, formula=_query_row_gradients_formula
)
QUERY = NativeOp("query_ids", QueryCall, kernel=_query_forward, formula=formulas.queries, backward=_query_backward)
