"""The interactions whose score is a dot product of a multilinear query with the candidate."""

from typing import Any

import torch
from torch import Tensor

from ....options import Side
from ...unmodified import library_class
from ..guards import NotFused
from .formula import Formula, Vectors, as_list, dot


class DistMult(Formula):
    """sum(h r t)"""

    ignores_autocast = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor * relation


class CP(DistMult):
    """DistMult, with one table for heads and another for tails, which PyKEEN hands to each side."""

    ignores_autocast = False


class ComplEx(Formula):
    """Re sum(h r conj(t))"""

    dtypes, ignores_autocast = (torch.complex64, torch.complex128), True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor * (relation if self.tail else relation.conj())


class RESCAL(Formula):
    """h . (r t), with r a matrix"""

    has_matrices = True

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return torch.einsum("...h,...ht->...t" if self.tail else "...t,...ht->...h", anchor, relation)


class HolE(Formula):
    """The query is a circular convolution for tails, and a circular correlation for heads."""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(relation)
        return torch.fft.irfft(torch.fft.rfft(anchor) * (spectrum if self.tail else spectrum.conj()), anchor.shape[-1])


class QuatE(Formula):
    """-(h r) . t, with the product of quaternions"""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        # The 16 products of two quaternions' parts, each sent to its place by the interaction's multiplication table.
        table = self.interaction.table if self.tail else self.interaction.table.transpose(0, 2)
        return (anchor[..., None] * relation[..., None, :]).flatten(-2) @ -table.flatten(0, 1)


class SimplE(Formula):
    """The mean of two DistMult scores."""

    ignores_autocast = True

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        if library_class(interaction.base).__name__ != "DistMultInteraction":
            raise NotFused("SimplEInteraction has a base other than DistMultInteraction")

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return torch.cat(anchor, -1) * torch.cat(relation, -1) / 2

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return torch.cat(candidates, -1)


class AutoSF(Formula):
    """A signed sum of DistMult terms. The table joins the candidates' blocks that some term uses."""

    ignores_autocast = True

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        self.terms: dict[int, list[tuple[int, int, int]]] = {}
        for head, relation, tail, sign in interaction.coefficients:
            self.terms.setdefault(tail if self.tail else head, []).append((head if self.tail else tail, relation, sign))

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        a, r = as_list(anchor), as_list(relation)
        sums: list[Any] = [sum(sign * a[i] * r[j] for i, j, sign in terms) for terms in self.terms.values()]
        return torch.cat(sums, -1)

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        return torch.cat([as_list(candidates)[block] for block in self.terms], -1)


class DistMA(Formula):
    """h . r + r . t + h . t"""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return anchor + relation

    def offset(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return dot(anchor, relation)


class TransF(Formula):
    """2 h . t + r . t - h . r"""

    def query(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return 2 * anchor + (relation if self.tail else -relation)

    def offset(self, anchor: Tensor, relation: Tensor) -> Tensor:
        return dot(anchor, -relation if self.tail else relation)
