"""A trained model with its names: predictions, scores and test metrics in the user's own terms."""

import difflib
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...answer_index import AnswerIndex
from ...models import LinkPredictor
from ...models.decoder import SIDES
from ...runtime.checks import check_choice, check_count
from ..data.dataset import Dataset, Paths
from ..data.folders import read_lines
from ..data.text import cell_text
from ..data.triples import Triples, load_triples
from ..training.checkpoint import load_checkpoint
from ..training.recipe import Recipe
from .export import export_vectors
from .plot import plot_history
from .report import Report, make_report

UNKNOWN = "?"  # in a query, the end to predict
_NAMES_SHOWN = 5  # in a message about unknown names

Names = Iterable[str] | str | os.PathLike[str]  # or the path of a file with one on each line


class Scored(NamedTuple):
    head: str
    relation: str
    tail: str
    score: float


class TrainedModel:
    """`model` is the `LinkPredictor`; its ids are positions in `entities` and `relations`.

    A method that reads triples takes what `load_triples` takes, and passes its further keywords to that.
    """

    # As class attributes, these also serve the objects that were saved before they existed.
    recipe: Recipe | None = None
    history: Sequence[dict[str, Any]] = ()

    def __init__(
        self, model: LinkPredictor, dataset: Dataset, recipe: Recipe | None = None, history: Sequence[Any] = ()
    ) -> None:
        self.model, self.dataset, self.recipe, self.history = model.eval(), dataset, recipe, list(history)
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
        among: Names | None = None,
    ) -> list[tuple[str, float]]:
        """The best k names, with their scores, for the end that is not given.

        Triples in any split of the data that the model was trained with are left out, unless `include_known`. So is the
        given entity, unless the relation links some entity to itself. `among` has the only names that may be listed.
        """
        given = head if tail is None else tail
        if given is None or (head is not None and tail is not None):
            raise ValueError("give exactly one of head and tail")
        anchors, kinds = self._ids([given], [relation])
        return self._best(anchors, kinds, torch.tensor([tail is None]), k, include_known, among)[0]

    def predict_many(
        self, queries: Any, *, k: int = 10, include_known: bool = False, among: Names | None = None, **reading: Any
    ) -> list[list[Scored]]:
        """What `predict` lists for each of the triples, which have "?" for one end."""
        rows = _named(load_triples(queries, relations=self.relation_ids, **reading))
        for row in rows:
            if (row[0] == UNKNOWN) == (row[2] == UNKNOWN):
                raise ValueError(f"a query has {UNKNOWN} for exactly one end, but one is {', '.join(map(repr, row))}")
        anchors, kinds = self._ids([h if t == UNKNOWN else t for h, _, t in rows], [r for _, r, _ in rows])
        asks_tail = torch.tensor([t == UNKNOWN for _, _, t in rows])
        return [
            [Scored(h, r, name, score) if t == UNKNOWN else Scored(name, r, t, score) for name, score in best]
            for (h, r, t), best in zip(
                rows, self._best(anchors, kinds, asks_tail, k, include_known, among), strict=True
            )
        ]

    @torch.no_grad()
    def score(self, triples: Any, *, side: str = "tail", **reading: Any) -> list[Scored]:
        """Each triple with the score that `predict` gives its `side`, as the answer to the other two."""
        check_choice("side", side, SIDES)
        given = load_triples(triples, relations=self.relation_ids, **reading)
        entities, kinds = self._ids(given.entities, given.relations)
        ids = torch.stack([entities[given.ids[:, 0]], kinds[given.ids[:, 1]], entities[given.ids[:, 2]]], 1)
        if side == "head":
            ids = ids.flip(1) + torch.tensor([0, len(self.relations), 0])
        table, relations = self.model.tables()
        scores = self.model.decoder.score_ids(table, relations, ids.to(table.device))
        return [Scored(*row, score) for row, score in zip(_named(given), scores.tolist(), strict=True)]

    def evaluate(self, path: Paths | None = None, *, include_trained: bool = False, **reading: Any) -> Report:
        """Tests on the whole of a folder's test file, or on the triples of a file that are not training triples.

        With no path, or with the data that training split, it tests on the triples held out then.
        `include_trained` tests on every triple of a file, that one too.
        """
        return make_report(self.model, self.dataset, path, include_trained, reading)

    def export(self, folder: str | Path, *, force: bool = False) -> list[Path]:
        """Writes the vectors that the decoder sees as .npy files, and their names, one a line. Gives the paths."""
        return export_vectors(self.model, self.dataset, folder, force)

    def plot(self, path: str | Path, *, force: bool = False) -> None:
        """Draws `history`. It needs matplotlib."""
        plot_history(self.history, path, force)

    def _ids(self, entities: list[str], relations: list[str]) -> tuple[Tensor, Tensor]:
        """Warns of names that only held-out triples have."""
        found = []
        groups = ("entity", entities, self.entity_ids), ("relation", relations, self.relation_ids)
        if lacks := [
            _describe_unknown(kind, unknown, ids)
            for kind, names, ids in groups
            if (unknown := _unknown(kind, names, ids))
        ]:
            raise ValueError("; and ".join(lacks))
        for (kind, names, numbering), is_trained in zip(groups, self.dataset.trained, strict=True):
            found.append(torch.tensor([numbering[name] for name in names]))
            if untrained := list(dict.fromkeys(names[i] for i in (~is_trained[found[-1]]).nonzero()[:, 0].tolist())):
                more = f", and likewise {len(untrained) - 1:,} more" * (len(untrained) > 1)
                cause = "no training triple has it, so its scores mean nothing"
                warnings.warn(f"the {kind} {untrained[0]!r} was never trained{more}: {cause}", stacklevel=3)
        return found[0], found[1]

    def _best(
        self, anchors: Tensor, kinds: Tensor, asks_tail: Tensor, k: int, include_known: bool, among: Names | None
    ) -> list[list[tuple[str, float]]]:
        check_count("k", k, least=1)
        device, true = self.model.entities.weight.device, self.dataset.triples_about(anchors[:, None], kinds)
        allowed = None if among is None else self._allowed(among).to(device)
        loops = torch.cat([split[split[:, 0] == split[:, 2], 1] for split in self.dataset.splits])
        selves = torch.stack([anchors, kinds, anchors], 1)[~torch.isin(kinds, loops)]
        barred = AnswerIndex(selves if include_known else torch.cat([selves, true]))
        k, lists = min(k, len(self.entities if allowed is None else allowed)), {}
        for side, rows in (("tail", asks_tail.nonzero()[:, 0]), ("head", (~asks_tail).nonzero()[:, 0])):
            if not len(rows):
                continue
            anchor, kind = anchors[rows], kinds[rows]
            exclude = (barred.tails(anchor, kind) if side == "tail" else barred.heads(kind, anchor)).to(device)
            best = self.model.topk(anchor.to(device), kind.to(device), k, side=side, exclude=exclude, among=allowed)
            for row, scores, ids in zip(rows.tolist(), best[0].tolist(), best[1].tolist(), strict=True):
                lists[row] = [(self.entities[i], score) for i, score in zip(ids, scores, strict=True) if i >= 0]
        return [lists[row] for row in range(len(anchors))]

    def _allowed(self, among: Names) -> Tensor:
        if isinstance(among, (str, os.PathLike)):
            # A spreadsheet puts quotes round a name with a comma in it.
            among = [line if line in self.entity_ids else cell_text(line, "\t") for line in read_lines(Path(among))]
        if not (names := list(among)):
            raise ValueError("among must have at least one name, got none")
        unknown = _unknown("entity", names, self.entity_ids)
        if not (ids := [self.entity_ids[name] for name in names if name in self.entity_ids]):
            raise ValueError(_describe_unknown("entity", unknown, self.entity_ids))
        if unknown:
            warnings.warn(f"{_describe_unknown('entity', unknown)}; among goes on with the rest", stacklevel=4)
        return torch.tensor(ids)


def _named(triples: Triples) -> list[tuple[str, str, str]]:
    return [(triples.entities[h], triples.relations[r], triples.entities[t]) for h, r, t in triples.ids.tolist()]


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
    """The best epoch of a model that ``kgscore train --out`` wrote."""
    checkpoint = load_checkpoint(path, training=False)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which must not disturb the caller's stream
        model = checkpoint.recipe.build(checkpoint.dataset, checkpoint.weights)
    return TrainedModel(model.to(device), checkpoint.dataset, checkpoint.recipe, checkpoint.training["history"])
