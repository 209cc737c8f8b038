"""Reads a graph for training, and draws the validation and test triples that its files lack."""

from numbers import Real
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from .dataset import NO_ANCESTRY, Ancestry, Dataset, Paths, as_paths, distinct, is_among, listed, mean_weights
from .folders import read_splits
from .layout import Reading
from .numbering import Triples, join, named_rows

Holdout = float | Literal["auto"]

# By default a tenth each is held out for validation and testing, up to this many triples.
_MOST_HELD_OUT = 20_000


def load_dataset(
    path: Paths, *, seed: int = 0, holdout: Holdout = "auto", trained: Dataset | None = None, **reading: Unpack[Reading]
) -> Dataset:
    """Reads a graph as `kgscore train` does, and draws the validation and test triples that it lacks.

    No draw takes a name's last triple from the training split.

    Args:
        path: A file of triples, a folder of splits, or a list of them.
        seed: The seed of the draw.
        holdout: The share of the triples in each split that is drawn; "auto" is a tenth, at most 20,000. With 0 every
            triple is trained on, those of a test file too.
        trained: The dataset of a model that training will start from. The triples that it or its ancestors trained on
            are never drawn, and those that they validated on are never drawn for test.
        **reading: The options of `load_triples`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "graph.csv")
        ...     _ = path.write_text("".join(f"e{i % 5},near,e{i // 5}\\n" for i in range(20)))
        ...     [len(split) for split in load_dataset(path).splits]
        [16, 2, 2]
    """
    if not (holdout == "auto" or (isinstance(holdout, Real) and 0 <= holdout < 0.5)):
        raise ValueError(f"holdout must be at least 0 and below 0.5, got {holdout!r}")
    entities, relations, notes = dict[str, int](), dict[str, int](), list[str]()
    files = read_splits(path, (entities, relations), notes, reading, trains_on_all=holdout == 0)
    splits = {split: part.ids for split, part in files.items()}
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
        raise ValueError(f"{listed(path)} has its own validation and test files, so it takes no holdout but 0")
    ancestry = _ancestry_from(trained, entities, relations) if trained else NO_ANCESTRY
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
    if (weights := weights_of(train, files)) is not None:
        span = f"the training weights run from {weights.min():g} to {weights.max():g}"
        notes.append(f"{span}; a triple that is in several rows has the mean of theirs")
    first = tuple(named_rows(files["train"], 1)[0])
    return Dataset(list(entities), list(relations), train, valid, test, tuple(notes), first, ancestry, weights)


def weights_of(triples: Tensor, files: dict[str, Triples]) -> Tensor | None:
    """The weights [T] of training triples in a result of `read_splits`, or None if it has none."""
    weighted = [(part.ids, part.weights) for part in files.values() if part.weights is not None]
    return mean_weights(triples, *map(torch.cat, zip(*weighted, strict=True))) if weighted else None


def _ancestry_from(parent: Dataset, entities: dict[str, int], relations: dict[str, int]) -> Ancestry:
    """Every triple that the parent or its ancestors trained or validated on, under a new dataset's numberings."""
    parts = parent.train, parent.ancestry.train, parent.valid, parent.ancestry.valid
    old_entities, old_relations = (list(map(str, numbering)) for numbering in parent.numberings())
    seen = join([Triples(torch.cat(parts), old_entities, old_relations)], dict(entities), dict(relations))
    dropped = seen.entities[len(entities) :], seen.relations[len(relations) :]
    return Ancestry(*dropped, *seen.ids.tensor_split([len(parts[0]) + len(parts[1])]))


def _draw_splits(
    splits: dict[str, Tensor], missing: list[str], holdout: Holdout, seed: int, ancestry: Ancestry
) -> list[str]:
    """Moves triples from the training split into the missing ones. If too few could be drawn, a note says why."""
    triples = distinct(splits["train"])  # a repeat could land in both the training and a held-out split
    triples = triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(seed))]
    each = min(len(triples) // 10, _MOST_HELD_OUT) if isinstance(holdout, str) else int(holdout * len(triples))
    each = max(each, int(holdout != 0))
    is_trained, is_validated = is_among(triples, ancestry.train), is_among(triples, ancestry.valid)
    is_given = is_among(triples, torch.cat([splits.get(split, triples[:0]) for split in ("valid", "test")]))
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
