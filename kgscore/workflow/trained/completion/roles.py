"""Learns from the training triples which entities each relation takes, and so which queries are worth asking.

A *role* is one end of a relation: role r is the head of relation r, and role R + r is its tail. So a role is also the
row of the relation table through which an entity in that role asks for the other end. A query is stored as one integer,
`entity * 2R + role`.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ....answers import Answers

# Roles beyond this number share the rows and columns of the co-occurrence matrix, which keeps it within 64 MB.
_MOST_SLOTS = 4096
_ENTITIES_AT_ONCE = 2048


class Roles:
    """Counts each query's answers, and how often two roles are played by the same entity.

    Args:
        triples: The distinct training triples [T, 3].
        num_entities: N.
        num_relations: R.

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
        places = torch.searchsorted(self.queries, queries).clamp(max=len(self.queries) - 1)
        return self._answer_counts[places] * (self.queries[places] == queries)

    def affinities(self, queries: Tensor) -> Tensor:
        """Returns how well each query's entity suits its role, from 0 to 1. See `_affinities`."""
        parts = [
            self._affinities(part // self.count).gather(1, self._slot_of[part % self.count, None])[:, 0]
            for part in queries.split(_ENTITIES_AT_ONCE)
        ]
        return torch.cat(parts)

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
            others, affinities = (
                torch.cat([others, queries[is_new]]),
                torch.cat([affinities, values[rows, columns][is_new]]),
            )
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
