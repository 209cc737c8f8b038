"""Training with reciprocal relations: every triple is also learnt backwards, so all queries ask for a tail."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding, softplus

from ...answer_index import AnswerIndex
from ...answers import Answers
from ...arguments import METRICS
from ...formulas.scoring import pair_scores
from ...models import ComplEx, Metrics, RotatE, SharedNegatives
from ...models.decoders import ComplexDecoder
from ...ops import bce_loss, cross_entropy, n3
from ...optim import Adagrad
from ...options import Bias
from ...runtime.rows import zeros_table
from ..data.dataset import Dataset, check_weights, distinct, mean_weights
from .memory import check_memory
from .recipe import MARGIN, Device, Recipe

Progress = Callable[[tuple[Tensor, ...]], Iterable[Tensor]]

# Adagrad's first steps move every weight by its whole rate, which suits sparse embeddings but wrecks a dense layer.
_ENCODER_RATE_SHARE = 0.01
# With sampled negatives, validation scores at most this share of the pairs that an epoch's three products do...
_VALIDATION_SHARE = 0.1
# ...but takes enough triples for an MRR with a standard error under 0.01.
_LEAST_VALIDATED = 2000

# An update of the moving average passes over whole tables, so it is not made at every step.
_UPDATES_IN_AN_EPOCH = 16
_SAVED_ATTRIBUTES = "epoch", "steps", "best_epoch", "best_mrr", "history", "search"


class Trainer:
    """Trains a model epoch by epoch, and keeps the weights with the best validation MRR.

    It draws the first weights, or else uses the tensors of `weights`, a `state_dict`, without a copy.

    Attributes:
        model: The `LinkPredictor`, with the latest weights.
        epoch: The number of epochs that have ended.
        steps: The number of steps taken in the epoch under way.
        best_weights: The model's `state_dict` at `best_epoch`, on the CPU. It is empty until the first `validate`.
        history: For each epoch, its number `epoch`, its mean `loss` and its validation `mrr`.
        search: How `new_trainer` chose the options: its `effort`, from 0 for "quick"; the options that are still `open`
            to trials, with their starting values; and each trial's validation MRRs as `curves`. Otherwise it is empty.

    Examples:
        >>> triples = torch.tensor([[0, 0, 1], [1, 0, 2], [2, 0, 0]])
        >>> dataset = Dataset(["a", "b", "c"], ["next"], triples, triples[:0], triples[:0])
        >>> trainer = Trainer(dataset, Recipe.of(dim=8, epochs=10))
        >>> losses = [trainer.run_epoch() for _ in range(10)]
        >>> losses[-1] < losses[0], trainer.finished
        (True, True)
    """

    # A factor on the loss of each example or, under BCE, of each entry of `answers`. They average 1.
    loss_weights: Tensor | None = None
    # The weight of N3 on each use of an entity, up to a common factor. None if all uses weigh the same.
    penalty_weights: Tensor | None = None

    def __init__(
        self, dataset: Dataset, recipe: Recipe, device: Device = "cpu", weights: dict[str, Tensor] | None = None
    ) -> None:
        recipe = recipe.for_graph(dataset, device)
        self.dataset, self.recipe, self.device = dataset, recipe, torch.device(device)
        self.epoch, self.best_epoch, self.best_mrr = 0, 0, 0.0
        self.steps, self.loss_sum = 0, torch.zeros((), dtype=torch.float64, device=device)  # of the epoch under way
        self.best_weights: dict[str, Tensor] = {}
        self.history: list[dict[str, Any]] = []
        self.search: dict[str, Any] = {}
        check_memory(dataset, recipe, self.device)

        # Int32, since a large graph's examples and their shuffled copy take a good part of its memory.
        self.examples = answered = dataset.train.int().repeat(2, 1).to(device)
        backwards = self.examples[len(dataset.train) :]
        backwards.copy_(backwards.flip(1))[:, 1] += len(dataset.relations)
        if dataset.weights is not None:
            check_weights(dataset.weights, len(dataset.train), "the dataset's weights")
            given = dataset.weights.detach().to("cpu", torch.float64)
            self.loss_weights = (given / given.mean()).float().repeat(2).to(device)
        if recipe.loss == "bce":
            # An example is then a distinct (head, relation), with all its tails.
            self.answers, answered = AnswerIndex(answered), distinct(answered.long())
            if self.loss_weights is not None:
                self.loss_weights = mean_weights(answered, self.examples, self.loss_weights)
            self.examples = distinct(answered * answered.new_tensor([1, 1, 0]))[:, :2].int()
        elif self.loss_weights is not None:
            self.examples = torch.column_stack([answered, torch.arange(len(answered), device=device).int()])
        self.batch_size = min(recipe.batch_size, len(self.examples))
        if recipe.n3_power != 1:
            self.penalty_weights = self.examples[:, 0].bincount() ** (recipe.n3_power - 1)

        self.negatives, self.validation = None, dataset.without_inherited(dataset.valid)
        if isinstance(recipe.negatives, int):
            shares = answered[:, 2].bincount(minlength=len(dataset.entities)) / len(self.examples)
            self.negatives = SharedNegatives(shares, recipe.negatives, self.batch_size)
            pairs = 3 * len(self.examples) * (self.batch_size + recipe.negatives)
            count = max(int(_VALIDATION_SHARE * pairs / (2 * len(dataset.entities))), _LEAST_VALIDATED)
            order = torch.randperm(len(self.validation), generator=torch.Generator().manual_seed(recipe.seed))
            self.validation = self.validation[order[:count]]

        torch.manual_seed(recipe.seed)
        self.model = recipe.build(dataset, weights).to(device)
        self._make_optimizer()
        self.average = MovingAverage(self.model, recipe.average, -(-len(self.examples) // self.batch_size))

    def adopt(self, recipe: Recipe) -> None:
        """Ends the trials, before the first step. The recipe may differ only in `n3`, `lr` and `relation_weight`."""
        self.recipe, self.search["open"] = recipe, {}
        self._make_optimizer(self.optimizer_state)

    @property
    def finished(self) -> bool:
        """Whether the run has reached its last epoch, or has run out of patience."""
        stops = self.epoch >= self.recipe.epochs or self.epoch - self.best_epoch >= self.recipe.patience
        return stops and not self.steps

    def batches(self) -> tuple[Tensor, ...]:
        """The next epoch's batches. Each is [B, 3] triples or, under BCE, [B, 2] pairs of a head and a relation.

        A weighted triple has a fourth column, its position in `loss_weights`. The order depends only on the seed and
        the epoch, so a resumed run repeats it.
        """
        torch.manual_seed(self._epoch_seed % 2**63)
        order = torch.randperm(len(self.examples), dtype=torch.int32 if len(self.examples) < 2**31 else torch.int64)
        return self.examples.index_select(0, order.to(self.device)).split(self.batch_size)

    @property
    def _epoch_seed(self) -> int:
        return self.recipe.seed * 1_000_003 + self.epoch + 1

    def run_epoch(self, progress: Progress = iter) -> float:
        """Trains on every example once, or on those that a saved epoch had left. Returns the steps' mean loss.

        `progress` takes the batches and yields them, as `tqdm` does. Whenever it is asked for a batch, the trainer is
        between two steps and can be saved.
        """
        if self.search.get("open"):
            raise RuntimeError("the trials were deferred and have not ended; iterate over run_trials(trainer) first")
        self.model.train()
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.examples.device.index]
        for batch in progress(self.batches()[self.steps :]):
            # Each step has its own seed for its negatives and dropout, so a run can resume at any step.
            generator.manual_seed((self._epoch_seed * 1_000_003 + self.steps) % 2**63)
            self.loss_sum += self.step(batch)
            self.steps += 1
            self.average.follow(self.epoch, self.steps)
            if self.loss_sum.is_cpu and not math.isfinite(self.loss_sum.item()):  # on a GPU, looking would stall
                break
        self.check_finite()
        loss = self.loss_sum.item() / self.steps
        self.epoch, self.steps, self.loss_sum = self.epoch + 1, 0, torch.zeros_like(self.loss_sum)
        self.history.append({"epoch": self.epoch, "loss": loss, "mrr": None})
        return loss

    def check_finite(self) -> None:
        """Raises FloatingPointError if the run has diverged."""
        advice = f"in epoch {self.epoch + 1}; try a lower --lr or --n3"
        if not math.isfinite(self.loss_sum.item()):
            raise FloatingPointError(f"the loss became {self.loss_sum.item()} {advice}")
        # No loss has seen the last step's weights yet. Their norm overflows when scores of them would.
        if not all(weight.detach().norm().isfinite() for weight in self.model.parameters()):
            raise FloatingPointError(f"the weights overflowed {advice}")

    def step(self, batch: Tensor) -> Tensor:
        """Trains on one of `batches`, and returns its loss, penalty included."""
        (entities, relations), decoder = self.model.tables(), self.model.decoder
        columns = batch.T.to(torch.int64, memory_format=torch.contiguous_format)
        heads, kinds = columns[0], columns[1]
        # Against all entities the loss's gradient is dense, and CUDA would add sparse ones to it with atomics.
        sparse = self.recipe.encoder == "none" and (self.negatives is not None or entities.is_cpu)
        ids, truth, bias = self.candidates(columns.T)
        # Autograd adds sparse gradients into a dense one without a copy only if the dense one arrives last. Its nodes
        # run in reverse order, so the whole table gets a node here, through an alias, before the lookups below.
        whole_table = entities[...] if ids is None else entities
        penalties = []
        if self.recipe.n3:
            layout = decoder.layout if isinstance(decoder, ComplexDecoder) else None
            penalties.append(n3(entities, self.penalised(columns.T), complex=layout, sparse_grad=sparse))
            if not isinstance(decoder, RotatE):  # a rotation has no size to penalise
                penalties.append(n3(relations, kinds, complex=layout, sparse_grad=sparse))
        queries = decoder.query_ids(entities, relations, heads, kinds, sparse_grad=sparse)
        candidates = whole_table if ids is None else embedding(ids, entities, sparse=sparse)
        with torch.autocast(self.device.type, torch.bfloat16) if self.recipe.precision == "bfloat16" else nullcontext():
            loss = self.data_loss(queries, candidates, truth, bias, *columns[3:])
            # In the first epoch, relation prediction would slow the learning of the entities.
            if self.recipe.relation_weight and self.epoch > 0:
                relation_loss = self._relation_loss(entities, relations, columns, sparse)
                loss = loss.add(relation_loss, alpha=self.recipe.relation_weight)
        if self.recipe.anchor_weight and self.recipe.loss == "ce" and self.epoch > 0:
            # A query's anchor is its hardest wrong answer under a nearly symmetric relation, and is seldom sampled.
            # Like relation prediction, the term would slow the first epoch.
            tail, anchor = (embedding(ends, entities, sparse=sparse) for ends in (columns[2], heads))
            terms = softplus(pair_scores(queries, anchor, decoder.metric) - pair_scores(queries, tail, decoder.metric))
            terms = terms if self.loss_weights is None else terms * self.loss_weights[columns[3]]
            loss = loss.add(terms.mean(), alpha=self.recipe.anchor_weight)
        if self.loss_weights is not None and isinstance(truth, Answers):
            # The kernel gave each answer's term a weight of 1, so the rest of its weight is added here.
            rows, tails = (answers := self.answers.tails(heads, kinds)).pairs()
            places = answers.starts[rows] + torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
            triples = torch.stack([heads[rows], kinds[rows], tails], 1)
            scores = decoder.score_ids(entities, relations, triples, sparse_grad=sparse)
            scores = scores + (bias[truth.pairs()[1]] if isinstance(bias, Tensor) else bias or 0)
            labels = torch.full_like(scores, 1 - self.recipe.label_smoothing * (1 - 1 / len(candidates)))
            rest = (self.loss_weights[places] - 1) / len(batch)
            loss = loss + binary_cross_entropy_with_logits(scores, labels, rest, reduction="sum")
        if penalties:
            loss = loss.add(reduce(torch.add, penalties), alpha=self.recipe.n3 / len(batch))
        loss.backward()
        # Without the kernels this is torch's Adagrad, which warns unless it is told whether to check sparse tensors.
        with torch.sparse.check_sparse_tensor_invariants(False):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _relation_loss(self, entities: Tensor, relations: Tensor, columns: Tensor, sparse: bool) -> Tensor:
        """Cross-entropy over all relations for (head, ?, tail) (Chen et al., 2021)."""
        heads, kinds, *others = columns
        if others:
            tails, places = others[0], others[-1]
        else:  # under BCE an example has a set of tails, and one of them is drawn
            answers = self.answers.tails(heads, kinds)
            places = answers.starts + torch.randint_like(heads, 2**62) % (answers.ends - answers.starts)
            tails = answers.ids[places]
        # A lookup of every row gives a sparse gradient, like the step's other gradients of this table.
        table = embedding(torch.arange(len(relations), device=heads.device), relations, sparse=sparse)
        decoder = self.model.decoder
        if isinstance(decoder, RotatE):  # the squared distance is a constant minus twice ComplEx's score
            decoder, table = ComplEx(decoder.layout), torch.stack([table.cos(), table.sin()], 2).flatten(1)
        # With the head in the relation's place, a head query is what the metric compares with each relation.
        queries = decoder.query_ids(entities, entities, tails, heads, "head", sparse_grad=sparse)
        return cross_entropy(queries, table, kinds, metric=decoder.metric, **self._weighting(places))

    def _weighting(self, places: Tensor) -> dict[str, Any]:
        """The options of a cross-entropy whose queries have these positions in `loss_weights`.

        The loss is divided by the number of queries: dividing by their weights would scale up a batch of light triples.
        """
        if self.loss_weights is None:
            return {}
        return {"weights": self.loss_weights[places] / len(places), "reduction": "sum"}

    def candidates(self, batch: Tensor) -> tuple[Tensor | None, Tensor | Answers, Bias]:
        """Chooses the entities that one of `batches`, as int64, is scored against.

        It returns their ids [M], or None for all entities; each query's answers, as positions among them; and the bias
        of their scores.
        """
        if self.recipe.loss == "ce":
            return self.negatives.draw(batch[:, 2]) if self.negatives else (None, batch[:, 2], None)
        # The bias starts a dot product at the odds of one answer in N. Being constant, it changes no rank.
        is_product = METRICS[self.model.decoder.metric].is_product
        bias = -math.log(len(self.dataset.entities)) if is_product else MARGIN
        answers = self.answers.tails(batch[:, 0], batch[:, 1])
        if self.negatives is None:
            return None, answers, bias
        ids, places, corrections = self.negatives.draw(answers)
        return ids, places, corrections + bias

    def penalised(self, batch: Tensor) -> Tensor:
        """The entities that N3 counts for one of `batches`: its heads and, if the examples have them, its tails.

        Under `penalty_weights` they are drawn again by systematic resampling, which repeats each its expected number of
        times, rounded up or down. Scaling their rows instead would take several more passes over them.
        """
        ends = batch.T[::2].flatten()
        if self.penalty_weights is None:
            return ends
        bounds = self.penalty_weights[ends].cumsum(0, dtype=torch.float64)
        points = torch.arange(len(ends), device=ends.device) + torch.rand_like(bounds[0])
        return ends[torch.searchsorted(bounds[:-1], points * (bounds[-1] / len(ends)))]

    def data_loss(self, queries: Tensor, candidates: Tensor, truth: Any, bias: Bias, places: Any = None) -> Tensor:
        """The mean loss of queries [B, d] against the vectors [M, d] of `candidates`, without the penalty.

        `places` is the batch's fourth column, if it has one.
        """
        options: dict[str, Any] = {"label_smoothing": self.recipe.label_smoothing, "metric": self.model.decoder.metric}
        if self.recipe.loss == "ce":
            return cross_entropy(queries, candidates, truth, bias=bias, **options, **self._weighting(places))
        return bce_loss(queries, candidates, truth, bias=bias, reduction="sum", **options) / len(queries)

    def validate(self) -> Metrics | None:
        """Returns the filtered validation metrics, and keeps the weights if they are the best so far.

        With no validation triples it returns None, and keeps the latest weights.
        """
        metrics = self.evaluate(self.validation) if len(self.validation) else None
        if metrics and self.history:
            self.history[-1]["mrr"] = metrics.mrr
        if metrics is None or metrics.mrr > self.best_mrr:
            # The last copy is freed first, or there would be two for a moment.
            self.best_weights, self.best_mrr, self.best_epoch = {}, metrics.mrr if metrics else 0.0, self.epoch
            with self.average.in_place_of_weights():
                self.best_weights = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}
        return metrics

    def evaluate(self, triples: Tensor) -> Metrics:
        """The filtered metrics of triples [T, 3], under the weights' moving average or else the latest weights."""
        known = AnswerIndex(self.dataset.triples_about(triples[:, ::2], triples[:, 1]))
        with self.average.in_place_of_weights():
            return self.model.evaluate(triples, known=known)

    def state_dict(self) -> dict[str, Any]:
        """Returns what `restore` needs, beside `best_weights`, to continue. Its tensors are not copies."""
        is_best = self.best_weights and self.best_epoch == self.epoch and not self.steps
        return {
            **{name: getattr(self, name) for name in _SAVED_ATTRIBUTES},
            "loss_sum": self.loss_sum.item(),
            # A file stores a tensor that it holds twice only once.
            "weights": self.best_weights if is_best and not self.average.tensors else self.model.state_dict(),
            "average": {name: self.best_weights[name] if is_best else x for name, x in self.average.tensors.items()},
            "optimizer": self.optimizer_state,
        }

    def restore(self, state: dict[str, Any], best_weights: dict[str, Tensor]) -> None:
        """Continues from a `state_dict`, whose `weights` the trainer was made with. It copies no tensor."""
        vars(self).update({name: state[name] for name in _SAVED_ATTRIBUTES if name in state})
        self.loss_sum.fill_(state["loss_sum"])
        self.best_weights = best_weights if self.best_epoch or self.best_mrr else {}
        self._make_optimizer(state["optimizer"])
        self.average.tensors = {name: x.to(self.device) for name, x in state.get("average", {}).items()}

    @property
    def optimizer_state(self) -> dict[int, dict[str, Tensor]]:
        """Adagrad's `step` and `sum` for each weight, in the order of `Recipe.weight_shapes`. They are not copies."""
        return dict(enumerate(self.optimizer.state.values()))

    def _make_optimizer(self, saved: dict[int, dict[str, Tensor]] | None = None) -> None:
        """One sum for each row, in place of each number, would save a table of memory. But it learns far more slowly:
        after five epochs of CoDEx-S its MRR is 0.27, where this has 0.38."""
        # The weights are added afterwards, because torch would write a table of zeros for each, even to resume.
        self.optimizer = Adagrad([{"params": [], "lr": self.recipe.lr * share} for share in (1, _ENCODER_RATE_SHARE)])
        tables, layers = (group["params"] for group in self.optimizer.param_groups)
        tables += [self.model.entities.weight, self.model.relations.weight]
        layers += [] if self.model.encoder is None else self.model.encoder.parameters()
        for i, weight in enumerate(tables + layers):
            sums = saved[i]["sum"].to(weight.device) if saved else zeros_table(weight.shape, weight.device)
            step = saved[i]["step"] if saved else torch.zeros((), device="cpu")
            self.optimizer.state[weight] = {"step": step, "sum": sums}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not isinstance(state["optimizer"], Adagrad):  # version 0.2.0 had its own optimiser, with the same state
            self._make_optimizer(state["optimizer"].state)
            self.average, self.search = MovingAverage(self.model, 0, 1), {}


