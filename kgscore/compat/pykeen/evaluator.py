"""PyKEEN's rank-based evaluator, with ranks counted inside the kernel.

It overrides one private method, `_evaluate_on_device`, the only point that follows all of PyKEEN's checks of the
arguments. If PyKEEN drops that method, the evaluation is PyKEEN's throughout.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from pykeen import evaluation
from pykeen.nn import Embedding
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from ...answer_index import AnswerIndex
from ...answers import Answers
from ...formulas.ranking import count_candidates, rank_from_counts
from ...models.lookups import tensors_of
from ...ops import prepare, rank
from ...options import Side
from ...runtime.workspace import workspace_limit
from ..unmodified import are_ids
from . import guards
from .formula import MAX_CANCELLATION, LazyScores, Vectors, as_matrix, gather
from .guards import NotFused
from .interactions import model_formula

_PARAMETERS = ("model", "mapped_triples", "device", "all_pos_triples", "targets", "tqdm_kwargs")
_QUERIES_AT_ONCE, _ENCODED_AT_ONCE = 1024, 8192
# No score of vectors below this size overflows float32. PyKEEN does not count an infinite or NaN score as a candidate.
_MAX_VALUE = 1e15


class RankBasedEvaluator(evaluation.RankBasedEvaluator):
    """PyKEEN's evaluator, with its arguments and metrics, for every model that docs/pykeen.md lists.

    Examples:
        >>> from pykeen.models import DistMult
        >>> from pykeen.triples import CoreTriplesFactory
        >>> triples = torch.tensor([[0, 0, 1], [1, 0, 2], [2, 0, 3]])
        >>> model = DistMult(triples_factory=CoreTriplesFactory.create(triples), random_seed=1)
        >>> results = RankBasedEvaluator().evaluate(model, triples, additional_filter_triples=[], use_tqdm=False)
        >>> results.get_metric("hits@5")
        1.0
    """

    # None unless `evaluate` has found that the evaluator and the model are unmodified.
    _more_filter_triples: Sequence[Tensor] | None = None

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Ranks the head and the tail of each triple, as PyKEEN does. If fused, it needs no batch or slice size."""
        call = inspect.signature(super().evaluate).bind(*arguments, **options)
        try:
            guards.require_method(evaluation.RankBasedEvaluator, "_evaluate_on_device", *_PARAMETERS)
            guards.require_unmodified(self)
            model_formula(call.arguments["model"], "tail")
        except NotFused as reason:
            reason.log("Evaluation")
            return super().evaluate(*arguments, **options)
        # Held back because PyKEEN would remove their repeats, which can take longer than all the ranking.
        extra = call.arguments.get("additional_filter_triples")
        self._more_filter_triples = [extra] if isinstance(extra, Tensor) else list(extra or ())
        call.arguments["additional_filter_triples"] = None if extra is None else []
        try:
            return super().evaluate(*call.args, **call.kwargs)
        finally:
            del self._more_filter_triples

    def _evaluate_on_device(self, *arguments: Any, **options: Any) -> Any:
        if self._more_filter_triples is not None:
            if options["all_pos_triples"] is not None:
                filters = (options["all_pos_triples"], *self._more_filter_triples)
                options["all_pos_triples"] = torch.cat([triples.to(options["device"]) for triples in filters])
            try:
                with guards.forked_rng(torch.device(options["device"])):
                    return self._evaluate_fused(**options)
            except NotFused as reason:
                reason.log("Evaluation")
        return super()._evaluate_on_device(*arguments, **options)

    def _evaluate_fused(self, model: Any, mapped_triples: Tensor, device: Any, targets: Any, **options: Any) -> Any:
        model, triples = model.eval().to(device), mapped_triples.to(device)
        if not (targets and set(targets) <= {"head", "tail"} and len(triples)):
            raise NotFused("there are no heads or tails to rank")
        style = {"desc": f"Evaluating on {device}", "total": len(triples), "unit": "triple", "unit_scale": True}
        with guards.failures_as_reasons():
            num_entities = model._get_entity_len(mode=self.mode)
            if not are_ids(triples[:, ::2], num_entities, axes=2):
                raise NotFused("the triples hold ids that are not the model's")
        among = _subset(options.get("restrict_entities_to"), triples, num_entities)
        with torch.inference_mode():
            with guards.failures_as_reasons():
                rankers = [_Ranker(model, self.mode, triples, side, num_entities) for side in targets]
            index: Any = AnswerIndex(options["all_pos_triples"]) if self.filtered else None
            self.clear()
            self.num_entities, (heads, kinds, tails) = num_entities if among is None else len(among), triples.T
            with tqdm(**{**style, **options["tqdm_kwargs"]}) as progress:
                for side, ranker in zip(targets, rankers, strict=True):
                    known = index and (index.tails(heads, kinds) if side == "tail" else index.heads(kinds, tails))
                    bounds = ranker.bounds(known, among, lambda count: progress.update(count / len(rankers)))
                    self._record(side, bounds.cpu(), known, among)
            return self.finalize()

    def _record(self, side: Side, bounds: Tensor, known: Answers | None, among: Tensor | None) -> None:
        ranks = {"optimistic": bounds[0].long(), "pessimistic": bounds[1].long(), "realistic": bounds.mean(0).float()}
        for kind, values in ranks.items():
            self.ranks[side, kind].append(values.numpy())
        candidates = torch.full((bounds.shape[1],), self.num_entities, device="cpu")
        if known is not None:
            before, after = known.starts, known.ends
            if among is not None:
                before, after = known.running_totals(lambda positions: torch.isin(known.ids[positions], among))
            candidates += 1 - (after - before).cpu()  # every filter holds its query's target, which stays a candidate
        self.num_candidates[side].append(candidates.numpy())


