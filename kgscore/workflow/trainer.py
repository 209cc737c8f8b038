"""1-N training with reciprocal relations: every triple is also learnt backwards, so all queries ask for a tail."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..answer_index import AnswerIndex
from ..arguments import METRICS
from ..models import Metrics, RotatE
from ..models.decoders import ComplexDecoder
from .dataset import Dataset, distinct
from .recipe import Recipe

Progress = Callable[[tuple[Tensor, ...]], Iterable[Tensor]]

# Adagrad's first steps move every weight by its whole rate, which suits sparse embeddings but wrecks a dense layer.
_ENCODER_RATE_SHARE = 0.01
# Under BCE, the distance at which TransE or RotatE gives a triple even odds.
_MARGIN = 2.0
# Four float32 numbers: the weight, its gradient, Adagrad's sum and the best epoch's copy.
_BYTES_PER_WEIGHT = 16


def _check_memory(dataset: Dataset, recipe: Recipe) -> None:
    """Linux grants more memory than it has, and then kills the process that uses it, with no message."""
    needed = _BYTES_PER_WEIGHT * sum(map(math.prod, recipe.weight_shapes(dataset).values()))
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise MemoryError(f"dim {recipe.dim} needs {needed / 1e9:,.1f} GB, and this machine has {present / 1e9:,.1f}")


class Trainer:
    """Trains a model epoch by epoch, and keeps the weights with the best validation MRR."""

    def __init__(self, dataset: Dataset, recipe: Recipe, device: torch.device | str = "cpu") -> None:
        self.dataset, self.recipe, self.device = dataset, recipe, torch.device(device)
        self.epoch, self.best_epoch, self.best_mrr = 0, 0, 0.0
        self.best_weights: dict[str, Tensor] = {}
        if self.device.type == "cpu":
            _check_memory(dataset, recipe)
        torch.manual_seed(recipe.seed)
        self.model = model = recipe.build(dataset).to(device)
        groups: list[dict[str, Any]] = [{"params": [model.entities.weight, model.relations.weight]}]
        if model.encoder is not None:
            groups.append({"params": list(model.encoder.parameters()), "lr": recipe.lr * _ENCODER_RATE_SHARE})
        self.optimizer = torch.optim.Adagrad(groups, recipe.lr, fused=self.device.type == "cpu")

        backwards = dataset.train.flip(1) + torch.tensor([0, len(dataset.relations), 0])
        self.examples = torch.cat([dataset.train, backwards]).to(device)
        if recipe.loss == "bce":
            # An example is then a distinct (head, relation), with all its tails.
            self.answers = AnswerIndex(self.examples)
            self.examples = distinct(self.examples * self.examples.new_tensor([1, 1, 0]))[:, :2]

    @property
    def finished(self) -> bool:
        return self.epoch >= self.recipe.epochs or self.epoch - self.best_epoch >= self.recipe.patience

    def batches(self) -> tuple[Tensor, ...]:
        """The next epoch's batches. They depend only on the seed and the epoch, so a resumed run repeats them."""
        torch.manual_seed((self.recipe.seed * 1_000_003 + self.epoch + 1) % 2**63)
        shuffled = self.examples[torch.randperm(len(self.examples)).to(self.device)]
        return shuffled.split(min(self.recipe.batch_size, len(shuffled)))

    def run_epoch(self, progress: Progress = iter) -> float:
        """Trains on every example once, and returns the mean loss."""
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        batches = self.batches()
        for batch in progress(batches):
            total += self.step(batch)
            if total.is_cpu and not math.isfinite(total.item()):  # on a GPU, looking would stall every step
                break
        advice = f"in epoch {self.epoch + 1}; try a lower --lr or --n3"
        if not math.isfinite(total.item()):
            raise FloatingPointError(f"the loss became {total.item()} {advice}")
        # No loss has seen the last step's weights yet. Their norm overflows when scores of them would.
        if not all(weight.detach().norm().isfinite() for weight in self.model.parameters()):
            raise FloatingPointError(f"the weights overflowed {advice}")
        self.epoch += 1
        return total.item() / len(batches)

    def step(self, batch: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        table, relation_table = self.model.tables()
        # A sparse gradient is added into the loss's dense one, in place of a second table of mostly zeros.
        ends = embedding(batch[:, ::2].T, table, sparse=table.is_cpu and len(table) > 8 * len(batch))
        relations = embedding(batch[:, 1], relation_table)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            loss = self.data_loss(ends[0], relations, table, batch)
        if self.recipe.n3:
            # A rotation has no size to penalise.
            of_relations = 0 if isinstance(self.model.decoder, RotatE) else self._cubed_moduli(relations)
            loss = loss + self.recipe.n3 / len(batch) * (self._cubed_moduli(ends) + of_relations)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def data_loss(self, heads: Tensor, relations: Tensor, table: Tensor, batch: Tensor) -> Tensor:
        decoder, smoothing = self.model.decoder, self.recipe.label_smoothing
        if self.recipe.loss == "ce":
            return decoder.cross_entropy(heads, relations, table, batch[:, 2], label_smoothing=smoothing)
        # The bias starts a dot product at the odds of one answer in N. Being constant, it changes no rank.
        bias = -math.log(len(table)) if METRICS[decoder.metric].is_product else _MARGIN
        answers = self.answers.tails(batch[:, 0], batch[:, 1])
        total = decoder.bce_loss(
            heads, relations, table, answers, label_smoothing=smoothing, reduction="sum", bias=bias
        )
        return total / len(batch)

    def validate(self) -> Metrics:
        """The filtered validation metrics. The weights are kept if they are the best so far."""
        metrics = self.evaluate(self.dataset.valid)
        if metrics.mrr > self.best_mrr:
            self.best_mrr, self.best_epoch = metrics.mrr, self.epoch
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
        return metrics

    def evaluate(self, triples: Tensor) -> Metrics:
        return self.model.evaluate(triples, known=self.dataset.known)

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs, beside `best_weights`, to continue."""
        return {
            "epoch": self.epoch,
            "best_epoch": self.best_epoch,
            "best_mrr": self.best_mrr,
            "weights": self.best_weights if self.best_epoch == self.epoch else self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
        }

    def load_state_dict(self, state: dict[str, Any], best_weights: dict[str, Tensor]) -> None:
        self.epoch, self.best_epoch, self.best_mrr = state["epoch"], state["best_epoch"], state["best_mrr"]
        self.best_weights = best_weights
        self.model.load_state_dict(state["weights"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})

    def _cubed_moduli(self, vectors: Tensor) -> Tensor:
        if not isinstance(self.model.decoder, ComplexDecoder):
            return vectors.abs().pow(3).sum()
        real, imaginary = self.model.decoder.parts(vectors.square())
        # The tiny term keeps the root's gradient finite at 0; pow(1.5) would be several times slower.
        squared = real + imaginary
        return (squared * (squared + 1e-30).sqrt()).sum()
