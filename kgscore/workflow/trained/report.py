"""Tests a trained model on a user's triples, and counts those that a reader of its metrics should know of."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...models import LinkPredictor, Metrics
from ..data.dataset import Dataset, is_among
from ..data.folders import read_splits


class Report(NamedTuple):
    """Filtered metrics, and the counts of test triples that a reader should know of."""

    metrics: Metrics
    triples: int  # were tested; the next four count some of these
    unseen: int  # have an entity that no training triple has
    unknown: int  # have a name that the model has no row for, and are given the worst rank
    trained_on: int  # are training triples too
    validated_on: int  # are validation triples too, which chose the best epoch
    left_out: int  # were not tested, because they are training triples
    by_relation: dict[str, Metrics]  # the commonest first


def make_report(
    model: LinkPredictor, dataset: Dataset, path: str | Path | None, include_trained: bool, reading: dict[str, Any]
) -> Report:
    true, test, left_out, relations = torch.cat(dataset.splits), dataset.test, 0, dataset.relations
    if path is not None:
        numberings = dataset.numberings()
        files = read_splits(Path(path), *numberings, **reading)
        whole, relations = "test" in files or include_trained, list(numberings[1])
        if whole or not dataset.is_read_from(files):
            true, test = torch.cat([true, *files.values()]), files.get("test", torch.cat(list(files.values())))
        if not whole:
            trained = is_among(test, dataset.train)
            test, left_out = test[~trained], int(trained.sum())
    if len(test) == 0:
        cause = (
            f"all {left_out:,} test triples of {path} are training triples" if left_out else "no triples were held out"
        )
        raise ValueError(
            f"{cause}; to test on {'them anyway' if left_out else 'a file of training triples'}, "
            "add --include-trained (include_trained=True in Python)"
        )
    limits = torch.tensor([len(dataset.entities), len(dataset.relations), len(dataset.entities)])
    has_rows = (test < limits).all(1)
    rankable = test[has_rows]
    if len(rankable) == 0:
        apart = f", apart from {left_out:,} training triples" if left_out else "; was it trained on other data?"
        raise ValueError(f"no test triple of {path} has names that the model knows{apart}")
    ranked = model.evaluate(rankable, known=AnswerIndex(true[(true < limits).all(1)]))
    worst = ranked.ranks.new_full((len(test) - len(rankable),), len(dataset.entities))
    sides = {side: Metrics(torch.cat([metrics.ranks, worst])) for side, metrics in ranked.sides.items()}
    return Report(
        Metrics(torch.cat([ranked.ranks, worst, worst]), sides),
        triples=len(test),
        unseen=dataset.count_unseen(rankable),
        unknown=len(worst),
        trained_on=int(is_among(test, dataset.train).sum()),
        validated_on=int(is_among(test, dataset.valid).sum()),
        left_out=left_out,
        by_relation=_by_relation(sides, torch.cat([rankable[:, 1], test[~has_rows, 1]]), relations),
    )


def _by_relation(sides: dict[str, Metrics], kinds: Tensor, names: list[str]) -> dict[str, Metrics]:
    groups = enumerate(kinds.argsort(stable=True).split(kinds.bincount().tolist()))
    result = {}
    for kind, rows in sorted((group for group in groups if len(group[1])), key=lambda group: -len(group[1])):
        own = {side: Metrics(metrics.ranks[rows]) for side, metrics in sides.items()}
        result[names[kind]] = Metrics(torch.cat([metrics.ranks for metrics in own.values()]), own)
    return result
