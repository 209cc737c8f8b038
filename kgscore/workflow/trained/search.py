"""Finds candidate triples with a bounded number of top-k queries, and describes each one by a few numbers.

A *role* is one end of a relation: role r is the head of relation r, and role R + r is its tail. So a role is also the
row of the relation table through which an entity in that role asks for the other end. A query is stored as one integer,
`entity * 2R + role`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from tqdm import tqdm

from ...answer_index import AnswerIndex
from ...answers import Answers
from ...models import LinkPredictor
from ..data.dataset import Dataset, count_of, distinct, is_among
from .answers import has_self_loops, restricted, with_reversals

# Roles beyond this number share the rows and columns of the co-occurrence matrix, which keeps it within 64 MB.
_MOST_SLOTS = 4096
_ENTITIES_AT_ONCE = 2048

# A round asks at most this many queries, and fewer on a large table, so that it takes about 100 seconds of one core.
_MOST_QUERIES = 200_000
_MULTIPLY_ADDS = 10**13
_SELECTION_COST = 50  # the multiply-adds that top-k's bookkeeping for one entity is worth
_MODULUS_COST = 10  # how much slower RotatE's metric is, which the screen does not serve
# The first round lists about this many answers in all, within these limits for each query.
_ANSWERS, _LEAST_K, _MOST_K = 1_000_000, 10, 1000
_MOST_CANDIDATES = 500_000
_QUERIES_AT_ONCE = 1024
_LEAST_AFFINITY = 1e-3  # is added to every affinity, to keep its logarithm finite


class Roles:
    """Counts each query's answers in the distinct training triples, and how often one entity plays two roles.

    Attributes:
        count: The number of roles, 2R.
        queries: The queries that have an answer, ascending.
        degrees: The number of triples of each entity [N].
    """

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        self.count = 2 * num_relations
        self.queries, self._answer_counts = self.queries_of(triples).unique(return_counts=True)
        self.degrees = triples[:, ::2].flatten().bincount(minlength=num_entities)
        slots = min(self.count, _MOST_SLOTS)
        self._slot_of = torch.arange(self.count) % slots
        entities = self.queries // self.count
        self._played = Answers.from_pairs(entities, self._slot_of[self.queries % self.count], num_entities)
        together = torch.zeros(slots, slots)
        for some, first in zip(*(part.split(_ENTITIES_AT_ONCE) for part in self._played.pairs()), strict=True):
            rows, second = self._played[some].pairs()
            together.index_put_((first[rows], second), torch.ones(()), accumulate=True)
        self._shares = together / together.diagonal().clamp(min=1)[:, None]  # P(second role | first role)

    def queries_of(self, triples: Tensor) -> Tensor:
        """Returns [T, 2]: the query that each triple's tail answers, and the query that its head answers."""
        return triples[:, ::2] * self.count + triples[:, 1:2] + torch.tensor([0, self.count // 2])

    def answer_counts(self, queries: Tensor) -> Tensor:
        """Returns the number of training answers of each query."""
        return count_of(queries, self.queries, self._answer_counts)

    def affinities(self, queries: Tensor) -> Tensor:
        """Returns how well each query's entity suits its role, from 0 to 1. See `_affinities`."""
        entities, slots = queries // self.count, self._slot_of[queries % self.count, None]
        parts = zip(entities.split(_ENTITIES_AT_ONCE), slots.split(_ENTITIES_AT_ONCE), strict=True)
        return torch.cat([self._affinities(some).gather(1, their_slots)[:, 0] for some, their_slots in parts])

    def best_queries(self, entities: Tensor, roles: Tensor, limit: int) -> tuple[Tensor, int]:
        """Chooses among the queries of some entities and roles, both given as masks.

        Returns:
            At most `limit` queries: those with the most training answers, and then those that have none but whose
            entity suits the role best. Also the number of queries with a training answer that there were to choose.
        """
        answered = entities[self.queries // self.count] & roles[self.queries % self.count]
        chosen = self.queries[answered][largest(self._answer_counts[answered], limit)]
        room, role_ids = limit - len(chosen), roles.nonzero()[:, 0]
        others, affinities, floor = chosen[:0], torch.empty(0), 0.0
        for some in entities.nonzero()[:, 0].split(_ENTITIES_AT_ONCE) if room else ():
            values = self._affinities(some)[:, self._slot_of[role_ids]]
            rows, columns = (values > floor).nonzero(as_tuple=True)
            queries = some[rows] * self.count + role_ids[columns]
            is_new = self.answer_counts(queries) == 0
            others = torch.cat([others, queries[is_new]])
            affinities = torch.cat([affinities, values[rows, columns][is_new]])
            if len(others) > room:
                kept = largest(affinities, room)
                others, affinities, floor = others[kept], affinities[kept], float(affinities[kept].min())
        return torch.cat([chosen, others]), int(answered.sum())

    def _affinities(self, entities: Tensor) -> Tensor:
        """For each entity and each role's slot: the share of entities that play that role, among those that play one of
        this entity's roles, averaged over this entity's roles. It is 0 for a gene as the tail of "treats"."""
        played = self._played[entities]
        sizes = played.ends - played.starts
        return embedding_bag(played.pairs()[1], self._shares, sizes.cumsum(0) - sizes, mode="mean")


def largest(values: Tensor, count: int) -> Tensor:
    """The positions of at most `count` of the largest values, largest first. Ties go to the earlier position."""
    return values.argsort(descending=True, stable=True)[:count]


class Candidates(NamedTuple):
    """Triples that may be missing."""

    triples: Tensor  # [C, 3]
    scores: Tensor  # [C], with the tail as the answer
    unfitted: Tensor  # [C], the log of a rough estimate of the chance that the triple is missing
    features: Tensor  # [C, F]
    coverage: str  # what was searched, in words


class Search:
    """Asks a model's queries, and remembers a summary of each one's best answers.

    Attributes:
        trained: The distinct triples that the model has learned. Like `valid`, they include those of the `symmetric`
            relations in reverse.
        valid: The validation triples. They stay candidates, as the fit's positives, unless the model has learned them.
    """

    def __init__(self, model: LinkPredictor, dataset: Dataset, symmetric: Tensor, progress: bool) -> None:
        self.decoder, self.tables, self.progress = model.decoder, model.tables(), progress
        self.device, self.dataset, self.symmetric = self.tables[0].device, dataset, symmetric
        train, self.valid, test, inherited, earlier_valid = (with_reversals(x, symmetric) for x in dataset.true_triples)
        self.trained = distinct(torch.cat([train, inherited]))
        self.roles = Roles(self.trained, len(dataset.entities), len(dataset.relations))
        excluded = torch.cat([self.trained, test, earlier_valid])
        self.excluded, self.known = AnswerIndex(excluded).to(self.device), torch.cat([excluded, self.valid])
        self.may_loop = has_self_loops(dataset).repeat(2)
        self.bias = torch.where(dataset.trained[0], 0.0, -torch.inf).to(self.device)
        count, width = self.tables[0].shape
        cost = count * (width + _SELECTION_COST) * (_MODULUS_COST if self.decoder.metric == "modulus" else 1)
        self.limit = max(1, min(_MOST_QUERIES, _MULTIPLY_ADDS // cost))
        self.asked, self.summaries = torch.empty(0, dtype=torch.int64), torch.empty(0, 2)

    def candidates(self, relations: Tensor | None = None, among: Tensor | None = None) -> Candidates:
        """Searches in two rounds: for the best answers of promising queries, and then from those answers' side.

        `relations` and `among` are the ids of the only relations to search, and of the only heads and tails.
        """
        entities, kinds = map(restricted, self.dataset.trained, (among, relations))
        queries, answered = self.roles.best_queries(entities, kinds.repeat(2), self.limit)
        triples = self._summarised(self._propose(queries, among))
        used = int((self.roles.answer_counts(queries) > 0).sum())
        coverage = (
            f"{len(triples):,} candidates from {used:,} of the {answered:,} queries that have a training answer"
            f"{', those with the most,' * (used < answered)} and from {len(queries) - used:,} that have none"
        )
        return self._describe(triples, coverage)

    def _propose(self, queries: Tensor, among: Tensor | None) -> Tensor:
        """The most promising of the queries' best answers, as triples [C, 3], best first. Some come from both sides."""
        k = min(max(_ANSWERS // max(len(queries), 1), _LEAST_K), _MOST_K)
        scores, answers = self._ask(queries, k, among, "searching")
        expected = self.roles.answer_counts(queries) + self.roles.affinities(queries)
        promise = (scores - _summary(scores)[:, :1] + expected.log()[:, None] / 2).flatten()
        places = (answers.flatten() >= 0).nonzero()[:, 0]
        places = places[largest(promise[places], _MOST_CANDIDATES)]
        asking, count = queries[places // scores.shape[1]], self.roles.count
        triples = torch.stack([asking // count, asking % (count // 2), answers.flatten()[places]], 1)
        return torch.where((asking % count < count // 2)[:, None], triples, triples.flip(1))

    def _summarised(self, triples: Tensor) -> Tensor:
        """Asks the earliest triples' queries that lack a summary. Returns the distinct triples that then have both."""
        queries = self.roles.queries_of(triples)
        lacking, groups = queries[~torch.isin(queries, self.asked)].unique(return_inverse=True)
        firsts = lacking.scatter_reduce(0, groups, torch.arange(len(groups)), "amin", include_self=False)
        self._ask(lacking[largest(-firsts, self.limit)], _LEAST_K, None, "checking")
        return distinct(triples[torch.isin(queries, self.asked).all(1)])

    def _ask(self, queries: Tensor, k: int, among: Tensor | None, label: str) -> tuple[Tensor, Tensor]:
        """The scores and the ids [Q, k] of each query's best new answers, as `topk` gives them."""
        k, count = min(k, len(self.bias)), self.roles.count
        anchors, roles, subset = queries // count, queries % count, None if among is None else among.to(self.device)
        scores, answers = torch.empty(len(queries), k + 1), torch.empty(len(queries), k + 1, dtype=torch.int64)
        hidden = None if self.progress else True
        with tqdm(desc=label, total=len(queries), unit=" queries", leave=False, disable=hidden) as bar:
            for asks_tail in (True, False):
                for rows in ((roles < count // 2) == asks_tail).nonzero()[:, 0].split(_QUERIES_AT_ONCE):
                    anchor, role = anchors[rows].to(self.device), roles[rows].to(self.device)
                    index, relation = self.excluded, role % (count // 2)
                    known = index.tails(anchor, relation) if asks_tail else index.heads(relation, anchor)
                    vectors = self.tables[0][anchor], self.tables[1][role], self.tables[0]
                    best = self.decoder.topk(*vectors, k + 1, exclude=known, bias=self.bias, among=subset)
                    scores[rows], answers[rows] = best[0].cpu(), best[1].cpu()
                    bar.update(len(rows))
        # The spare answer takes the place of a self-loop, which TransE and DistMult often put first.
        loops = (answers == anchors[:, None]) & ~self.may_loop[roles, None]
        scores, order = scores.masked_fill_(loops, -torch.inf).sort(dim=1, descending=True, stable=True)
        scores, answers = scores[:, :k], answers.masked_fill_(loops, -1).gather(1, order[:, :k])
        if among is None:
            self.asked, order = torch.cat([self.asked, queries]).sort(stable=True)
            self.summaries = torch.cat([self.summaries, _summary(scores)])[order]
        return scores, answers

    def _describe(self, triples: Tensor, coverage: str) -> Candidates:
        """Computes the features. Most have two columns: with the tail as the answer, and with the head."""
        sides = triples, triples.flip(1) + torch.tensor([0, self.roles.count // 2, 0])
        scores = torch.stack([self.decoder.score_ids(*self.tables, ids.to(self.device)) for ids in sides], 1)
        scores = scores.to("cpu", torch.float32)
        queries, groups = self.roles.queries_of(triples).unique(return_inverse=True)
        log_sums, spreads = self.summaries[torch.searchsorted(self.asked, queries)][groups].unbind(2)
        counts, affinities = self.roles.answer_counts(queries)[groups], self.roles.affinities(queries)[groups]
        log_shares, affinities = scores - log_sums, affinities + _LEAST_AFFINITY
        columns = [scores, log_shares, log_shares.exp(), spreads, counts.log1p(), counts > 0, affinities.log()]
        features = torch.cat([*columns, self.roles.degrees[triples[:, ::2]].log1p(), self._pair_features(triples)], 1)
        unfitted = (log_shares + (counts + affinities).log()).mean(1)
        return Candidates(triples, scores[:, 0], unfitted, features, coverage)

    def _pair_features(self, triples: Tensor) -> Tensor:
        """[C, 4]: whether any training triple links the two entities; whether the reversed triple is known; the share
        of the relation's training triples whose reversal is one too; and the product of the last two."""
        trained, count, pair = self.trained, len(self.dataset.relations), torch.tensor([1, 0, 1])
        is_linked = is_among(triples * pair, torch.cat([trained, trained.flip(1)]) * pair)
        # A self-loop is its own reversal, and a symmetric link has its reversal's label: either would reveal the label.
        is_directed = (triples[:, 0] != triples[:, 2]) & ~torch.isin(triples[:, 1], self.symmetric)
        is_reversed = is_among(triples.flip(1), self.known) & is_directed
        mutual = trained[:, 1].bincount(is_among(trained.flip(1), trained).float(), count)
        shares = (mutual / trained[:, 1].bincount(minlength=count).clamp(min=1))[triples[:, 1]]
        return torch.stack([is_linked, is_reversed, shares, is_reversed * shares], 1)


def _summary(scores: Tensor) -> Tensor:
    """[Q, 2]: the log-sum-exp of each query's ten best scores, and how far the worst of those is below the best.

    The sum stands in for a softmax's sum over all new answers, which would take a slower second pass over the table.
    """
    best = scores[:, :_LEAST_K]
    return torch.stack([best.logsumexp(1), (best[:, :1] - best).nan_to_num(0, posinf=0).amax(1)], 1)
