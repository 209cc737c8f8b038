"""PyKEEN's LCWA loop, with sparse labels and the loss fused into the scoring.

PyKEEN has no public way to change its batches or its loss step, so two private methods are overridden. Neither depends
on the other: if PyKEEN stops calling one, its own code meets the dense labels that it expects.
"""

from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch
from pykeen import training
from pykeen.losses import BCEAfterSigmoidLoss
from pykeen.triples import LCWAInstances
from torch import Tensor
from torch.utils.data import DataLoader

from ...answers import Answers
from ..stock import is_stock
from .fallback import WORK_PER_QUERY, NotFused, TooSmall, repays
from .form import Form, Row
from .loops import CheckedLoop
from .losses import fused_loss, loss_agrees, saturates
from .parts import depends_on_batch, model_row, only_looks_up, representations, width
from .queries import CHECKED_ENTITIES, anchors_and_relations, check_scores, fetch, spread, trial, varied_sample

_SIDES = {0: "head", 2: "tail"}


class _Batch(UserDict[str, Any]):
    """PyKEEN's batch, whose dense "target" is built only if someone reads it."""

    num_entities: int

    def __getitem__(self, key: str) -> Any:
        if isinstance(self.data[key], Answers):
            self.data[key] = self.data[key].to_dense(self.num_entities).float()
        return self.data[key]


class _SparseBatches:
    """Collates row numbers into their pairs and answers. It is a class so that worker processes can unpickle it."""

    def __init__(self, instances: Any) -> None:
        self.pairs, self.labels = instances.pairs, instances.compressed.sorted_indices()

    def __call__(self, rows: list[int]) -> list[Tensor]:
        labels = self.labels[rows]
        return [torch.from_numpy(array).long() for array in (self.pairs[rows], labels.indptr, labels.indices)]


class _SparseLoader(DataLoader[Any]):
    """Makes each `_Batch` last, because pinning its memory would read the dense labels."""

    def __iter__(self) -> Any:
        return (self._batch(*parts) for parts in super().__iter__())

    def _batch(self: Any, pairs: Tensor, offsets: Tensor, ids: Tensor) -> _Batch:
        batch = _Batch(pairs=pairs, target=Answers(offsets[:-1], offsets[1:], ids))
        batch.num_entities = self.collate_fn.labels.shape[1]
        return batch


class LCWATrainingLoop(CheckedLoop, training.LCWATrainingLoop):
    """Fuses the scores of every model with a shared table, and with them the losses that docs/pykeen.md lists."""

    _batch_keys = frozenset({"pairs", "target", "weights"})

    def _create_training_data_loader(self, *arguments: Any, **options: Any) -> DataLoader[Any]:
        loader: Any = super()._create_training_data_loader(*arguments, **options)
        instances = loader.dataset
        if self._fusing is False:
            return loader
        try:
            self._row(loader.batch_size or 1)
            if not is_stock(instances, LCWAInstances) or "collate_fn" in options:
                return loader
            if not len(instances) or instances.compressed.shape[1] != self.num_targets:
                return loader
            self._check_batch(instances[0])
        except NotFused as reason:
            self._decline(reason)
            return loader
        # A repeated triple gives PyKEEN a label of 2, which a set of answers cannot express.
        if "weights" in instances[0] or (instances.compressed.data != 1).any():
            return loader
        # The same length and options, so the same seed gives the same batches.
        rows: Any = range(len(instances))
        options = {name: value for name, value in options.items() if name not in ("triples_factory", "sampler")}
        return _SparseLoader(rows, collate_fn=_SparseBatches(instances), **options)

    def _fused_step(
        self, batch: Mapping[str, Any], rows: slice, label_smoothing: float, slice_size: int | None
    ) -> Tensor:
        model = self.model
        pairs = batch["pairs"][rows].to(model.device)
        row = self._row()
        # PyKEEN fetches the vectors anew for each slice, so a regulariser counts, and dropout draws, once a slice.
        sliced = 0 < (slice_size or 0) < self.num_targets
        if sliced and (depends_on_batch(model) or not all(map(only_looks_up, representations(model)))):
            raise NotFused("with a slice_size, this model's normalisers, regularisers or dropout act once a slice")
        self._check_once(lambda: self._check_scores(row, pairs))

        # Dropout has drawn and the regularisers have counted after this, so the step cannot be left to PyKEEN any more.
        form = row.form(*fetch(model, row, *anchors_and_relations(pairs, row), None, self.mode))
        return self._loss(form, batch, rows, label_smoothing) + model.collect_regularization_term()

    def _loss(self, form: Form, batch: Mapping[str, Any], rows: slice, label_smoothing: float) -> Tensor:
        device, scores = form.table.device, None
        # They stay sparse until someone reads them, who may also have changed them.
        labels = (batch.data if isinstance(batch, _Batch) else batch)["target"][rows].to(device)
        weights = {} if batch.get("weights") is None else {"weights": batch["weights"][rows].to(device)}
        try:
            if weights or not (isinstance(labels, Answers) and len(form.table) == self.num_targets):
                raise NotFused("the labels have weights or repeats, or a callback has read them")
            if isinstance(self.loss, BCEAfterSigmoidLoss) and saturates(scores := form.scores()):
                raise NotFused("in some batches the sigmoid of BCEAfterSigmoidLoss saturates, and so changes the loss")
            if self._checked_loss[0] is not self.loss:
                self._checked_loss = self.loss, loss_agrees(self.loss, label_smoothing or 0.0, self.num_targets, device)
            if not self._checked_loss[1]:
                raise NotFused(f"on a few scores, the fused loss differs from {type(self.loss).__name__}")
            return fused_loss(self.loss, form, labels, label_smoothing or 0.0)
        except NotFused as reason:
            reason.say("The scores are fused, but their loss")
        return self.loss.process_lcwa_scores(
            predictions=form.scores() if scores is None else scores,
            labels=labels.to_dense(self.num_targets).float() if isinstance(labels, Answers) else labels,
            label_smoothing=label_smoothing,
            num_entities=self.num_targets,
            **weights,
        )

    def _row(self, batch_size: int | None = None) -> Row:
        self._check_loop(LCWATrainingLoop)
        if self.target not in _SIDES:
            raise NotFused("the targets are relations")
        model, side = self.model, _SIDES[self.target]
        row = model_row(model, side)
        if self.score_method != (model.score_t if row.tail else model.score_h):
            raise NotFused("the loop's score_method is not its model's")
        if not self.num_targets == model._get_entity_len(mode=self.mode) > 1:
            raise NotFused("the loop's num_targets is not its model's number of entities")
        if row.projected and not row.scaled:
            raise NotFused(f"to score {side}s, {type(row.interaction).__name__} needs a table for each relation")
        work = self.num_targets * width(model.entity_representations) + WORK_PER_QUERY
        if batch_size and not repays(batch_size * work):
            raise TooSmall("a batch has too little work for a kernel")
        return row

    def _check_scores(self, row: Row, pairs: Tensor) -> None:
        pairs = pairs[varied_sample(anchors_and_relations(pairs, row)[1])]
        ids = spread(self.num_targets, CHECKED_ENTITIES, pairs.device)
        # Without gradients the regularisers are not called, and a user's regulariser may count its calls.
        with torch.no_grad(), trial(self.model):
            vectors = fetch(self.model, row, *anchors_and_relations(pairs, row), ids, self.mode)
            row.check_dtypes(*vectors)
            ours = row.form(*vectors).scores()
        with torch.no_grad(), trial(self.model):
            check_scores(ours, self.score_method(pairs, mode=self.mode, **{"tails" if row.tail else "heads": ids}))
