"""Shared negatives: all the queries of a batch are scored against one small set of entities."""

import copy
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..answers import Answers
from ..kernels import cuda
from ..runtime.backends import backend_for, chosen_backend
from ..runtime.checks import check_count, check_floats, check_range, check_same_device
from ..runtime.modes import is_being_traced
from .lookups import as_any_ids

Targets = TypeVar("Targets", Tensor, Answers)

# CUDA's search for repeated candidates is quadratic. A longer list is sorted instead, which waits for the device.
_MOST_TO_SEARCH = 1 << 16


class SharedNegatives:
    """Draws a step's candidates: the batch's answers, and `count` entities chosen uniformly.

    A common answer is a candidate in nearly every step, and so would be pushed down far more often than a rare one.
    Adding -log of an entity's chance of being a candidate to its score undoes that, under either loss: the scores then
    learn the odds that they would learn against the whole table.

    To mask known answers too, give the loss the whole table, with `among=ids`, `bias=corrections` and `exclude`.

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

    def draw(
        self, answers: Targets, generator: torch.Generator | None = None, *, ignore_index: int | None = None
    ) -> tuple[Tensor, Targets, Tensor]:
        """Draws the candidates of one step. Each entity counts once among them.

        Repeats are dropped. But for ids on CUDA, where counting them would wait for the device, they stay in the list
        with a bias of -inf.

        Args:
            answers: each query's true entity [...], or its set of them.
            generator: by default, the device's.
            ignore_index: a target id that adds no candidate. Its position is -100, which the loss ignores by default.

        Returns:
            The candidates' ids [M]; the answers, as positions among the candidates; and the candidates' `bias` [M].
        """
        listed = answers.pairs()[1] if isinstance(answers, Answers) else as_any_ids("answers", answers).flatten()
        check_same_device("answers", listed, "the sampler", self.corrections)
        drawn = torch.randint(self.num_entities, (self.count,), device=listed.device, generator=generator)
        if isinstance(answers, Answers):
            if ignore_index is not None:
                raise ValueError("ignore_index needs one target id for each query, and not Answers")
            (ids, places, bias), counts = self._distinct(listed, drawn), answers.ends - answers.starts
            return ids, Answers((ends := counts.cumsum(0)) - counts, ends, places), bias
        is_short = len(listed) + self.count <= _MOST_TO_SEARCH and not is_being_traced()
        searches = is_short and backend_for(chosen_backend(), listed).startswith("cuda")
        join = partial(cuda.join_candidates, corrections=self.corrections) if searches else self._distinct
        # An entity that has been drawn anyway stands in for an ignored target.
        is_ignored = None if ignore_index is None else listed == ignore_index
        ids, places, bias = join(listed if is_ignored is None else drawn[0].where(is_ignored, listed), drawn)
        return ids, (places if is_ignored is None else places.masked_fill(is_ignored, -100)).view_as(answers), bias

    def _distinct(self, answers: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids, places = torch.cat([answers, drawn]).unique(return_inverse=True)
        check_range("answers", ids, self.num_entities)
        return ids, places[: len(answers)], self.corrections.index_select(0, ids)
