"""PyKEEN's rank-based evaluator, with ranks counted inside the kernel.

It overrides one private method, `_evaluate_on_device`, the only point that follows all of PyKEEN's own checks of the
arguments. If PyKEEN drops that method, the evaluation is PyKEEN's throughout.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from pykeen import evaluation
from torch import Tensor
from tqdm.auto import tqdm

from ...answer_index import AnswerIndex
from ...models import Decoder, Metrics
from ..stock import are_ids, is_stock
from .models import fused_decoder
from .queries import one_to_n_vectors, prediction_pairs, predictions_agree

_QUERIES_AT_ONCE = 4096
# No score of vectors below this size overflows float32. PyKEEN does not count an infinite score as a candidate.
_LARGEST_WEIGHT = 1e9


class RankBasedEvaluator(evaluation.RankBasedEvaluator):
    """For kgscore's models and for PyKEEN's own three. It needs no batch size, and ignores one."""

    _more_filter_triples: Sequence[Tensor] = ()

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(super().evaluate).bind(*arguments, **options)
        extra = call.arguments.get("additional_filter_triples")
        if extra is not None and hasattr(super(), "_evaluate_on_device") and self._decoder(call.arguments["model"]):
            # Held back because PyKEEN would remove their repeats, which can take longer than all the ranking.
            self._more_filter_triples = [extra] if isinstance(extra, Tensor) else list(extra)
            call.arguments["additional_filter_triples"] = []
        try:
            return super().evaluate(*call.args, **call.kwargs)
        finally:
            self._more_filter_triples = ()

    def _decoder(self, model: Any) -> Decoder | None:
        # A sigmoid merges large scores into ties.
        stock = is_stock(self, RankBasedEvaluator) and not model.predict_with_sigmoid
        return fused_decoder(model, self.mode) if stock else None

    def _evaluate_on_device(self, *, model: Any, **options: Any) -> Any:
        decoder, device, sides = self._decoder(model), options["device"], options["targets"]
        if self._more_filter_triples and options["all_pos_triples"] is not None:
            parts = (options["all_pos_triples"], *self._more_filter_triples)
            options["all_pos_triples"] = torch.cat([part.to(device) for part in parts])
        triples, subset = options["mapped_triples"].to(device), options.get("restrict_entities_to")
        among = None if subset is None else _distinct_ids(subset, model.num_entities, device)
        within = subset is None or (among is not None and torch.isin(triples[:, ::2], among).all())
        if decoder is None or not within or not _ranks_alike(model.eval().to(device), decoder, triples, sides):
            return super()._evaluate_on_device(model=model, **options)

        known = AnswerIndex(options["all_pos_triples"].to(device)) if self.filtered else None
        self.clear()
        style = {"desc": f"Evaluating on {device}", "total": len(triples), "unit": "triple", "unit_scale": True}
        with torch.inference_mode(), tqdm(**{**style, **options["tqdm_kwargs"]}) as progress:
            for batch in triples.split(_QUERIES_AT_ONCE):
                for side in sides:
                    self._rank(model, decoder, batch, side, known, among)
                progress.update(len(batch))
            return self.finalize()

    def _rank(
        self, model: Any, decoder: Decoder, batch: Tensor, side: str, known: AnswerIndex | None, among: Tensor | None
    ) -> None:
        heads, relations, tails = batch.unbind(1)
        exclude = None
        if known is not None:
            exclude = known.tails(heads, relations) if side == "tail" else known.heads(relations, tails)
        pairs, asked = prediction_pairs(model, batch, side)
        vectors, target = one_to_n_vectors(model, pairs, asked), tails if side == "tail" else heads
        bounds = decoder.rank(*vectors, target, asked, exclude=exclude, among=among, ties="bounds").cpu()
        Metrics.from_ranks(bounds[0])  # raises on NaN, which PyKEEN would count as a rank of 0.5

        self.num_entities = len(vectors[2]) if among is None else len(among)
        candidates = torch.full_like(target, self.num_entities)
        if exclude is not None:
            rows, ids = exclude.pairs()
            # Every filter holds its own target, which stays a candidate.
            candidates += 1 - (rows if among is None else rows[torch.isin(ids, among)]).bincount(minlength=len(batch))
        ranks = {"optimistic": bounds[0].long(), "pessimistic": bounds[1].long(), "realistic": bounds.mean(0).float()}
        for kind, values in ranks.items():
            self.ranks[side, kind].append(values.numpy())
        self.num_candidates[side].append(candidates.cpu().numpy())


def _distinct_ids(subset: Any, num_entities: int, device: torch.device) -> Tensor | None:
    """PyKEEN indexes its scores with the subset, so a mask works and a repeated id counts twice. Both give None."""
    if not isinstance(subset, (Tensor, numpy.ndarray, list, tuple, range)):
        return None
    ids = torch.as_tensor(subset.copy() if isinstance(subset, numpy.ndarray) else subset, device=device)
    return ids.sort().values if are_ids(ids, num_entities) and len(ids.unique()) == len(ids) else None


def _ranks_alike(model: Any, decoder: Decoder, triples: Tensor, sides: Sequence[str]) -> bool:
    if not (set(sides) <= {"head", "tail"} and are_ids(triples[:, ::2], model.num_entities, axes=2)):
        return False
    extremes = (float(value) for weight in model.parameters() for value in weight.detach().aminmax())
    if any(abs(value) > _LARGEST_WEIGHT for value in extremes):
        return False
    return all(predictions_agree(model, decoder, triples, side) for side in sides)
