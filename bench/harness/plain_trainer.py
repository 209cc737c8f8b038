"""The step of `kgscore train` as it is usually written in PyTorch: the peer of the training benchmarks and the demo."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding

from kgscore.workflow import Trainer


class PlainTrainer(Trainer):
    """Lookups, one loss, one call of `backward`, and torch's Adagrad. With sampled negatives the gradients are sparse.

    RotatE keeps kgscore's loss, because its plain form stores B x M x d numbers and would be the whole step.
    """

    def _make_optimizer(self, saved: Any = None) -> None:
        fused = self.device.type == "cpu" and not self.negatives
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), self.recipe.lr, fused=fused)
        for i, state in (saved or {}).items():
            self.optimizer_state[i]["sum"].copy_(state["sum"])

    def loss(self, ends: Tensor, kinds: Tensor, candidates: Tensor, truth: Tensor, bias: Tensor | None) -> Tensor:
        model, queries = self.recipe.model, self.model.decoder.tail_query(ends[0], kinds)
        if model == "rotate":
            loss = self.data_loss(queries, candidates, truth, bias)
        else:
            scores = -torch.cdist(queries, candidates) if model == "transe" else queries @ candidates.T
            loss = cross_entropy(scores if bias is None else scores + bias, truth)
        if not self.recipe.n3:
            return loss
        squares = [sum(rows.square().chunk(2 if model == "complex" else 1, -1)) for rows in (ends, kinds)]
        # The tiny term keeps the root's gradient finite at 0; pow(1.5) would be several times slower.
        return loss + self.recipe.n3 / len(kinds) * sum((square * (square + 1e-30).sqrt()).sum() for square in squares)

    def step(self, batch: Tensor) -> Tensor:
        batch = batch.long()
        (entities, relations), (ids, truth, bias) = self.model.tables(), self.candidates(batch)
        sparse = ids is not None
        ends = embedding((batch[:, ::2] if self.recipe.n3 else batch[:, :1]).T, entities, sparse=sparse)
        kinds = embedding(batch[:, 1], relations, sparse=sparse)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            loss = self.loss(ends, kinds, embedding(ids, entities, sparse=True) if sparse else entities, truth, bias)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
