"""DistMult, ComplEx and TransE."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..options import Layout, Side
from ..prepared import Prepared
from ..runtime.checks import check_choice
from .decoder import Decoder
from .lookups import Vectors, check_pair, real_view


def _check_widths(entity: Tensor, relation: Tensor) -> None:
    if entity.shape[-1:] != relation.shape[-1:]:
        raise ValueError(
            f"entity and relation vectors must have one width, got shapes {list(entity.shape)}, {list(relation.shape)}"
        )


class DistMult(Decoder):
    """Scores a triple as `sum(head * relation * tail)`. It has no parameters.

    Examples:
        >>> head, relation, tail = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> kgscore.DistMult().score_triples(head, relation, tail)
        tensor(63.)
    """

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """Returns `head * relation`."""
        _check_widths(head, relation)
        return head * relation

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        """Returns `tail * relation`."""
        return self.tail_query(tail, relation)

    def _query_fields(self, side: Side) -> dict[str, Any]:
        return {"message": "mul"}


class TransE(Decoder):
    """Scores a triple as `margin - ||head + relation - tail||_p`, with `p` 1 or 2, and `margin` as in `Decoder`.

    Examples:
        >>> head, relation, tail = torch.tensor([[1.0, 2.0], [1.0, -1.0], [0.0, 3.0]])
        >>> kgscore.TransE(p=1, margin=9.0).score_triples(head, relation, tail)
        tensor(5.)
    """

    def __init__(self, p: Literal[1, 2] = 1, margin: float | Tensor = 0.0) -> None:
        super().__init__()
        check_choice("p", p, (1, 2))
        self.p, self.margin, self.metric = int(p), margin, "l1" if p == 1 else "l2"

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """Returns `head + relation`."""
        _check_widths(head, relation)
        return head + relation

    def head_query(self, relation: Tensor, tail: Tensor) -> Tensor:
        """Returns `tail - relation`."""
        _check_widths(tail, relation)
        return tail - relation

    def _query_fields(self, side: Side) -> dict[str, Any]:
        return {"message": "add", "inverts": side == "head"}

    def extra_repr(self) -> str:
        return f"p={self.p}, margin={self.margin}"


class ComplexDecoder(Decoder):
    """What the decoders on complex vectors share: their layouts and their product."""

    def __init__(self, layout: Layout = "interleaved") -> None:
        super().__init__()
        check_choice("layout", layout, get_args(Layout))
        self.layout = layout

    def parts(self, vectors: Vectors) -> tuple[Tensor, Tensor]:
        """Splits vectors in any form into views of their real parts and their imaginary parts, each [..., d / 2]."""
        if isinstance(vectors, (tuple, list)):
            check_pair("(real, imaginary)", vectors)
            return vectors[0], vectors[1]
        if (vectors := super().as_real(vectors)).is_complex():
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
        """Returns one real tensor in this decoder's layout: a view if the layout allows, and else a copy."""
        return self._in_layout(vectors, self.layout)

    def _in_layout(self, vectors: Vectors, layout: Layout) -> Tensor:
        if isinstance(vectors, Tensor) and layout == ("interleaved" if vectors.is_complex() else self.layout):
            return real_view(vectors)
        return _join(*self.parts(vectors), layout)

    def tail_query(self, head: Vectors, relation: Vectors) -> Tensor:
        """Returns `head * relation`, as reals."""
        return self._product(head, relation, conjugate=False)

    def head_query(self, relation: Vectors, tail: Vectors) -> Tensor:
        """Returns `tail * conj(relation)`, as reals."""
        return self._product(tail, relation, conjugate=True)

    def _product(self, entity: Vectors, relation: Vectors, conjugate: bool) -> Tensor:
        (a, b), (c, d) = self.parts(entity), self.parts(relation)
        _check_widths(a, c)
        d = -d if conjugate else d
        return _join(a * c - b * d, a * d + b * c, self._query_layout)

    def _query_fields(self, side: Side) -> dict[str, Any]:
        layouts = {"entity_layout": self.layout, "relation_layout": self.layout, "query_layout": self._query_layout}
        return {"message": "complex", "inverts": side == "head", **layouts}

    @property
    def _query_layout(self) -> Layout:
        return self.layout

    def extra_repr(self) -> str:
        return f"layout={self.layout!r}"


class ComplEx(ComplexDecoder):
    """Scores a triple as `Re(sum(head * relation * conj(tail)))`. It has no parameters.

    Besides real tensors, it takes complex tensors, without copying the table, and `(real, imaginary)` pairs, which
    cost one copy. Under `"halves"`, a prepared complex table makes a second copy of its rows if you pass it straight
    to an op, or read its `entities`.

    Args:
        layout: how a real tensor holds complex numbers. `"interleaved"` is (re, im, re, im, ...), and `"halves"` is all
            the real parts and then all the imaginary parts.

    Examples:
        >>> entities, relations = torch.randn(100, 16, requires_grad=True), torch.randn(5, 16)
        >>> heads, kinds, tails = torch.tensor([[0, 1, 7], [3, 4, 2]]).T
        >>> decoder = kgscore.ComplEx()
        >>> decoder.cross_entropy(entities[heads], relations[kinds], entities, tails).backward()
        >>> scores, ids = decoder.topk(entities[tails], relations[kinds], entities, 3, side="head")
        >>> ids.shape
        torch.Size([2, 3])
    """

    def _in_one_layout(self, queries: Tensor, entities: Vectors | Prepared) -> tuple[Tensor, Tensor | Prepared]:
        # A complex table is interleaved in memory. Rearranging the queries saves a copy of the table.
        if isinstance(entities, Tensor):
            return self._in_layout(queries, "interleaved") if entities.is_complex() else queries, real_view(entities)
        if isinstance(entities, PreparedComplex):
            return self._in_layout(queries, "interleaved"), entities.interleaved
        return super()._in_one_layout(queries, entities)

    def _prepare_with(self, make: Callable[..., Prepared], entities: Vectors) -> Prepared:
        if self.layout == "halves" and isinstance(entities, Tensor) and entities.is_complex():
            return PreparedComplex(make(real_view(entities), metric=self.metric))
        return super()._prepare_with(make, entities)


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
        """Returns the table on this device."""
        moved = self.interleaved.to(device)
        return self if moved is self.interleaved else PreparedComplex(moved)


torch.serialization.add_safe_globals([PreparedComplex])


def _join(real: Tensor, imaginary: Tensor, layout: Layout) -> Tensor:
    return torch.stack([real, imaginary], -1 if layout == "interleaved" else -2).flatten(-2)
