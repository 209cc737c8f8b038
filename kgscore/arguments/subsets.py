"""`among=`: runs an op on some rows of the table, while its caller keeps using the table's ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..answers import Answers, fake_parts
from ..runtime.checks import as_ids, check_range, check_same_device, ids_in_range
from ..runtime.registration import custom_op


class Subset(NamedTuple):
    """The ids in `among`, checked."""

    ids: Tensor
    table_rows: int

    def table_ids(self, places: Tensor) -> Tensor:
        """The caller's ids for places in the subset; -1 stays -1."""
        return torch.nn.functional.pad(self.ids, (0, 1), value=-1)[places]


class ShiftedBias(NamedTuple):
    """A bias vector plus a decoder's margin, which is added only to the entries that are gathered."""

    vector: Tensor
    shift: float


def distinct_candidates(candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that occur, and each candidate's place among them. An empty slot stays -1."""
    if torch.compiler.is_compiling():  # a graph needs the count beforehand, so there the repeats stay
        places = torch.arange(candidates.numel(), device=candidates.device).view(candidates.shape)
        return candidates.flatten().clamp(min=0), places.masked_fill(candidates < 0, -1)
    ids, places = torch.nn.functional.pad(candidates.flatten(), (0, 1), value=-1).unique(return_inverse=True)
    return ids[1:], places[:-1].view(candidates.shape) - 1


def subset_ids(among: Tensor, entities: Tensor, limit: int, keep_order: bool) -> Tensor:
    """The rows to gather: as given, or else ascending and distinct."""
    among = as_ids("among", among, ("M",))
    check_same_device("among", among, "entities", entities)
    if not keep_order:
        # A compiled graph needs the count beforehand, so there a repeat is refused instead of dropped.
        among = _sorted_distinct(among) if torch.compiler.is_compiling() else among.unique()
    return ids_in_range("among", among, limit)


@custom_op("sorted_distinct", fake=torch.empty_like)
def _sorted_distinct(among: Tensor) -> Tensor:
    distinct = among.unique()
    if len(distinct) < len(among):
        raise ValueError("among repeats an id, which a compiled graph cannot drop; pass among.unique()")
    return distinct


def _places(among: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Where each id is in the sorted subset, and whether it is there."""
    places = torch.searchsorted(among, ids)
    return places, torch.nn.functional.pad(among, (0, 1), value=-1)[places] == ids


@custom_op("targets_among", fake=lambda targets, *_: torch.empty_like(targets))
def targets_among(targets: Tensor, among: Tensor, limit: int, ignore_index: int | None) -> Tensor:
    places, found = _places(among, targets)
    ignored = torch.zeros_like(found) if ignore_index is None else targets == ignore_index
    if len(missing := targets[~(found & (targets >= 0) | ignored)]):
        check_range("target", missing, limit)
        raise ValueError(f"target holds the id {int(missing[0])}, which is not in among")
    return places.masked_fill_(ignored, -1)


@custom_op("answers_among", fake=lambda name, starts, *_: fake_parts(starts, starts.shape[0]))
def answers_among(
    name: str, starts: Tensor, ends: Tensor, ids: Tensor, among: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Answers outside the subset are dropped."""
    answers = Answers(starts, ends, ids)
    answers.check(name, limit)
    kept = [ids.new_empty(0)]

    def keep(places: Tensor) -> Tensor:
        local, found = _places(among, ids[places])
        kept.append(local[found])
        return found

    # Rows that share their ids go on sharing them.
    return *answers.running_totals(keep), torch.cat(kept)
