"""Puts a graph's candidate triples into one order, by a confidence that is fitted on its validation triples."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ....models import LinkPredictor
from ...data.dataset import Dataset, distinct, is_among
from ..filters import with_reversals
from .confidence import Confidence, fit
from .roles import largest
from .search import Candidates, Search

_LEAST_TO_FIT = 20  # validation triples among the candidates


class Link(NamedTuple):
    """A triple that the data lacks.

    Attributes:
        head: The head's name.
        relation: The relation's name.
        tail: The tail's name.
        score: The model's score for the tail, as `TrainedModel.score` gives it.
        confidence: The estimated chance that the triple would be in another held-out sample as large as the validation
            split. That understates its chance of being true, unless the graph is nearly complete. It is None if there
            were too few validation triples to fit it.
    """

    head: str
    relation: str
    tail: str
    score: float
    confidence: float | None


class Completion(list[Link]):
    """A list of links, best first.

    Attributes:
        coverage: What was searched, and what the confidence was fitted on, in words.
    """

    def __init__(self, links: Iterable[Link] = (), coverage: str = "") -> None:
        super().__init__(links)
        self.coverage = coverage


def complete_graph(
    model: LinkPredictor,
    dataset: Dataset,
    top: int,
    relations: Tensor | None,
    among: Tensor | None,
    symmetric: Tensor,
    progress: bool,
) -> Completion:
    """Does the work of `TrainedModel.complete`, on ids."""
    ancestry = dataset.ancestry
    inherited, earlier_valid = (part[dataset.has_names(part)] for part in (ancestry.train, ancestry.valid))
    trained = distinct(with_reversals(torch.cat([dataset.train, inherited]), symmetric))
    valid = with_reversals(dataset.valid, symmetric)
    # The validation triples stay candidates until the end, as the fit's positives, unless the model has learned them.
    excluded = torch.cat([trained, with_reversals(torch.cat([dataset.test, earlier_valid]), symmetric)])
    search = Search(model, dataset, trained, excluded, progress)
    known = torch.cat([excluded, valid])

    def candidates(relations: Tensor | None = None, among: Tensor | None = None) -> Candidates:
        found = search.candidates(relations, among)
        pairs = _pair_features(found.triples, trained, known, symmetric, len(dataset.relations))
        return found._replace(features=torch.cat([found.features, pairs], 1))

    # The fit always sees the whole graph, so that a triple's confidence does not depend on what is asked for.
    found, confidence, fitted = None, None, ""
    if len(valid) >= _LEAST_TO_FIT:
        found = candidates()
        if (labels := is_among(found.triples, valid)).sum() >= _LEAST_TO_FIT:
            confidence = fit(found.features, found.triples[:, 1], found.unfitted, labels, len(dataset.relations))
            fitted = f"; the confidence was fitted on {int(labels.sum()):,} validation triples"
    if confidence is None:
        cause = (
            f"under {_LEAST_TO_FIT} validation triples are candidates"
            if len(valid)
            else "there are no validation triples"
        )
        warnings.warn(f"{cause}, so the list is in the unfitted order and has no confidence", stacklevel=3)
    if found is None or relations is not None or among is not None:
        found = candidates(relations, among)
    return Completion(_best_links(found, confidence, top, valid, symmetric, dataset), found.coverage + fitted)


def _best_links(
    found: Candidates, confidence: Confidence | None, top: int, valid: Tensor, symmetric: Tensor, dataset: Dataset
) -> list[Link]:
    """The `top` best candidates that are not validation triples, with a symmetric link in its better direction only."""
    logits = found.unfitted if confidence is None else confidence(found.features, found.triples[:, 1], found.unfitted)
    rows = (~is_among(found.triples, valid)).nonzero()[:, 0]
    rows = rows[largest(logits[rows], 2 * top)]
    links: dict[tuple[int, ...], Link] = {}
    undirected, names = set(symmetric.tolist()), dataset.entities
    columns = found.triples[rows], found.scores[rows], logits[rows].double().sigmoid()
    for (h, r, t), score, chance in zip(*(column.tolist() for column in columns), strict=True):
        link = Link(names[h], dataset.relations[r], names[t], score, None if confidence is None else chance)
        links.setdefault((t, r, h) if r in undirected and t < h else (h, r, t), link)
    return list(links.values())[:top]


def _pair_features(triples: Tensor, trained: Tensor, known: Tensor, symmetric: Tensor, num_relations: int) -> Tensor:
    """[C, 4]: whether any training triple links the two entities; whether the reversed triple is known; the share of
    the relation's training triples whose reversal is one too; and the product of the last two."""
    pair = torch.tensor([1, 0, 1])
    is_linked = is_among(triples * pair, torch.cat([trained, trained.flip(1)]) * pair)
    # A self-loop is its own reversal, and a symmetric link has its reversal's label, so either would reveal the label.
    is_directed = (triples[:, 0] != triples[:, 2]) & ~torch.isin(triples[:, 1], symmetric)
    is_reversed = is_among(triples.flip(1), known) & is_directed
    mutual = trained[:, 1].bincount(is_among(trained.flip(1), trained).float(), num_relations)
    shares = (mutual / trained[:, 1].bincount(minlength=num_relations).clamp(min=1))[triples[:, 1]]
    return torch.stack([is_linked, is_reversed, shares, is_reversed * shares], 1)
