"""What a row of the table in rows.py consists of, and the scores that follow from one.

An anchor is the known end of a triple, and the candidates are the entities for its other end. All vectors come as
PyKEEN holds them, with an axis of size 1 after the first: a tensor [B, 1, ...], or a list of them for a model with
several representations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import score, score_candidates
from ...runtime.modes import without_autocast
from .fallback import NotFused

Vectors = Any

# No 16-bit dtypes: PyKEEN rounds those scores into ties that the kernels, which keep float32, would not see.
REAL_DTYPES, COMPLEX_DTYPES = (torch.float32, torch.float64), (torch.complex64, torch.complex128)
# A difference is trusted only if its terms are at most this many times its size, so that it loses at most 4 bits.
MOST_CANCELLATION = 16


def blocks(vectors: Vectors) -> list[Tensor]:
    return [vectors] if isinstance(vectors, Tensor) else list(vectors)


def select(vectors: Vectors, index: Any) -> Vectors:
    return vectors[index] if isinstance(vectors, Tensor) else [block[index] for block in vectors]


def as_matrix(vectors: Tensor) -> Tensor:
    """One row of reals for each element of the first axis. Contiguous vectors are not copied."""
    return (torch.view_as_real(vectors.resolve_conj()) if vectors.is_complex() else vectors).flatten(1)


class Form(NamedTuple):
    """Scores as ``metric(queries, table) + bias [N] + offset [B]``, after which the `squashes` apply."""

    queries: Tensor
    table: Tensor
    metric: str = "dot"
    squared: bool = False  # the L2 distance is squared before the bias is added
    bias: Tensor | None = None
    offset: Tensor | None = None
    scale: Tensor | None = None  # [B, d]: under a squared distance, each query's factors on the table's columns
    squashes: Sequence[Callable[[Tensor], Tensor]] = ()

    def select(self, rows: Tensor) -> "Form":
        parts = {name: getattr(self, name) for name in ("queries", "offset", "scale")}
        return self._replace(**{name: part.index_select(0, rows) for name, part in parts.items() if part is not None})

    def scores(self, ids: Tensor | None = None) -> Tensor:
        """[B, N], or [B, K] for each query's own candidates. Where an id is -1, the score is finite and meaningless."""
        if not self.squared:
            scores = _scores(self.queries, self.table, ids, self.metric, self.bias)
        else:
            scores = -self._squared_distances(ids)
            if self.bias is not None and ids is None:
                scores = scores + self.bias
            elif self.bias is not None:  # as a table of width 1, since a gather's gradient has no fixed order
                scores = scores + _scores(scores.new_ones(len(scores), 1), self.bias[:, None], ids)
        return squashed(scores if self.offset is None else scores + self.offset[:, None], self.squashes)

    def _squared_distances(self, ids: Tensor | None) -> Tensor:
        queries, table, scale = self.queries, self.table, self.scale
        if scale is None:
            return _scores(queries, table, ids, "l2").square()
        # No kernel scales the table for each query, so this follows the L2 kernel's rule: |q|^2 + |s e|^2 - 2 q . s e
        # for far pairs, and the direct sum for near pairs, whose expansion would cancel.
        norms = _scores(scale.square(), table.square(), ids) + queries.square().sum(1, keepdim=True)
        squares = norms - _scores(2 * queries * scale, table, ids)
        rows, columns = (~(MOST_CANCELLATION * squares > norms)).nonzero(as_tuple=True)
        if not len(rows):
            return squares
        near = table.index_select(0, columns if ids is None else ids[rows, columns].clamp(min=0))
        differences = queries.index_select(0, rows) - scale.index_select(0, rows) * near
        return squares.index_put((rows, columns), differences.square().sum(1))


def _scores(queries: Tensor, table: Tensor, ids: Tensor | None, metric: str = "dot", bias: Any = None) -> Tensor:
    with without_autocast(table.device):
        if ids is None:
            return score(queries, table, metric=metric, bias=bias)
        return score_candidates(queries, table, ids, metric=metric, bias=bias).masked_fill(ids < 0, 0)


def squashed(scores: Tensor, squashes: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    for squash in squashes:
        scores = squash(scores)
    return scores


class Row:
    """How one interaction scores the candidates on one side. The default is a dot product with their own vectors."""

    metric = "dot"
    squared = False  # the L2 distance is squared
    projected = False  # the table depends on the relation, so all the queries of a call must share one
    scaled = False  # although the table is projected, `form` takes queries with different relations
    matrices = False  # each relation is a matrix, which its queries should share where they can
    takes_complex = False
    ignores_autocast = False  # PyKEEN's formula has no operation that autocast would round

    def __init__(self, interaction: Any, side: str) -> None:
        self.interaction, self.tail = interaction, side == "tail"
        self.squashes: list[Callable[[Tensor], Tensor]] = []  # elementwise functions, which may merge scores into ties

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        raise NotImplementedError

    def offset(self, anchor: Vectors, relation: Vectors) -> Tensor | None:
        """What all the scores of a query have in common. Ranks do not depend on it."""
        return None

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return candidates

    def bias(self, candidates: Vectors) -> Tensor | None:
        return None

    def triple_scores(self, anchor: Vectors, relation: Vectors, candidates: Vectors, ids: Tensor) -> Tensor:
        """What PyKEEN gives the triples [B, K] when it scores them one by one, as it does sampled negatives."""
        return self.form(anchor, relation, candidates).scores(ids)

    def form(self, anchor: Vectors, relation: Vectors, candidates: Vectors) -> Form:
        return self.against(anchor, relation, *self.table_side(candidates, relation))

    def against(self, anchor: Vectors, relation: Vectors, table: Tensor, bias: Tensor | None) -> Form:
        queries, offset = as_matrix(self.query(anchor, relation)), self.offset(anchor, relation)
        offset = None if offset is None else offset.flatten()
        return Form(queries, table, self.metric, self.squared, bias, offset, squashes=self.squashes)

    def table_side(self, candidates: Vectors, relation: Vectors) -> tuple[Tensor, Tensor | None]:
        table, bias = as_matrix(self.table(candidates, relation)), self.bias(candidates)
        return table, None if bias is None else bias.flatten()

    def check_dtypes(self, *vectors: Vectors) -> None:
        """PyKEEN runs any interaction on any dtype, and its L1 norm of complex numbers is not that of their parts."""
        for block in (block for part in vectors for block in blocks(part)):
            if block.dtype not in REAL_DTYPES and not (self.takes_complex and block.dtype in COMPLEX_DTYPES):
                raise NotFused(f"{type(self.interaction).__name__} is given vectors of {block.dtype}")


class Distance(Row):
    """Scores as ``-||query - row||_p``, or its p-th power."""

    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        if interaction.p not in (1, 2):
            raise NotFused(f"{type(interaction).__name__} has p={interaction.p!r}, and the kernels have 1 and 2")
        self.metric, self.squared = f"l{int(interaction.p)}", interaction.p == 2 and bool(interaction.power_norm)


class Projected(Distance):
    """Scores as ``-||project(head) + shift - project(tail)||``, with a projection and a shift for each relation."""

    projected = True

    def project(self, entities: Vectors, relation: Vectors, as_head: bool) -> Tensor:
        raise NotImplementedError

    def shift(self, relation: Vectors) -> Tensor | float:
        return 0.0

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        anchor, shift = self.project(anchor, relation, as_head=self.tail), self.shift(relation)
        return anchor + shift if self.tail else anchor - shift

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return self.project(candidates, relation, as_head=not self.tail)
