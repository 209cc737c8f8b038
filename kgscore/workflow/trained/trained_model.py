"""A trained model with its names: predictions, scores and test metrics by name."""

import difflib
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from ...answer_index import AnswerIndex
from ...models import LinkPredictor
from ...models.decoder import SIDES
from ...options import Side
from ...runtime.checks import check_choice, check_count
from ..data.dataset import Dataset, Paths
from ..data.folders import read_lines
from ..data.numbering import named_rows
from ..data.text import cell_text
from ..data.triples import Reading, load_triples
from ..training.checkpoint import load_checkpoint
from ..training.recipe import Recipe
from .export import export_vectors
from .plot import plot_history
from .report import Report, make_report

UNKNOWN = "?"  # in a query, the end to predict
_NAMES_SHOWN = 5  # in a message about unknown names

Names = Iterable[str] | str | os.PathLike[str]  # or the path of a file with one on each line


class Scored(NamedTuple):
    """A triple of names, and its score: a logit, best compared with the other scores of the same query."""

    head: str
    relation: str
    tail: str
    score: float


class TrainedModel:
    """A model that takes and gives names. `load_model` makes one from a file.

    Args:
        model: The `LinkPredictor`, with an inverse for each relation. It is put in evaluation mode.
        dataset: The graph that it was trained on.
        recipe: The options that it was trained with.
        history: For each epoch, its number `epoch`, its mean `loss` and its validation `mrr`.

    Attributes:
        entities: The entities' names, in the order of the model's ids.
        relations: The relations' names, likewise.

    Examples:
        >>> from kgscore.workflow import Trainer
        >>> triples = torch.tensor([[0, 0, 1], [1, 0, 2], [2, 0, 0]])
        >>> dataset = Dataset(["a", "b", "c"], ["next"], triples, triples[:0], triples[:0])
        >>> trainer = Trainer(dataset, Recipe.of(dim=8))
        >>> losses = [trainer.run_epoch() for _ in range(20)]
        >>> trained = TrainedModel(trainer.model, dataset)
        >>> [name for name, score in trained.predict(head="a", relation="next", include_known=True)]
        ['b', 'c']
    """

    # As class attributes, these also serve the objects that were saved before they existed.
    recipe: Recipe | None = None
    history: Sequence[dict[str, Any]] = ()

    def __init__(
        self,
        model: LinkPredictor,
        dataset: Dataset,
        recipe: Recipe | None = None,
        history: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.model, self.dataset, self.recipe, self.history = model.eval(), dataset, recipe, list(history)
        self.entities, self.relations = dataset.entities, dataset.relations

    @cached_property
    def entity_ids(self) -> dict[str, int]:
        """Each entity's id, by its name."""
        return {name: i for i, name in enumerate(self.entities)}

    @cached_property
    def relation_ids(self) -> dict[str, int]:
        """Each relation's id, by its name."""
        return {name: i for i, name in enumerate(self.relations)}

    def predict(
        self,
        *,
        relation: str,
        head: str | None = None,
        tail: str | None = None,
        k: int = 10,
        include_known: bool = False,
        among: Names | None = None,
    ) -> list[tuple[str, float]]:
        """Lists the best answers to one query.

        The given entity is never listed, unless the relation links some entity to itself.

        Args:
            relation: The relation's name.
            head: The head's name, to predict tails.
            tail: The tail's name, to predict heads. Give exactly one of the two.
            k: The most answers to list.
            include_known: Also list the triples of the model's three splits, and those that its ancestors saw.
            among: The only names that may be listed, or the path of a file with one on each line. A warning counts
                those that the model lacks.

        Returns:
            Pairs of a name and its score, best first.
        """
        given = head if tail is None else tail
        if given is None or (head is not None and tail is not None):
            raise ValueError("give exactly one of head and tail")
        anchors, relations = self._ids([given], [relation])
        return self._best(anchors, relations, torch.tensor([tail is None]), k, include_known, among)[0]

    def predict_many(
        self,
        queries: Any,
        *,
        k: int = 10,
        include_known: bool = False,
        among: Names | None = None,
        **reading: Unpack[Reading],
    ) -> list[list[Scored]]:
        """Lists the best answers to many queries, as `predict` does to one.

        Args:
            queries: Triples with "?" for one end, in any form that `load_triples` takes.
            k: The most answers to list for each query.
            include_known: As in `predict`.
            among: As in `predict`.
            **reading: The options of `load_triples`.

        Returns:
            For each query, its completed triples, best first.
        """
        rows = named_rows(load_triples(queries, relations=self.relation_ids, **reading))
        for row in rows:
            if (row[0] == UNKNOWN) == (row[2] == UNKNOWN):
                raise ValueError(f"a query has {UNKNOWN} for exactly one end, but one is {', '.join(map(repr, row))}")
        anchors, relations = self._ids([h if t == UNKNOWN else t for h, _, t in rows], [r for _, r, _ in rows])
        asks_tail = torch.tensor([t == UNKNOWN for _, _, t in rows])
        answers = self._best(anchors, relations, asks_tail, k, include_known, among)
        return [
            [Scored(h, r, name, score) if t == UNKNOWN else Scored(name, r, t, score) for name, score in best]
            for (h, r, t), best in zip(rows, answers, strict=True)
        ]

    @torch.no_grad()
    def score(self, triples: Any, *, side: Side = "tail", **reading: Unpack[Reading]) -> list[Scored]:
        """Scores triples. Heads are predicted through inverse relations, so a triple has a score for each side.

        Args:
            triples: Triples of names, in any form that `load_triples` takes.
            side: The end that is scored as the answer to the other two.
            **reading: The options of `load_triples`.

        Returns:
            Each triple with the score that `predict` gives that end.
        """
        check_choice("side", side, SIDES)
        given = load_triples(triples, relations=self.relation_ids, **reading)
        entities, relations = self._ids(given.entities, given.relations)
        ids = torch.stack([entities[given.ids[:, 0]], relations[given.ids[:, 1]], entities[given.ids[:, 2]]], 1)
        if side == "head":
            ids = ids.flip(1) + torch.tensor([0, len(self.relations), 0])
        tables = self.model.tables()
        scores = self.model.decoder.score_ids(*tables, ids.to(tables[0].device))
        return [Scored(h, r, t, score) for (h, r, t), score in zip(named_rows(given), scores.tolist(), strict=True)]

    def evaluate(
        self, path: Paths | None = None, *, include_trained: bool = False, **reading: Unpack[Reading]
    ) -> Report:
        """Computes filtered test metrics.

        Args:
            path: A folder, whose whole test file is tested, or files, whose triples are tested unless they are training
                triples. With no path, or with the data that training split, the triples held out then are tested.
            include_trained: Test every triple of the files, and those that only an ancestor of the model trained on.
            **reading: The options of `load_triples`.

        Returns:
            The metrics, and counts of the triples that could mislead.
        """
        return make_report(self.model, self.dataset, path, include_trained, reading)

    def export(self, folder: str | Path, *, force: bool = False) -> list[Path]:
        """Writes the vectors that the decoder sees as .npy files, and their names as text, one a line.

        Args:
            folder: Where to write. It is made if it is missing. After a failure, its files are as they were.
            force: Replace files of the same names.

        Returns:
            The paths of the five files.
        """
        return export_vectors(self.model, self.dataset, folder, force)

    def plot(self, path: str | Path, *, force: bool = False) -> None:
        """Draws the loss and the validation MRR by epoch. It needs matplotlib.

        Args:
            path: The image file. Its suffix gives the format, such as .svg or .pdf, and with none it is PNG.
            force: Replace the file if it exists.
        """
        plot_history(self.history, path, force)

    def _ids(self, entities: list[str], relations: list[str]) -> tuple[Tensor, Tensor]:
        """Returns the ids of the names. Unknown names are an error, and names that were never trained get a warning."""
        found = []
        groups = ("entity", entities, self.entity_ids), ("relation", relations, self.relation_ids)
        unknown = [(kind, _unknown(kind, names, ids), ids) for kind, names, ids in groups]
        if lacks := [_describe_unknown(kind, names, ids) for kind, names, ids in unknown if names]:
            raise ValueError("; and ".join(lacks))
        for (kind, names, numbering), is_trained in zip(groups, self.dataset.trained, strict=True):
            found.append(torch.tensor([numbering[name] for name in names]))
            if untrained := list(dict.fromkeys(names[i] for i in (~is_trained[found[-1]]).nonzero()[:, 0].tolist())):
                more = f", and likewise {len(untrained) - 1:,} more" * (len(untrained) > 1)
                cause = "no training triple has it, so its scores mean nothing"
                warnings.warn(f"the {kind} {untrained[0]!r} was never trained{more}: {cause}", stacklevel=3)
        return found[0], found[1]

    def _best(
        self, anchors: Tensor, relations: Tensor, asks_tail: Tensor, k: int, include_known: bool, among: Names | None
    ) -> list[list[tuple[str, float]]]:
        """Answers B queries. Each anchor is a head where `asks_tail` [B] is true, and a tail elsewhere."""
        check_count("k", k, least=1)
        device, true = self.model.entities.weight.device, self.dataset.triples_about(anchors[:, None], relations)
        allowed = None if among is None else self._allowed(among).to(device)
        looping_relations = torch.cat([split[split[:, 0] == split[:, 2], 1] for split in self.dataset.splits])
        self_loops = torch.stack([anchors, relations, anchors], 1)[~torch.isin(relations, looping_relations)]
        excluded = AnswerIndex(self_loops if include_known else torch.cat([self_loops, true]))
        k, lists = min(k, len(self.entities if allowed is None else allowed)), {}
        for side in SIDES:
            if not len(rows := (asks_tail == (side == "tail")).nonzero()[:, 0]):
                continue
            anchor, relation = anchors[rows], relations[rows]
            exclude = excluded.tails(anchor, relation) if side == "tail" else excluded.heads(relation, anchor)
            anchor, relation, exclude = anchor.to(device), relation.to(device), exclude.to(device)
            best = self.model.topk(anchor, relation, k, side=side, exclude=exclude, among=allowed)
            for row, scores, ids in zip(rows.tolist(), best[0].tolist(), best[1].tolist(), strict=True):
                lists[row] = [(self.entities[i], score) for i, score in zip(ids, scores, strict=True) if i >= 0]
        return [lists[row] for row in range(len(anchors))]

    def _allowed(self, among: Names) -> Tensor:
        if isinstance(among, (str, os.PathLike)):
            # A spreadsheet puts quotes around a name with a comma in it.
            among = [line if line in self.entity_ids else cell_text(line, "\t") for line in read_lines(Path(among))]
        if not (names := list(among)):
            raise ValueError("among must have at least one name, got none")
        unknown = _unknown("entity", names, self.entity_ids)
        if not (ids := [self.entity_ids[name] for name in names if name in self.entity_ids]):
            raise ValueError(_describe_unknown("entity", unknown, self.entity_ids))
        if unknown:
            warnings.warn(f"{_describe_unknown('entity', unknown)}; among goes on with the rest", stacklevel=4)
        return torch.tensor(ids)


def _unknown(kind: str, names: list[str], ids: dict[str, int]) -> list[str]:
    """The distinct names that `ids` lacks."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"names are text, but the {kind} is the {type(name).__name__} {name!r}")
    return list(dict.fromkeys(name for name in names if name not in ids))


def _describe_unknown(kind: str, unknown: list[str], known: Iterable[str] = ()) -> str:
    """Counts the unknown names, shows some, and suggests the `known` names that are nearest to the first."""
    folded, first = {name.casefold(): name for name in known}, unknown[0].casefold()
    near = difflib.get_close_matches(first, folded, 3) or [key for key in folded if first in key][:3]
    hint = f"did you mean {' or '.join(repr(folded[key]) for key in near)}?" if near else ""
    if len(unknown) == 1:
        return f"the model has no {kind} named {unknown[0]!r}{hint and '; ' + hint}"
    shown = ", ".join(map(repr, unknown[:_NAMES_SHOWN])) + ", ..." * (len(unknown) > _NAMES_SHOWN)
    return f"the model lacks {len(unknown):,} of the {kind} names: {shown}{hint and '; for the first, ' + hint}"


def load_model(path: str | Path, device: torch.device | str = "cpu") -> TrainedModel:
    """Loads the best epoch of a model file. It reads none of the training state, and runs no code from the file.

    Args:
        path: A file that `kgscore train --out` wrote.
        device: Where to put the model.

    Returns:
        The model, with its names and its data.

    Raises:
        ValueError: The file is damaged, is not a model, or comes from a newer kgscore.
    """
    checkpoint = load_checkpoint(path, training=False)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which must not disturb the caller's stream
        model = checkpoint.recipe.build(checkpoint.dataset, checkpoint.weights)
    return TrainedModel(model.to(device), checkpoint.dataset, checkpoint.recipe, checkpoint.training["history"])
