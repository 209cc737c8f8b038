"""Scores of single triples, given as ids. Rows are gathered, scored and dropped while they are in cache, forward and
backward, so nothing of size [T, d] exists."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..formulas.piecewise import gradients_of
from ..runtime.modes import can_be_kept
from ..runtime.registration import dense, savable
from ..runtime.rows import add_rows

# A tensor or, for ComplEx and RotatE, also a (real, imaginary) pair of tensors.
Vectors = Tensor | tuple[Tensor, Tensor]

# The size of each array in a chunk. On the CPU the formula's handful of arrays then fit L2, and a GPU needs enough
# work to fill it.
_REALS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 23}


def tensors_of(vectors: Vectors) -> tuple[Tensor, ...]:
    """The tensor alone, or both tensors of a pair."""
    return tuple(vectors) if isinstance(vectors, (tuple, list)) else (vectors,)


def gather(table: Tensor, ids: Tensor, sparse_grad: bool = False) -> Tensor:
    """``table[ids]``, real or complex. The gradient of plain indexing would add with atomics, in no fixed order."""
    if not (table.is_complex() and table.requires_grad and torch.is_grad_enabled()):
        return embedding(ids, table, sparse=sparse_grad)
    if sparse_grad:
        return _SparseComplexRows.apply(table, ids)
    rows = embedding(ids, torch.view_as_real(table.resolve_conj()).flatten(1))
    return torch.view_as_complex(rows.unflatten(-1, (table.shape[1], 2)))


class _SparseComplexRows(torch.autograd.Function):
    """`embedding` has no derivative for a complex table, and a real view of one takes no sparse gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.shape = table.shape
        ctx.save_for_backward(*savable([ids]))
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return torch.sparse_coo_tensor(ctx.saved_tensors[0][None], upstream, ctx.shape, check_invariants=False), None


def triple_scores(
    formula: Callable[..., Tensor], entities: Vectors, relations: Vectors, triples: Tensor, is_pure: bool
) -> Tensor:
    """``formula(entities[heads], relations[kinds], entities[tails])`` for the columns of `triples` [T, 3].

    `is_pure` says that the formula has no weights to train and gives a triple the same score in any batch, every
    time. If not, it has to see all the rows at once.
    """
    entity_tensors, relation_tensors = tensors_of(entities), tensors_of(relations)
    tables, count = entity_tensors + relation_tensors, len(entity_tensors)
    ids = [triples[:, ::2].T] * count + [triples[:, 1]] * len(relation_tensors)  # [2, T] and [T]

    def of_rows(*rows: Tensor) -> Tensor:
        heads, tails = zip(*(ends.unbind() for ends in rows[:count]), strict=True)
        return formula(*(parts[0] if len(parts) == 1 else parts for parts in (heads, rows[count:], tails)))

    size = max(_REALS_AT_ONCE["cpu" if triples.is_cpu else "cuda"] // max(tables[0].shape[1], 1), 1)
    if is_pure and all(can_be_kept(tensor) for tensor in (*tables, triples)) and len(triples) > size:
        return _InChunks.apply(of_rows, size, *tables, *ids)
    return of_rows(*_rows(tables, ids))


def _rows(tables: Sequence[Tensor], ids: Sequence[Tensor], span: slice = slice(None)) -> list[Tensor]:
    """Each table's rows for a span of the triples. A row's repeated gradients add up in float32 at least: in bfloat16,
    a sum of ones stops growing at 256."""
    rows = []
    for table, index in zip(tables, ids, strict=True):
        widen = table.element_size() < 4 and table.requires_grad and torch.is_grad_enabled()
        rows.append(gather(table.float() if widen else table, index[..., span]).to(table.dtype))
    return rows


class _InChunks(torch.autograd.Function):
    """Scores `size` triples at a time. The `inputs` are the tables, followed by each table's ids."""

    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Tensor], size: int, *inputs: Tensor) -> Tensor:
        ctx.formula, ctx.count = formula, len(inputs) // 2
        ctx.spans = [slice(first, first + size) for first in range(0, len(inputs[-1]), size)]
        ctx.save_for_backward(*savable(inputs))
        return torch.cat([formula(*_rows(inputs[: ctx.count], inputs[ctx.count :], span)) for span in ctx.spans])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, upstream, count = ctx.saved_tensors, dense(upstream), ctx.count
        tables, ids, wanted = inputs[:count], inputs[count:], ctx.needs_input_grad[2 : 2 + count]
        if torch.is_grad_enabled() or not can_be_kept(upstream):  # a second derivative, or a batch of upstreams
            found = iter(gradients_of(lambda *tables: ctx.formula(*_rows(tables, ids)), tables, wanted, upstream))
            return None, None, *[next(found) if want else None for want in wanted], *[None] * count
        sums = [
            torch.zeros_like(table, dtype=torch.promote_types(table.dtype, torch.float32)) if want else None
            for table, want in zip(tables, wanted, strict=True)
        ]
        for span in ctx.spans:
            gradients = gradients_of(ctx.formula, _rows(tables, ids, span), [True] * count, upstream[span])
            for total, index, gradient in zip(sums, ids, gradients, strict=True):
                if total is not None:
                    add_rows(total, index[..., span].flatten(), gradient.flatten(0, -2).to(total.dtype))
        return None, None, *sums, *[None] * count