def _subset(subset: Any, triples: Tensor, num_entities: int) -> Tensor | None:
    """The sorted ids of `restrict_entities_to`. PyKEEN indexes with it, so a mask works and a repeat counts twice."""
    if subset is None:
        return None
    if isinstance(subset, (Tensor, numpy.ndarray, list, tuple, range)):
        ids = torch.as_tensor(subset.copy() if isinstance(subset, numpy.ndarray) else subset, device=triples.device)
        if are_ids(ids, num_entities) and len(ids.unique()) == len(ids) and torch.isin(triples[:, ::2], ids).all():
            return ids.sort().values
    raise NotFused("restrict_entities_to is not a list of distinct ids that includes every evaluated entity")


class _Ranker:
    """Ranks the heads or the tails of some triples, with the model in evaluation mode and torch in inference mode."""

    def __init__(self, model: Any, mode: Any, triples: Tensor, side: Side, num_entities: int) -> None:
        self.model, self.mode = model, mode
        self.formula = formula = model_formula(model, "tail" if model.use_inverse_triples else side)
        guards.require_rowwise(model)
        formula.activations += (torch.sigmoid,) if model.predict_with_sigmoid else ()
        self.anchors, self.relations, self.targets = triples.unbind(1)[:: 1 if side == "tail" else -1]
        if model.use_inverse_triples:
            self.relations = model.relation_inverter.map(batch=triples, index=1, invert=side == "head")[:, 1]
        self.by_relation = formula.per_relation or formula.has_matrices
        work = len(triples) * (num_entities * guards.width(model.entity_representations) + guards.WORK_PER_QUERY)
        if self.by_relation and not guards.kernel_is_faster(work / len(self.relations.unique())):
            raise guards.TooSmall("each relation has too little work for a kernel")
        if mode is None and any(table.max_id != num_entities for table in model.entity_representations):
            raise NotFused("a representation has more rows than the model has entities")
        self.candidates = self._all_candidates(num_entities)

        # PyKEEN scores the sample in one batch and the formula in several, so that a dependence on the batch shows.
        ids, sample = guards.spread(num_entities, triples.device), guards.varied_sample(self.relations)
        batches = sample.split(1 if self.by_relation else max(len(sample) - 1, 1))
        candidates, queries = gather(self.candidates, ids), [self._query_vectors(batch) for batch in batches]
        formula.require_dtypes(*queries[0], candidates)
        fused = torch.cat([formula.scores(anchor, relation, candidates).compute() for anchor, relation in queries])
        guards.require_agreement(fused, model.predict(triples[sample], side, ids=ids, mode=mode))

    def _all_candidates(self, num_entities: int) -> Vectors:
        def vectors(ids: Tensor | None) -> Vectors:
            return self.formula.fetch(self.model, self.anchors[:1], self.relations[:1], ids, self.mode)[2]

        if all(isinstance(table, Embedding) for table in self.model.entity_representations):
            return vectors(None)
        # An encoder such as NodePiece's needs many times its output's memory while it runs.
        pieces = map(vectors, torch.arange(num_entities, device=self.anchors.device).split(_ENCODED_AT_ONCE))
        joined = list(map(torch.cat, zip(*map(tensors_of, pieces), strict=True)))
        return joined[0] if len(joined) == 1 else joined

    def _query_vectors(self, positions: Tensor) -> list[Vectors]:
        relations = self.relations[positions[:1] if self.by_relation else positions]
        return self.formula.fetch(self.model, self.anchors[positions], relations, self.targets[:1], self.mode)[:2]

    def bounds(self, known: Answers | None, among: Tensor | None, on_batch: Callable[[int], Any]) -> Tensor:
        """The optimistic and pessimistic ranks [2, T]. `on_batch` is told the size of each batch that is done."""
        formula, table, bounds = self.formula, None, self.anchors.new_empty((2, len(self.anchors)), dtype=torch.float64)
        groups: Sequence[Tensor] = [torch.arange(len(self.anchors), device=self.anchors.device)]
        if self.by_relation:
            relations, order = self.relations.sort(stable=True)
            groups = order.split(relations.unique_consecutive(return_counts=True)[1].tolist())
        for number, positions in (batch for group in groups for batch in enumerate(group.split(_QUERIES_AT_ONCE))):
            anchor, relation = self._query_vectors(positions)
            if table is None or (formula.per_relation and number == 0):
                table, entities = as_matrix(formula.table(self.candidates, relation)), None
            scores = formula.scores_on(table, anchor, relation, self.candidates)
            _require_finite(scores.queries, scores.offset)
            if entities is None:
                reused = not formula.per_relation and among is None and len(positions) < len(self.anchors)
                entities = _table_for_kernel(scores, reused)
            exclude = None if known is None else known[positions]
            bounds[:, positions] = _bounds(scores, entities, self.targets[positions], exclude, among)
            on_batch(len(positions))
        return bounds


