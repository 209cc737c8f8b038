"""Whole training steps of ComplEx: the lookups, the query map, cross-entropy, N3 and Adagrad."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from kgscore.workflow import Dataset, Recipe, Trainer

from ..demo import EagerTrainer
from ..harness.job import OURS, Call, Job, Setting, Unavailable, compiled

RELATIONS = 237
# The documented recipes of FB15k-237 and WN18RR, CoDEx-S's default one, and the wide one of published results.
SHAPES = [(500, 14541, 200), (200, 40943, 200), (500, 2034, 256), (100, 14541, 2000)]
SAMPLED_SHAPES = [
    (500, 14541, 200, 500),
    (500, 40943, 200, 2000),
    (500, 1_000_000, 256, 500),
    (500, 1_000_000, 256, 4000),
]
# A step that always met the same rows would find them in cache.
BATCHES = 50


class PlainTrainer(EagerTrainer):
    """The step as it is usually written: one loss, one call of `backward`, and torch's Adagrad. With sampled negatives
    the lookups have sparse gradients."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        fused = self.device.type == "cpu" and not self.negatives
        self.adagrad = torch.optim.Adagrad(self.model.parameters(), self.recipe.lr, fused=fused)
        self.optimizer.state = dict(enumerate(self.adagrad.state.values()))

    def loss(self, ends: Tensor, kinds: Tensor, rivals: Tensor, truth: Tensor, bias: Tensor | None) -> Tensor:
        squares = [sum(rows.square().chunk(2, -1)) for rows in (ends, kinds)]
        # The tiny term keeps the root's gradient finite at 0; pow(1.5) would be several times slower.
        cubes = sum((square * (square + 1e-30).sqrt()).sum() for square in squares)
        return self.data_loss(ends[0], kinds, rivals, truth, bias) + self.recipe.n3 / len(kinds) * cubes

    def step(self, batch: Tensor) -> Tensor:
        batch = batch.long()
        (entities, relations), (among, truth, bias) = self.model.tables(), self.candidates(batch)
        sparse = among is not None
        ends, kinds = (
            embedding(batch[:, ::2].T, entities, sparse=sparse),
            embedding(batch[:, 1], relations, sparse=sparse),
        )
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            loss = self.loss(ends, kinds, embedding(among, entities, sparse=True) if sparse else entities, truth, bias)
        loss.backward()
        self.adagrad.step()
        self.adagrad.zero_grad()
        return loss.detach()


class CompiledTrainer(PlainTrainer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loss = compiled(super().loss)
        if self.negatives:  # the number of distinct candidates changes from step to step
            self.loss = torch.compile(super().loss, fullgraph=True)


class Inputs:
    def __init__(self, setting: Setting) -> None:
        if setting.dtype == torch.float16:
            raise Unavailable("training has no float16")
        (batch_size, count, dim, *negatives), self.device = setting.shape, setting.device
        torch.manual_seed(0)
        triples = torch.stack([torch.randint(size, (BATCHES * batch_size,)) for size in (count, RELATIONS, count)], 1)
        self.data = Dataset(
            *([str(i) for i in range(size)] for size in (count, RELATIONS)), triples, *[triples[:1]] * 2
        )
        precision, negatives = str(setting.dtype).removeprefix("torch."), negatives[0] if negatives else "all"
        self.recipe = Recipe.of(dim=dim, batch_size=batch_size, n3=0.05, negatives=negatives, precision=precision)
        shapes = self.recipe.weight_shapes(self.data)
        self.weights = {name: torch.randn(shape).mul_(dim**-0.25) for name, shape in shapes.items()}


def steps_of(kind: type[Trainer]) -> Callable[[Inputs], Call]:
    def contender(x: Inputs) -> Call:
        # Each side allocates its tables as it would in use: kgscore's trainer asks for huge pages, and torch does not.
        own = None if kind is Trainer else {name: torch.empty_like(weight) for name, weight in x.weights.items()}
        trainer = kind(x.data, x.recipe, x.device, own)
        trainer.model.load_state_dict(x.weights)
        # From sums of 0, a gradient within rounding of 0 would move its weight by the whole rate, in either direction.
        for state in trainer.optimizer.state.values():
            state["sum"].fill_(1e-4)
        batches = trainer.batches()
        watched = batches[0][:, 0]
        before = x.weights["entities.weight"].to(x.device)[watched]

        def call() -> tuple[Tensor, ...]:
            trainer.steps += 1
            loss = trainer.step(batches[(trainer.steps - 1) % len(batches)])
            # Only the first call is checked.
            return (loss,) if trainer.steps > 1 else (loss, trainer.model.entities.weight.detach()[watched] - before)

        return call

    return contender


CONTENDERS = {"eager": steps_of(PlainTrainer), "compiled": steps_of(CompiledTrainer), OURS: steps_of(Trainer)}
JOBS = [
    Job("training_step", "B,N,d", SHAPES, Inputs, CONTENDERS),
    Job("sampled_step", "B,N,d,K", SAMPLED_SHAPES, Inputs, CONTENDERS),
]
