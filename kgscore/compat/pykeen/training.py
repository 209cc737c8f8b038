"""PyKEEN's LCWA loop, with sparse labels and the loss fused into the scoring, and the base of both fused loops.

PyKEEN has no public way to change its batches or its loss step, so two private methods are overridden. Neither depends
on the other: if PyKEEN stops calling one, its code meets the dense labels that it expects.
"""

from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pykeen import training
from pykeen.losses import BCEAfterSigmoidLoss
from pykeen.triples import LCWAInstances
from torch import Tensor
from torch.utils.data import DataLoader

from ...answers import Answers
from ..unmodified import is_unmodified, library_class
from . import guards
from .formula import Formula, LazyScores
from .guards import NotFused
from .interactions import model_formula
from .losses import fused_loss, loss_agrees, saturates

_STEP_PARAMETERS = ("batch", "start", "stop", "label_smoothing", "slice_size")


@contextmanager
def _leaving_to_pykeen(loop: "FusedLoop") -> Iterator[None]:
    """`NotFused` leaves the rest of the run to PyKEEN, so that the loop does not pay for the guards at every step."""
    try:
        yield
    except NotFused as reason:
        reason.log("Training")
        loop._fusing = False


class FusedLoop(training.TrainingLoop):
    """Chooses at each step between a subclass's `_fused_step` and PyKEEN's step.

    A callback may change the model at any time, so every step runs the guards again. `_fused_step` returns the loss
    with its penalties, and may raise `NotFused` only before it has had any effect.
    """

    _batch_keys: frozenset[str]
    # None until the run's first step has compared a few scores, and False once the rest of the run is left to PyKEEN.
    _fusing: bool | None = None

    def train(self, *arguments: Any, **options: Any) -> Any:
        """PyKEEN's `train`, with the batches, negatives and dropout masks that its loop would draw."""
        with _leaving_to_pykeen(self):
            guards.require_method(training.TrainingLoop, "_process_batch", *_STEP_PARAMETERS, exactly=True)
            guards.require_method(training.TrainingLoop, "_create_training_data_loader", "triples_factory")
        try:
            return super().train(*arguments, **options)
        finally:
            for name in ("_fusing", "_checked_loss"):
                self.__dict__.pop(name, None)

    def _process_batch(self, *arguments: Any, **options: Any) -> Tensor:
        if self._fusing is not False:
            with _leaving_to_pykeen(self):
                return self._fused_step(*arguments, **options)
        return super()._process_batch(*arguments, **options)

    def _require_known_keys(self, batch: Any) -> None:
        if not isinstance(batch, Mapping):
            raise guards.OtherVersion("batches that are mappings")
        if unknown := set(batch) - self._batch_keys:
            raise NotFused(f"a batch has the keys {sorted(unknown)}, which the adapter does not know")


class _Batch(UserDict[str, Any]):
    """PyKEEN's batch, whose dense "target" is built only if someone reads it."""

    num_entities: int

    def __getitem__(self, key: str) -> Any:
        if isinstance(self.data[key], Answers):
            self.data[key] = self.data[key].to_dense(self.num_entities).float()
        return self.data[key]


def _collate(pairs: Any, labels: Any, rows: list[int]) -> list[Tensor]:
    """The pairs of these rows, and their labels' offsets and ids."""
    chosen = labels[rows]
    return [torch.from_numpy(array).long() for array in (pairs[rows], chosen.indptr, chosen.indices)]


class _SparseLoader(DataLoader[Any]):
    """Has the length and the options of PyKEEN's loader, so that the same seed gives the same batches."""

    def __init__(self, instances: Any, **options: Any) -> None:
        rows: Any = range(len(instances))
        collate = partial(_collate, instances.pairs, instances.compressed.sorted_indices())
        super().__init__(rows, collate_fn=collate, **options)
        self.instances = instances

    def __iter__(self) -> Any:
        """Makes each `_Batch` last, because pinning its memory would read the dense labels."""
        return (self._batch(*parts) for parts in super().__iter__())

    def _batch(self, pairs: Tensor, offsets: Tensor, ids: Tensor) -> _Batch:
        batch, instances = _Batch(pairs=pairs, target=Answers(offsets[:-1], offsets[1:], ids)), self.instances
        batch.num_entities = instances.compressed.shape[1]
        if instances.loss_weighter is not None:
            batch["weights"] = instances.loss_weighter(h=None, r=pairs[:, [1 if instances.target else 0]], t=None)
        return batch


