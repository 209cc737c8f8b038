"""PyKEEN's sLCWA loop, with the negatives scored by `score_candidates`.

The sampler, the positives' scores and the loss are PyKEEN's. PyKEEN gathers three vectors for every negative, where
this loop gathers each entity of the batch once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pykeen import regularizers, training
from torch import Tensor

from ...models.lookups import tensors_of
from ..unmodified import is_unmodified
from . import guards
from .formula import Formula, Vectors, gather
from .guards import NotFused, TooSmall
from .interactions import model_formula
from .models import LpRegularizer
from .training import FusedLoop

# With fewer negatives for each positive, building the queries costs what the kernel saves.
_MIN_NEGATIVES = 4
# The vectors that PyKEEN would gather must be this multiple of the table, or too few of them are repeats.
_MIN_TABLES_GATHERED = 6
# A step makes many small calls, which together take about as long as this number of kernel calls.
_CALLS_PER_STEP = 8


class SLCWATrainingLoop(FusedLoop, training.SLCWATrainingLoop):
    """PyKEEN's loop with sampled negatives, with its arguments. It fuses the scores that docs/pykeen.md lists."""

    _batch_keys = frozenset({"positives", "negatives", "masks", "pos_weights", "neg_weights"})

    def _fused_step(self, batch: Any, start: int, stop: int, label_smoothing: Any = 0.0, slice_size: Any = None) -> Any:
        self._require_known_keys(batch)
        model, formulas = self.model, self._formulas(batch["negatives"][start:stop], slice_size)
        device = model.device
        options = {key: value[start:stop].to(device) for key, value in batch.items() if value is not None}
        positives, negatives, kept = options.pop("positives"), options.pop("negatives"), options.pop("masks", None)
        changed = negatives != positives[:, None]
        if (changed[..., 1] | (changed[..., 0] & changed[..., 2])).any():
            raise NotFused("some negatives differ from their positives in more than the head or the tail")
        if self._fusing is None:
            _check_scores(model, formulas, positives, negatives)
            self._fusing = True

        options.update(positive_scores=model.score_hrt(positives, mode=self.mode), batch_filter=kept)
        scores = _negative_scores(model, formulas, positives, negatives, kept)
        options.update(negative_scores=scores if kept is None else scores[kept], num_entities=model.num_entities)
        loss = self.loss.process_slcwa_scores(label_smoothing=label_smoothing, **options)
        return loss + model.collect_regularization_term()

    def _formulas(self, negatives: Tensor, slice_size: int | None) -> tuple[Formula, Formula]:
        """The formulas for heads and for tails, if the step can be fused."""
        guards.require_unmodified(self)
        if negatives.dim() != 3 or slice_size is not None or self.mode is not None:
            raise NotFused("the negatives are not [batch, count, 3], or there is a slice_size or an inductive mode")
        if negatives.shape[1] < _MIN_NEGATIVES:
            raise TooSmall(f"there are under {_MIN_NEGATIVES} negatives for each positive")
        model = self.model
        head, tail = model_formula(model, "head"), model_formula(model, "tail")
        # Later batches are no larger, so only the first is measured.
        if self._fusing is None and not _kernel_is_faster(model, negatives[..., 0].numel()):
            raise TooSmall("a batch has too few negatives for a kernel")
        if not (head.trainable and tail.trainable):
            raise NotFused(f"{type(head.interaction).__name__} needs a table for each relation")
        embeddings = guards.representations(model)
        if guards.uses_dropout_or_batch_norm(model) or not all(map(guards.has_plain_gradient, embeddings)):
            raise NotFused("sampled negatives need plain embeddings, without an encoder or dropout")
        guards.require_rowwise(model)
        if not all(map(_penalises_rows, embeddings)):
            raise NotFused("a regulariser is not an Lp norm or a power sum of each vector")
        return head, tail


def _kernel_is_faster(model: Any, num_negatives: int) -> bool:
    width = guards.width(model.entity_representations)
    gathered = num_negatives * (2 * width + guards.width(model.relation_representations))
    has_repeats = gathered >= _MIN_TABLES_GATHERED * model.num_entities * width
    return has_repeats and guards.kernel_is_faster(gathered / _CALLS_PER_STEP)


