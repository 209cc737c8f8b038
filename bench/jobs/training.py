"""Whole training steps (the lookups, the query map, cross-entropy, N3 and Adagrad), and the optimisers' steps alone."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import kgscore
from examples import sampled_training
from kgscore.workflow import Dataset, Recipe, Trainer

from ..harness.job import OURS, Call, Job, Setting, Unavailable, compiled
from ..harness.plain_trainer import PlainTrainer

RELATIONS = 237
# The sizes of FB15k-237, WN18RR and CoDEx-S, and the first at the width of the published results.
SHAPES = [(500, 14541, 200), (200, 40943, 200), (500, 2034, 256), (100, 14541, 2000)]
SAMPLED_SHAPES = [
    (500, 14541, 128, 500),
    (500, 14541, 200, 500),
    (500, 40943, 200, 2000),
    (1000, 14541, 2000, 1000),
    (500, 1_000_000, 256, 500),
    (500, 5_000_000, 128, 1000),
]
# The table's rows and columns, and the gradient's rows.
OPTIMIZER_SHAPES = [(14541, 128, 2500), (14541, 2000, 5000), (1_000_000, 256, 2500), (5_000_000, 128, 10_000)]
# A step that always met the same rows would find them in cache.
BATCHES = 50


class CompiledTrainer(PlainTrainer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.loss = compiled(super().loss)
        if self.negatives:  # the number of distinct candidates changes from step to step
            self.loss = torch.compile(super().loss, fullgraph=True)


class Inputs:
    def __init__(self, setting: Setting, model: str = "complex") -> None:
        if setting.dtype == torch.float16:
            raise Unavailable("training has no float16")
        (batch_size, count, dim, *negatives), self.device = setting.shape, setting.device
        torch.manual_seed(0)
        triples = torch.stack([torch.randint(size, (BATCHES * batch_size,)) for size in (count, RELATIONS, count)], 1)
        self.data = Dataset(
            *([str(i) for i in range(size)] for size in (count, RELATIONS)), triples, *[triples[:1]] * 2
        )
        precision, negatives = str(setting.dtype).removeprefix("torch."), negatives[0] if negatives else "all"
        self.recipe = Recipe.of(
            model,
            dim=dim,
            batch_size=batch_size,
            n3=0.05 * (model in ("complex", "distmult")),
            negatives=negatives,
            precision=precision,
        )
        shapes = self.recipe.weight_shapes(self.data)
        self.weights = {name: torch.randn(shape).mul_(dim**-0.25) for name, shape in shapes.items()}


def steps_of(kind: type[Trainer]) -> Callable[[Inputs], Call]:
    def contender(x: Inputs) -> Call:
        # Each side allocates its tables as it would in use: kgscore's trainer asks for huge pages, and torch does not.
        weights = (
            None
            if not issubclass(kind, PlainTrainer)
            else {name: torch.empty_like(weight) for name, weight in x.weights.items()}
        )
        trainer = kind(x.data, x.recipe, x.device, weights)
        trainer.model.load_state_dict(x.weights)
        # From sums of 0, a gradient within rounding of 0 would move its weight by the whole rate, in either direction.
        for state in trainer.optimizer_state.values():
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


class ExampleTrainer(Trainer):
    def step(self, batch: Tensor) -> Tensor:
        return sampled_training.step(self.model, self.negatives, self.optimizer, batch.long(), self.recipe.n3)


def loss_alone(x: Inputs) -> Call:
    """The loss of a step and its gradients, on rows that have been gathered: what the rest of the step adds to."""
    trainer = Trainer(x.data, x.recipe, x.device, {name: weight.to(x.device) for name, weight in x.weights.items()})
    batch, (entities, relations) = trainer.batches()[0].long(), trainer.model.tables()
    ids, truth, bias = trainer.candidates(batch)
    queries = trainer.model.decoder.query_ids(entities, relations, batch[:, 0], batch[:, 1])
    leaves = [rows.detach().requires_grad_() for rows in (queries, entities if ids is None else entities[ids])]

    def call() -> tuple[Tensor, ...]:
        with torch.autocast(x.device, torch.bfloat16, enabled=x.recipe.precision == "bfloat16"):
            loss = trainer.data_loss(*leaves, truth, bias)
        return torch.autograd.grad(loss, leaves)

    return call


def sparse_gradients(setting: Setting) -> tuple[Tensor, list[Tensor]]:
    """A table, and gradients whose ids repeat as a batch's do: half are uniform, and half follow a power law."""
    (rows, width, count), device = setting.shape, setting.device
    torch.manual_seed(0)
    values, gradients = torch.randn(count, width, device=device).to(setting.dtype), []
    for _ in range(BATCHES):
        ids = torch.cat([torch.randint(rows, (count // 2,)), (rows ** torch.rand(count - count // 2)).long() - 1])
        gradients.append(torch.sparse_coo_tensor(ids[None].to(device), values, (rows, width), check_invariants=False))
    return torch.zeros(rows, width, device=device, dtype=setting.dtype), gradients


def optimizer_steps(kind: Any) -> Callable[[Any], Call]:
    def contender(inputs: tuple[Tensor, list[Tensor]]) -> Call:
        table, gradients = inputs[0].clone().requires_grad_(), cycle(inputs[1])
        optimizer, watched = kind([table], lr=0.1, eps=1e-3), inputs[1][0]._indices()[0, :4]

        def call() -> tuple[Tensor]:
            table.grad = next(gradients)
            optimizer.step()
            return (table.detach()[watched],)

        return call

    return contender


PEERS = {"eager": steps_of(PlainTrainer), "compiled": steps_of(CompiledTrainer)}
JOBS = [
    Job("training_step", "B,N,d", SHAPES, Inputs, {**PEERS, OURS: steps_of(Trainer)}, loss_alone),
    Job("sampled_step", "B,N,d,K", SAMPLED_SHAPES, Inputs, {**PEERS, OURS: steps_of(Trainer)}, loss_alone),
    Job(
        "example_step",
        "B,N,d,K",
        SAMPLED_SHAPES[1:4],
        Inputs,
        {"the trainer": steps_of(Trainer), OURS: steps_of(ExampleTrainer)},
    ),
    *(
        Job(
            f"{model}_sampled_step",
            "B,N,d,K",
            [SAMPLED_SHAPES[0], *SAMPLED_SHAPES[3:5]],
            partial(Inputs, model=model),
            {"eager": PEERS["eager"], OURS: steps_of(Trainer)},
            loss_alone,
        )
        for model in ("distmult", "transe", "rotate")
    ),
    *(
        Job(
            job,
            "N,d,M",
            OPTIMIZER_SHAPES,
            sparse_gradients,
            {"eager": optimizer_steps(getattr(torch.optim, name)), OURS: optimizer_steps(getattr(kgscore.optim, name))},
        )
        for job, name in (("adagrad_step", "Adagrad"), ("sparse_adam_step", "SparseAdam"))
    ),
]
