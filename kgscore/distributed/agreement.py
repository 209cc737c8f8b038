"""Makes sure that every process was given the same call, before any of them waits for the others' results."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..answers import Answers
from ..kernels.cuda.routes import ROUTES, variants_in_use
from ..runtime.backends import backend
from .peers import Peers

_MOST_ARGUMENTS = 14
# Processes on different hardware round their queries differently, by under this share of a row's largest element.
# Rounding to 16 bits may then move an element to its neighbour.
_ROUNDING = 1e-4


def _digest(value: Any) -> int:
    content = hashlib.sha256()
    if isinstance(value, Tensor):
        # A copy, because `contiguous` leaves a single element its stride, and the view as bytes refuses that.
        elements = value.detach().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
        content.update(elements.view(torch.uint8).numpy().data if value.numel() else b"")
        value = value.shape, value.dtype
    content.update(repr(value).encode())
    return int.from_bytes(content.digest()[:8], "little", signed=True)


def _scrambled(ids: Tensor) -> Tensor:
    """Ids spread over all 64 bits, so that two different sets of them do not have the same sum."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        ids = (ids + 1) * multiplier
        ids = ids ^ (ids >> 29)
    return ids


def content_of(answers: Answers) -> Tensor:
    """A number for each query that stands for its ids, however they are stored."""
    before, after = answers.running_totals(lambda places: _scrambled(answers.ids[places]))
    return after - before


class Agreement:
    """The digests of one process's arguments, by name."""

    def __init__(self, name: str) -> None:
        self.digests = {"op": _digest(name)}
        self.rounded: Tensor | None = None

    def same(self, **arguments: Any) -> None:
        self.digests.update({name: _digest(value) for name, value in arguments.items()})

    def same_to_rounding(self, queries: Tensor) -> None:
        """Afterwards `rounded` holds the first process's queries, so that all score the same ones."""
        self.same(queries=(queries.shape, queries.dtype, queries.requires_grad and torch.is_grad_enabled()))
        self.rounded = queries.detach()


@contextmanager
def agreeing(peers: Peers, name: str) -> Iterator[Agreement]:
    """Makes the checks inside raise on every process if they do on any, so that none is left waiting."""
    agreement = Agreement(name)
    try:
        yield agreement
    except Exception:
        _gather(peers, Agreement(name), failed=True)
        raise
    rows = _gather(peers, agreement, failed=False)
    if failed := [index for index, row in enumerate(rows) if row[0]]:
        raise RuntimeError(f"{name} refused its arguments on process {failed[0]}, whose error says why")
    for index, (_, _, _, *digests) in enumerate(rows):
        for argument, digest, first in zip(agreement.digests, digests, rows[0][3:], strict=False):
            if digest != first:
                raise _difference(name, argument, index)
    if any(row[2] != rows[0][2] for row in rows):
        _keep_common_routes(peers.device, [row[2] for row in rows])
    if agreement.rounded is not None and any(row[1] != rows[0][1] for row in rows):
        agreement.rounded = _first_queries(peers, name, agreement.rounded)


def _gather(peers: Peers, agreement: Agreement, failed: bool) -> list[list[int]]:
    routes = sum((name in variants) << bit for bit, (variants, name) in enumerate(_route_bits(peers.device)))
    digests = [*agreement.digests.values(), *[0] * (_MOST_ARGUMENTS - len(agreement.digests))]
    row = [failed, _digest(agreement.rounded), routes, *digests]
    return peers.gather(torch.tensor(row, dtype=torch.int64, device=peers.device)).tolist()


def _route_bits(device: torch.device) -> list[tuple[dict[str, str], str]]:
    """What each bit of a process's mask of routes stands for: a class of shapes, and a tensor-core route."""
    in_use = variants_in_use(-1 if device.index is None else device.index) if "cuda" in backend(device) else {}
    return [(variants, name) for variants in in_use.values() for name in ROUTES]


def _keep_common_routes(device: torch.device, masks: list[int]) -> None:
    """A route rounds differently from the plain path, so it is turned off unless every shard of the table takes it."""
    for bit, (variants, name) in enumerate(_route_bits(device)):
        if name in variants and not all(mask >> bit & 1 for mask in masks):
            del variants[name]
            reason = "another process that shares the table does not take it; run `kgscore tune` on every machine"
            warnings.warn(f"kgscore has turned off the route {name}, because {reason}", stacklevel=1)


def _first_queries(peers: Peers, name: str, queries: Tensor) -> Tensor:
    """The first process's queries, if every other's differ from them by no more than rounding."""
    first = peers.sum(queries if peers.rank == 0 else torch.zeros_like(queries))
    sizes = first.nan_to_num(0, 0, 0).abs()
    slack = _ROUNDING * sizes.amax(1, keepdim=True) + torch.finfo(queries.dtype).eps * sizes
    close = ((queries - first).abs() <= slack) | (queries == first) | (queries.isnan() & first.isnan())
    verdicts = peers.gather(close.all().long().view(1)).flatten().tolist()
    if not all(verdicts):
        raise _difference(name, "queries", verdicts.index(0))
    return first


def _difference(name: str, argument: str, process: int) -> ValueError:
    return ValueError(
        f"{name} needs the same arguments on every process, apart from the shard and its bias, but those of process "
        f"{process} differ from those of process 0 in the {argument}; give all the same batch and the same seed"
    )
