"""Makes sure that every process was given the same call, before any of them waits for the others' results."""

import hashlib
import json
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


def content_of(answers: Answers) -> Tensor:
    """A number for each query that stands for its ids, however they are stored."""

    def scrambled(places: Tensor) -> Tensor:
        """The ids are spread over all 64 bits, so that two different sets of them do not have the same sum."""
        ids = answers.ids[places]
        for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
            ids = (ids + 1) * multiplier
            ids = ids ^ (ids >> 29)
        return ids

    before, after = answers.running_totals(scrambled)
    return after - before


class Agreement:
    """The digests of one process's arguments, by name."""

    def __init__(self, name: str) -> None:
        self.digests = {"op": _digest(name)}
        # Queries may differ by rounding. These are then replaced by the first process's, so all score the same ones.
        self.queries: Tensor | None = None

    def same(self, **arguments: Any) -> None:
        self.digests.update({name: _digest(value) for name, value in arguments.items()})


@contextmanager
def agreeing(peers: Peers, name: str) -> Iterator[Agreement]:
    """Makes the checks inside raise on every process if they do on any, so that none is left waiting."""
    try:
        yield (agreement := Agreement(name))
    except Exception:
        exchange(peers, None)
        raise
    device = peers.device
    in_use = variants_in_use(-1 if device.index is None else device.index) if "cuda" in backend(device) else {}
    taken = [[shape_class, route] for shape_class in in_use for route in ROUTES if route in in_use[shape_class]]
    if None in (reports := exchange(peers, [agreement.digests, _digest(agreement.queries), taken])):
        raise RuntimeError(f"{name} refused its arguments on process {reports.index(None)}, whose error says why")
    arguments, queries, routes = zip(*reports, strict=True)
    for process, digests in enumerate(arguments):
        if different := [argument for argument, first in arguments[0].items() if digests.get(argument) != first]:
            raise _difference(name, different[0], process)
    # A route rounds differently from the plain path, so it is turned off unless every shard of the table takes it.
    for shape_class, route in taken:
        if not all([shape_class, route] in theirs for theirs in routes):
            del in_use[shape_class][route]
            reason = "another process that shares the table does not take it; run `kgscore tune` on every machine"
            warnings.warn(f"kgscore has turned off the route {route}, because {reason}", stacklevel=1)
    if agreement.queries is not None and len(set(queries)) > 1:
        agreement.queries = _first_queries(peers, name, agreement.queries)


def exchange(peers: Peers, report: Any) -> list[Any]:
    """Every process's report, which JSON must be able to hold. If all are the same, only their digests are sent."""
    text = json.dumps(report).encode()
    sizes, digests = peers.gather(torch.tensor([len(text), _digest(text)], device=peers.device)).T.tolist()
    if len(set(digests)) == 1:
        return [report] * peers.size
    texts = peers.gather(torch.tensor(list(text.ljust(max(sizes))), dtype=torch.uint8, device=peers.device))
    return [json.loads(bytes(text)) for text in texts.tolist()]


def _first_queries(peers: Peers, name: str, queries: Tensor) -> Tensor:
    """The first process's queries, if every other's differ from them by no more than rounding."""
    first = peers.sum(queries if peers.rank == 0 else torch.zeros_like(queries))
    sizes = first.nan_to_num(0, 0, 0).abs()
    slack = _ROUNDING * sizes.amax(1, keepdim=True) + torch.finfo(queries.dtype).eps * sizes
    close = ((queries - first).abs() <= slack) | (queries == first) | (queries.isnan() & first.isnan())
    if not all(verdicts := exchange(peers, bool(close.all()))):
        raise _difference(name, "queries", verdicts.index(False))
    return first


def _difference(name: str, argument: str, process: int) -> ValueError:
    return ValueError(
        f"{name} needs the same arguments on every process, apart from the shard and its bias, but those of process "
        f"{process} differ from those of process 0 in the {argument}; give all the same batch and the same seed"
    )
