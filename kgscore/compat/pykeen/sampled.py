"""PyKEEN's sLCWA loop, with the negatives scored by `score_candidates`.

The sampler, the positives' scores and the loss are PyKEEN's. It gathers three vectors for every negative, where this
gathers each entity of the batch once.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from pykeen import regularizers, training
from pykeen.nn import Embedding
from torch import Tensor

from ..stock import is_stock
from .fallback import NotFused, TooSmall, repays
from .form import Row, Vectors, blocks, select
from .loops import CheckedLoop
from .models import LpRegularizer
from .parts import depends_on_batch, has_plain_gradient, model_row, representations, require_rowwise, width
from .queries import CHECKED_ENTITIES, check_scores, spread, trial, varied_sample

# With fewer negatives for each positive, building the queries costs what the kernel saves.
_LEAST_NEGATIVES = 4
# The vectors that PyKEEN would gather must be this many times the table, or too few of them are repeats.
_LEAST_TABLES = 6
# A step makes many small calls, which take about as long as this many calls of a kernel.
_CALLS = 8


class _Distinct(NamedTuple):
    """The distinct ids of one column of a batch."""

    ids: Tensor
    places: Tensor  # for each id up to the largest, its place in `ids`

    @staticmethod
    def of(positives: Tensor, negatives: Tensor) -> "_Distinct":
        present = torch.cat([positives, negatives.flatten()]).bincount() > 0
        return _Distinct(present.nonzero()[:, 0], present.cumsum(0) - 1)


class SLCWATrainingLoop(CheckedLoop, training.SLCWATrainingLoop):
    """Fuses the scores of many negatives, for models of plain embeddings that have a shared table on both sides."""

    _batch_keys = frozenset({"positives", "negatives", "masks", "pos_weights", "neg_weights"})

    def _fused_step(
        self, batch: Mapping[str, Any], rows: slice, label_smoothing: float, slice_size: int | None
    ) -> Tensor:
        model, sides = self.model, self._rows(batch["negatives"][rows], slice_size)
        device = model.device
        parts = {key: value[rows].to(device) for key, value in batch.items() if value is not None}
        positives, negatives, kept = parts.pop("positives"), parts.pop("negatives"), parts.pop("masks", None)
        changed = negatives != positives[:, None]
        if (changed[..., 1] | (changed[..., 0] & changed[..., 2])).any():
            raise NotFused("some negatives differ from their positives in more than the head or the tail")
        self._check_once(lambda: self._check_scores(sides, positives, negatives))

        positive_scores = model.score_hrt(positives, mode=self.mode)
        negative_scores = _negative_scores(model, sides, positives, negatives, kept)
        loss = self.loss.process_slcwa_scores(
            positive_scores=positive_scores,
            negative_scores=negative_scores if kept is None else negative_scores[kept],
            label_smoothing=label_smoothing,
            batch_filter=kept,
            num_entities=model.num_entities,
            **parts,
        )
        return loss + model.collect_regularization_term()

    def _rows(self, negatives: Tensor, slice_size: int | None) -> tuple[Row, Row]:
        self._check_loop(SLCWATrainingLoop)
        model = self.model
        if negatives.dim() != 3 or slice_size is not None or self.mode is not None:
            raise NotFused("the negatives are not [batch, count, 3], or there is a slice_size or an inductive mode")
        if negatives.shape[1] < _LEAST_NEGATIVES:
            raise TooSmall(f"there are under {_LEAST_NEGATIVES} negatives for each positive")
        head, tail = model_row(model, "head"), model_row(model, "tail")
        # Later batches are no larger, so only the first is asked.
        if self._fusing is None and not _repays(model, negatives[..., 0].numel()):
            raise TooSmall("a batch has too few negatives for a kernel")
        if tail.projected or (head.projected and not head.scaled):
            raise NotFused(f"{type(head.interaction).__name__} needs a table for each relation")
        embeddings = representations(model)
        if depends_on_batch(model) or not all(isinstance(e, Embedding) and has_plain_gradient(e) for e in embeddings):
            raise NotFused("sampled negatives need plain embeddings, without an encoder or dropout")
        require_rowwise(model)
        if not all(map(_penalises_rows, embeddings)):
            raise NotFused("a regulariser is not an Lp norm or a power sum of each vector")
        return head, tail

    def _check_scores(self, sides: tuple[Row, Row], positives: Tensor, negatives: Tensor) -> None:
        """Compares the scores of a few negatives, and what they add to each regulariser."""
        model, places = self.model, varied_sample(positives[:, 1])
        positives = positives[places]
        negatives = negatives[places][:, spread(negatives.shape[1], CHECKED_ENTITIES, places.device)]

        def results(score: Callable[[], Tensor]) -> list[Tensor]:
            with trial(model):
                model.score_hrt(positives)
                scores, penalties = score(), [part.regularizer for part in representations(model) if part.regularizer]
                return [value.detach() for value in (scores, *(part.regularization_term for part in penalties))]

        ours = results(lambda: _negative_scores(model, sides, positives, negatives, None))
        theirs = results(lambda: model.score_hrt(negatives.flatten(0, 1)).view(negatives.shape[:2]))
        for pair in zip(ours, theirs, strict=True):
            check_scores(*pair)


def _repays(model: Any, count: int) -> bool:
    gathered = count * (2 * width(model.entity_representations) + width(model.relation_representations))
    return repays(gathered / _CALLS) and gathered >= _LEAST_TABLES * model.num_entities * width(
        model.entity_representations
    )


def _negative_scores(
    model: Any, sides: tuple[Row, Row], positives: Tensor, negatives: Tensor, kept: Tensor | None
) -> Tensor:
    """[B, K]. The regularisers count the negatives that are `kept`, as if their vectors had been gathered."""
    interaction, entities = model.interaction, model.entity_representations
    embeddings = (
        [entities[i] for i in interaction.head_indices],
        model.relation_representations,
        [entities[i] for i in interaction.tail_indices],
    )
    counted = negatives.flatten(0, 1) if kept is None else negatives[kept]
    columns = [_Distinct.of(positives[:, i], negatives[..., i]) for i in range(3)]
    vectors = [_vectors(embeddings[i], columns[i], counted[:, i]) for i in range(3)]
    sides[0].check_dtypes(*vectors)

    new_head = negatives[..., 0] != positives[:, :1]
    scores = blocks(vectors[0])[0].real.new_zeros(new_head.shape)
    for row, end, chosen in ((sides[0], 0, new_head), (sides[1], 2, ~new_head)):
        # PyKEEN's basic sampler gives most positives negatives on one side only.
        rows = chosen.any(1).nonzero()[:, 0]
        if len(rows):
            anchor, relation = (_gather(vectors[i], columns[i].places[positives[rows, i]]) for i in (2 - end, 1))
            ids = columns[end].places[negatives[rows, :, end]].masked_fill(~chosen[rows], -1)
            values = row.triple_scores(anchor, relation, vectors[end], ids)
            scores = scores.index_add(0, rows, values.masked_fill(ids < 0, 0))
    return scores


def _gather(vectors: Vectors, places: Tensor) -> Vectors:
    """Unlike plain indexing, `index_select` adds up its gradient in a fixed order on the CPU."""
    if isinstance(vectors, Tensor):
        return vectors.index_select(0, places)
    return [block.index_select(0, places) for block in vectors]


def _vectors(embeddings: Any, column: _Distinct, counted: Tensor) -> Vectors:
    parts = []
    for embedding in embeddings:
        regularizer = embedding.regularizer
        if regularizer is None or not (regularizer.training and torch.is_grad_enabled()):
            parts.append(embedding(indices=column.ids))
            continue
        regularizer.training = False  # it would count each distinct id once
        try:
            parts.append(embedding(indices=column.ids))
        finally:
            regularizer.training = True
        _penalise(regularizer, parts[-1], column.places[counted].bincount(minlength=len(column.ids)))
    return select(parts[0] if len(parts) == 1 else parts, (slice(None), None))


def _penalises_rows(embedding: Any) -> bool:
    """Whether its penalty, if it has one, is a mean over the ids. The last axis of scalars is that of the ids."""
    regularizer = embedding.regularizer
    if regularizer is None or is_stock(regularizer, regularizers.NoRegularizer):
        return True
    kinds = (LpRegularizer, regularizers.LpRegularizer, regularizers.PowerSumRegularizer)
    return is_stock(regularizer, *kinds) and regularizer.dim == -1 and len(embedding.shape) > 0


def _penalise(regularizer: Any, vectors: Tensor, counts: Tensor) -> None:
    """What `regularizer.update` would add for these vectors, each repeated that many times."""
    # The positives have had the one turn of a regulariser that applies only once.
    if regularizer.apply_only_once or isinstance(regularizer, regularizers.NoRegularizer):
        return
    norm = regularizers.lp_norm if isinstance(regularizer, regularizers.LpRegularizer) else regularizers.powersum_norm
    used = counts.nonzero()[:, 0]
    each = norm(vectors.index_select(0, used), p=regularizer.p, dim=-1, normalize=regularizer.normalize)
    mean = (each.reshape(len(used), -1).mean(1) * counts[used]).sum() / counts.sum()
    regularizer.regularization_term = regularizer.regularization_term + mean
