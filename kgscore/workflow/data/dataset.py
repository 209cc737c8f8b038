"""A knowledge graph, split for training, validation and testing."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...answers import sort_pairs
from .folders import read_splits, renumber
from .triples import Triples

# By default a tenth each is held out for validation and testing, up to this many triples.
_MOST_HELD_OUT = 20_000
# `triples_about` hashes each (entity, relation) into a table of at most this many flags, which is a prime.
_MOST_SLOTS = 4_194_301
_TRIPLES_AT_ONCE = 1 << 18

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Ancestry(NamedTuple):
    """What the earlier models of a chain of `--from` runs have seen, beyond what a dataset's splits tell.

    Attributes:
        entities: the names that the dataset lacks. Their ids follow those of its entities.
        relations: likewise, for relations.
        train: the *inherited* triples [T, 3], which an earlier model trained on, and the training split lacks.
        valid: the triples [T, 3] that chose an earlier model's best epoch, and the validation split lacks.
    """

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor


_NO_TRIPLES = torch.empty(0, 3, dtype=torch.int64, device="cpu")
_NO_ANCESTRY = Ancestry([], [], _NO_TRIPLES, _NO_TRIPLES)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Each split is [T, 3]: head, relation and tail, as positions in the lists of names."""

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor
    notes: tuple[str, ...] = ()  # what a user should know of how the splits came about
    first: tuple[str, ...] = ()  # the head, relation and tail of the first row that was read
    ancestry: Ancestry = _NO_ANCESTRY

    @property
    def splits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.train, self.valid, self.test

    @cached_property
    def known(self) -> AnswerIndex:
        """The true triples of all three splits and of the ancestry, for filtered ranks."""
        return AnswerIndex(torch.cat(self.true_triples))

    @property
    def true_triples(self) -> list[Tensor]:
        """The splits, and those triples of the ancestry whose names the dataset has."""
        earlier = self.ancestry.train, self.ancestry.valid
        return [*self.splits, *(part[self.has_names(part)] for part in earlier if len(part))]

    def has_names(self, triples: Tensor) -> Tensor:
        """For each triple [T, 3], whether its ids are all positions in `entities` and `relations`."""
        return (triples < triples.new_tensor([len(self.entities), len(self.relations), len(self.entities)])).all(1)

    def triples_about(self, entities: Tensor, relations: Tensor, further: Iterable[Tensor] = ()) -> Tensor:
        """The true triples that can answer some queries, and a few others.

        An index of them filters those queries as `known` does, and spares sorting all of a large graph.

        Args:
            entities: ids [B, K], each of which may be the head or the tail of a query.
            relations: each row's relation [B].
            further: more triples [T, 3] that count as true.
        """
        slots = min(len(self.entities) * len(self.relations), _MOST_SLOTS)

        def slot(entities: Tensor, relations: Tensor) -> Tensor:
            return (entities.long() * len(self.relations)).add_(relations).remainder_(slots)

        wanted = entities.new_zeros(slots, dtype=torch.bool)
        wanted[slot(entities, relations[:, None])] = True
        parts = (piece for part in (*self.true_triples, *further) for piece in part.split(_TRIPLES_AT_ONCE))
        return torch.cat([part[wanted[slot(part[:, ::2], part[:, 1:2])].any(1)] for part in parts])

    def without_inherited(self, triples: Tensor) -> Tensor:
        """The triples [T, 3], less the inherited ones, which would flatter a metric."""
        return triples[~is_among(triples, self.ancestry.train)]

    def same_as(self, other: "Dataset") -> bool:
        same_names = (self.entities, self.relations) == (other.entities, other.relations)
        return same_names and all(map(torch.equal, self.splits, other.splits))

    def is_read_from(self, files: dict[str, Tensor]) -> bool:
        """Whether these results of `read_splits` hold just these triples, however any missing split was drawn."""
        for split, own in (("valid", self.valid), ("test", self.test)):
            if split in files and len(own) and not torch.equal(distinct(own), distinct(files[split])):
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
        """How many of the triples have an entity that no training triple has."""
        return int((~self.trained[0][triples[:, ::2]]).any(1).sum())

    def numberings(self) -> tuple[dict[str, int], dict[str, int]]:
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
    """Each triple once, sorted."""
    keys, tails = sort_pairs(triples[:, 0] << 31 | triples[:, 1], triples[:, 2])
    return torch.stack([keys >> 31, keys & (2**31 - 1), tails], 1)


def is_among(triples: Tensor, others: Tensor) -> Tensor:
    """For each triple, whether `others` has it."""
    if not (len(triples) and len(others)):
        return triples.new_zeros(len(triples), dtype=torch.bool)
    if len(others) > 2 * len(triples):  # most of a large graph then need not be sorted
        others = others[torch.isin(others[:, 0], triples[:, 0])]
    heads, relations, tails = torch.cat([triples, others]).unbind(1)
    # Three ids do not fit one int64, so each distinct (head, relation) is given a number first.
    keys = (heads << 31 | relations).unique(return_inverse=True)[1] << 31 | tails
    return torch.isin(keys[: len(triples)], keys[len(triples) :])


