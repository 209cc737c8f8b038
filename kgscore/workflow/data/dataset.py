"""A knowledge graph, split for training, validation and testing."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...answers import sort_pairs

# `triples_about` hashes each (entity, relation) into a table of at most this many flags, which is a prime.
_MOST_SLOTS = 4_194_301
_TRIPLES_AT_ONCE = 1 << 18

MOST_WEIGHT = 1e38  # any number of these still has a finite sum

Numberings = tuple[dict[str, int], dict[str, int]]  # the id of each entity's name, and of each relation's
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Ancestry(NamedTuple):
    """The triples that the earlier models in a chain of `--from` runs have seen, where a dataset's splits lack them.

    Attributes:
        entities: The earlier entities that the dataset lacks. Their ids follow those of the dataset's entities.
        relations: The earlier relations that the dataset lacks, numbered likewise.
        train: [T, 3]. The *inherited* triples: an earlier model trained on them, and the training split lacks them.
        valid: [T, 3]. The triples that chose an earlier model's best epoch, and that the validation split lacks.
    """

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor


_NO_TRIPLES = torch.empty(0, 3, dtype=torch.int64, device="cpu")
NO_ANCESTRY = Ancestry([], [], _NO_TRIPLES, _NO_TRIPLES)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A graph's three splits. A triple is a head, a relation and a tail, as positions in the two lists of names.

    Attributes:
        train: [T, 3] int64. The training triples.
        valid: [T, 3] int64. The validation triples, which choose the best epoch. There may be none.
        test: [T, 3] int64. The test triples. There may be none.
        notes: What a user should know of how the files were read and split.
        first: The names in the first row that was read.
        ancestry: What earlier models have seen, if training starts from one.
        weights: [T]. The weight of each training triple's loss, or None for equal weights.
    """

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor
    notes: tuple[str, ...] = ()
    first: tuple[str, ...] = ()
    ancestry: Ancestry = NO_ANCESTRY
    weights: Tensor | None = None

    @property
    def splits(self) -> tuple[Tensor, Tensor, Tensor]:
        """The training, validation and test triples."""
        return self.train, self.valid, self.test

    @cached_property
    def known(self) -> AnswerIndex:
        """The true triples of all three splits and of the ancestry, for filtered ranks."""
        return AnswerIndex(torch.cat(self.true_triples))

    @property
    def true_triples(self) -> list[Tensor]:
        """The three splits, and then the ancestry's two without the triples whose names the dataset lacks."""
        earlier = (part.to(self.train.device) for part in (self.ancestry.train, self.ancestry.valid))
        return [*self.splits, *(part[self.has_names(part)] for part in earlier)]

    def has_names(self, triples: Tensor) -> Tensor:
        """Marks the triples [T, 3] whose ids are all positions in `entities` and `relations`, as [T] bool."""
        return (triples < triples.new_tensor([len(self.entities), len(self.relations), len(self.entities)])).all(1)

    def triples_about(self, entities: Tensor, relations: Tensor, further: Iterable[Tensor] = ()) -> Tensor:
        """Selects the true triples [T, 3] that can answer some queries, and perhaps a few others.

        The queries pair each of the `entities` [B, K], as the head or the tail, with its row's id in `relations` [B].
        An index of the result filters them as `known` does, and spares sorting all of a large graph. The `further`
        triples count as true too.
        """
        slots = min(len(self.entities) * len(self.relations), _MOST_SLOTS)

        def slot(entities: Tensor, relations: Tensor) -> Tensor:
            return (entities.long() * len(self.relations)).add_(relations).remainder_(slots)

        wanted = entities.new_zeros(slots, dtype=torch.bool)
        wanted[slot(entities, relations[:, None])] = True
        parts = (piece for part in (*self.true_triples, *further) for piece in part.split(_TRIPLES_AT_ONCE))
        return torch.cat([part[wanted[slot(part[:, ::2], part[:, 1:2])].any(1)] for part in parts])

    def without_inherited(self, triples: Tensor) -> Tensor:
        """Drops from triples [T, 3] those that only an earlier model trained on, which would flatter a metric."""
        return triples[~is_among(triples, self.ancestry.train)]

    def same_as(self, other: "Dataset") -> bool:
        """Whether `other` has the same names and splits, in the same order."""
        same_names = (self.entities, self.relations) == (other.entities, other.relations)
        return same_names and all(map(torch.equal, self.splits, other.splits))

    def is_read_from(self, files: dict[str, Tensor]) -> bool:
        """Whether the ids of `read_splits` are exactly these triples, however any missing split was drawn."""
        for split, stored in (("valid", self.valid), ("test", self.test)):
            if split in files and len(stored) and not torch.equal(distinct(stored), distinct(files[split])):
                return False
        whole = distinct(torch.cat(self.splits))
        # Version 0.1.0 did not read facts files.
        choices = [list(files.values())] + [[files[split] for split in files if split != "facts"]] * ("facts" in files)
        return any(torch.equal(whole, distinct(torch.cat(parts))) for parts in choices)

    @cached_property
    def trained(self) -> tuple[Tensor, Tensor]:
        """For each entity, and for each relation, whether a training triple has it, or an inherited one."""
        entities = torch.zeros(len(self.entities) + len(self.ancestry.entities), dtype=torch.bool)
        relations = torch.zeros(len(self.relations) + len(self.ancestry.relations), dtype=torch.bool)
        for triples in (self.train, self.ancestry.train):
            entities[triples[:, ::2]] = relations[triples[:, 1]] = True
        return entities[: len(self.entities)], relations[: len(self.relations)]

    def count_unseen(self, triples: Tensor) -> int:
        """Counts the triples [T, 3] that have an entity which was never trained."""
        return int((~self.trained[0][triples[:, ::2]]).any(1).sum())

    def numberings(self) -> Numberings:
        """New dictionaries from each entity's name, and each relation's, to its id. They cover the ancestry too."""
        entities, relations = [*self.entities, *self.ancestry.entities], [*self.relations, *self.ancestry.relations]
        return {name: i for i, name in enumerate(entities)}, {name: i for i, name in enumerate(relations)}


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, as a list."""
    if isinstance(paths, (str, os.PathLike)):
        return [Path(paths)]
    if not (several := list(map(Path, paths))):
        raise ValueError("expected at least one path, got none")
    return several


def listed(paths: Paths) -> str:
    """One path or several, for a message."""
    return ", ".join(map(str, as_paths(paths)))


def distinct(triples: Tensor) -> Tensor:
    """Returns the triples [T, 3] sorted, and without repeats."""
    keys, tails = sort_pairs(triples[:, 0] << 31 | triples[:, 1], triples[:, 2])
    return torch.stack([keys >> 31, keys & (2**31 - 1), tails], 1)


def is_among(triples: Tensor, others: Tensor) -> Tensor:
    """Marks the triples [T, 3] that `others` has too, as [T] bool."""
    if not (len(triples) and len(others)):
        return triples.new_zeros(len(triples), dtype=torch.bool)
    if len(others) > 2 * len(triples):  # most of a large graph then need not be sorted
        others = others[torch.isin(others[:, 0], triples[:, 0])]
    return torch.isin(*_keys(triples, others).tensor_split([len(triples)]))


def count_of(wanted: Tensor, keys: Tensor, counts: Tensor) -> Tensor:
    """Looks numbers up in the result of `unique(return_counts=True)`. A number that it lacks has the count 0."""
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return counts[places] * (keys[places] == wanted)


def mean_weights(triples: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For each of the triples [T, 3], the mean of the `weights` of those `rows` [W, 3] that equal it."""
    wanted, groups = _keys(triples, rows).unique(return_inverse=True)[1].tensor_split([len(triples)])
    means = weights.new_zeros(len(triples) + len(rows)).scatter_reduce_(0, groups, weights, "mean", include_self=False)
    return means[wanted]


def check_weights(weights: Tensor, count: int, name: str) -> None:
    """Refuses weights that `count` training triples cannot be trained with."""
    if weights.shape != (count,) or not ((weights >= 0) & (weights <= MOST_WEIGHT)).all():
        raise ValueError(f"{name} must hold a number from 0 to {MOST_WEIGHT:g} for each of {count:,} training triples")
    if not weights.any():
        raise ValueError("every training triple has a weight of 0, so there is nothing to learn")


def _keys(*parts: Tensor) -> Tensor:
    """One integer for each of the parts' triples, which only equal triples share."""
    heads, relations, tails = torch.cat(parts).long().unbind(1)
    # Three ids do not fit one int64, so each distinct (head, relation) is given a number first.
    return (heads << 31 | relations).unique(return_inverse=True)[1] << 31 | tails
