"""RotatE, and the loss that it is usually trained with."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ..distributed import ShardedEntities
from ..prepared import Prepared
from ..runtime.checks import check_choice, check_floats, check_length, check_same_device
from .decoder import Table, Vectors
from .decoders import ComplexDecoder


class PreparedPairs(Prepared):
    """A table that `RotatE` has turned from halves into interleaved pairs."""


torch.serialization.add_safe_globals([PreparedPairs])


class RotatE(ComplexDecoder):
    """Scores a triple as ``margin - distance(head * relation, tail)``, on complex vectors.

    With p = 1 the distance is the sum of the moduli, as in the paper. With p = 2 it is the plain L2 distance, as in
    PyKEEN and PyG. Entities are taken in the forms that `ComplEx` takes. A real relation holds phases in radians, one
    for each complex number. A complex one, or a ``(real, imaginary)`` pair, is used as it is; a head query
    multiplies by its conjugate, which undoes it only where its modulus is 1.

    The modulus metric reads interleaved pairs. So with p = 1 the queries are interleaved in either layout, and each
    call copies a real table in halves, unless `prepare` has done that.
    """

    def __init__(self, p: int = 1, margin: float | Tensor = 0.0, layout: str = "interleaved") -> None:
        super().__init__(layout)
        check_choice("p", p, (1, 2))
        self.p, self.margin, self.metric = int(p), margin, "modulus" if p == 1 else "l2"

    def relation_width(self, dim: int) -> int:
        if dim % 2:
            raise ValueError(f"dim counts reals, so it must be even for RotatE, got {dim}")
        return dim // 2

    def reset_relations(self, weight: Tensor) -> None:
        nn.init.uniform_(weight, -math.pi, math.pi)

    def tail_query(self, head: Vectors, relation: Vectors) -> Tensor:
        return self._product(head, self._rotation(relation, head), conjugate=False, layout=self._query_layout)

    def head_query(self, relation: Vectors, tail: Vectors) -> Tensor:
        return self._product(tail, self._rotation(relation, tail), conjugate=True, layout=self._query_layout)

    def _relation(self, relation: Vectors) -> Vectors:
        return relation  # as a real tensor, a complex one would be mistaken for phases

    def _rotation(self, relation: Vectors, entity: Vectors) -> Vectors:
        if not isinstance(relation, Tensor) or relation.is_complex():
            return relation
        if relation.shape[-1] != (numbers := self.parts(entity)[0].shape[-1]):
            raise ValueError(
                f"a real relation holds one phase for each of an entity's {numbers} complex numbers, "
                f"got {relation.shape[-1]}"
            )
        return relation.cos(), relation.sin()

    @property
    def _query_layout(self) -> str:
        return "interleaved" if self.p == 1 else self.layout

    def _for_metric(self, vectors: Vectors) -> Tensor:
        return self.as_real(vectors) if self._query_layout == self.layout else self._interleaved(vectors)

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        made = super()._prepare_with(make, entities)
        prepared = PreparedPairs(made.entities, made.metric) if self._query_layout != self.layout else made
        prepared.codes = made.codes
        return prepared

    def _operands(
        self, anchor: Vectors, relation: Vectors, entities: Table | Prepared, side: str
    ) -> tuple[Tensor, Tensor | ShardedEntities | Prepared]:
        if type(entities) is Prepared and self._query_layout != self.layout:
            raise ValueError(
                f"{self} cannot tell whether this prepared table is in halves; make it with the decoder's own `prepare`"
            )
        return super()._operands(anchor, relation, entities, side)

    def extra_repr(self) -> str:
        return f"p={self.p}, margin={self.margin}, layout={self.layout!r}"


def self_adversarial_loss(
    positive: Tensor, negatives: Tensor, *, temperature: float = 1.0, weights: Tensor | None = None
) -> Tensor:
    """The mean over the queries of ``-(log sigmoid(positive) + sum of p * log sigmoid(-negatives)) / 2``.

    ``p = softmax(temperature * negatives)`` favours the hardest negatives, and carries no gradient. A negative of
    -inf, as `score_candidates` gives for an empty slot, adds nothing.

    Args:
        positive: the true triples' scores [B], margin included.
        negatives: those of each one's sampled rivals [B, K].
        weights: [B], for a weighted mean.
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
    # With a finite logit, a row of empty slots gets even shares of terms that are all 0, and not NaN.
    logits = (temperature * negatives.detach()).masked_fill(negatives == -torch.inf, least).clamp(min=least)
    losses = -(logsigmoid(positive) + (logits.softmax(1) * logsigmoid(-negatives)).sum(1)) / 2
    if weights is None:
        return losses.mean()
    check_floats("weights", weights, ("B",))
    check_length("weights", weights.shape[0], positive.shape[0], "positive score")
    check_same_device("weights", weights, "positive", positive)
    return (weights * losses.masked_fill((weights == 0) & losses.isinf(), 0)).sum() / weights.sum(dtype=precision)
