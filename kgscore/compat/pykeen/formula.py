"""How an interaction is written for the kernels: as a query, a table, a metric and a bias.

An anchor is the known end of a triple, and the candidates are the entities for its other end. All vectors come as
PyKEEN holds them, with an axis of size 1 after the first: a tensor [B, 1, ...], or a sequence of such tensors for a
model with several representations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models.lookups import map_vectors, real_view, tensors_of
from ...ops import score, score_candidates
from ...options import Metric
from ...runtime.modes import without_autocast
from .guards import REAL_DTYPES, NotFused

Vectors = Any
Map = Callable[[Vectors, Vectors], Tensor]

# A difference is trusted only if its terms are at most this factor larger than it, so that it loses at most 4 bits.
MAX_CANCELLATION = 16


def gather(vectors: Vectors, rows: Tensor) -> Vectors:
    """Some rows of each tensor. Unlike plain indexing, `index_select` sums its gradient in a fixed order on the CPU."""
    return map_vectors(lambda tensor: tensor.index_select(0, rows), vectors)


def as_matrix(vectors: Tensor) -> Tensor:
    """One row of reals for each element of the first axis. Contiguous vectors are not copied."""
    return real_view(vectors).flatten(1)


class LazyScores(NamedTuple):
    """The scores ``metric(queries, table) + bias + offset``, passed through `activations`, before they are computed."""

    queries: Tensor  # [B, d]
    table: Tensor  # [N, d]
    metric: Metric = "dot"
    squared: bool = False  # the L2 distance is squared before the bias is added
    bias: Tensor | None = None  # [N]
    offset: Tensor | None = None  # [B]
    scale: Tensor | None = None  # [B, d]: under a squared distance, each query's factors on the table's columns
    activations: Sequence[Callable[[Tensor], Tensor]] = ()  # elementwise functions, which may merge scores into ties

    def of_queries(self, rows: Tensor) -> "LazyScores":
        """The scores of the queries at these positions."""
        fields = {name: getattr(self, name) for name in ("queries", "offset", "scale")}
        return self._replace(**{name: gather(value, rows) for name, value in fields.items() if value is not None})

    def compute(self, ids: Tensor | None = None) -> Tensor:
        """[B, N], or [B, K] for each query's candidates `ids`. The id -1 gets a finite, meaningless score."""
        if not self.squared:
            scores = _scores(self.queries, self.table, ids, self.metric, self.bias)
        else:
            scores, bias = -self._squared_distances(ids), self.bias
            if bias is not None:  # gathered as a table of width 1, whose gradient the kernel sums in a fixed order
                scores = scores + (bias if ids is None else _scores(bias.new_ones(len(ids), 1), bias[:, None], ids))
        return self.activate(scores if self.offset is None else scores + self.offset[:, None])

    def activate(self, scores: Tensor) -> Tensor:
        """Applies the activations in turn."""
        for activation in self.activations:
            scores = activation(scores)
        return scores

    def _squared_distances(self, ids: Tensor | None) -> Tensor:
        queries, table, scale = self.queries, self.table, self.scale
        if scale is None:
            return _scores(queries, table, ids, "l2").square()
        # No kernel scales the table for each query, so this follows the L2 kernel's rule: |q|^2 + |s e|^2 - 2 q . s e
        # for far pairs, and the direct sum for near pairs, whose expansion would cancel.
        norms = _scores(scale.square(), table.square(), ids) + queries.square().sum(1, keepdim=True)
        squares = norms - _scores(2 * queries * scale, table, ids)
        rows, columns = (~(MAX_CANCELLATION * squares > norms)).nonzero(as_tuple=True)
        if not len(rows):
            return squares
        near = gather(table, columns if ids is None else ids[rows, columns].clamp(min=0))
        return squares.index_put((rows, columns), (gather(queries, rows) - gather(scale, rows) * near).square().sum(1))


def _scores(queries: Tensor, table: Tensor, ids: Tensor | None, metric: Metric = "dot", bias: Any = None) -> Tensor:
    with without_autocast(table.device):
        if ids is None:
            return score(queries, table, metric=metric, bias=bias)
        return score_candidates(queries, table, ids, metric=metric, bias=bias).masked_fill(ids < 0, 0)


