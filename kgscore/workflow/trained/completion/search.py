"""Finds candidate triples with a bounded number of top-k queries, and describes each one by a few numbers."""

from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ....answer_index import AnswerIndex
from ....models import LinkPredictor
from ...data.dataset import Dataset, distinct
from ..filters import has_self_loops, restricted
from .roles import Roles, largest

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


class Candidates(NamedTuple):
    """Triples that may be missing."""

    triples: Tensor  # [C, 3]
    scores: Tensor  # [C], with the tail as the answer
    unfitted: Tensor  # [C], the log of a rough estimate of the chance that the triple is missing
    features: Tensor  # [C, F]
    coverage: str  # what was searched, in words


class Search:
    """Asks a model's queries, and remembers a summary of each one's best answers.

    Args:
        model: The model, with an inverse for each relation.
        dataset: Its graph.
        trained: The distinct triples [T, 3] that the model has learned.
        excluded: The triples [T, 3] that are never candidates.
        progress: Show a progress bar on a terminal.
    """

    def __init__(
        self, model: LinkPredictor, dataset: Dataset, trained: Tensor, excluded: Tensor, progress: bool
    ) -> None:
        self.decoder, self.tables, self.progress = model.decoder, model.tables(), progress
        self.device, self.dataset = self.tables[0].device, dataset
        self.roles = Roles(trained, len(dataset.entities), len(dataset.relations))
        self.excluded = AnswerIndex(excluded).to(self.device)
        self.may_loop = has_self_loops(dataset).repeat(2)
        self.bias = torch.where(dataset.trained[0], 0.0, -torch.inf).to(self.device)
        count, width = self.tables[0].shape
        cost = count * (width + _SELECTION_COST) * (_MODULUS_COST if self.decoder.metric == "modulus" else 1)
        self.limit = max(1, min(_MOST_QUERIES, _MULTIPLY_ADDS // cost))
        self.asked, self.summaries = torch.empty(0, dtype=torch.int64), torch.empty(0, 2)

    def candidates(self, relations: Tensor | None = None, among: Tensor | None = None) -> Candidates:
        """Searches in two rounds: for the best answers of promising queries, and then from those answers' side.

        Args:
            relations: The ids of the only relations to search.
            among: The ids of the only entities that may be a head or a tail.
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
        firsts = torch.empty_like(lacking).scatter_reduce_(
            0, groups, torch.arange(len(groups)), "amin", include_self=False
        )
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
                    known = (
                        self.excluded.tails(anchor, role)
                        if asks_tail
                        else self.excluded.heads(role - count // 2, anchor)
                    )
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
        """Computes the features. Each has two columns: with the tail as the answer, and with the head."""
        sides = triples, triples.flip(1) + torch.tensor([0, self.roles.count // 2, 0])
        scores = torch.stack([self.decoder.score_ids(*self.tables, ids.to(self.device)) for ids in sides], 1)
        scores = scores.to("cpu", torch.float32)
        queries, groups = self.roles.queries_of(triples).unique(return_inverse=True)
        log_sums, spreads = self.summaries[torch.searchsorted(self.asked, queries)][groups].unbind(2)
        counts, affinities = self.roles.answer_counts(queries)[groups], self.roles.affinities(queries)[groups]
        log_shares, affinities = scores - log_sums, affinities + _LEAST_AFFINITY
        columns = [scores, log_shares, log_shares.exp(), spreads, counts.log1p(), counts > 0, affinities.log()]
        features = torch.cat([*columns, self.roles.degrees[triples[:, ::2]].log1p()], 1)
        unfitted = (log_shares + (counts + affinities).log()).mean(1)
        return Candidates(triples, scores[:, 0], unfitted, features, coverage)


def _summary(scores: Tensor) -> Tensor:
    """[Q, 2]: the log-sum-exp of each query's ten best scores, and how far the worst of those is below the best.

    The sum stands in for a softmax's sum over all new answers, which would take a slower second pass over the table.
    """
    best = scores[:, :_LEAST_K]
    return torch.stack([best.logsumexp(1), (best[:, :1] - best).nan_to_num(0, posinf=0).amax(1)], 1)