class MovingAverage:
    """An exponential average of a model's weights, which smooths away the noise of Adagrad's last steps.

    Its memory is a `share` of the steps so far, so it forgets the start at the same pace in a short run as in a long
    one. `tensors` has the average of each parameter by its name. It stays empty if the share is 0.
    """

    def __init__(self, model: nn.Module, share: float, epoch_steps: int) -> None:
        self.model, self.share, self.epoch_steps = model, share, epoch_steps
        self.tensors: dict[str, Tensor] = {}

    @torch.no_grad()
    def follow(self, epoch: int, steps: int) -> None:
        """Takes in the weights after `steps` steps of an epoch, if an update is due. One is due at each epoch's end."""
        interval = max(self.epoch_steps // _UPDATES_IN_AN_EPOCH, 1)
        if not self.share or (self.epoch_steps - steps) % interval:
            return
        rate = min(interval / (self.share * (epoch * self.epoch_steps + steps)), 1.0)
        for name, weight in self.model.named_parameters():
            self.tensors[name] = self.tensors[name].lerp_(weight, rate) if name in self.tensors else weight.clone()

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """Inside, the model's parameters hold the averages. Nothing is copied."""
        weights = {name: weight for name, weight in self.model.named_parameters() if name in self.tensors}
        latest = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = self.tensors[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = latest[name]