@dataclass
class Formula:
    """How one interaction scores the candidates on one side. By default, as a dot product with their vectors."""

    query: Map  # of the anchor and the relation: the vector that is compared with the table's rows
    table: Map = lambda candidates, relation: candidates  # a row for each candidate
    offset: Map | None = None  # of the anchor and the relation: a term that all the scores of a query have in common
    bias: Callable[[Vectors], Tensor] | None = None  # of the candidates: a term for each
    scale: Callable[[Vectors], Tensor] | None = None  # of the relation: the table is then ``candidates[0] * scale``
    metric: Metric = "dot"
    squared: bool = False  # the L2 distance is squared
    activations: tuple[Callable[[Tensor], Tensor], ...] = ()
    per_relation: bool = False  # the table depends on the relation, so all the queries against it must share one
    has_matrices: bool = False  # each relation is a matrix, which its queries should share where they can
    dtypes: tuple[torch.dtype, ...] = REAL_DTYPES
    ignores_autocast: bool = False  # PyKEEN's formula has no operation that autocast would round
    interaction: Any = None  # this and `tail`, the side, are set by `formula_of`
    tail: bool = True

    @property
    def trainable(self) -> bool:
        """Whether `scores` takes queries with different relations, as a training batch has."""
        return not self.per_relation or self.scale is not None

    def scores(self, anchor: Vectors, relation: Vectors, candidates: Vectors) -> LazyScores:
        """Every query against every candidate."""
        if self.scale is None:
            return self.scores_on(as_matrix(self.table(candidates, relation)), anchor, relation, candidates)
        scores = self.scores_on(as_matrix(candidates[0]), anchor, relation, candidates)
        return scores._replace(scale=as_matrix(self.scale(relation)).expand_as(scores.queries))

    def scores_on(self, table: Tensor, anchor: Vectors, relation: Vectors, candidates: Vectors) -> LazyScores:
        """`scores`, with the table [N, d] of an earlier call."""
        queries = as_matrix(self.query(anchor, relation))
        bias = None if self.bias is None else self.bias(candidates).flatten()
        offset = None if self.offset is None else self.offset(anchor, relation).flatten()
        return LazyScores(queries, table, self.metric, self.squared, bias, offset, activations=self.activations)

    def triple_scores(self, anchor: Vectors, relation: Vectors, candidates: Vectors, ids: Tensor) -> Tensor:
        """What PyKEEN gives the triples [B, K] when it scores them one by one, as it does sampled negatives."""
        return self.scores(anchor, relation, candidates).compute(ids)

    def split(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The anchors and the relations of PyKEEN's (head, relation) or (relation, tail) pairs."""
        return (pairs[:, 0], pairs[:, 1]) if self.tail else (pairs[:, 1], pairs[:, 0])

    def fetch(self, model: Any, anchors: Tensor, relations: Tensor, ids: Tensor | None, mode: Any) -> list[Vectors]:
        """The vectors of anchors [B], of relations [B] or [1], and of the candidates `ids` [K] or else all entities.

        They are fetched in the shapes and the order of the model's scoring methods, so that normalisers, regularisers
        and dropout all act alike.
        """
        heads, tails = (anchors[:, None], ids) if self.tail else (ids, anchors[:, None])
        vectors = model._get_representations(h=heads, r=relations[:, None], t=tails, mode=mode)
        anchor, relation, candidates = vectors if self.tail else vectors[::-1]
        return [anchor, relation, map_vectors(lambda tensor: tensor[:, None], candidates)]

    def require_dtypes(self, *vectors: Vectors) -> None:
        """PyKEEN runs any interaction on any dtype, and its L1 norm of complex numbers is not that of their parts."""
        if others := {tensor.dtype for group in vectors for tensor in tensors_of(group)}.difference(self.dtypes):
            raise NotFused(f"{type(self.interaction).__name__} is given vectors of {min(map(str, others))}")