def load_dataset(
    path: Paths, *, seed: int = 0, holdout: float | str = "auto", trained: Dataset | None = None, **reading: Any
) -> Dataset:
    """Reads files or a folder of triples. Validation and test triples that they lack are drawn by `seed`.

    Args:
        holdout: the share of each split that is drawn. With 0 every triple is trained on, a folder's test file too.
        trained: the data of a model that training will start from. What it and its ancestors trained on is
            never drawn, and what they validated on is never drawn for test.
        reading: `columns`, `header` and `skip_incomplete`, as `load_triples` takes them.
    """
    if not (holdout == "auto" or (isinstance(holdout, Real) and 0 <= holdout < 0.5)):
        raise ValueError(f"holdout must be at least 0 and below 0.5, got {holdout!r}")
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    notes: list[str] = []
    splits = read_splits(as_paths(path), entities, relations, notes, **reading)
    head, relation, tail = splits["train"][0].tolist()
    if "facts" in splits:
        facts = splits.pop("facts")
        facts = facts[~is_among(facts, splits["train"])]
        splits["train"] = torch.cat([splits["train"], facts])
        notes.append(f"the facts file adds {len(facts):,} training triples")
    if holdout == 0 and len(splits) > 1:
        splits = {"train": torch.cat(list(splits.values()))}
        notes.append("with a holdout of 0, the validation and test files are trained on too")
    missing = [split for split in ("valid", "test") if split not in splits]
    if not missing and holdout != "auto":
        raise ValueError(
            f"{listed(path)} has its own validation and test files, so the only holdout that it takes is 0"
        )
    ancestry = _ancestry_from(trained, entities, relations) if trained else _NO_ANCESTRY
    if missing:
        if any(map(Path.is_dir, as_paths(path))) and holdout != 0:
            notes.append(f"the folder has no {' or '.join(missing)} file, so its triples are taken from train")
        notes += _draw_splits(splits, missing, holdout, seed, ancestry)
    train, valid, test = splits["train"], splits["valid"], splits["test"]
    ancestry = ancestry._replace(
        train=ancestry.train[~is_among(ancestry.train, train)], valid=ancestry.valid[~is_among(ancestry.valid, valid)]
    )
    if count := int(is_among(torch.cat([valid, test]), ancestry.train).sum()):
        notes.append(f"{count:,} held-out triples are left out of the metrics, as an earlier model trained on them")
    names = list(entities), list(relations)
    first = names[0][head], names[1][relation], names[0][tail]
    return Dataset(*names, train, valid, test, tuple(notes), first, ancestry)


def _ancestry_from(parent: Dataset, entities: dict[str, int], relations: dict[str, int]) -> Ancestry:
    """Every triple that the parent or its ancestors trained or validated on, under a new dataset's numberings."""
    parts = parent.train, parent.ancestry.train, parent.valid, parent.ancestry.valid
    all_entities, all_relations = dict(entities), dict(relations)
    old_entities, old_relations = (list(map(str, numbering)) for numbering in parent.numberings())
    triples = renumber(Triples(torch.cat(parts), old_entities, old_relations), all_entities, all_relations)
    dropped = list(all_entities)[len(entities) :], list(all_relations)[len(relations) :]
    return Ancestry(*dropped, *triples.tensor_split([len(parts[0]) + len(parts[1])]))


def _draw_splits(
    splits: dict[str, Tensor], missing: list[str], holdout: float | str, seed: int, ancestry: Ancestry
) -> list[str]:
    """Moves triples from the training split into the missing ones. If too few could be drawn, a note says why."""
    triples = distinct(splits["train"])  # a repeat could land in both the training and a held-out split
    triples = triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(seed))]
    each = min(len(triples) // 10, _MOST_HELD_OUT) if isinstance(holdout, str) else int(holdout * len(triples))
    each = max(each, int(holdout != 0))
    is_trained, is_validated = is_among(triples, ancestry.train), is_among(triples, ancestry.valid)
    is_given = is_among(triples, torch.cat([splits.get(split, _NO_TRIPLES) for split in ("valid", "test")]))
    is_needed = _first_of_each_name(triples, is_trained)
    is_free = ~(is_trained | is_given | is_needed)
    is_drawn = torch.zeros_like(is_free)
    for split in reversed(missing):
        allowed, count = is_free & ~is_drawn, each
        if split == "test":  # if there are too few for both splits, it takes no more than its half
            allowed, count = allowed & ~is_validated, min(each, int(is_free.sum()) // len(missing))
        chosen = allowed & (allowed.cumsum(0) > allowed.sum() - count)
        splits[split], is_drawn = triples[chosen], is_drawn | chosen
    splits["train"] = triples[~is_drawn]
    if (drawn := int(is_drawn.sum())) == each * len(missing):
        return []
    obstacles = {
        "an earlier model trained on {:,}": is_trained,
        "an earlier model validated on {:,}, which rules them out for test": is_validated & is_free & ~is_drawn,
        "the held-out file has {:,}": is_given & ~is_trained,
        "{:,} must stay so that no name is left untrained": is_needed & ~is_given,
    }
    causes = ", and ".join(cause.format(int(rows.sum())) for cause, rows in obstacles.items() if rows.any())
    return [f"held out {drawn:,} of {each * len(missing):,} triples; of the other {len(triples) - drawn:,}, {causes}"]


def _first_of_each_name(triples: Tensor, stays: Tensor) -> Tensor:
    """A mask of each name's first triple. Names of the triples in the mask `stays` need none."""
    is_first = torch.zeros_like(stays)
    for names in (triples[:, ::2], triples[:, 1:2]):
        rows = torch.arange(len(triples)).masked_fill_(stays, -1).repeat_interleave(names.shape[1])
        firsts = rows.new_full((int(names.max()) + 1,), -1)
        firsts.scatter_reduce_(0, names.flatten(), rows, "amin", include_self=False)
        is_first[firsts[firsts >= 0]] = True
    return is_first
