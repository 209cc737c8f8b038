"""Lists the best entities or relations for queries of ids, and an entity's nearest neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...answer_index import AnswerIndex
from ...models import LinkPredictor
from ..data.dataset import Dataset, is_among

Ranking = list[tuple[str, float]]  # names and their scores, best first
Known = Callable[[Tensor], Tensor]  # from true triples [T, 3] to the triples that may not be listed

_TRIPLES_AT_ONCE = 1 << 20


@torch.no_grad()
def answer_queries(
    model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, among: Tensor | None, known: Known
) -> list[Ranking]:
    """Answers queries [B, 3], each of which has -1 for what it asks."""
    lists: dict[int, Ranking] = {}
    for column, asked in enumerate(("head", "relation", "tail")):
        if len(rows := (queries[:, column] < 0).nonzero()[:, 0]):
            best = _best_relations if asked == "relation" else partial(_best_entities, side=asked, among=among)
            lists.update(zip(rows.tolist(), best(model, dataset, queries[rows], k, known), strict=True))
    return [lists[row] for row in range(len(queries))]


def _best_entities(
    model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, known: Known, side: Any, among: Tensor | None
) -> list[Ranking]:
    anchors, relations, device = queries[:, ::2].amax(1), queries[:, 1], model.entities.weight.device
    self_loops = torch.stack([anchors, relations, anchors], 1)[~has_self_loops(dataset)[relations]]
    excluded = AnswerIndex(torch.cat([self_loops, known(dataset.triples_about(anchors[:, None], relations))]))
    exclude = excluded.tails(anchors, relations) if side == "tail" else excluded.heads(relations, anchors)
    k, among = min(k, len(dataset.entities if among is None else among)), None if among is None else among.to(device)
    best = model.topk(anchors.to(device), relations.to(device), k, side=side, exclude=exclude.to(device), among=among)
    return _rankings(*best, dataset.entities)


def _best_relations(model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, known: Known) -> list[Ranking]:
    """Orders the trained relations by the tail's score."""
    tables, count, may_loop, lists = model.tables(), len(dataset.relations), has_self_loops(dataset), []
    excluded = known(torch.cat([part[torch.isin(part[:, ::2], queries[:, 0]).any(1)] for part in dataset.true_triples]))
    for part in queries.split(max(_TRIPLES_AT_ONCE // count, 1)):
        triples = part.repeat_interleave(count, 0)
        triples[:, 1] = torch.arange(count).repeat(len(part))
        scores = model.decoder.score_ids(*tables, triples.to(tables[0].device)).cpu().view(-1, count)
        is_possible = dataset.trained[1] & (may_loop | (part[:, :1] != part[:, 2:]))
        lists += _best_allowed(scores, is_possible & ~is_among(triples, excluded).view(-1, count), k, dataset.relations)
    return lists


@torch.no_grad()
def nearest_entities(model: LinkPredictor, dataset: Dataset, entity: int, k: int, among: Tensor | None) -> Ranking:
    """Does the work of `TrainedModel.similar`."""
    table, metric = model.entity_table(), model.decoder.metric
    scores = ops.score(table[entity, None], table, metric=metric)
    if metric == "dot":
        norms = torch.linalg.vector_norm(table, dim=1)
        scores = (scores / (norms * norms[entity])).nan_to_num().clamp(-1, 1)
    allowed = restricted(dataset.trained[0], among) & (torch.arange(len(table)) != entity)
    return _best_allowed(scores.cpu(), allowed, k, dataset.entities)[0]


def _best_allowed(scores: Tensor, allowed: Tensor, k: int, names: list[str]) -> list[Ranking]:
    scores, ids = scores.masked_fill(~allowed, -torch.inf).sort(dim=1, descending=True, stable=True)
    return _rankings(scores[:, :k], ids[:, :k].masked_fill(scores[:, :k] == -torch.inf, -1), names)


def _rankings(scores: Tensor, ids: Tensor, names: list[str]) -> list[Ranking]:
    """Names the ids [B, k], and drops the empty slots, which have the id -1."""
    rows = zip(ids.tolist(), scores.tolist(), strict=True)
    return [[(names[i], score) for i, score in zip(*row, strict=True) if i >= 0] for row in rows]


def with_reversals(triples: Tensor, symmetric: Tensor) -> Tensor:
    """Adds to triples [T, 3] the reversal of each one whose relation is among the ids `symmetric`."""
    return torch.cat([triples, triples[torch.isin(triples[:, 1], symmetric)].flip(1)])


def has_self_loops(dataset: Dataset) -> Tensor:
    """Marks the relations that link some entity to itself, as [R] bool. No other relation is offered a self-loop."""
    looping = torch.cat([split[split[:, 0] == split[:, 2], 1] for split in dataset.splits])
    return looping.bincount(minlength=len(dataset.relations)) > 0


def restricted(mask: Tensor, ids: Tensor | None) -> Tensor:
    """Clears a mask outside the positions `ids`. With None, the mask stays whole."""
    return mask if ids is None else mask & (ids.bincount(minlength=len(mask)) > 0)
