"""Puts a graph's candidate triples into one order, by a confidence. docs/completion.md describes the method.

A confidence c is the chance that a triple which is not a validation triple would be in a second held-out sample of the
same size. The two samples are alike and disjoint, so a candidate is a validation triple with the odds c to 1. That is
the likelihood which the fit maximises: binary cross-entropy on the logit log c.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, embedding, logsigmoid

from ..data.dataset import is_among
from .search import Candidates, Search, largest

_LEAST_TO_FIT = 20  # validation triples among the candidates

# These were chosen by two-fold cross-validation on the validation triples of FB15k-237 and CoDEx-S.
_HIDDEN, _PENALTY, _STEPS = 16, 3.0, 100
_SAMPLE = 100_000  # about the most negatives that the fit sees

Confidence = Callable[[Tensor, Tensor, Tensor], Tensor]  # from features, relations and unfitted estimates to logits


class Link(NamedTuple):
    """A triple of names that the data lacks.

    Attributes:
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
    """A list of links, best first. Its `coverage` says what was searched, and what the confidence was fitted on."""

    def __init__(self, links: Iterable[Link] = (), coverage: str = "") -> None:
        super().__init__(links)
        self.coverage = coverage


def complete_graph(search: Search, top: int, relations: Tensor | None, among: Tensor | None) -> Completion:
    """Does the work of `TrainedModel.complete`, on ids."""
    # The fit always sees the whole graph, so that a triple's confidence does not depend on what is asked for.
    found, confidence, fitted = None, None, ""
    if len(search.valid) >= _LEAST_TO_FIT:
        found = search.candidates()
        if (labels := is_among(found.triples, search.valid)).sum() >= _LEAST_TO_FIT:
            confidence = fit(found.features, found.triples[:, 1], found.unfitted, labels, len(search.dataset.relations))
            fitted = f"; the confidence was fitted on {int(labels.sum()):,} validation triples"
    if confidence is None:
        cause = f"under {_LEAST_TO_FIT} validation triples are candidates"
        cause = cause if len(search.valid) else "there are no validation triples"
        warnings.warn(f"{cause}, so the list is in the unfitted order and has no confidence", stacklevel=3)
    if found is None or relations is not None or among is not None:
        found = search.candidates(relations, among)
    return Completion(_best_links(search, found, confidence, top), found.coverage + fitted)


def _best_links(search: Search, found: Candidates, confidence: Confidence | None, top: int) -> list[Link]:
    """The `top` best candidates that are not validation triples, with a symmetric link in its better direction only."""
    logits = found.unfitted if confidence is None else confidence(found.features, found.triples[:, 1], found.unfitted)
    rows = (~is_among(found.triples, search.valid)).nonzero()[:, 0]
    rows = rows[largest(logits[rows], 2 * top)]
    links: dict[tuple[int, ...], Link] = {}
    undirected, names = set(search.symmetric.tolist()), search.dataset.entities
    columns = found.triples[rows], found.scores[rows], logits[rows].double().sigmoid()
    for (h, r, t), score, chance in zip(*(column.tolist() for column in columns), strict=True):
        link = Link(names[h], search.dataset.relations[r], names[t], score, None if confidence is None else chance)
        links.setdefault((t, r, h) if r in undirected and t < h else (h, r, t), link)
    return list(links.values())[:top]


def fit(features: Tensor, relations: Tensor, unfitted: Tensor, labels: Tensor, num_relations: int) -> Confidence:
    """Fits a confidence to C candidates, of which `labels` [C] marks the validation triples. It is deterministic.

    It adds to the unfitted estimate a linear term and one hidden layer, both with a bias for each relation.
    """
    generator, width = torch.Generator().manual_seed(0), features.shape[1]
    mean, deviation = features.mean(0), features.std(0).clamp(min=1e-3)
    bias, by_relation = torch.zeros(1 + _HIDDEN), torch.zeros(num_relations, 1 + _HIDDEN)
    linear, output = torch.zeros(width), torch.zeros(_HIDDEN)
    hidden = torch.randn(width, _HIDDEN, generator=generator) / width**0.5

    def confidence(features: Tensor, relations: Tensor, unfitted: Tensor) -> Tensor:
        inputs, biases = (features - mean) / deviation, embedding(relations, by_relation) + bias
        activations = torch.tanh(inputs @ hidden + biases[:, 1:])
        return unfitted + inputs @ linear + biases[:, 0] + activations @ output

    # The fit sees every positive and a sample of the negatives, which favours the promising ones. Weights undo that.
    chances = (unfitted.argsort(descending=True, stable=True).argsort() + 1) ** -0.5
    chances = (chances * _SAMPLE / chances.sum()).clamp(max=1).masked_fill(labels, 1)
    rows = torch.rand(len(labels), generator=generator) < chances
    inputs = features[rows], relations[rows], unfitted[rows]
    targets, weights = labels[rows].float(), 1 / chances[rows]
    parameters = [parameter.requires_grad_() for parameter in (bias, linear, output, hidden, by_relation)]
    optimizer = torch.optim.LBFGS(parameters, max_iter=_STEPS, history_size=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(logsigmoid(confidence(*inputs)), targets, weights, reduction="sum")
        loss = (loss + _PENALTY * sum(weight.square().sum() for weight in parameters[1:])) / targets.sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return confidence
