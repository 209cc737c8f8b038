"""Ranks answers by how often each one answers the relation in training: the least that a model should learn."""

import torch
from torch import Tensor

from ..data.dataset import Dataset, distinct


def frequency_ranks(dataset: Dataset, test: Tensor, known: Tensor, side: str) -> Tensor:
    """Gives the ranks that `evaluate` would for those counts as scores, by sorting and with no [R, N] table.

    Args:
        dataset: The graph, whose training triples are counted.
        test: [T, 3]. The triples to rank.
        known: [K, 3]. The true triples that the ranking filters.
        side: "head" or "tail".

    Returns:
        [T]. The filtered ranks, with ties at their mean.
    """
    (anchor, answer), size = (0, 2) if side == "tail" else (2, 0), len(dataset.entities)
    pairs, counts = (dataset.train[:, 1] * size + dataset.train[:, answer]).unique(return_counts=True)

    def count_of(triples: Tensor) -> Tensor:
        wanted = triples[:, 1] * size + triples[:, answer]
        places = torch.searchsorted(pairs, wanted).clamp_(max=len(pairs) - 1)
        return counts[places] * (pairs[places] == wanted)

    own = count_of(test)
    above, level = _above_and_level(pairs // size, counts, test[:, 1], own)
    level = torch.where(own > 0, level, size - above)  # the entities that never answer the relation are not listed

    # Both tallies include the triple's own answer, so it cancels.
    known = distinct(torch.cat([known, test]))
    both = torch.cat([known, test])
    queries = (both[:, 1] * size + both[:, anchor]).unique(return_inverse=True)[1]
    known_above, known_level = _above_and_level(queries[: len(known)], count_of(known), queries[len(known) :], own)
    return 1 + (above - known_above) + (level - known_level).double() / 2


def _above_and_level(groups: Tensor, counts: Tensor, own_groups: Tensor, own_counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `own_counts`, how many of the `counts` in its group are greater, and how many are equal."""
    span = int(max(counts.max(), own_counts.max())) + 1
    keys, own = (groups * span + counts).sort().values, own_groups * span + own_counts
    past_own = torch.searchsorted(keys, own, right=True)
    return torch.searchsorted(keys, (own_groups + 1) * span) - past_own, past_own - torch.searchsorted(keys, own)