def _require_finite(*tensors: Tensor | None) -> None:
    extremes = (float(value) for tensor in tensors if tensor is not None for value in tensor.aminmax())
    if not all(abs(value) <= _MAX_VALUE for value in extremes):
        raise NotFused("the vectors hold NaN, or are so large that a score may be infinite")


def _table_for_kernel(scores: LazyScores, reused: bool) -> Any:
    """The table for `rank`, which has no squared distance with a bias.

    With c the largest bias, b - |q - e|^2 = c - |(q, 0) - (e, sqrt(c - b))|^2. So a plain L2 distance to a table with
    one more column gives the same order.
    """
    table, bias = scores.table, scores.bias
    _require_finite(table, bias)
    if scores.squared and bias is not None:
        table = torch.cat([table, (bias.max() - bias).sqrt()[:, None]], 1)
    return prepare(table, metric=scores.metric) if reused and not scores.activations else table


def _bounds(scores: LazyScores, table: Any, targets: Tensor, exclude: Answers | None, among: Tensor | None) -> Tensor:
    """The optimistic and pessimistic ranks [2, B]: from the kernel, or from stored scores where it would differ."""
    queries, bias, metric = scores.queries, scores.bias, scores.metric
    if scores.activations:  # only stored scores have the ties that a clamp or a sigmoid makes
        return _stored_bounds(scores, torch.arange(len(targets), device=targets.device), targets, exclude, among)
    if not scores.squared or bias is None:
        return rank(queries, table, targets, ties="bounds", metric=metric, bias=bias, exclude=exclude, among=among)
    bounds = rank(pad(queries, (0, 1)), table, targets, ties="bounds", metric=metric, exclude=exclude, among=among)
    # The largest bias is part of every distance, where it would swamp the score of a target with far smaller terms.
    terms = (queries - scores.table[targets]).square().sum(1) + bias[targets].abs()
    if len(swamped := (bias.max() > MAX_CANCELLATION * terms).nonzero()[:, 0]):
        bounds[:, swamped] = _stored_bounds(scores, swamped, targets, exclude, among)
    return bounds


def _stored_bounds(scores: LazyScores, rows: Tensor, targets: Tensor, exclude: Answers | None, among: Any) -> Tensor:
    """`_bounds` for the queries in `rows`. Their scores and the temporaries are stored a workspace at a time."""
    pieces, columns = [], slice(None) if among is None else among
    for piece in rows.split(max(workspace_limit() // (64 * len(scores.table)), 1)):
        stored, ids = scores.of_queries(piece).compute(), targets[piece, None]
        is_counted = torch.ones_like(stored, dtype=torch.bool).scatter_(1, ids, False)
        if exclude is not None:
            is_counted[exclude[piece].pairs()] = False
        of_targets = stored.gather(1, ids)[:, 0]
        counts = count_candidates(stored[:, columns], of_targets, is_counted[:, columns])
        pieces.append(rank_from_counts(counts, of_targets, "bounds"))
    return torch.cat(pieces, 1)
