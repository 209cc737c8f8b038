"""What decides whether an answer may be listed: symmetric relations, self-loops, and the names that a user allows."""

import torch
from torch import Tensor

from ..data.dataset import Dataset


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
