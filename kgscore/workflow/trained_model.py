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
from .dataset import Dataset, distinct, renumber, split_files
from .layout import Columns
from .triples import load_triples


class Report(NamedTuple):
    """Filtered metrics, and the counts of test triples that a reader should know of."""

    metrics: Metrics
    triples: int
    unseen: int  # have an entity that no training triple has
    unknown: int  # have a name that the model has no row for, and are given the worst rank
    trained_on: int  # are training triples too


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
            known = self.dataset.known
            exclude = (known.tails(anchor, kind) if tail is None else known.heads(kind, anchor)).to(device)
        side, k = "tail" if tail is None else "head", min(k, len(self.entities))
        scores, ids = self.model.topk(anchor.to(device), kind.to(device), k, side=side, exclude=exclude)
        return [
            (self.entities[i], score) for i, score in zip(ids[0].tolist(), scores[0].tolist(), strict=True) if i >= 0
        ]

    def evaluate(self, path: str | Path | None = None, *, columns: Columns | None = None) -> Report:
        """Tests on a folder's test file, or on every triple of a file.

        With no path, or with the one file that training split, it tests on the triples held out then.
        """
        stored, test = torch.cat(self.dataset.splits), self.dataset.test
        true = stored
        if path is not None:
            numberings = dict(self.entity_ids), dict(self.relation_ids)
            files = split_files(Path(path)) if Path(path).is_dir() else [Path(path)]
            splits = [renumber(load_triples(file, columns=columns), *numberings) for file in files]
            if len(files) > 1 or not torch.equal(distinct(splits[0]), distinct(stored)):
                test, true = splits[-1], torch.cat([stored, *splits])
        rankable = test[self._has_rows(test)]
        if len(rankable) == 0:
            raise ValueError(f"no test triple of {path} has names that the model knows; was it trained on other data?")
        ranks = self.model.evaluate(rankable, known=AnswerIndex(true[self._has_rows(true)])).ranks
        unknown = len(test) - len(rankable)
        metrics = Metrics.from_ranks(torch.cat([ranks, ranks.new_full((2 * unknown,), len(self.entities))]))
        train = self.dataset.train
        trained_on = len(distinct(train)) + len(distinct(test)) - len(distinct(torch.cat([train, test])))
        return Report(metrics, len(test), self.dataset.count_unseen(rankable), unknown, trained_on)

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
    checkpoint = load_checkpoint(path)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which must not disturb the caller's stream
        model = checkpoint.recipe.build(checkpoint.dataset)
    model.load_state_dict(checkpoint.weights)
    return TrainedModel(model.to(device), checkpoint.dataset)
