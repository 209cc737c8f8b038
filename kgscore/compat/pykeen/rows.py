"""The table from PyKEEN's interactions to a query map, a metric and a bias. form.py says what a row's parts mean.

In the formulas, h, r and t are the vectors of the head, the relation and the tail.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pykeen import utils
from torch import Tensor

from ...arguments import METRICS
from ..stock import is_stock, library_class
from .fallback import NotFused, OtherVersion
from .form import MOST_CANCELLATION, Distance, Form, Projected, Row, Vectors, as_matrix, blocks, squashed
from .networks import ERMLPE, ConvE, CrossE, ProjE, TuckER

# What a subclass may override and still be fused.
NOT_SCORING = (
    "entity_shape",
    "relation_shape",
    "post_parameter_update",
    "post_forward_pass",
    "reset_parameters",
    "reset_parameters_",
    "_reset_parameters_",
)


class DistMult(Row):
    ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor * relation


class CP(DistMult):
    """PyKEEN hands each side its own table."""

    ignores_autocast = False


class ComplEx(Row):
    takes_complex = ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor * (relation if self.tail else relation.conj())

    def check_dtypes(self, *vectors: Tensor) -> None:
        super().check_dtypes(*vectors)
        if not all(part.is_complex() for part in vectors):
            raise NotFused("ComplExInteraction is given real vectors")


class RotatE(Row):
    """PyKEEN takes the plain L2 distance whatever `p` is, and reads real vectors as (re, im, re, im, ...)."""

    metric = "l2"
    takes_complex = ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return _complex(anchor) * (_complex(relation) if self.tail else _complex(relation).conj())

    def triple_scores(self, anchor: Tensor, relation: Tensor, candidates: Tensor, ids: Tensor) -> Tensor:
        """For single triples PyKEEN always rotates the tail. The square of |h - t conj(r)| exceeds that of |h r - t| by
        (|r|^2 - 1) . (|t|^2 - |h|^2), which is 0 for moduli of 1 but still has a gradient with respect to r. For other
        moduli the two terms can cancel, so PyKEEN's interaction scores the gathered tails."""
        if not self.tail:
            return super().triple_scores(anchor, relation, candidates, ids)
        excess = _squared_moduli(relation) - 1
        if not excess.abs().max() <= MOST_CANCELLATION * torch.finfo(excess.dtype).eps:
            tails = candidates.index_select(0, ids.clamp(min=0).flatten()).view(*ids.shape, -1)
            return squashed(self.interaction(*torch.broadcast_tensors(anchor, relation, tails)), self.squashes)
        scores = self.form(anchor, relation, candidates)._replace(squashes=()).scores(ids)
        heads, tails = _squared_moduli(anchor), _squared_moduli(candidates)
        correction = Form(excess, tails, offset=-_dot(excess, heads)).scores(ids)
        return squashed(METRICS["l2"].finish((scores.square() + correction).clamp(min=0)), self.squashes)


class RESCAL(Row):
    matrices = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return torch.einsum("...h,...ht->...t" if self.tail else "...t,...ht->...h", anchor, relation)


class HolE(Row):
    """A circular convolution for tails, and a circular correlation for heads."""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(relation)
        return torch.fft.irfft(torch.fft.rfft(anchor) * (spectrum if self.tail else spectrum.conj()), anchor.shape[-1])


class QuatE(Row):
    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        # The 16 products of two quaternions' parts, each sent to its place by the interaction's multiplication table.
        table = self.interaction.table if self.tail else self.interaction.table.transpose(0, 2)
        return (anchor[..., None] * relation[..., None, :]).flatten(-2) @ -table.flatten(0, 1)


class SimplE(Row):
    ignores_autocast = True

    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        if type(row_of(interaction.base, side)) is not DistMult:
            raise NotFused("SimplEInteraction has a base other than DistMultInteraction")

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return torch.cat(anchor, -1) * torch.cat(relation, -1) / 2

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return torch.cat(candidates, -1)


class AutoSF(Row):
    """A signed sum of DistMult terms. The table joins the candidates' blocks that some term uses."""

    ignores_autocast = True

    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        self.terms: dict[int, list[tuple[int, int, int]]] = {}
        for head, relation, tail, sign in interaction.coefficients:
            self.terms.setdefault(tail if self.tail else head, []).append((head if self.tail else tail, relation, sign))

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        a, r = blocks(anchor), blocks(relation)
        sums: list[Any] = [sum(sign * a[i] * r[j] for i, j, sign in terms) for terms in self.terms.values()]
        return torch.cat(sums, -1)

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return torch.cat([blocks(candidates)[block] for block in self.terms], -1)


