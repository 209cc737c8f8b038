"""Finds all known answers of (head, relation, ?) and (?, relation, tail) queries."""

import copy

import torch
from torch import Tensor

from .answers import Answers, look_up, sort_pairs
from .runtime.checks import as_ids, as_triples, check_length, check_range, check_same_device

# An entity id and a relation id share one int64 key.
_RELATION_LIMIT = 2**31
_ENTITY_LIMIT = 2**32


class AnswerIndex:
    """Finds the known answers of queries: the labels of a loss, or the filter of a ranking.

    The index takes O(T) memory. A lookup is a view of static shape that never waits for the device, so it fits
    `torch.compile` and CUDA graphs.

    Args:
        triples: ids [T, 3], as head, relation, tail.

    Examples:
        >>> index = kgscore.AnswerIndex(torch.tensor([[0, 0, 1], [0, 0, 2], [1, 0, 2]]))
        >>> index.tails(torch.tensor([0, 2]), torch.tensor([0, 0])).to_dense(3).int().tolist()
        [[0, 1, 1], [0, 0, 0]]
    """

    def __init__(self, triples: Tensor) -> None:
        heads, relations, tails = as_triples("triples", triples).unbind(1)
        check_range("the head column of triples", heads, _ENTITY_LIMIT)
        check_range("the relation column of triples", relations, _RELATION_LIMIT)
        check_range("the tail column of triples", tails, _ENTITY_LIMIT)
        # Ordinary tensors even in inference mode, so that an index built for evaluation can be trained on later.
        with torch.inference_mode(False):
            self._tails = sort_pairs(heads * _RELATION_LIMIT + relations, tails)
            self._heads = sort_pairs(tails * _RELATION_LIMIT + relations, heads)

    def tails(self, heads: Tensor, relations: Tensor) -> Answers:
        """The known tails of B queries (head, relation, ?), given as ids [B]. A pair in no triple has none."""
        return Answers(*look_up(*self._tails, self._keys("heads", heads, relations)))

    def heads(self, relations: Tensor, tails: Tensor) -> Answers:
        """The known heads of B queries (?, relation, tail), given as ids [B]. A pair in no triple has none."""
        return Answers(*look_up(*self._heads, self._keys("tails", tails, relations)))

    @property
    def device(self) -> torch.device:
        """The device that holds the index. Queries must be on it too."""
        return self._tails[0].device

    def to(self, device: torch.device | str) -> "AnswerIndex":
        """Returns the index on this device, without sorting it again."""
        moved = copy.copy(self)
        with torch.inference_mode(False):
            moved._tails = (self._tails[0].to(device), self._tails[1].to(device))
            moved._heads = (self._heads[0].to(device), self._heads[1].to(device))
        return moved

    def _keys(self, name: str, anchors: Tensor, relations: Tensor) -> Tensor:
        anchors, relations = as_ids(name, anchors, ("B",)), as_ids("relations", relations, ("B",))
        check_length("relations", relations.shape[0], anchors.shape[0], f"element of {name}")
        check_same_device(name, anchors, "the index", self._tails[0])
        check_same_device("relations", relations, "the index", self._tails[0])
        # A negative or oversized id would otherwise land on another pair's key.
        fits = ((anchors >> 32) | (relations >> 31)) == 0
        return torch.where(fits, anchors * _RELATION_LIMIT + relations, -1)
