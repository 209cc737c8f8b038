"""Tests a trained model on a user's triples, and counts those that a reader of its metrics should know of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...models import LinkPredictor, Metrics
from ..data.dataset import Dataset, Paths, as_paths, is_among, listed
from ..data.folders import read_splits


class Report(NamedTuple):
    """Filtered metrics, and the counts of test triples that a reader should know of."""

    metrics: Metrics
    triples: int  # were tested; the next four count some of these
    unseen: int  # have an entity that no training triple has
    unknown: int  # have a name that the model has no row for, and are given the worst rank
    trained_on: int  # are training triples too
    validated_on: int = 0  # are validation triples too, which chose the best epoch
    left_out: int = 0  # were not tested, because they are training triples
    by_relation: Mapping[str, Metrics] = {}  # the commonest first
    notes: tuple[str, ...] = ()  # what a user should know of how the triples were read


def make_report(
    model: LinkPredictor, dataset: Dataset, path: Paths | None, include_trained: bool, reading: dict[str, Any]
) -> Report:
    test, relations, source = dataset.test, dataset.relations, "the model" if path is None else listed(path)
    files: dict[str, Tensor] = {}
    notes: list[str] = []
    if path is not None:
        numberings = dataset.numberings()
        files, relations = read_splits(as_paths(path), *numberings, notes, **reading), list(numberings[1])
        if "test" in files or include_trained or not dataset.is_read_from(files):
            test = files["test"] if "test" in files else torch.cat(list(files.values()))
    given = len(test)
    if not include_trained:
        test = dataset.without_inherited(test)
        if files and "test" not in files:  # a benchmark's test file is tested whole, as its protocol has it
            test = test[~is_among(test, dataset.train)]
    left_out = given - len(test)
    if len(test) == 0:
        cause = (
            f"all {left_out:,} test triples of {source} are training triples"
            if left_out
            else "no triples were held out"
        )
        raise ValueError(
            f"{cause}; to test on {'them anyway' if left_out else 'a file of training triples'}, "
            "add --include-trained (include_trained=True in Python)"
        )
    has_rows = dataset.has_names(test)
    rankable = test[has_rows]
    if len(rankable) == 0:
        apart = f", apart from {left_out:,} training triples" if left_out else "; was it trained on other data?"
        raise ValueError(f"no test triple of {source} has names that the model knows{apart}")
    further = (triples[dataset.has_names(triples)] for triples in files.values())
    known = AnswerIndex(dataset.triples_about(rankable[:, ::2], rankable[:, 1], further))
    ranked = model.evaluate(rankable, known=known)
    worst = ranked.ranks.new_full((len(test) - len(rankable),), len(dataset.entities))
    sides = {side: Metrics(torch.cat([metrics.ranks, worst])) for side, metrics in ranked.sides.items()}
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
    )


def _by_relation(sides: dict[str, Metrics], kinds: Tensor, names: list[str]) -> dict[str, Metrics]:
    groups = enumerate(kinds.argsort(stable=True).split(kinds.bincount().tolist()))
    result = {}
    for kind, rows in sorted((group for group in groups if len(group[1])), key=lambda group: -len(group[1])):
        own = {side: Metrics(metrics.ranks[rows]) for side, metrics in sides.items()}
        result[names[kind]] = Metrics(torch.cat([metrics.ranks for metrics in own.values()]), own)
    return result
