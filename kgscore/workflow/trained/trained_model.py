"""A trained model with its names: predictions, missing links, scores and test metrics by name."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch
from torch import Tensor
from typing_extensions import Unpack

from ...models import LinkPredictor
from ...options import Side
from ...runtime.checks import check_count
from ..data.dataset import Dataset, Paths
from ..data.files import import_extra
from ..data.numbering import named_rows
from ..data.triples import Reading, load_triples
from ..training.checkpoint import load_checkpoint
from ..training.recipe import Recipe
from ..writing import Writer, write_files
from .answers import Ranking, answer_queries, nearest_entities, with_reversals
from .completion import Completion, complete_graph
from .names import Names, among_ids, ids_of, read_labels
from .report import Report, make_report
from .search import Search

History = Sequence[dict[str, Any]]
UNKNOWN = "?"  # in a query, the part to predict


class Scored(NamedTuple):
    """A triple of names, and its score: a logit, best compared with the other scores of the same query."""

    head: str
    relation: str
    tail: str
    score: float


class TrainedModel:
    """A model that takes and gives names, with the `dataset` and `recipe` of its training. `load_model` makes one.

    Args:
        model: The `LinkPredictor`, with an inverse for each relation. It is put in evaluation mode.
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
    history: History = ()

    def __init__(
        self, model: LinkPredictor, dataset: Dataset, recipe: Recipe | None = None, history: History = ()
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
        """Lists the `k` best answers to one query. Give two names of a triple, and it predicts the third.

        No answer links an entity to itself, unless some triple of that relation does.

        Args:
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
        """Lists each query's best completed triples, under the options of `predict` and of `load_triples`.

        The `queries` are triples with "?" for one end or for the relation, in any form that `load_triples` takes.
        `among` does not restrict relations.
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
        """Lists the `top` likeliest triples that the model's three splits lack, and that its ancestors did not see.

        The order and the confidence are fitted on the validation triples. With too few of those, a warning says that
        the order is unfitted. The work is bounded, so on a large graph only some queries are searched.

        Args:
            relation: The name of the only relation to list, or several names.
            among: The only entities that may be a head or a tail, as in `predict`.
            symmetric: As in `predict`. A new link of such a relation is listed in one direction only.
            progress: Show a progress bar, if standard error is a terminal.
        """
        check_count("top", top, least=1)
        relations = None if relation is None else ids_of(("relation", relation, self.relation_ids))[0]
        allowed, (undirected,) = among_ids(among, self.entity_ids), ids_of(("relation", symmetric, self.relation_ids))
        with torch.inference_mode(False), torch.no_grad():  # the fit turns gradients on, which inference mode forbids
            return complete_graph(Search(self.model, self.dataset, undirected, progress), top, relations, allowed)

    def similar(self, name: str, *, k: int = 10, among: Names | None = None) -> list[tuple[str, float]]:
        """Lists the `k` other trained entities whose vectors, after any encoder, are nearest to an entity's.

        Each name has a score: the cosine for DistMult and ComplEx, and the model's distance, negated, for TransE and
        RotatE. `among` is as in `predict`.
        """
        check_count("k", k, least=1)
        entity = int(self._ids([name], [])[0])
        return nearest_entities(self.model, self.dataset, entity, k, among_ids(among, self.entity_ids))

    def read_labels(self, path: str | Path) -> dict[str, str]:
        """Reads the first label of each of the model's entities and relations that has one.

        The file is a UTF-8 table, perhaps compressed, with names in its first column and labels in its second. Tabs,
        commas or semicolons separate the cells. Other columns, and rows of other names, are ignored.
        """
        return read_labels(Path(path), {*self.entities, *self.relations})

    @torch.no_grad()
    def score(self, triples: Any, *, side: Side = "tail", **reading: Unpack[Reading]) -> list[Scored]:
        """Scores triples of names, in any form and under any options that `load_triples` takes.

        Heads are predicted through inverse relations, so a triple has a score for each `side`: the one that `predict`
        gives that end.
        """
        given = load_triples(triples, relations=self.relation_ids, **reading)
        entities, relations = self._ids(given.entities, given.relations)
        heads, kinds, tails = given.ids.T
        ids = torch.stack([entities[heads], relations[kinds], entities[tails]]).to(self.model.entities.weight.device)
        scores = self.model.score_triples(ids[0], ids[1], ids[2], side)
        return [Scored(h, r, t, score) for (h, r, t), score in zip(named_rows(given), scores.tolist(), strict=True)]

    def evaluate(
        self, path: Paths | None = None, *, include_trained: bool = False, **reading: Unpack[Reading]
    ) -> Report:
        """Computes filtered test metrics, and counts the triples that could mislead.

        Args:
            path: A folder, whose whole test file is tested, or files, whose triples are tested unless they are training
                triples. With no path, or with the data that training split, the triples held out then are tested.
            include_trained: Test every triple of the files, and those that only an ancestor of the model trained on.
            **reading: The options of `load_triples`.
        """
        return make_report(self.model, self.dataset, path, include_trained, reading)

    @torch.no_grad()
    def export(self, folder: str | Path, *, force: bool = False) -> list[Path]:
        """Writes the vectors that the decoder sees as .npy files, and their names as text. Returns the five paths.

        A missing folder is made. Files are replaced only with `force`, and after a failure they are as they were.
        """
        entities, relations = (table.detach().cpu().numpy() for table in self.model.tables())
        count = len(self.relations)
        arrays = {"entities": entities, "relations": relations[:count], "inverse_relations": relations[count:]}
        writers: dict[Path, Writer] = {Path(folder, f"{key}.npy"): partial(_write_array, arrays[key]) for key in arrays}
        for kind, names in (("entities", self.entities), ("relations", self.relations)):
            # Readers differ on where a line ends, and `splitlines` knows the most such characters, U+2028 for one.
            if broken := [name for name in names if len(f"{name}.".splitlines()) > 1]:
                raise ValueError(
                    f"{kind}.txt has one name a line, but {len(broken):,} of the names, such as {broken[0]!r}, have "
                    f"a character that ends a line; in Python, a loaded model has the names as .{kind}, and the "
                    "vectors as .model.tables()"
                )
            writers[Path(folder, f"{kind}.txt")] = methodcaller("write", "\n".join([*names, ""]).encode())
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_files(writers, force)
        return list(writers)

    def plot(self, path: str | Path, *, force: bool = False) -> None:
        """Draws the loss and the validation MRR by epoch. It needs matplotlib, and replaces a file only with `force`.

        The path's suffix gives the format, such as .svg or .pdf, and with none it is PNG.
        """
        plot_history(self.history, path, force)

    def _ids(self, entities: list[str], relations: list[str], stacklevel: int = 3) -> tuple[Tensor, Tensor]:
        """Returns the ids of the names. Unknown names are an error, and names that were never trained get a warning."""
        groups = ("entity", entities, self.entity_ids), ("relation", relations, self.relation_ids)
        found = ids_of(*groups)
        for (kind, names, _), ids, is_trained in zip(groups, found, self.dataset.trained, strict=True):
            if untrained := list(dict.fromkeys(names[i] for i in (~is_trained[ids]).nonzero()[:, 0].tolist())):
                more = f", and likewise {len(untrained) - 1:,} more" * (len(untrained) > 1)
                cause = "no training triple has it, so its scores mean nothing"
                warnings.warn(f"the {kind} {untrained[0]!r} was never trained{more}: {cause}", stacklevel=stacklevel)
        return found[0], found[1]

    def _answer(
        self, queries: list[Any], k: int, include_known: bool, among: Names | None, symmetric: Iterable[str] | str
    ) -> list[Ranking]:
        """Answers triples of names, each of which has None for what it asks."""
        check_count("k", k, least=1)
        is_given = torch.tensor([[name is not None for name in query] for query in queries])
        entities = [name for h, _, t in queries for name in (h, t) if name is not None]
        rows, ids = torch.full(is_given.shape, -1), self._ids(entities, [r for _, r, _ in queries if r is not None], 4)
        rows[:, ::2][is_given[:, ::2]], rows[is_given[:, 1], 1] = ids
        if among is not None and not is_given[:, 1].any():
            raise ValueError("among names entities, so it cannot restrict a list of relations")
        (undirected,) = ids_of(("relation", symmetric, self.relation_ids))
        known = (lambda true: true[:0]) if include_known else (lambda true: with_reversals(true, undirected))
        return answer_queries(self.model, self.dataset, rows, k, among_ids(among, self.entity_ids, 4), known)


def load_model(path: str | Path, device: torch.device | str = "cpu") -> TrainedModel:
    """Loads the best epoch of a file that `kgscore train --out` wrote, with its names and its data.

    It reads none of the training state, and runs no code from the file. A file that is damaged, is not a model or comes
    from a newer kgscore raises ValueError.
    """
    checkpoint = load_checkpoint(path, training=False)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which must not disturb the caller's stream
        model = checkpoint.recipe.build(checkpoint.dataset, checkpoint.weights)
    return TrainedModel(model.to(device), checkpoint.dataset, checkpoint.recipe, checkpoint.training["history"])


def _write_array(array: Any, file: BinaryIO) -> None:
    # Given a real file, NumPy writes through a C buffer of its own, and misses a full disk when it flushes that.
    stream: Any = SimpleNamespace(write=file.write)
    numpy.save(stream, array)


def plot_history(history: History, path: str | Path, force: bool) -> None:
    """Does the work of `TrainedModel.plot`, for which `kgscore info` need not load the weights."""
    if not history:
        raise ValueError("the model has no curve: its first epoch has not ended, or version 0.1.0 trained it")
    figure = import_extra("matplotlib.figure", "plot", "drawing").Figure(figsize=(9, 3.5), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("loss", "mrr"), ("loss", "validation MRR"), strict=True):
        values = [math.nan if epoch[key] is None else epoch[key] for epoch in history]
        axes.plot([epoch["epoch"] for epoch in history], values, marker=".")
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
    image_format = Path(path).suffix[1:].lower() or "png"
    write_files({Path(path): lambda file: figure.savefig(file, format=image_format)}, force)
