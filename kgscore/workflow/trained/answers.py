"""Lists the best entities or relations for queries of ids, and an entity's nearest neighbours."""

import torch
from torch import Tensor

from ... import ops
from ...answer_index import AnswerIndex
from ...models import LinkPredictor
from ...models.decoder import SIDES
from ..data.dataset import Dataset, is_among
from .filters import has_self_loops, restricted, with_reversals

Ranking = list[tuple[str, float]]  # names and their scores, best first

_TRIPLES_AT_ONCE = 1 << 20


def answer_queries(
    model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, known: Tensor, among: Tensor | None
) -> list[Ranking]:
    """Answers queries [B, 3], each of which has -1 for what it asks. No answer makes one of the triples `known`."""
    asks_relation = queries[:, 1] < 0
    entities = iter(_best_entities(model, dataset, queries[~asks_relation], k, known, among))
    relations = iter(_best_relations(model, dataset, queries[asks_relation], k, known) if asks_relation.any() else ())
    return [next(relations if asks else entities) for asks in asks_relation.tolist()]


def _best_entities(
    model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, known: Tensor, among: Tensor | None
) -> list[Ranking]:
    anchors, relations, device = queries[:, ::2].amax(1), queries[:, 1], model.entities.weight.device
    self_loops = torch.stack([anchors, relations, anchors], 1)[~has_self_loops(dataset)[relations]]
    excluded = AnswerIndex(torch.cat([self_loops, known]))
    k, among = min(k, len(dataset.entities if among is None else among)), None if among is None else among.to(device)
    lists: dict[int, Ranking] = {}
    for side in SIDES:
        if not len(rows := (queries[:, 2 if side == "tail" else 0] < 0).nonzero()[:, 0]):
            continue
        anchor, relation = anchors[rows], relations[rows]
        exclude = excluded.tails(anchor, relation) if side == "tail" else excluded.heads(relation, anchor)
        best = model.topk(anchor.to(device), relation.to(device), k, side=side, exclude=exclude.to(device), among=among)
        lists.update(zip(rows.tolist(), _rankings(*best, dataset.entities), strict=True))
    return [lists[row] for row in range(len(queries))]


@torch.no_grad()
def _best_relations(model: LinkPredictor, dataset: Dataset, queries: Tensor, k: int, known: Tensor) -> list[Ranking]:
    """Orders the trained relations by the tail's score."""
    tables, count, may_loop, lists = model.tables(), len(dataset.relations), has_self_loops(dataset), []
    for part in queries.split(max(_TRIPLES_AT_ONCE // count, 1)):
        triples = part.repeat_interleave(count, 0)
        triples[:, 1] = torch.arange(count).repeat(len(part))
        scores = model.decoder.score_ids(*tables, triples.to(tables[0].device)).cpu().view(-1, count)
        allowed = (
            ~is_among(triples, known).view(-1, count) & dataset.trained[1] & (may_loop | (part[:, :1] != part[:, 2:]))
        )
        lists += _best_allowed(scores, allowed, k, dataset.relations)
    return lists


def known_answers(dataset: Dataset, queries: Tensor, symmetric: Tensor) -> Tensor:
    """The true triples [T, 3] that can answer queries [B, 3], which have -1 for what they ask, and perhaps others."""
    asks_relation = queries[:, 1] < 0
    of_entities, heads = queries[~asks_relation], queries[asks_relation, 0]
    parts = [dataset.triples_about(of_entities[:, ::2].amax(1, keepdim=True), of_entities[:, 1])]
    if len(heads):
        parts += [part[torch.isin(part[:, ::2], heads).any(1)] for part in dataset.true_triples]
    return with_reversals(torch.cat(parts), symmetric)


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