class DistMA(Row):
    """h . r + r . t + h . t"""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor + relation

    def offset(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return _dot(anchor, relation)


class TransF(Row):
    """2 h . t + r . t - h . r"""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return 2 * anchor + (relation if self.tail else -relation)

    def offset(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return _dot(anchor, -relation if self.tail else relation)


class TransE(Distance):
    ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor + relation if self.tail else anchor - relation


class UM(Distance):
    ignores_autocast = True

    def query(self, anchor: Tensor, relation: Vectors) -> Tensor:
        return anchor


class MuRE(Distance):
    """-||h m + v - t|| + b_h + b_t. An entity is (vector, b), and a relation (v, m)."""

    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        self.projected, self.scaled = not self.tail, self.squared and not self.tail

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return anchor[0] * relation[1] + relation[0] if self.tail else anchor[0] - relation[0]

    def offset(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return anchor[1]

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return candidates[0] if self.tail else candidates[0] * relation[1]

    def bias(self, candidates: Vectors) -> Tensor:
        return candidates[1]

    def form(self, anchor: Vectors, relation: Vectors, candidates: Vectors) -> Form:
        if not self.scaled:
            return super().form(anchor, relation, candidates)
        form = self.against(anchor, relation, as_matrix(candidates[0]), candidates[1].flatten())
        return form._replace(scale=as_matrix(relation[1]).expand_as(form.queries))


class TransH(Projected):
    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return entities.addcmul(_dot(entities, relation[0])[..., None], relation[0], value=-1)

    def shift(self, relation: Vectors) -> Tensor:
        return relation[1]


class TransR(Projected):
    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        mapped = torch.einsum("...e,...er->...r", entities, relation[1])
        return utils.clamp_norm(mapped, p=self.interaction.p, dim=-1, maxnorm=self.interaction.max_projection_norm)

    def shift(self, relation: Vectors) -> Tensor:
        return relation[0]


class TransD(Projected):
    def project(self, entities: Vectors, relation: Vectors, as_head: bool) -> Tensor:
        return utils.project_entity(e=entities[0], e_p=entities[1], r_p=relation[1])

    def shift(self, relation: Vectors) -> Tensor:
        return relation[0]


class SE(Projected):
    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return torch.einsum("...e,...re->...r", entities, relation[0 if as_head else 1])


class PairRE(Projected):
    def project(self, entities: Tensor, relation: Vectors, as_head: bool) -> Tensor:
        return entities * relation[0 if as_head else 1]


def _clamped(interaction: Any, side: str) -> Row:
    row, limits = row_of(interaction.base, side), interaction.clamp_score
    if limits is not None:
        row.squashes.append(partial(torch.clamp, min=limits[0], max=limits[1]))
    return row


# By name, so that a version of PyKEEN that lacks one of these interactions loses only that row.
ROWS: dict[str, Callable[[Any, str], Row]] = {
    f"{row.__name__}Interaction": row
    for rows in (
        (DistMult, CP, ComplEx, RotatE, RESCAL, HolE, QuatE, SimplE, AutoSF, DistMA, TransF, TransE, UM, MuRE),
        (TransH, TransR, TransD, SE, PairRE),
        (ConvE, TuckER, ERMLPE, ProjE, CrossE),
    )
    for row in rows
}
ROWS["ClampedInteraction"] = _clamped  # which the SimplE model puts round its interaction


def row_of(interaction: Any, side: str) -> Row:
    """Raises `NotFused` unless the interaction has a row, and runs only PyKEEN's code for it."""
    kind = library_class(interaction)
    if not is_stock(interaction, kind, apart_from=NOT_SCORING):
        raise NotFused(f"{type(interaction).__name__} has a hook, or code that is not PyKEEN's")
    if kind.__name__ not in ROWS:
        raise NotFused(f"the adapter has no query map for {type(interaction).__name__}")
    try:
        return ROWS[kind.__name__](interaction, side)
    except AttributeError as error:
        raise OtherVersion(f"{kind.__name__}.{error.name}") from error


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)


def _complex(vectors: Tensor) -> Tensor:
    return vectors if vectors.is_complex() else torch.view_as_complex(vectors.unflatten(-1, (-1, 2)))


def _squared_moduli(vectors: Tensor) -> Tensor:
    real, imaginary = as_matrix(vectors).square().unflatten(1, (-1, 2)).unbind(2)
    return real + imaginary