def _check_scores(model: Any, formulas: Sequence[Formula], positives: Tensor, negatives: Tensor) -> None:
    """Compares the scores of a few negatives with PyKEEN's, and what they add to each regulariser."""
    sample = guards.varied_sample(positives[:, 1])
    positives, negatives = positives[sample], negatives[sample][:, guards.spread(negatives.shape[1], sample.device)]
    penalties = [embedding.regularizer for embedding in guards.representations(model) if embedding.regularizer]

    def results(score: Callable[[], Tensor]) -> list[Tensor]:
        with guards.without_side_effects(model):
            model.score_hrt(positives)
            return [score(), *(penalty.regularization_term for penalty in penalties)]

    fused = results(lambda: _negative_scores(model, formulas, positives, negatives, None))
    expected = results(lambda: model.score_hrt(negatives.flatten(0, 1)).view(negatives.shape[:2]))
    for pair in zip(fused, expected, strict=True):
        guards.require_agreement(*pair)


def _negative_scores(model: Any, formulas: Sequence[Formula], positives: Tensor, negatives: Tensor, kept: Any) -> Any:
    """[B, K]. The regularisers count the negatives that the mask `kept` leaves, as if their vectors were gathered."""
    ends = model.interaction.head_indices, model.interaction.tail_indices
    heads, tails = ([model.entity_representations[i] for i in indices] for indices in ends)
    counted = negatives.flatten(0, 1) if kept is None else negatives[kept]
    # For each column of the triples: the vectors of its distinct ids, and for each id the row of its vector.
    vectors, row_of = [], []
    for column, embeddings in enumerate((heads, model.relation_representations, tails)):
        present = torch.cat([positives[:, column], negatives[..., column].flatten()]).bincount() > 0
        row_of.append(present.cumsum(0) - 1)
        vectors.append(_vectors(embeddings, present.nonzero()[:, 0], row_of[column], counted[:, column]))
    formulas[0].require_dtypes(*vectors)

    new_head = negatives[..., 0] != positives[:, :1]
    scores = tensors_of(vectors[0])[0].real.new_zeros(new_head.shape)
    for formula, end, chosen in ((formulas[0], 0, new_head), (formulas[1], 2, ~new_head)):
        # PyKEEN's basic sampler gives most positives negatives on one side only.
        if len(rows := chosen.any(1).nonzero()[:, 0]):
            anchor, relation = (gather(vectors[i], row_of[i][positives[rows, i]]) for i in (2 - end, 1))
            ids = row_of[end][negatives[rows, :, end]].masked_fill(~chosen[rows], -1)
            values = formula.triple_scores(anchor, relation, vectors[end], ids)
            scores = scores.index_add(0, rows, values.masked_fill(ids < 0, 0))
    return scores


def _vectors(embeddings: Any, ids: Tensor, row_of: Tensor, counted: Tensor) -> Vectors:
    """The vectors of the distinct `ids`. A regulariser counts each vector as often as `counted` holds its id."""
    tensors = []
    for embedding in embeddings:
        regularizer = embedding.regularizer
        if regularizer is None or not (regularizer.training and torch.is_grad_enabled()):
            tensors.append(embedding(indices=ids))
            continue
        regularizer.training = False  # it would count each distinct id once
        try:
            tensors.append(embedding(indices=ids))
        finally:
            regularizer.training = True
        _penalise(regularizer, tensors[-1], row_of[counted].bincount(minlength=len(ids)))
    return tensors[0][:, None] if len(tensors) == 1 else [tensor[:, None] for tensor in tensors]


def _penalises_rows(embedding: Any) -> bool:
    """Whether the embedding's penalty, if any, is a mean over the ids. A scalar's last axis is that of the ids."""
    regularizer = embedding.regularizer
    if regularizer is None or is_unmodified(regularizer, regularizers.NoRegularizer):
        return True
    kinds = (LpRegularizer, regularizers.LpRegularizer, regularizers.PowerSumRegularizer)
    return is_unmodified(regularizer, *kinds) and regularizer.dim == -1 and len(embedding.shape) > 0


def _penalise(regularizer: Any, vectors: Tensor, counts: Tensor) -> None:
    """Adds what `regularizer.update` would add for the vectors, each repeated by its count."""
    # The positives have had the one turn of a regulariser that applies only once.
    if regularizer.apply_only_once or isinstance(regularizer, regularizers.NoRegularizer):
        return
    norm = regularizers.lp_norm if isinstance(regularizer, regularizers.LpRegularizer) else regularizers.powersum_norm
    used = counts.nonzero()[:, 0]
    norms = norm(gather(vectors, used), p=regularizer.p, dim=-1, normalize=regularizer.normalize)
    mean = (norms.reshape(len(used), -1).mean(1) * counts[used]).sum() / counts.sum()
    regularizer.regularization_term = regularizer.regularization_term + mean
