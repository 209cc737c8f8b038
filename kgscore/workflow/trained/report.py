"""Tests a trained model on a user's triples, and counts those that a reader of its metrics should know of."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...models import LinkPredictor, Metrics
from ..data.dataset import Dataset, Paths, count_of, distinct, is_among, listed
from ..data.folders import read_splits
from ..data.layout import Reading


class Report(NamedTuple):
    """Filtered test metrics, and the counts that a reader of them should know of.

    Training and validation triples include those of any model that this one started from.

    Attributes:
        metrics: The metrics of both sides, with `head` and `tail` for each.
        triples: The number of triples that were tested. The next four count some of these.
        unseen: The triples with an entity that no training triple has.
        unknown: The triples with a name that the model has no row for. They get the worst rank.
        trained_on: The triples that are training triples too.
        validated_on: The triples that are validation triples too, which chose the best epoch.
        left_out: The triples that were not tested, because they are training triples.
        by_relation: Each relation's metrics by its name, the commonest first.
        notes: What a user should know of how the files were read.
        baseline: The metrics of ranking by how often each entity answers the relation in training.
    """

    metrics: Metrics
    triples: int
    unseen: int
    unknown: int
    trained_on: int
    validated_on: int = 0
    left_out: int = 0
    by_relation: Mapping[str, Metrics] = {}
    notes: tuple[str, ...] = ()
    baseline: Metrics | None = None


def make_report(
    model: LinkPredictor, dataset: Dataset, path: Paths | None, include_trained: bool, reading: Reading
) -> Report:
    """Does the work of `TrainedModel.evaluate`."""
    test, relations, source = dataset.test, dataset.relations, "the model" if path is None else listed(path)
    files, notes = dict[str, Tensor](), list[str]()
    if path is not None:
        for split, part in read_splits(path, dataset.numberings(), notes, reading).items():
            files[split], relations = part.ids, part.relations
        if "test" in files or include_trained or not dataset.is_read_from(files):
            test = files["test"] if "test" in files else torch.cat(list(files.values()))
    given = len(test)
    if not include_trained:
        test = dataset.without_inherited(test)
        if files and "test" not in files:  # a benchmark's test file is tested whole, as its protocol has it
            test = test[~is_among(test, dataset.train)]
    left_out = given - len(test)
    if len(test) == 0:
        cause = f"all {left_out:,} test triples of {source} are training triples; to test on them anyway"
        cause = cause if left_out else "no triples were held out; to test on a file of training triples"
        raise ValueError(f"{cause}, add --include-trained (include_trained=True in Python)")
    has_rows = dataset.has_names(test)
    rankable = test[has_rows]
    if len(rankable) == 0:
        apart = f", apart from {left_out:,} training triples" if left_out else "; was it trained on other data?"
        raise ValueError(f"no test triple of {source} has names that the model knows{apart}")
    further = (triples[dataset.has_names(triples)] for triples in files.values())
    known = dataset.triples_about(rankable[:, ::2], rankable[:, 1], further)
    ranked = model.evaluate(rankable, known=AnswerIndex(known))
    worst = ranked.ranks.new_full((len(test) - len(rankable),), len(dataset.entities))
    sides = {side: Metrics(torch.cat([metrics.ranks, worst])) for side, metrics in ranked.sides.items()}
    by_frequency = [_frequency_ranks(dataset, rankable, known, side) for side in sides]
    return Report(
        Metrics(torch.cat([ranked.ranks, worst, worst]), sides),
        triples=len(test),
        unseen=dataset.count_unseen(rankable),
        unknown=len(worst),
        trained_on=int((is_among(test, dataset.train) | is_among(test, dataset.ancestry.train)).sum()),
        validated_on=int((is_among(test, dataset.valid) | is_among(test, dataset.ancestry.valid)).sum()),
        left_out=left_out,
        by_relation=_by_relation(sides, torch.cat([rankable[:, 1], test[~has_rows, 1]]), relations),
        notes=tuple(notes),
        baseline=Metrics(torch.cat([*by_frequency, worst, worst])),
    )


def _by_relation(sides: dict[str, Metrics], relations: Tensor, names: list[str]) -> dict[str, Metrics]:
    """Groups each side's ranks by `relations`, the relation [T] of each rank's triple."""
    groups = zip(names, relations.argsort(stable=True).split(relations.bincount().tolist()), strict=False)
    result = {}
    for name, rows in sorted((group for group in groups if len(group[1])), key=lambda group: -len(group[1])):
        by_side = {side: Metrics(metrics.ranks[rows]) for side, metrics in sides.items()}
        result[name] = Metrics(torch.cat([metrics.ranks for metrics in by_side.values()]), by_side)
    return result


def _frequency_ranks(dataset: Dataset, test: Tensor, known: Tensor, side: str) -> Tensor:
    """The filtered ranks [T] of the baseline, whose score is how often an entity answers the relation in training.

    They are those that `evaluate` would give, with ties at their mean, but found by sorting and with no [R, N] table.
    """
    (anchor, answer), size = (0, 2) if side == "tail" else (2, 0), len(dataset.entities)
    pairs, counts = (dataset.train[:, 1] * size + dataset.train[:, answer]).unique(return_counts=True)
    known = distinct(torch.cat([known, test]))
    both = torch.cat([known, test])
    known_counts, own = count_of(both[:, 1] * size + both[:, answer], pairs, counts).tensor_split([len(known)])
    queries = (both[:, 1] * size + both[:, anchor]).unique(return_inverse=True)[1].tensor_split([len(known)])
    ahead = _ahead(pairs // size, counts, test[:, 1], own)
    ahead = torch.where(own > 0, ahead, (ahead + size) / 2)  # the entities that never answer the relation all tie
    return 1 + ahead - _ahead(queries[0], known_counts, queries[1], own)  # both count the triple's own answer


def _ahead(groups: Tensor, counts: Tensor, own_groups: Tensor, own_counts: Tensor) -> Tensor:
    """For each of `own_counts`, how many of the `counts` in its group are greater. One that is equal counts as half."""
    span = int(max(counts.max(), own_counts.max())) + 1
    keys, own = (groups * span + counts).sort().values, own_groups * span + own_counts
    middle = (torch.searchsorted(keys, own) + torch.searchsorted(keys, own, right=True)).double() / 2
    return torch.searchsorted(keys, (own_groups + 1) * span) - middle
