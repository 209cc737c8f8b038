"""Looks up rows by id, in a table of any form that a decoder takes. For the scores of single triples, the rows are
gathered, scored and dropped while they are in cache, forward and backward, so nothing of size [T, d] exists."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..arguments.subsets import distinct_candidates
from ..formulas.piecewise import WHOLE, gradients_of, spans
from ..ops.dispatch import placed
from ..runtime.checks import as_ids, check_same_device, check_tensor, ids_in_range
from ..runtime.modes import can_be_kept
from ..runtime.registration import dense, savable
from ..runtime.rows import add_rows, check_leaf, sparse_gather

# A tensor or, for ComplEx and RotatE, also a (real, imaginary) pair of tensors.
Vectors = Tensor | tuple[Tensor, Tensor]

# The size of each array in a chunk. On the CPU the formula's handful of arrays then fit L2, and a GPU needs enough
# work to fill it.
_REALS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 23}


def tensors_of(vectors: Vectors) -> tuple[Tensor, ...]:
    """The tensor alone, or each of several."""
    return tuple(vectors) if isinstance(vectors, (tuple, list)) else (vectors,)


def map_vectors(function: Callable[[Tensor], Tensor], vectors: Vectors) -> Any:
    """Applies a function to the tensor alone, or to each of several."""
    return function(vectors) if isinstance(vectors, Tensor) else tuple(map(function, vectors))


def real_view(vectors: Tensor) -> Tensor:
    """Complex numbers as (re, im, re, im, ...) along the last axis, without a copy. Real vectors stay as they are."""
    return torch.view_as_real(vectors.resolve_conj()).flatten(-2) if vectors.is_complex() else vectors


def gather(table: Vectors, ids: Tensor, sparse_grad: bool = False) -> Any:
    """``table[ids]`` in any form. The gradient of plain indexing would add with atomics, in no fixed order."""
    if not isinstance(table, Tensor):
        return tuple(gather(part, ids, sparse_grad) for part in table)
    if table.requires_grad and torch.is_grad_enabled():
        if table.is_complex() and sparse_grad:
            return sparse_gather(table, ids)
        if table.is_complex():
            return torch.view_as_complex(embedding(ids, real_view(table)).unflatten(-1, (table.shape[1], 2)))
        # A row's repeated gradients add up in float32 at least: in bfloat16, a sum of ones stops growing at 256.
        if table.element_size() < 4 and not sparse_grad:
            return embedding(ids, table.float()).to(table.dtype)
    return embedding(ids, table, sparse=sparse_grad)


def as_any_ids(name: str, ids: Tensor, anchors: Tensor | None = None) -> Tensor:
    """`as_ids` for ids of any shape, which must be that of `anchors` if they are given."""
    ids = as_ids(name, ids, ("...",) * getattr(ids, "ndim", 1))
    if anchors is not None and ids.shape != anchors.shape:
        raise ValueError(f"{name} need the anchors' shape {list(anchors.shape)}, got {list(ids.shape)}")
    return ids


def check_table(table_name: str, table: Vectors, name: str, ids: Tensor, sparse_grad: bool) -> int:
    """Checks a table, in any of its forms, in which these ids are to be looked up. Returns its number of rows."""
    for tensor in (tensors := tensors_of(table)):
        check_tensor(table_name, tensor, ("N", "d"))
        check_same_device(name, ids, table_name, tensor)
        if sparse_grad:
            check_leaf(table_name, tensor)
    if not isinstance(table, Tensor):
        check_pair(f"{table_name} as (real, imaginary)", tensors)
    return tensors[0].shape[0]


def check_pair(name: str, parts: Sequence[Tensor]) -> None:
    if len(parts) != 2 or parts[0].shape != parts[1].shape:
        raise ValueError(f"{name} must have one shape, got {[list(part.shape) for part in parts]}")


def table_and_ids(name: str, table: Vectors, column: str, ids: Tensor, sparse_grad: bool) -> tuple[Vectors, Tensor]:
    """Checks one table of `score_ids` and its ids. With `sparse_grad`, returns only the rows that the ids name, and
    each id's position among those rows."""
    ids = ids_in_range(column, ids, check_table(name, table, column, ids, sparse_grad))
    if not sparse_grad:
        return table, ids
    named, positions = distinct_candidates(ids)
    return gather(table, named, sparse_grad=True), positions


def triple_scores(
    scores: Callable[..., Tensor], entities: Vectors, relations: Vectors, ids: Tensor, is_pure: bool
) -> Tensor:
    """The scores of all the triples, of which `ids` is one column.

    `scores` takes the two tables, a slice of the triples, and whether the tables' gradients are to be sparse. It gets
    all the triples at once, unless it `is_pure`: it has no weights to train, and a triple's score never varies.
    """
    tables, count = tensors_of(entities) + tensors_of(relations), len(tensors_of(entities))

    def of_tensors(span: slice, sparse_grad: bool, *tensors: Tensor) -> Tensor:
        parts = tensors[:count], tensors[count:]
        return scores(*(part[0] if len(part) == 1 else part for part in parts), span, sparse_grad)

    size = max(_REALS_AT_ONCE["cpu" if ids.is_cpu else "cuda"] // max(tables[0].shape[1], 1), 1)
    if is_pure and all(can_be_kept(tensor) for tensor in (*tables, ids)) and len(ids) > size:
        return _InChunks.apply(of_tensors, spans(len(ids), size), *tables)
    return of_tensors(WHOLE, False, *tables)


class _InChunks(torch.autograd.Function):
    """Scores one span of the triples at a time. The backward pass does so again, and adds up the sparse gradients."""

    @staticmethod
    def forward(ctx: Any, scores: Callable[..., Tensor], chunks: list[slice], *tables: Tensor) -> Tensor:
        ctx.scores, ctx.chunks, ctx.wanted = scores, chunks, [table.requires_grad for table in tables]
        ctx.save_for_backward(*savable(tables))
        return torch.cat([scores(span, False, *tables) for span in chunks])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tables, upstream = ctx.saved_tensors, dense(upstream)
        if torch.is_grad_enabled() or not can_be_kept(upstream):  # a second derivative, or a batch of upstreams
            sums = gradients_of(partial(ctx.scores, WHOLE, False), tables, ctx.wanted, upstream)
            return None, None, *placed(sums, ctx.wanted)
        leaves = [table.detach().to(torch.promote_types(table.dtype, torch.float32)) for table in tables]
        sums = [torch.zeros_like(leaf) for leaf in compress(leaves, ctx.wanted)]
        for span in ctx.chunks:
            gradients = gradients_of(partial(ctx.scores, span, True), leaves, ctx.wanted, upstream[span])
            for total, gradient in zip(sums, gradients, strict=True):
                add_rows(total, gradient._indices()[0], gradient._values())
        return None, None, *placed(sums, ctx.wanted)
