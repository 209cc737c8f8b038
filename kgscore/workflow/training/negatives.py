"""Shared negatives: all the queries of a batch are scored against one small set of entities."""

import torch
from torch import Tensor


class SharedNegatives:
    """Draws a step's candidates: the batch's own answers, and `count` entities chosen uniformly, with repeats dropped.

    A common answer is a candidate in nearly every step, and so would be pushed down far more often than a rare one.
    Adding -log of an entity's chance of being a candidate to its score undoes that, under either loss: the scores then
    learn the odds that they would learn against the whole table.

    Args:
        shares: for each entity, the share of the training examples that it answers.
    """

    def __init__(self, shares: Tensor, count: int, batch_size: int) -> None:
        self.count, self.num_entities = count, len(shares)
        log_missed = batch_size * torch.log1p(-shares.double())
        log_missed += count * torch.log1p(log_missed.new_tensor(-1 / len(shares)))
        self.corrections = -(-log_missed.expm1()).log().float()

    def draw(self, answers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The candidates' ids, the place of each answer among them, and their corrections."""
        drawn = torch.randint(self.num_entities, (self.count,), device=answers.device)
        ids, places = torch.cat([answers, drawn]).unique(return_inverse=True)
        return ids, places[: len(answers)], self.corrections.index_select(0, ids)
