"""`rank` and `topk`: divides a call to fit the workspace, and gives each part its codes."""

import torch
from torch import Tensor

from ...arguments import IdSets, Slice
from ...prepared import Codes
from ...runtime.backends import CUDA_ON_HOST
from ...runtime.library import CUDA
from ...runtime.screening import policy
from ...runtime.workspace import workspace_limit
from ..views import METRIC_CODES, codes_maker, flat_slice, own_codes
from .launch import launch, native
from .routes import route_for, shared_bytes
from .tuning import CHUNK_GROWTH, FEW_CHUNK_GROWTH, FEW_FIRST_CHUNK, FIRST_CHUNK, ceil_div, even_piece

_SCREEN_TILE, _FEW_QUERIES = CUDA.number("screen_tile"), CUDA.number("few_queries")
_BACKEND = "cuda-host" if CUDA_ON_HOST else "cuda"
_NO_CODES = (None, None, None)


def _record_words(entities: Tensor, metric: str, num_queries: int | None = None) -> int:
    """The length of each row's codes, or 0 if the table is not to be screened."""
    when = policy()
    wanted = route_for("screen", entities, num_queries) if when == "automatic" else when == "always"
    if not wanted or entities.shape[0] == 0 or not shared_bytes(entities.get_device()):
        return 0
    return native.record_words.default(entities.shape[1], METRIC_CODES[metric])


def _codes(rows: Tensor, words: int) -> Tensor:
    codes = rows.new_empty((rows.shape[0], words), dtype=torch.float32)
    launch(native.prepare, rows, rows, codes)
    return codes


def prepare(entities: Tensor, metric: str) -> Codes | None:
    words = _record_words(entities, metric)
    return Codes(_codes(entities, words), codes_maker(_BACKEND, entities, metric)) if words else None


class _Screen:
    """The queries' codes, and those of each part of the table."""

    def __init__(self, operands: Slice, words: int, codes: Codes | None) -> None:
        self.words, self.prepared = words, own_codes(codes, _BACKEND, operands)
        self.query_codes = _codes(operands.queries, words)
        # So many entities' flags, and their codes unless those are prepared, fit in half the workspace.
        row_bytes = 4 * words * (self.prepared is None) + len(operands.queries) // _SCREEN_TILE**2 + 1
        self.most_rows = even_piece(len(operands.entities), workspace_limit() // 2 // row_bytes, _SCREEN_TILE)

    def of(self, part: Slice, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        tiles = ceil_div(len(part.queries), _SCREEN_TILE) * ceil_div(len(part.entities), _SCREEN_TILE)
        codes = _codes(part.entities, self.words) if self.prepared is None else self.prepared[span]
        return self.query_codes, codes, codes.new_empty(tiles, dtype=torch.bool)


def _check_ids(operands: Slice, sets: IdSets) -> None:
    if sets.ids is not None:
        launch(native.check_ids, sets.ids, *sets, operands.total_entities, operands.queries.shape[0])


def target_scores(operands: Slice, targets: Tensor, scores: Tensor) -> None:
    launch(native.target_scores, scores, *flat_slice(operands), *IdSets(ids=targets), operands.total_entities, scores)


def rank(
    operands: Slice, exclude: IdSets, targets: Tensor, scores: Tensor, counts: Tensor, codes: Codes | None
) -> None:
    _check_ids(operands, exclude)
    arguments = (*exclude, operands.total_entities, targets, scores, counts.zero_())
    if not (words := _record_words(operands.entities, operands.metric, len(operands.queries))):
        return launch(native.rank, counts, *flat_slice(operands), *_NO_CODES, *arguments)
    screen = _Screen(operands, words, codes)
    for first in range(0, len(operands.entities), screen.most_rows):
        span = slice(first, first + screen.most_rows)
        part = operands.part(span)
        launch(native.rank, counts, *flat_slice(part), *screen.of(part, span), *arguments)


def topk(operands: Slice, exclude: IdSets, scores: Tensor, ids: Tensor, codes: Codes | None) -> None:
    _check_ids(operands, exclude)
    (num_queries, slots), num_entities = scores.shape, operands.entities.shape[0]
    k, words = min(slots, num_entities), _record_words(operands.entities, operands.metric, len(operands.queries))
    if k == 0:
        scores.fill_(-torch.inf)
        ids.fill_(-1)
        return
    # A row takes room for every key of a chunk, and about eight lists of k for the selection and torch's sort.
    keys = workspace_limit() // (16 if words else 8)
    rows = even_piece(num_queries, keys // (8 * k + min(num_entities, 4 * FIRST_CHUNK)))
    most_columns = min(max(keys // rows - 8 * k, FIRST_CHUNK), num_entities)
    for first in range(0, num_queries, rows):
        span = slice(first, first + rows)
        some = operands._replace(queries=operands.queries[span].float())
        best = _best_keys(some, exclude.rows(span), k, most_columns, _Screen(some, words, codes) if words else None)
        if k < slots:
            best = torch.nn.functional.pad(best, (0, slots - k), value=torch.iinfo(torch.int64).min)
        launch(native.decode, best, best, operands.first_id, scores[span], ids[span])
        del best


def _best_keys(operands: Slice, exclude: IdSets, k: int, most_columns: int, screen: _Screen | None) -> Tensor:
    num_queries, num_entities, capacity = operands.queries.shape[0], operands.entities.shape[0], k + most_columns
    keys, best = operands.per_query(capacity, dtype=torch.int64), operands.per_query(k, dtype=torch.int64)
    sizes, floors = best.new_zeros(2, num_queries).unbind()
    few = num_queries <= _FEW_QUERIES and screen is None
    least, growth = (FEW_FIRST_CHUNK, FEW_CHUNK_GROWTH) if few else (FIRST_CHUNK, CHUNK_GROWTH)
    most_columns, seen = most_columns if screen is None else min(most_columns, screen.most_rows), 0
    while seen < num_entities:
        span = slice(seen, seen + min(max(least, 4 * k, growth * seen), most_columns))
        part = operands.part(span)
        # The first chunk has no floor to screen against.
        codes = screen.of(part, span) if screen is not None and seen else _NO_CODES
        lists = k, capacity, keys, sizes, floors, best
        launch(native.offer, best, *flat_slice(part), *codes, *exclude, operands.total_entities, seen, *lists)
        seen = span.stop
        del codes
    del keys
    return best.sort(descending=True).values
