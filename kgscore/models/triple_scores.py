"""Scores of single triples, given as ids. Rows are gathered, scored and dropped while they are in cache, forward and
backward, so nothing of size [T, d] exists."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..formulas.piecewise import gradients_of
from ..runtime.modes import can_be_kept
from ..runtime.registration import dense, savable
from ..runtime.rows import add_rows

Formula = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the rows of heads, relations and tails to their scores

# In each array of a piece. On the CPU the formula's handful of arrays then fit L2, and a GPU needs enough to fill it.
_REALS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 23}


def triple_scores(formula: Formula, entities: Tensor, relations: Tensor, triples: Tensor, is_pure: bool) -> Tensor:
    """`is_pure` says that the formula has no weights to train and gives a triple the same score in any batch, every
    time. If not, it has to see all the rows at once."""
    in_pieces = is_pure and can_be_kept(entities) and can_be_kept(relations) and can_be_kept(triples)
    if in_pieces and len(triples) > _triples_at_once(entities):
        return _InPieces.apply(formula, entities, relations, triples)
    return formula(*_rows(entities, relations, triples))


def _triples_at_once(entities: Tensor) -> int:
    return max(_REALS_AT_ONCE["cpu" if entities.is_cpu else "cuda"] // max(entities.shape[1], 1), 1)


def _rows(entities: Tensor, relations: Tensor, triples: Tensor) -> list[Tensor]:
    return [embedding(ids, table) for ids, table in zip(triples.T, (entities, relations, entities), strict=True)]


def _pieces(entities: Tensor, relations: Tensor, triples: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    size = _triples_at_once(entities)
    for span in (slice(first, first + size) for first in range(0, len(triples), size)):
        yield span, _rows(entities, relations, triples[span])


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*savable(inputs))
        return torch.cat([formula(*rows) for _, rows in _pieces(*inputs)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (*tables, triples), upstream, wanted = ctx.saved_tensors, dense(upstream), ctx.needs_input_grad[1:3]
        if torch.is_grad_enabled() or not can_be_kept(upstream):  # a second derivative, or a batch of upstreams
            found = iter(gradients_of(lambda e, r: ctx.formula(*_rows(e, r, triples)), tables, wanted, upstream))
            return None, *[next(found) if want else None for want in wanted], None
        # Float32 sums, also for a 16-bit table.
        sums = [
            torch.zeros_like(table, dtype=torch.promote_types(table.dtype, torch.float32)) if want else None
            for table, want in zip(tables, wanted, strict=True)
        ]
        for span, rows in _pieces(tables[0], tables[1], triples):
            parts = gradients_of(ctx.formula, rows, [True] * 3, upstream[span])
            for total, ids, part in zip((sums[0], sums[1], sums[0]), triples[span].T, parts, strict=True):
                if total is not None:
                    add_rows(total, ids, part.to(total.dtype))
        return None, *sums, None
