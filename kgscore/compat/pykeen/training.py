"""PyKEEN's LCWA loop, with sparse labels and the loss fused into the scoring.

PyKEEN has no public way to change its batches or its loss step, so two private methods are overridden. Neither depends
on the other: if PyKEEN stops calling one, its own code meets the dense labels that it expects.
"""

from collections import UserDict
from typing import Any

import torch
from pykeen import training
from pykeen.losses import BCEWithLogitsLoss, CrossEntropyLoss
from pykeen.triples import LCWAInstances
from torch import Tensor
from torch.utils.data import DataLoader

from ...answers import Answers
from ...models import Decoder
from ...runtime.modes import without_autocast
from ..stock import is_stock
from .models import fused_decoder, only_looks_up
from .queries import one_to_n_vectors, scores_agree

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


class LCWATrainingLoop(training.LCWATrainingLoop):
    """Fuses `BCEWithLogitsLoss` and `CrossEntropyLoss`, for kgscore's models and for PyKEEN's own three."""

    def _create_training_data_loader(self, *arguments: Any, **options: Any) -> DataLoader[Any]:
        loader: Any = super()._create_training_data_loader(*arguments, **options)
        instances, decoder = loader.dataset, self._decoder()
        if decoder is None or "collate_fn" in options or not is_stock(instances, LCWAInstances):
            return loader
        # A repeated triple gives PyKEEN a label of 2, which a set of answers cannot express.
        plain_labels = instances.loss_weighter is None and (instances.compressed.data == 1).all()
        if not (plain_labels and len(instances) and instances.compressed.shape[1] == self.num_targets):
            return loader
        if not scores_agree(self.model, decoder, torch.from_numpy(instances.pairs), _SIDES[self.target]):
            return loader
        # The same length and options, so the same seed gives the same batches.
        rows: Any = range(len(instances))
        options = {name: value for name, value in options.items() if name not in ("triples_factory", "sampler")}
        return _SparseLoader(rows, collate_fn=_SparseBatches(instances), **options)

    def _process_batch(
        self, batch: Any, start: int, stop: int, label_smoothing: float = 0.0, slice_size: int | None = None
    ) -> Tensor:
        # Whoever has read the dense labels may have changed them, and a callback may have changed the model.
        sparse = isinstance(batch, _Batch) and len(batch) == 2 and isinstance(batch.data.get("target"), Answers)
        decoder = self._decoder() if sparse and 0 <= (label_smoothing or 0) <= 1 else None
        if decoder is None or self._slices_matter(slice_size):
            return super()._process_batch(batch, start, stop, label_smoothing, slice_size)
        device, side = self.model.device, _SIDES[self.target]
        answers = batch.data["target"][start:stop].to(device)
        vectors = one_to_n_vectors(self.model, batch["pairs"][start:stop].to(device), side)
        options = {"label_smoothing": label_smoothing or 0.0, "reduction": self.loss.reduction}
        with without_autocast(device):
            if isinstance(self.loss, CrossEntropyLoss):
                loss = decoder.cross_entropy(*vectors, answers, side, **options)
            else:
                loss = decoder.bce_loss(*vectors, answers, side, smoothing_rule="pykeen", **options)
        return loss + self.model.collect_regularization_term()

    def _decoder(self) -> Decoder | None:
        """The model's decoder, if the loop, the loss and the model are all stock."""
        loss, model = self.loss, self.model
        if not (is_stock(self, LCWATrainingLoop) and is_stock(loss, CrossEntropyLoss, BCEWithLogitsLoss)):
            return None
        plain_loss = loss.reduction in ("mean", "sum") and getattr(loss, "pos_weight", None) is None
        own_scores = self.score_method == {0: model.score_h, 2: model.score_t}.get(self.target)
        fits = self.num_targets == model.num_entities > 1
        return fused_decoder(model, self.mode) if plain_loss and own_scores and fits else None

    def _slices_matter(self, slice_size: int | None) -> bool:
        """PyKEEN fetches the vectors anew for each slice, so a regulariser counts, and dropout draws, once a slice."""
        embeddings = (*self.model.entity_representations, *self.model.relation_representations)
        return 0 < (slice_size or 0) < self.num_targets and not all(map(only_looks_up, embeddings))
