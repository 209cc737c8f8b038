"""A knowledge graph, split for training, validation and testing."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...answers import sort_pairs
from .folders import read_splits, renumber
from .triples import Triples

# By default a tenth each is held out for validation and testing, up to this many triples.
_MOST_HELD_OUT = 20_000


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

    @property
    def splits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.train, self.valid, self.test

    @cached_property
    def known(self) -> AnswerIndex:
        """The true triples of all three splits, for filtered ranks."""
        return AnswerIndex(torch.cat(self.splits))

    def triples_of(self, entities: Tensor) -> Tensor:
        """Those with one of these entities. An index of them filters queries about these as `known` does, and spares
        sorting all of a large graph."""
        wanted = torch.zeros(len(self.entities), dtype=torch.bool).index_fill_(0, entities, True)
        return torch.cat([split[wanted[split[:, 0]] | wanted[split[:, 2]]] for split in self.splits])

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
        """For each entity, and for each relation, whether a training triple has it."""
        entities = self.train[:, ::2].flatten().bincount(minlength=len(self.entities)) > 0
        return entities, self.train[:, 1].bincount(minlength=len(self.relations)) > 0

    def count_unseen(self, triples: Tensor) -> int:
        """How many of the triples have an entity that no training triple has."""
        return int((~self.trained[0][triples[:, ::2]]).any(1).sum())

    def numberings(self) -> tuple[dict[str, int], dict[str, int]]:
        """New dictionaries from each entity's name, and each relation's, to its id."""
        return {name: i for i, name in enumerate(self.entities)}, {name: i for i, name in enumerate(self.relations)}


def distinct(triples: Tensor) -> Tensor:
    """Each triple once, sorted."""
    keys, tails = sort_pairs(triples[:, 0] << 31 | triples[:, 1], triples[:, 2])
    return torch.stack([keys >> 31, keys & (2**31 - 1), tails], 1)


def is_among(triples: Tensor, others: Tensor) -> Tensor:
    """For each triple, whether `others` has it."""
    heads, relations, tails = torch.cat([triples, others]).unbind(1)
    # Three ids do not fit one int64, so each distinct (head, relation) is given a number first.
    keys = (heads << 31 | relations).unique(return_inverse=True)[1] << 31 | tails
    return torch.isin(keys[: len(triples)], keys[len(triples) :])


def load_dataset(
    path: str | Path, *, seed: int = 0, holdout: float | str = "auto", trained: Dataset | None = None, **reading: Any
) -> Dataset:
    """Reads a folder of split files, or one file. Validation and test triples that it lacks are drawn by `seed`.

    Args:
        holdout: the share of each split that is drawn. With 0 every triple is trained on, a folder's test file too.
        trained: the data of a model that training will start from. Its training triples are never drawn.
        reading: `columns`, `header` and `skip_incomplete`, as `load_triples` takes them.
    """
    if not (holdout == "auto" or (isinstance(holdout, (int, float)) and 0 <= holdout < 0.5)):
        raise ValueError(f"holdout must be at least 0 and below 0.5, got {holdout!r}")
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    splits, notes = read_splits(Path(path), entities, relations, **reading), []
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
        raise ValueError(f"{path} has its own validation and test files, so the only holdout that it takes is 0")
    learnt = splits["train"][:0]
    if trained:
        learnt = renumber(Triples(trained.train, trained.entities, trained.relations), dict(entities), dict(relations))
    if missing:
        triples = distinct(splits["train"])  # a repeat could land in both the training and a held-out split
        each = min(len(triples) // 10, _MOST_HELD_OUT) if isinstance(holdout, str) else int(holdout * len(triples))
        wanted = len(missing) * max(each, holdout != 0)
        # Nor may a drawn triple be in the held-out file that the folder does have.
        barred = torch.cat([learnt, *(own for split, own in splits.items() if split != "train")])
        splits["train"], drawn = _hold_out(triples, wanted, seed, barred)
        splits |= dict(zip(missing, drawn.tensor_split(len(missing)), strict=True))
        if Path(path).is_dir() and wanted:
            notes.append(f"the folder has no {' or '.join(missing)} file, so its triples are taken from train")
        if len(drawn) < wanted:
            notes.append(f"held out {len(drawn):,} of {wanted:,} triples, as any more would leave a name untrained")
    if trained and (count := int(is_among(torch.cat([splits["valid"], splits["test"]]), learnt).sum())):
        notes.append(f"the first model trained on {count:,} of the held-out triples, which flatters the metrics")
    names = list(entities), list(relations)
    first = names[0][head], names[1][relation], names[0][tail]
    return Dataset(*names, splits["train"], splits["valid"], splits["test"], tuple(notes), first)


def _hold_out(triples: Tensor, count: int, seed: int, barred: Tensor) -> tuple[Tensor, Tensor]:
    """The rest, and up to `count` drawn triples. After shuffling, the first triple of each name always stays."""
    triples = triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(seed))]
    is_free = ~is_among(triples, barred) if len(barred) else torch.ones(len(triples), dtype=torch.bool)
    for names in (triples[:, ::2], triples[:, 1:2]):
        rows = torch.arange(len(triples)).repeat_interleave(names.shape[1])
        firsts = rows.new_zeros(int(names.max()) + 1).scatter_reduce_(
            0, names.flatten(), rows, "amin", include_self=False
        )
        is_free[firsts] = False
    is_drawn = is_free & (is_free.cumsum(0) > is_free.sum() - count)
    return triples[~is_drawn], triples[is_drawn]
