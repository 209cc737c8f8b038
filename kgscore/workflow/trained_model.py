"""A trained model with its names: predictions and test metrics in the user's own terms."""

import difflib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..answer_index import AnswerIndex
from ..answers import Answers
from ..models import LinkPredictor, Metrics
from ..runtime.checks import check_count
from .checkpoint import load_checkpoint
from .dataset import Dataset, distinct, is_among, renumber, split_files
from .layout import Columns
from .triples import load_triples


class Report(NamedTuple):
    """Filtered metrics, and the counts of test triples that a reader should know of."""

    metrics: Metrics
    triples: int  # were tested; the next four count some of these
    unseen: int  # have an entity that no training triple has
    unknown: int  # have a name that the model has no row for, and are given the worst rank
    trained_on: int  # are training triples too
    validated_on: int = 0  # are validation triples too, which chose the best epoch
    left_out: int = 0  # were not tested, because they are training triples


class TrainedModel:
    """`model` is the `LinkPredictor`; its ids are positions in `entities` and `relations`."""

    def __init__(self, model: LinkPredictor, dataset: Dataset) -> None:
        self.model, self.dataset = model.eval(), dataset
        self.entities, self.relations = dataset.entities, dataset.relations

    @cached_property
    def entity_ids(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.entities)}

    @cached_property
    def relation_ids(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.relations)}

    def predict(
        self,
        *,
        relation: str,
        head: str | None = None,
        tail: str | None = None,
        k: int = 10,
        include_known: bool = False,
    ) -> list[tuple[str, float]]:
        """The best k names, with their scores, for the end that is not given.

        Triples in any split of the data that the model was trained with are left out, unless `include_known`.
        """
        given = head if tail is None else tail
        if given is None or (head is not None and tail is not None):
            raise ValueError("give exactly one of head and tail")
        check_count("k", k, least=1)
        device = self.model.entities.weight.device
        anchor = torch.tensor([_id_of("entity", given, self.entity_ids)])
        kind = torch.tensor([_id_of("relation", relation, self.relation_ids)])
        exclude: Answers | None = None
        if not include_known:
            known = self.dataset.known_of(anchor)
            exclude = (known.tails(anchor, kind) if tail is None else known.heads(kind, anchor)).to(device)
        side, k = "tail" if tail is None else "head", min(k, len(self.entities))
        scores, ids = self.model.topk(anchor.to(device), kind.to(device), k, side=side, exclude=exclude)
        return [
            (self.entities[i], score) for i, score in zip(ids[0].tolist(), scores[0].tolist(), strict=True) if i >= 0
        ]

    def evaluate(
        self, path: str | Path | None = None, *, columns: Columns | None = None, include_trained: bool = False
    ) -> Report:
        """Tests on the whole of a folder's test file, or on the triples of a file that are not training triples.

        With no path, or with the one file that training split, it tests on the triples held out then.
        `include_trained` tests on every triple of a file, that one too.
        """
        dataset, left_out = self.dataset, 0
        true, test = torch.cat(dataset.splits), dataset.test
        if path is not None:
            folder = Path(path).is_dir()
            numberings = dict(self.entity_ids), dict(self.relation_ids)
            files = split_files(Path(path)) if folder else [Path(path)]
            splits = [renumber(load_triples(file, columns=columns), *numberings) for file in files]
            whole = folder or include_trained
            if whole or not torch.equal(distinct(splits[0]), distinct(true)):
                true, test = torch.cat([true, *splits]), splits[-1]
            if not whole:
                trained = is_among(test, dataset.train)
                test, left_out = test[~trained], int(trained.sum())
        if len(test) == 0:
            raise ValueError(
                f"all {left_out:,} test triples of {path} are training triples; "
                "to test on them anyway, add --include-trained (include_trained=True in Python)"
            )
        rankable = test[self._has_rows(test)]
        if len(rankable) == 0:
            apart = f", apart from {left_out:,} training triples" if left_out else "; was it trained on other data?"
            raise ValueError(f"no test triple of {path} has names that the model knows{apart}")
        ranked = self.model.evaluate(rankable, known=AnswerIndex(true[self._has_rows(true)]))
        worst = ranked.ranks.new_full((len(test) - len(rankable),), len(self.entities))
        sides = {side: Metrics(torch.cat([metrics.ranks, worst])) for side, metrics in ranked.sides.items()}
        return Report(
            Metrics(torch.cat([ranked.ranks, worst, worst]), sides),
            triples=len(test),
            unseen=dataset.count_unseen(rankable),
            unknown=len(worst),
            trained_on=int(is_among(test, dataset.train).sum()),
            validated_on=int(is_among(test, dataset.valid).sum()),
            left_out=left_out,
        )

    def _has_rows(self, triples: Tensor) -> Tensor:
        return (triples < torch.tensor([len(self.entities), len(self.relations), len(self.entities)])).all(1)


def _id_of(kind: str, name: str, ids: dict[str, int]) -> int:
    if not isinstance(name, str):
        raise TypeError(f"names are text, but the {kind} is the {type(name).__name__} {name!r}")
    if name in ids:
        return ids[name]
    folded = {known.casefold(): known for known in ids}
    near = (
        difflib.get_close_matches(name.casefold(), folded, 3) or [key for key in folded if name.casefold() in key][:3]
    )
    hint = f"; did you mean {' or '.join(repr(folded[key]) for key in near)}?" if near else ""
    raise ValueError(f"the model has no {kind} named {name!r}{hint}")


def load_model(path: str | Path, device: torch.device | str = "cpu") -> TrainedModel:
    """The best epoch of a model that ``kgscore train --out`` wrote."""
    checkpoint = load_checkpoint(path, training=False)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which must not disturb the caller's stream
        model = checkpoint.recipe.build(checkpoint.dataset, checkpoint.weights)
    return TrainedModel(model.to(device), checkpoint.dataset)
