"""DistMult, ComplEx and TransE. None has parameters."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..distributed import ShardedEntities
from ..prepared import Prepared
from ..runtime.checks import check_choice
from .decoder import Decoder, Table, Vectors


def _check_widths(entity: Tensor, relation: Tensor) -> None:
    if entity.shape[-1:] != relation.shape[-1:]:
        raise ValueError(
            f"entity and relation vectors must have one width, got shapes {list(entity.shape)}, {list(relation.shape)}"
        )


class DistMult(Decoder):
    """Scores a triple as ``sum(head * relation * tail)``."""

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        _check_widths(head, relation)
        return head * relation

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        return self.tail_query(tail, relation)


class TransE(Decoder):
    """Scores a triple as ``margin - ||head + relation - tail||_p``, for p = 1 or 2."""

    def __init__(self, p: int = 1, margin: float | Tensor = 0.0) -> None:
        super().__init__()
        check_choice("p", p, (1, 2))
        self.p, self.margin, self.metric = int(p), margin, f"l{int(p)}"

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        _check_widths(head, relation)
        return head + relation

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        _check_widths(tail, relation)
        return tail - relation

    def extra_repr(self) -> str:
        return f"p={self.p}, margin={self.margin}"


class ComplexDecoder(Decoder):
    """What the decoders on complex vectors share: their layouts and their product."""

    def __init__(self, layout: str = "interleaved") -> None:
        super().__init__()
        check_choice("layout", layout, ("interleaved", "halves"))
        self.layout = layout

    def parts(self, vectors: Vectors) -> tuple[Tensor, Tensor]:
        """The real and imaginary parts, as views."""
        if isinstance(vectors, (tuple, list)):
            if len(vectors) != 2 or vectors[0].shape != vectors[1].shape:
                raise ValueError(f"(real, imaginary) must have one shape, got {[list(part.shape) for part in vectors]}")
            return vectors[0], vectors[1]
        vectors = super().as_real(vectors)
        if vectors.is_complex():
            return vectors.real, vectors.imag
        if vectors.shape[-1] % 2:
            raise ValueError(
                f"{type(self).__name__} needs an even width, two reals for each number, got {vectors.shape[-1]}"
            )
        half = vectors.shape[-1] // 2
        axis, shape = (-1, (half, 2)) if self.layout == "interleaved" else (-2, (2, half))
        real, imaginary = vectors.unflatten(-1, shape).unbind(axis)
        return real, imaginary

    def as_real(self, vectors: Vectors) -> Tensor:
        if isinstance(vectors, Tensor) and not vectors.is_complex():
            return vectors
        if isinstance(vectors, Tensor) and self.layout == "interleaved":
            return _real_view(vectors)
        return _join(*self.parts(vectors), self.layout)

    def _interleaved(self, vectors: Vectors) -> Tensor:
        if isinstance(vectors, Tensor) and vectors.is_complex():
            return _real_view(vectors)
        return _join(*self.parts(vectors), "interleaved")

    def _product(self, entity: Vectors, relation: Vectors, conjugate: bool, layout: str) -> Tensor:
        if (
            isinstance(entity, Tensor)
            and isinstance(relation, Tensor)
            and entity.is_complex()
            and relation.is_complex()
        ):
            _check_widths(entity, relation)
            product = entity * (relation.conj() if conjugate else relation)
            return _real_view(product) if layout == "interleaved" else self.as_real(product)
        (a, b), (c, d) = self.parts(entity), self.parts(relation)
        _check_widths(a, c)
        d = -d if conjugate else d
        return _join(a * c - b * d, a * d + b * c, layout)

    def extra_repr(self) -> str:
        return f"layout={self.layout!r}"


class ComplEx(ComplexDecoder):
    """Scores a triple as ``Re(sum(head * relation * conj(tail)))``.

    A real tensor holds (re, im, re, im, ...) under ``layout="interleaved"``, and all real parts and then all imaginary
    ones under ``"halves"``. Complex tensors and ``(real, imaginary)`` pairs are taken too.
    """

    def tail_query(self, head: Vectors, relation: Vectors) -> Tensor:
        return self._product(head, relation, conjugate=False, layout=self.layout)

    def head_query(self, relation: Vectors, tail: Vectors) -> Tensor:
        return self._product(tail, relation, conjugate=True, layout=self.layout)

    def _is_read_interleaved(self, entities: Table | Prepared) -> TypeGuard[Tensor]:
        """A complex table is interleaved in memory. The queries then change their layout, so that it need not."""
        return self.layout == "halves" and isinstance(entities, Tensor) and entities.is_complex()

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        if self._is_read_interleaved(entities):
            return PreparedComplex(make(_real_view(entities), metric=self.metric))
        return super()._prepare_with(make, entities)

    def _operands(
        self, anchor: Vectors, relation: Vectors, entities: Table | Prepared, side: str
    ) -> tuple[Tensor, Tensor | ShardedEntities | Prepared]:
        if isinstance(entities, PreparedComplex):
            return self._interleaved(self.query(anchor, relation, side)), entities.interleaved
        if self._is_read_interleaved(entities):
            return self._interleaved(self.query(anchor, relation, side)), _real_view(entities)
        return super()._operands(anchor, relation, entities, side)


class PreparedComplex(Prepared):
    """What ``ComplEx("halves")`` prepares from a complex table.

    The order of a row's reals decides how its score is rounded, and so how near ties fall. The decoder reads a complex
    table interleaved, so it must read the prepared one that way too.
    """

    def __init__(self, interleaved: Prepared) -> None:
        self.interleaved, self.metric, self.codes = interleaved, interleaved.metric, {}

    @cached_property
    def entities(self) -> Tensor:  # type: ignore[override]
        """A copy in halves, made only if the table goes straight to an op, whose queries are in that layout."""
        return _join(*ComplEx("interleaved").parts(self.interleaved.entities), "halves")

    def __len__(self) -> int:
        return len(self.interleaved)

    def __repr__(self) -> str:
        return repr(self.interleaved)

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedComplex, (self.interleaved,)

    def to(self, device: torch.device | str) -> Prepared:
        moved = self.interleaved.to(device)
        return self if moved is self.interleaved else PreparedComplex(moved)


torch.serialization.add_safe_globals([PreparedComplex])


def _real_view(vectors: Tensor) -> Tensor:
    return torch.view_as_real(vectors.resolve_conj()).flatten(-2)


def _join(real: Tensor, imaginary: Tensor, layout: str) -> Tensor:
    return torch.stack([real, imaginary], -1 if layout == "interleaved" else -2).flatten(-2)
