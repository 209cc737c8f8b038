"""A knowledge graph, split for training, validation and testing."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..answer_index import AnswerIndex
from ..answers import sort_pairs
from .layout import Columns
from .triples import Triples, load_triples

_SPLIT_NAMES = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev", "test": "test(ing)?"}
# Of a single file, a tenth each is held out for validation and testing, up to this many triples.
_MOST_HELD_OUT = 20_000


@dataclass(frozen=True, eq=False)
class Dataset:
    """Each split is [T, 3]: head, relation and tail, as positions in the lists of names."""

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor

    @property
    def splits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.train, self.valid, self.test

    @cached_property
    def known(self) -> AnswerIndex:
        """The true triples of all three splits, for filtered ranks."""
        return AnswerIndex(torch.cat(self.splits))

    def known_of(self, entities: Tensor) -> AnswerIndex:
        """As `known` for queries about these entities. It sorts only their triples, not all of a large graph's."""
        wanted = torch.zeros(len(self.entities), dtype=torch.bool).index_fill_(0, entities, True)
        return AnswerIndex(torch.cat([split[wanted[split[:, 0]] | wanted[split[:, 2]]] for split in self.splits]))

    def same_as(self, other: "Dataset") -> bool:
        same_names = (self.entities, self.relations) == (other.entities, other.relations)
        return same_names and all(map(torch.equal, self.splits, other.splits))

    def count_unseen(self, triples: Tensor) -> int:
        """How many of the triples have an entity that no training triple has."""
        seen = torch.zeros(len(self.entities), dtype=torch.bool).index_fill_(0, self.train[:, ::2].flatten(), True)
        return int((~seen[triples[:, ::2]]).any(1).sum())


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


def renumber(triples: Triples, entities: dict[str, int], relations: dict[str, int]) -> Tensor:
    """The triples under other numberings, which new names are added to."""
    entity_ids = torch.tensor([entities.setdefault(name, len(entities)) for name in triples.entities])
    relation_ids = torch.tensor([relations.setdefault(name, len(relations)) for name in triples.relations])
    heads, kinds, tails = triples.ids.unbind(1)
    return torch.stack([entity_ids[heads], relation_ids[kinds], entity_ids[tails]], 1)


def split_files(folder: Path) -> list[Path]:
    """The folder's train, valid and test files."""
    paths = []
    for split, pattern in _SPLIT_NAMES.items():
        wanted = re.compile(rf"({pattern})(\.(txt|tsv|csv|tab))?(\.gz)?", re.IGNORECASE)
        found = sorted(path for path in folder.iterdir() if wanted.fullmatch(path.name))
        if not found:
            raise ValueError(
                f"{folder} has no {split}.txt, .tsv or .csv; to have one file split for you, name that file"
            )
        if len(found) > 1:
            raise ValueError(f"{folder} has more than one {split} file: {', '.join(path.name for path in found)}")
        paths += found
    return paths


def load_dataset(path: str | Path, *, seed: int = 0, columns: Columns | None = None) -> Dataset:
    """Reads a folder of train, valid and test files, or one file, which is split by `seed`."""
    if Path(path).is_dir():
        entities: dict[str, int] = {}
        relations: dict[str, int] = {}
        splits = [
            renumber(load_triples(file, columns=columns), entities, relations) for file in split_files(Path(path))
        ]
        return Dataset(list(entities), list(relations), *splits)
    triples = load_triples(path, columns=columns)
    ids = distinct(triples.ids)  # a repeat could land in both the training and the test split
    if len(ids) < 3:
        raise ValueError(f"{path} has {len(ids)} distinct triples; a split needs at least 3")
    held_out = max(min(len(ids) // 10, _MOST_HELD_OUT), 1)
    shuffled = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))]
    return Dataset(triples.entities, triples.relations, *shuffled.split([len(ids) - 2 * held_out, held_out, held_out]))
