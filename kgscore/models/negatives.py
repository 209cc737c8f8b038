"""Shared negatives: all the queries of a batch are scored against one small set of entities."""

import copy
from typing import overload

import torch
from torch import Tensor

from ..answers import Answers
from ..kernels import cuda
from ..runtime.backends import backend_for, chosen_backend
from ..runtime.checks import as_ids, check_count, check_floats, check_range, check_same_device
from ..runtime.modes import is_being_traced

# CUDA's search for repeated candidates is quadratic. A longer list is sorted instead, which waits for the device.
_MOST_TO_SEARCH = 1 << 16


class SharedNegatives:
    """Draws a step's candidates: the batch's answers, and `count` entities chosen uniformly.

    A common answer is a candidate in nearly every step, and so would be pushed down far more often than a rare one.
    Adding -log of an entity's chance of being a candidate to its score undoes that, under either loss: the scores then
    learn the odds that they would learn against the whole table.

    Args:
        shares: [N]. For each entity, the share of the training examples that it answers. It gives the device.
        count: how many entities to draw for each step.
        batch_size: the number of examples in a step.

    Attributes:
        corrections: [N]. What is added to each entity's score.

    Examples:
        >>> entities, queries = torch.randn(1000, 8, requires_grad=True), torch.randn(4, 8)
        >>> tails = torch.randint(1000, (5000,))  # of all the training triples
        >>> negatives = kgscore.SharedNegatives(tails.bincount(minlength=1000) / len(tails), count=50, batch_size=4)
        >>> ids, target, bias = negatives.draw(tails[:4])
        >>> torch.equal(ids[target], tails[:4])
        True
        >>> candidates = torch.nn.functional.embedding(ids, entities, sparse=True)
        >>> kgscore.cross_entropy(queries, candidates, target, bias=bias).backward()
    """

    def __init__(self, shares: Tensor, count: int, batch_size: int) -> None:
        check_floats("shares", shares, ("N",))
        check_count("count", count, least=1)
        check_count("batch_size", batch_size, least=1)
        if len(shares) == 0 or not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError("shares must hold a number from 0 to 1 for each entity; divide counts by the examples")
        self.count, self.num_entities = int(count), len(shares)
        log_missed = batch_size * torch.log1p(-shares.detach().cpu().double())
        log_missed += count * torch.log1p(log_missed.new_tensor(-1 / len(shares)))
        self.corrections = -(-log_missed.expm1()).log().float().to(shares.device)

    def to(self, device: torch.device | str) -> "SharedNegatives":
        """Returns the sampler on this device."""
        moved = copy.copy(self)
        moved.corrections = self.corrections.to(device)
        return moved

    @overload
    def draw(self, answers: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def draw(self, answers: Answers, generator: torch.Generator | None = None) -> tuple[Tensor, Answers, Tensor]: ...
    def draw(
        self, answers: Tensor | Answers, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | Answers, Tensor]:
        """Draws the candidates of one step. Each entity counts once among them.

        Repeats are dropped. But for ids on CUDA, where counting them would wait for the device, they stay in the list
        with a bias of -inf.

        Args:
            answers: each query's true entity [B], or its set of them.
            generator: by default, the device's.

        Returns:
            The candidates' ids [M]; the answers, as positions among the candidates; and the candidates' `bias` [M].
        """
        if isinstance(answers, Answers):
            ids, places, bias = self._distinct(answers.pairs()[1], generator)
            ends = (answers.ends - answers.starts).cumsum(0)
            return ids, Answers(ends - (answers.ends - answers.starts), ends, places), bias
        answers = as_ids("answers", answers, ("B",))
        is_short = len(answers) + self.count <= _MOST_TO_SEARCH and not is_being_traced()
        if is_short and backend_for(chosen_backend(), answers).startswith("cuda"):
            return cuda.join_candidates(answers, self._drawn(answers, generator), self.corrections)
        return self._distinct(answers, generator)

    def _drawn(self, answers: Tensor, generator: torch.Generator | None) -> Tensor:
        check_same_device("answers", answers, "the sampler", self.corrections)
        return torch.randint(self.num_entities, (self.count,), device=answers.device, generator=generator)

    def _distinct(self, answers: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        ids, places = torch.cat([answers, self._drawn(answers, generator)]).unique(return_inverse=True)
        check_range("answers", ids, self.num_entities)
        return ids, places[: len(answers)], self.corrections.index_select(0, ids)
