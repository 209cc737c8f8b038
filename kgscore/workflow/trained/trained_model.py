"""A trained model with its names: predictions, missing links, scores and test metrics by name."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from ...models import LinkPredictor
from ...models.decoder import SIDES
from ...options import Side
from ...runtime.checks import check_choice, check_count
from ..data.dataset import Dataset, Paths
from ..data.numbering import named_rows
from ..data.triples import Reading, load_triples
from ..training.checkpoint import load_checkpoint
from ..training.recipe import Recipe
from .answers import Ranking, answer_queries, known_answers, nearest_entities
from .completion.links import Completion, complete_graph
from .export import export_vectors
from .labels import read_labels
from .names import Names, among_ids, check_names, relation_ids_of
from .plot import plot_history
from .report import Report, make_report

UNKNOWN = "?"  # in a query, the part to predict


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
        >>> [name for name, score in trained.predict(head="b", tail="a")]
        ['next']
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
        relation: str | None = None,
        head: str | None = None,
        tail: str | None = None,
        k: int = 10,
        include_known: bool = False,
        among: Names | None = None,
        symmetric: Iterable[str] | str = (),
    ) -> list[tuple[str, float]]:
        """Lists the best answers to one query. Give two parts of a triple, and it predicts the third.

        No answer links an entity to itself, unless some triple of that relation does.

        Args:
            relation: The relation's name.
            head: The head's name.
            tail: The tail's name.
            k: The most answers to list.
            include_known: Also list the triples of the model's three splits, and those that its ancestors saw.
            among: The only entities that may be listed, or the path of a file with one name on each line. A warning
                counts those that the model lacks.
            symmetric: The name of a relation whose known triples count as known in reverse too, or several names.

        Returns:
            Pairs of a name and its score, best first. A relation has the score that `score` gives its triple.
        """
        if [head, relation, tail].count(None) != 1:
            raise ValueError("give a relation and exactly one of head and tail, or both of those and no relation")
        return self._answer([(head, relation, tail)], k, include_known, among, symmetric)[0]

    def predict_many(
        self,
        queries: Any,
        *,
        k: int = 10,
        include_known: bool = False,
        among: Names | None = None,
        symmetric: Iterable[str] | str = (),
        **reading: Unpack[Reading],
    ) -> list[list[Scored]]:
        """Lists the best answers to many queries, as `predict` does to one.

        Args:
            queries: Triples with "?" for one end or for the relation, in any form that `load_triples` takes.
            k: The most answers to list for each query.
            include_known: As in `predict`.
            among: As in `predict`. It does not restrict relations.
            symmetric: As in `predict`.
            **reading: The options of `load_triples`.

        Returns:
            For each query, its completed triples, best first.
        """
        asked = []
        for row in named_rows(load_triples(queries, relations=[*self.relations, UNKNOWN], **reading)):
            asked.append([None if name == UNKNOWN else name for name in row])
            if UNKNOWN in self.relation_ids and UNKNOWN in row[::2]:  # the graph has a relation of that very name
                asked[-1][1] = row[1]
            if asked[-1].count(None) != 1:
                shown = ", ".join(map(repr, row))
                raise ValueError(f"a query has {UNKNOWN} for exactly one end or for the relation, but one is {shown}")
        return [
            [Scored(h or name, r or name, t or name, score) for name, score in best]
            for (h, r, t), best in zip(asked, self._answer(asked, k, include_known, among, symmetric), strict=True)
        ]

    def complete(
        self,
        *,
        top: int = 100,
        relation: Iterable[str] | str | None = None,
        among: Names | None = None,
        symmetric: Iterable[str] | str = (),
        progress: bool = False,
    ) -> Completion:
        """Lists the likeliest triples that the model's three splits lack, and that its ancestors did not see.

        The order and the confidence are fitted on the validation triples. With too few of those, a warning says that
        the order is unfitted. The work is bounded, so on a large graph only some queries are searched.

        Args:
            top: The most triples to list.
            relation: The name of the only relation to list, or several names.
            among: The only entities that may be a head or a tail, as in `predict`.
            symmetric: As in `predict`. A new link of such a relation is listed in one direction only.
            progress: Show a progress bar, if standard error is a terminal.

        Returns:
            A list of `Link`s, best first, whose `coverage` says what was searched.
        """
        check_count("top", top, least=1)
        relations = None if relation is None else relation_ids_of(relation, self.relation_ids)
        allowed, undirected = among_ids(among, self.entity_ids), relation_ids_of(symmetric, self.relation_ids)
        with torch.inference_mode(False), torch.no_grad():  # the fit turns gradients on, which inference mode forbids
            return complete_graph(self.model, self.dataset, top, relations, allowed, undirected, progress)

    def similar(self, name: str, *, k: int = 10, among: Names | None = None) -> list[tuple[str, float]]:
        """Lists the other trained entities whose vectors, after any encoder, are nearest to an entity's.

        Args:
            name: The entity's name.
            k: The most entities to list.
            among: As in `predict`.

        Returns:
            Pairs of a name and a score, nearest first. The score is the cosine for DistMult and ComplEx, and the
            model's distance, negated, for TransE and RotatE.
        """
        check_count("k", k, least=1)
        entity = int(self._ids([name], [])[0])
        return nearest_entities(self.model, self.dataset, entity, k, among_ids(among, self.entity_ids))

    def read_labels(self, path: str | Path) -> dict[str, str]:
        """Reads the labels of the model's entities and relations.

        Args:
            path: A UTF-8 table, perhaps compressed, with names in its first column and labels in its second. Tabs,
                commas or semicolons separate the cells. Other columns, and rows of other names, are ignored.

        Returns:
            The first label of each name that has one.
        """
        return read_labels(Path(path), {*self.entities, *self.relations})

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

    def _ids(self, entities: list[str], relations: list[str], stacklevel: int = 3) -> tuple[Tensor, Tensor]:
        """Returns the ids of the names. Unknown names are an error, and names that were never trained get a warning."""
        found = []
        groups = ("entity", entities, self.entity_ids), ("relation", relations, self.relation_ids)
        check_names(*groups)
        for (kind, names, numbering), is_trained in zip(groups, self.dataset.trained, strict=True):
            found.append(torch.tensor([numbering[name] for name in names], dtype=torch.int64))
            if untrained := list(dict.fromkeys(names[i] for i in (~is_trained[found[-1]]).nonzero()[:, 0].tolist())):
                more = f", and likewise {len(untrained) - 1:,} more" * (len(untrained) > 1)
                cause = "no training triple has it, so its scores mean nothing"
                warnings.warn(f"the {kind} {untrained[0]!r} was never trained{more}: {cause}", stacklevel=stacklevel)
        return found[0], found[1]

    def _answer(
        self,
        queries: Sequence[Sequence[str | None]],
        k: int,
        include_known: bool,
        among: Names | None,
        symmetric: Iterable[str] | str,
    ) -> list[Ranking]:
        """Answers triples of names, each of which has None for what it asks."""
        check_count("k", k, least=1)
        entities = [name for h, _, t in queries for name in (h, t) if name is not None]
        self._ids(entities, [r for _, r, _ in queries if r is not None], stacklevel=4)
        numberings = self.entity_ids, self.relation_ids, self.entity_ids
        rows = torch.tensor(
            [[-1 if n is None else ids[n] for n, ids in zip(q, numberings, strict=True)] for q in queries]
        )
        if among is not None and (rows[:, 1] < 0).all():
            raise ValueError("among names entities, so it cannot restrict a list of relations")
        allowed, undirected = among_ids(among, self.entity_ids, 4), relation_ids_of(symmetric, self.relation_ids)
        known = rows[:0] if include_known else known_answers(self.dataset, rows, undirected)
        return answer_queries(self.model, self.dataset, rows, k, known, allowed)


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
