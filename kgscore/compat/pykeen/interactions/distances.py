"""The interactions whose score is a negative distance."""

from typing import Any

import torch
from pykeen import utils
from torch import Tensor

from ....arguments import METRICS
from ....options import Side
from ..guards import REAL_DTYPES, NotFused
from .formula import MAX_CANCELLATION, Formula, LazyScores, Vectors, as_matrix, dot, gather


class RotatE(Formula):
    """-|h r - t|. PyKEEN takes the L2 distance whatever `p` is, and reads real vectors as (re, im, re, im, ...)."""

    metric, dtypes, ignores_autocast = "l2", (*REAL_DTYPES, torch.complex64, torch.complex128), True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return _complex(anchor) * (_complex(relation) if self.tail else _complex(relation).conj())

    def triple_scores(self, anchor: Tensor, relation: Tensor, candidates: Tensor, ids: Tensor) -> Tensor:
        """For single triples PyKEEN always rotates the tail. The square of |h - t conj(r)| exceeds that of |h r - t| by
        (|r|^2 - 1) . (|t|^2 - |h|^2), which is 0 for moduli of 1 but still has a gradient with respect to r. For other
        moduli the two terms can cancel, so PyKEEN's interaction scores the gathered tails."""
        scores = self.scores(anchor, relation, candidates)
        if not self.tail:
            return scores.compute(ids)
        excess = _squared_moduli(relation) - 1
        if not excess.abs().max() <= MAX_CANCELLATION * torch.finfo(excess.dtype).eps:
            tails = gather(candidates, ids.clamp(min=0).flatten()).view(*ids.shape, -1)
            return scores.activate(self.interaction(*torch.broadcast_tensors(anchor, relation, tails)))
        correction = LazyScores(excess, _squared_moduli(candidates), offset=-dot(excess, _squared_moduli(anchor)))
        squares = scores._replace(activations=()).compute(ids).square() + correction.compute(ids)
        return scores.activate(METRICS["l2"].finish(squares.clamp(min=0)))


def _complex(vectors: Tensor) -> Tensor:
    return vectors if vectors.is_complex() else torch.view_as_complex(vectors.unflatten(-1, (-1, 2)))


def _squared_moduli(vectors: Tensor) -> Tensor:
    real, imaginary = as_matrix(vectors).square().unflatten(1, (-1, 2)).unbind(2)
    return real + imaginary


class _Distance(Formula):
    """Scores as ``-|query - row|_p``, or as its p-th power."""

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        if interaction.p not in (1, 2):
            raise NotFused(f"{type(interaction).__name__} has p={interaction.p!r}, and the kernels have 1 and 2")
        self.metric, self.squared = ("l1", False) if interaction.p == 1 else ("l2", bool(interaction.power_norm))


class TransE(_Distance):
    """-|h + r - t|"""

    ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor + relation if self.tail else anchor - relation


class UM(TransE):
    """-|h - t|"""

    def query(self, anchor: Tensor, relation: Vectors) -> Tensor:
        return anchor


class MuRE(_Distance):
    """-|h m + v - t| + b_h + b_t. An entity is (vector, b), and a relation is (v, m)."""

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        self.per_relation, self.trainable = not self.tail, self.tail or self.squared

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return anchor[0] * relation[1] + relation[0] if self.tail else anchor[0] - relation[0]

    def offset(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return anchor[1]

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return candidates[0] if self.tail else candidates[0] * relation[1]

    def bias(self, candidates: Vectors) -> Tensor:
        return candidates[1]

    def scores(self, anchor: Vectors, relation: Vectors, candidates: Vectors) -> LazyScores:
        if self.tail or not self.squared:
            return super().scores(anchor, relation, candidates)
        scores = self.scores_on(as_matrix(candidates[0]), anchor, relation, candidates)
        return scores._replace(scale=as_matrix(relation[1]).expand_as(scores.queries))


class _Projected(_Distance):
    """Scores as ``-|project(h) + shift - project(t)|``, with a projection and a shift for each relation."""

    per_relation, trainable = True, False
    shift: int | None = None  # which of the relation's vectors is the shift

    def project(self, entities: Vectors, relation: Vectors, as_head: bool) -> Tensor:
        raise NotImplementedError

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        anchor, shift = self.project(anchor, relation, self.tail), 0 if self.shift is None else relation[self.shift]
        return anchor + shift if self.tail else anchor - shift

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return self.project(candidates, relation, not self.tail)


class TransH(_Projected):
    """Projects onto the hyperplane whose normal is the relation's first vector."""

    shift = 1

    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return entities.addcmul(dot(entities, relation[0])[..., None], relation[0], value=-1)


class TransR(_Projected):
    """Projects by the relation's matrix, and then limits the norm."""

    shift = 0

    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        mapped = torch.einsum("...e,...er->...r", entities, relation[1])
        return utils.clamp_norm(mapped, p=self.interaction.p, dim=-1, maxnorm=self.interaction.max_projection_norm)


class TransD(_Projected):
    """Projects by the outer product of the entity's and the relation's second vectors."""

    shift = 0

    def project(self, entities: Vectors, relation: Vectors, as_head: bool) -> Tensor:
        return utils.project_entity(e=entities[0], e_p=entities[1], r_p=relation[1])


class SE(_Projected):
    """The relation has one matrix for heads and another for tails."""

    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return torch.einsum("...e,...re->...r", entities, relation[0 if as_head else 1])


class PairRE(_Projected):
    """The relation has one vector of factors for heads and another for tails."""

    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return entities * relation[0 if as_head else 1]
