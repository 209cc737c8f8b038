"""RotatE, and the loss that it is usually trained with."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ..options import Layout, Side
from ..prepared import Prepared
from ..runtime.checks import check_choice, check_floats, check_length, check_same_device
from .decoders import ComplexDecoder
from .lookups import Vectors


class PreparedPairs(Prepared):
    """A table that `RotatE` has turned from halves into interleaved pairs."""


torch.serialization.add_safe_globals([PreparedPairs])


class RotatE(ComplexDecoder):
    """Scores a triple as `margin - distance(head * relation, tail)`, on complex vectors.

    It takes entities in the forms that [`ComplEx`][kgscore.ComplEx] takes. A real relation is [..., d / 2] phases in
    radians. A complex relation, or a `(real, imaginary)` pair, is not normalised. A head query multiplies by its
    conjugate, so the two sides give the same score only if its moduli are 1.

    With `p=1` the queries are interleaved in either layout, because the `"modulus"` metric reads them so. Each call
    then copies a real table that is in halves. The decoder's `prepare` copies it once, and is the only way to prepare
    such a table.

    Args:
        p: 1 for the sum of the moduli, as in the paper, or 2 for the L2 distance, as in PyKEEN and PyG.
        margin: as in `Decoder`.
        layout: how a real tensor holds complex numbers, as in `ComplEx`.

    Examples:
        >>> head, quarter_turn, tail = torch.tensor([1 + 0j]), torch.tensor([torch.pi / 2]), torch.tensor([4j])
        >>> kgscore.RotatE(margin=9.0).score_triples(head, quarter_turn, tail)
        tensor(6.)
    """

    def __init__(self, p: Literal[1, 2] = 1, margin: float | Tensor = 0.0, layout: Layout = "interleaved") -> None:
        super().__init__(layout)
        check_choice("p", p, (1, 2))
        self.p, self.margin, self.metric = int(p), margin, "modulus" if p == 1 else "l2"

    def relation_width(self, dim: int) -> int:
        """Returns `dim / 2`: one phase for each complex number."""
        if dim % 2:
            raise ValueError(f"dim counts reals, so it must be even for RotatE, got {dim}")
        return dim // 2

    def reset_relations(self, weight: Tensor) -> None:
        """Draws the phases uniformly from [-pi, pi]."""
        nn.init.uniform_(weight, -math.pi, math.pi)

    def _query_fields(self, side: Side) -> dict[str, Any]:
        return {**super()._query_fields(side), "relation_layout": "phases"}

    def _relation(self, relation: Vectors) -> Vectors:
        return relation  # as a real tensor, a complex one would be mistaken for phases

    def _product(self, entity: Vectors, relation: Vectors, conjugate: bool) -> Tensor:
        if isinstance(relation, Tensor) and not relation.is_complex():
            if (phases := relation.shape[-1]) != (numbers := self.parts(entity)[0].shape[-1]):
                raise ValueError(
                    f"a real relation holds one phase for each of an entity's {numbers} complex numbers, got {phases}"
                )
            relation = relation.cos(), relation.sin()
        return super()._product(entity, relation, conjugate)

    @property
    def _query_layout(self) -> Layout:
        return "interleaved" if self.p == 1 else self.layout

    def _for_metric(self, vectors: Vectors) -> Tensor:
        return self._in_layout(vectors, self._query_layout)

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        made = super()._prepare_with(make, entities)
        prepared = PreparedPairs(made.entities, made.metric) if self._query_layout != self.layout else made
        prepared.codes = made.codes
        return prepared

    def _in_one_layout(self, queries: Tensor, entities: Vectors | Prepared) -> tuple[Tensor, Tensor | Prepared]:
        if type(entities) is Prepared and self._query_layout != self.layout:
            raise ValueError(
                f"{self} cannot tell whether this prepared table is in halves; make it with the decoder's own `prepare`"
            )
        return super()._in_one_layout(queries, entities)

    def extra_repr(self) -> str:
        return f"p={self.p}, margin={self.margin}, layout={self.layout!r}"


def self_adversarial_loss(
    positive: Tensor, negatives: Tensor, *, temperature: float = 1.0, weights: Tensor | None = None
) -> Tensor:
    """Computes RotatE's loss on sampled negatives, and returns its mean over the queries.

    A query's loss is `-(log sigmoid(positive) + sum(p * log sigmoid(-negatives))) / 2`, where
    `p = softmax(temperature * negatives)` favours the hardest negatives and carries no gradient.

    Args:
        positive: the true triples' scores [B], margin included.
        negatives: the scores [B, K] of each triple's sampled negatives, margin included. A score of -inf, which
            `score_candidates` gives for an empty slot, adds nothing.
        temperature: 0 weights all the negatives equally.
        weights: [B], for a weighted mean.

    Examples:
        >>> kgscore.self_adversarial_loss(torch.tensor([0.0]), torch.tensor([[0.0, -torch.inf]]))
        tensor(0.6931)
    """
    check_floats("positive", positive, ("B",))
    check_floats("negatives", negatives, ("B", "K"))
    check_length("negatives", negatives.shape[0], positive.shape[0], "positive score")
    check_same_device("negatives", negatives, "positive", positive)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    precision = torch.promote_types(torch.promote_types(positive.dtype, negatives.dtype), torch.float32)
    positive, negatives = positive.to(precision), negatives.to(precision)
    least = torch.finfo(precision).min
    # With a finite logit, a row of empty slots gets equal weights on terms that are all 0, and not NaN.
    logits = (temperature * negatives.detach()).masked_fill(negatives == -torch.inf, least).clamp(min=least)
    losses = -(logsigmoid(positive) + (logits.softmax(1) * logsigmoid(-negatives)).sum(1)) / 2
    if weights is None:
        return losses.mean()
    check_floats("weights", weights, ("B",))
    check_length("weights", weights.shape[0], positive.shape[0], "positive score")
    check_same_device("weights", weights, "positive", positive)
    return (weights * losses.masked_fill((weights == 0) & losses.isinf(), 0)).sum() / weights.sum(dtype=precision)
