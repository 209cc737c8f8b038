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
from ...answers import Answers
from ..stock import are_ids, is_stock
from .fallback import NotFused, require_method
from .parts import model_row
from .queries import failures_as_reasons, forked_rng
from .ranking import Side

_OPTIONS = ("model", "mapped_triples", "device", "all_pos_triples", "targets", "tqdm_kwargs")


class RankBasedEvaluator(evaluation.RankBasedEvaluator):
    """For every model that docs/pykeen.md lists. It needs no batch size, and ignores one."""

    # None unless `evaluate` has found that the evaluator and the model are stock.
    _more_filter_triples: Sequence[Tensor] | None = None

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(super().evaluate).bind(*arguments, **options)
        self._more_filter_triples = None
        try:
            require_method(evaluation.RankBasedEvaluator, "_evaluate_on_device", *_OPTIONS)
            if not is_stock(self, RankBasedEvaluator):
                raise NotFused(f"{type(self).__name__} has code of its own")
            model_row(call.arguments["model"], "tail")
        except NotFused as reason:
            reason.say("Evaluation")
        else:
            # Held back because PyKEEN would remove their repeats, which can take longer than all the ranking.
            extra = call.arguments.get("additional_filter_triples")
            self._more_filter_triples = [extra] if isinstance(extra, Tensor) else list(extra or ())
            if extra is not None:
                call.arguments["additional_filter_triples"] = []
        try:
            return super().evaluate(*call.args, **call.kwargs)
        finally:
            del self._more_filter_triples

    def _evaluate_on_device(self, *arguments: Any, **options: Any) -> Any:
        if self._more_filter_triples is not None:
            if options["all_pos_triples"] is not None:
                parts = (options["all_pos_triples"], *self._more_filter_triples)
                options["all_pos_triples"] = torch.cat([part.to(options["device"]) for part in parts])
            try:
                with forked_rng(torch.device(options["device"])):
                    return self._evaluate_fused(**options)
            except NotFused as reason:
                reason.say("Evaluation")
        return super()._evaluate_on_device(*arguments, **options)

    def _evaluate_fused(
        self, *, model: Any, mapped_triples: Tensor, device: torch.device, targets: Sequence[str], **options: Any
    ) -> Any:
        model, triples = model.eval().to(device), mapped_triples.to(device)
        if not (targets and set(targets) <= {"head", "tail"} and len(triples)):
            raise NotFused("there are no heads or tails to rank")
        style = {"desc": f"Evaluating on {device}", "total": len(triples), "unit": "triple", "unit_scale": True}
        with failures_as_reasons():
            num_entities = model._get_entity_len(mode=self.mode)
            if not are_ids(triples[:, ::2], num_entities, axes=2):
                raise NotFused("the triples hold ids that are not the model's")
        among = _subset(options.get("restrict_entities_to"), triples, num_entities)
        with torch.inference_mode():
            sides = [Side(model, self.mode, triples, side, num_entities) for side in targets]
            index = AnswerIndex(options["all_pos_triples"].to(device)) if self.filtered else None
            self.clear()
            self.num_entities = num_entities if among is None else len(among)
            with tqdm(**{**style, **options["tqdm_kwargs"]}) as progress:
                done = 0
                for name, side in zip(targets, sides, strict=True):
                    known = None if index is None else _known(index, triples, name)
                    bounds = triples.new_empty((2, len(triples)), dtype=torch.float64)
                    for places, values in side.bounds(known, among):
                        bounds[:, places] = values
                        done += len(places)
                        progress.update(done // len(sides) - (done - len(places)) // len(sides))
                    self._record(name, bounds.cpu(), known, among)
            return self.finalize()

    def _record(self, side: str, bounds: Tensor, known: Answers | None, among: Tensor | None) -> None:
        ranks = {"optimistic": bounds[0].long(), "pessimistic": bounds[1].long(), "realistic": bounds.mean(0).float()}
        for kind, values in ranks.items():
            self.ranks[side, kind].append(values.numpy())
        candidates = torch.full((bounds.shape[1],), self.num_entities, device="cpu")
        if known is not None:
            before, after = known.starts, known.ends
            if among is not None:
                before, after = known.running_totals(lambda places: torch.isin(known.ids[places], among))
            candidates += 1 - (after - before).cpu()  # every filter holds its own target, which stays a candidate
        self.num_candidates[side].append(candidates.numpy())


def _known(index: AnswerIndex, triples: Tensor, side: str) -> Answers:
    heads, relations, tails = triples.unbind(1)
    return index.tails(heads, relations) if side == "tail" else index.heads(relations, tails)


def _subset(subset: Any, triples: Tensor, num_entities: int) -> Tensor | None:
    """PyKEEN indexes its scores with the subset, so a mask works and a repeated id counts twice."""
    if subset is None:
        return None
    if isinstance(subset, (Tensor, numpy.ndarray, list, tuple, range)):
        ids = torch.as_tensor(subset.copy() if isinstance(subset, numpy.ndarray) else subset, device=triples.device)
        if are_ids(ids, num_entities) and len(ids.unique()) == len(ids) and torch.isin(triples[:, ::2], ids).all():
            return ids.sort().values
    raise NotFused("restrict_entities_to is not a list of distinct ids that includes every evaluated entity")
