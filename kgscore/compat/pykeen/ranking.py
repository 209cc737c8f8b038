"""The ranks of some triples on one side, for a model with a row."""

from collections.abc import Iterator
from typing import Any

import torch
from pykeen.nn import Embedding
from torch import Tensor
from torch.nn.functional import pad

from ...answers import Answers
from ...ops import prepare, rank
from ...runtime.workspace import workspace_limit
from .fallback import WORK_PER_QUERY, NotFused, TooSmall, repays
from .form import MOST_CANCELLATION, Form, Vectors, blocks, select
from .parts import model_row, require_rowwise, width
from .queries import CHECKED_ENTITIES, check_scores, failures_as_reasons, fetch, spread, varied_sample

_QUERIES_AT_ONCE, _ENCODED_AT_ONCE = 1024, 8192
# No score of rows below this size overflows float32. PyKEEN does not count an infinite or NaN score as a candidate.
_LARGEST_VALUE = 1e15


class Side:
    """Use it in evaluation and inference mode. It raises `NotFused` before its ranks could differ from PyKEEN's."""

    def __init__(self, model: Any, mode: Any, triples: Tensor, side: str, num_entities: int) -> None:
        self.model, self.mode, self.num_entities = model, mode, num_entities
        self.row = row = model_row(model, "tail" if model.use_inverse_triples else side)
        require_rowwise(model)
        if model.predict_with_sigmoid:
            row.squashes.append(torch.sigmoid)
        self.anchors, self.targets = (
            (triples[:, 0], triples[:, 2]) if side == "tail" else (triples[:, 2], triples[:, 0])
        )
        self.grouped = row.projected or row.matrices
        with failures_as_reasons():
            if model.use_inverse_triples:
                self.relations = model.relation_inverter.map(batch=triples, index=1, invert=side == "head")[:, 1]
            else:
                self.relations = triples[:, 1]
            work = len(triples) * (num_entities * width(model.entity_representations) + WORK_PER_QUERY)
            if self.grouped and not repays(work / len(self.relations.unique())):
                raise TooSmall("each relation has too little work for a kernel")
            self.candidates = self._all_candidates()
            self._check(triples, side)

    def _all_candidates(self) -> Vectors:
        def vectors(ids: Tensor | None) -> Vectors:
            return fetch(self.model, self.row, self.anchors[:1], self.relations[:1], ids, self.mode)[2]

        if all(isinstance(part, Embedding) for part in self.model.entity_representations):
            return vectors(None)
        # An encoder such as NodePiece's needs many times its output's memory while it runs.
        ids = torch.arange(self.num_entities, device=self.anchors.device)
        pieces = [blocks(vectors(some)) for some in ids.split(_ENCODED_AT_ONCE)]
        joined = [torch.cat(block) for block in zip(*pieces, strict=True)]
        return joined[0] if len(joined) == 1 else joined

    def _check(self, triples: Tensor, side: str) -> None:
        """PyKEEN scores a few triples together, and we in smaller batches, so that a dependence on the batch shows."""
        if self.mode is None and any(part.max_id != self.num_entities for part in self.model.entity_representations):
            raise NotFused("a representation has more rows than the model has entities")
        ids, places = spread(self.num_entities, CHECKED_ENTITIES, triples.device), varied_sample(self.relations)
        batches = places.split(1 if self.grouped else max(len(places) - 1, 1))
        candidates, vectors = select(self.candidates, ids), [self._vectors(batch) for batch in batches]
        self.row.check_dtypes(*vectors[0], candidates)
        ours = torch.cat([self.row.form(*pair, candidates).scores() for pair in vectors])
        check_scores(ours, self.model.predict(triples[places], side, ids=ids, mode=self.mode))

    def _vectors(self, places: Tensor) -> tuple[Vectors, Vectors]:
        relations = self.relations[places[:1] if self.grouped else places]
        return fetch(self.model, self.row, self.anchors[places], relations, self.targets[:1], self.mode)[:2]

    def _groups(self) -> tuple[Tensor, ...]:
        """The places of the triples that have one relation, or of all triples."""
        if not self.grouped:
            return (torch.arange(len(self.anchors), device=self.anchors.device),)
        relations, order = self.relations.sort(stable=True)
        return order.split(relations.unique_consecutive(return_counts=True)[1].tolist())

    def bounds(self, known: Answers | None, among: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the places of some triples with their optimistic and pessimistic ranks [2, B], until all are done."""
        row, table = self.row, None
        for group in self._groups():
            for number, places in enumerate(group.split(_QUERIES_AT_ONCE)):
                anchor, relation = self._vectors(places)
                if table is None or (row.projected and number == 0):
                    table, bias = row.table_side(self.candidates, relation)
                    _check_size(table, bias)
                    entities: Any = _with_bias_column(table, bias) if row.squared and bias is not None else table
                    if not (row.projected or row.squashes) and among is None and len(places) < len(self.anchors):
                        entities = prepare(entities, metric=row.metric)
                form = row.against(anchor, relation, table, bias)
                _check_size(form.queries, form.offset)
                exclude = None if known is None else known[places]
                yield places, _ranks(form, entities, self.targets[places], exclude, among)


def _check_size(*tensors: Tensor | None) -> None:
    extremes = (float(value) for tensor in tensors if tensor is not None for value in tensor.aminmax())
    if not all(abs(value) <= _LARGEST_VALUE for value in extremes):
        raise NotFused("the vectors hold NaN, or are so large that a score may be infinite")


def _with_bias_column(table: Tensor, bias: Tensor) -> Tensor:
    """With c the largest bias, b - |q - e|^2 = c - |(q, 0) - (e, sqrt(c - b))|^2. So a plain L2 distance to this table
    ranks the entities as a squared distance with a bias does."""
    return torch.cat([table, (bias.max() - bias).sqrt()[:, None]], 1)


def _ranks(form: Form, entities: Any, targets: Tensor, exclude: Answers | None, among: Tensor | None) -> Tensor:
    """The optimistic and pessimistic ranks [2, B]. `entities` is the form's table as the kernel takes it."""
    queries, bias, stored = form.queries, form.bias, torch.full_like(targets, bool(form.squashes), dtype=torch.bool)
    if form.squared and bias is not None:
        # The largest bias is part of every distance, where it would swamp the score of a target with far smaller terms.
        terms = (queries - form.table[targets]).square().sum(1) + bias[targets].abs()
        queries, bias, stored = pad(queries, (0, 1)), None, stored | (bias.max() > MOST_CANCELLATION * terms)
    if form.squashes:
        bounds = targets.new_empty((2, len(targets)), dtype=torch.float64)
    else:
        bounds = rank(
            queries, entities, targets, ties="bounds", metric=form.metric, bias=bias, exclude=exclude, among=among
        )
    if stored.any():
        # Stored scores come with a few temporaries of their size.
        for rows in stored.nonzero()[:, 0].split(max(workspace_limit() // (64 * len(form.table)), 1)):
            filtered = None if exclude is None else exclude[rows]
            bounds[:, rows] = _counted(form.select(rows).scores(), targets[rows], filtered, among)
    return bounds


def _counted(scores: Tensor, targets: Tensor, exclude: Answers | None, among: Tensor | None) -> Tensor:
    """What `rank` gives, from stored scores."""
    own = scores.gather(1, targets[:, None])
    # NaN is neither above nor level with anything.
    scores = scores.scatter_(1, targets[:, None], torch.nan)
    if exclude is not None:
        scores[exclude.pairs()] = torch.nan
    scores = scores if among is None else scores[:, among]
    counts = torch.stack([(scores > own).count_nonzero(1), (scores >= own).count_nonzero(1)])
    return (counts + 1).double()