class LCWATrainingLoop(FusedLoop, training.LCWATrainingLoop):
    """PyKEEN's 1-N loop, with its arguments. It fuses the scores and the losses that docs/pykeen.md lists.

    Examples:
        >>> from pykeen.models import DistMult
        >>> from pykeen.triples import CoreTriplesFactory
        >>> data = CoreTriplesFactory.create(torch.tensor([[0, 0, 1], [1, 0, 2], [2, 0, 3]]))
        >>> model = DistMult(triples_factory=data, loss="crossentropy", random_seed=1)
        >>> loop = LCWATrainingLoop(model=model, triples_factory=data, automatic_memory_optimization=False)
        >>> len(loop.train(data, num_epochs=1, batch_size=64, use_tqdm=False, pin_memory=False))
        1
    """

    _batch_keys = frozenset({"pairs", "target", "weights"})
    _checked_loss: tuple[Any, bool] = (None, False)  # the arguments and the result of this run's `loss_agrees`

    def _create_training_data_loader(self, *arguments: Any, **options: Any) -> DataLoader[Any]:
        loader: Any = super()._create_training_data_loader(*arguments, **options)
        instances = loader.dataset
        if self._fusing is not False:
            with _leaving_to_pykeen(self):
                self._formula(loader.batch_size or 1)
                if "collate_fn" not in options and self._has_answer_sets(instances):
                    options = {key: options[key] for key in options.keys() - {"triples_factory", "sampler"}}
                    return _SparseLoader(instances, **options)
        return loader

    def _has_answer_sets(self, instances: Any) -> bool:
        """Whether no label is 2, as a repeated triple's is, and any weights depend on the relation alone."""
        if not (is_unmodified(instances, LCWAInstances) and len(instances)):
            return False
        self._require_known_keys(instances[0])
        labels, weighter = instances.compressed, getattr(instances, "loss_weighter", object())
        kind = library_class(weighter)
        by_relation = kind.__name__ == "RelationLossWeighter" and is_unmodified(weighter, kind)
        return labels.shape[1] == self.num_targets and (weighter is None or by_relation) and (labels.data == 1).all()

    def _fused_step(self, batch: Any, start: int, stop: int, label_smoothing: Any = 0.0, slice_size: Any = None) -> Any:
        self._require_known_keys(batch)
        model, formula, rows = self.model, self._formula(), slice(start, stop)
        pairs = batch["pairs"][rows].to(model.device)
        # PyKEEN fetches the vectors anew for each slice, so a regulariser counts, and dropout draws, once a slice.
        if 0 < (slice_size or 0) < self.num_targets and (
            guards.uses_dropout_or_batch_norm(model)
            or not all(map(guards.only_looks_up, guards.representations(model)))
        ):
            raise NotFused("with a slice_size, this model's normalisers, regularisers or dropout act once a slice")
        if self._fusing is None:
            self._check_scores(formula, pairs)
            self._fusing = True

        # Dropout has drawn and the regularisers have counted after this, so the step cannot be left to PyKEEN any more.
        scores = formula.scores(*formula.fetch(model, *formula.split(pairs), None, self.mode))
        return self._loss(scores, batch, rows, label_smoothing) + model.collect_regularization_term()

    def _loss(self, scores: LazyScores, batch: Mapping[str, Any], rows: slice, smoothing: float | None) -> Tensor:
        loss, device, count, stored = self.loss, scores.table.device, self.num_targets, None
        # The labels stay sparse until a callback reads them, which may also have changed them.
        labels = (batch.data if isinstance(batch, _Batch) else batch)["target"][rows].to(device)
        weights = None if batch.get("weights") is None else batch["weights"][rows].to(device)
        try:
            if not (isinstance(labels, Answers) and len(scores.table) == count):
                raise NotFused("the labels have repeats or a weighter of another kind, or a callback has read them")
            if isinstance(loss, BCEAfterSigmoidLoss) and saturates(stored := scores.compute()):
                raise NotFused("in some batches the sigmoid of BCEAfterSigmoidLoss saturates, and so changes the loss")
            if self._checked_loss[0] != (setup := (loss, weights is not None)):
                self._checked_loss = setup, loss_agrees(*setup, smoothing or 0.0, count, device)
            if not self._checked_loss[1]:
                raise NotFused(f"on a few scores, the fused loss differs from {type(loss).__name__}")
            return fused_loss(loss, scores, labels, weights, smoothing or 0.0)
        except NotFused as reason:
            reason.log("The scores are fused, but their loss")
        labels = labels.to_dense(count).float() if isinstance(labels, Answers) else labels
        options = {"labels": labels, "label_smoothing": smoothing, "num_entities": count, "weights": weights}
        return loss.process_lcwa_scores(predictions=scores.compute() if stored is None else stored, **options)

    def _formula(self, batch_size: int | None = None) -> Formula:
        guards.require_unmodified(self)
        if self.target not in (0, 2):
            raise NotFused("the targets are relations")
        model, formula = self.model, model_formula(self.model, "tail" if self.target else "head")
        if self.score_method != (model.score_t if formula.tail else model.score_h):
            raise NotFused("the loop's score_method is not its model's")
        if not self.num_targets == model._get_entity_len(mode=self.mode) > 1:
            raise NotFused("the loop's num_targets is not its model's number of entities")
        if not formula.trainable:
            raise NotFused(f"for these targets, {type(formula.interaction).__name__} needs a table for each relation")
        work = self.num_targets * guards.width(model.entity_representations) + guards.WORK_PER_QUERY
        if batch_size and not guards.kernel_is_faster(batch_size * work):
            raise guards.TooSmall("a batch has too little work for a kernel")
        return formula

    @torch.no_grad()  # so that the regularisers are not called: a user's regulariser may count its calls
    def _check_scores(self, formula: Formula, pairs: Tensor) -> None:
        pairs, ids = pairs[guards.varied_sample(formula.split(pairs)[1])], guards.spread(self.num_targets, pairs.device)
        with guards.without_side_effects(self.model):
            vectors = formula.fetch(self.model, *formula.split(pairs), ids, self.mode)
            formula.require_dtypes(*vectors)
            fused = formula.scores(*vectors).compute()
        with guards.without_side_effects(self.model):
            expected = self.score_method(pairs, mode=self.mode, **{"tails" if formula.tail else "heads": ids})
            guards.require_agreement(fused, expected)
