"""`rank` and `topk`: divides a call to fit the workspace, and gives each part its codes."""

import torch
from torch import Tensor

from ...arguments import RankingCall
from ...prepared import Codes
from ...runtime.backends import CUDA_ON_HOST
from ...runtime.library import CUDA
from ...runtime.screening import policy
from ...runtime.workspace import workspace_limit
from ..buffers import METRIC_CODES, codes_maker, native_slice, usable_codes
from .card import shared_bytes
from .launch import ceil_div, even_piece, launch, native
from .routes import route_for, variants_in_use

_SCREEN_TILE, _FEW_QUERIES = CUDA.number("screen_tile"), CUDA.number("few_queries")
_BACKEND = "cuda-host" if CUDA_ON_HOST else "cuda"
_NO_CODES = (None, None, None)
# Top-k has no threshold yet in its first chunk of entities, so it stores every score there, and that chunk is small.
# Each later chunk is _GROWTH times the entities seen so far, and so stores about _GROWTH * k scores a query.
_FIRST_CHUNK, _GROWTH = 2048, 16
# A call with up to four queries is limited by launches and not by stored scores, so it takes larger chunks.
_FEW_FIRST_CHUNK, _FEW_GROWTH = 16384, 64


def _record_words(entities: Tensor, metric: str, route_is_on: object) -> int:
    """The length of each row's codes, or 0 if the table is not to be screened."""
    wanted = route_is_on if policy() == "automatic" else policy() == "always"
    if not wanted or entities.shape[0] == 0 or not shared_bytes(entities.get_device()):
        return 0
    return native.record_words.default(entities.shape[1], METRIC_CODES[metric])


def _codes(rows: Tensor, words: int) -> Tensor:
    codes = rows.new_empty((rows.shape[0], words), dtype=torch.float32)
    launch(native.prepare, rows, rows, codes)
    return codes


def prepare(entities: Tensor, metric: str) -> Codes | None:
    is_on = any("screen" in variants for variants in variants_in_use(entities.get_device()).values())
    words = _record_words(entities, metric, is_on)
    return Codes(_codes(entities, words), codes_maker(_BACKEND, entities, metric)) if words else None


class _Screen:
    """The queries' codes, and those of each part of the table."""

    def __init__(self, call: RankingCall, words: int) -> None:
        self.words, self.prepared = words, usable_codes(call, _BACKEND)
        self.query_codes = _codes(call.queries, words)
        # A part's tile flags, and its codes unless the table is prepared, must fit in half the workspace.
        row_bytes = 4 * words * (self.prepared is None) + len(call.queries) // _SCREEN_TILE**2 + 1
        self.most_rows = even_piece(
            len(call.entities), workspace_limit(call.entities.device) // 2 // row_bytes, _SCREEN_TILE
        )

    def of(self, part: RankingCall, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        tiles = ceil_div(len(part.queries), _SCREEN_TILE) * ceil_div(len(part.entities), _SCREEN_TILE)
        codes = _codes(part.entities, self.words) if self.prepared is None else self.prepared[span]
        return self.query_codes, codes, codes.new_empty(tiles, dtype=torch.bool)


def _excluded(call: RankingCall) -> tuple[Tensor | int | None, ...]:
    return call.starts, call.ends, call.ids, call.total_entities


def _check_ids(call: RankingCall) -> None:
    if call.ids is not None:
        launch(native.check_ids, call.ids, *_excluded(call), call.queries.shape[0])


def target_scores(call: RankingCall, scores: Tensor) -> None:
    launch(native.target_scores, scores, *native_slice(call), None, None, call.target, call.total_entities, scores)


def rank(call: RankingCall, scores: Tensor, counts: Tensor) -> None:
    _check_ids(call)
    arguments = (*_excluded(call), call.target, scores, counts.zero_())
    if not (words := _record_words(call.entities, call.metric, route_for("screen", call))):
        return launch(native.rank, counts, *native_slice(call), *_NO_CODES, *arguments)
    screen = _Screen(call, words)
    for first in range(0, len(call.entities), screen.most_rows):
        span = slice(first, first + screen.most_rows)
        part = call.for_entities(span)
        launch(native.rank, counts, *native_slice(part), *screen.of(part, span), *arguments)


def topk(call: RankingCall, scores: Tensor, ids: Tensor) -> None:
    _check_ids(call)
    call.queries = call.queries.float()  # once, and not for each chunk
    (num_queries, slots), num_entities = scores.shape, call.entities.shape[0]
    k, words = min(slots, num_entities), _record_words(call.entities, call.metric, route_for("screen", call))
    if k == 0:
        scores.fill_(-torch.inf)
        ids.fill_(-1)
        return
    # A row takes room for every key of a chunk, and about eight lists of k for the selection and torch's sort.
    keys = workspace_limit(call.entities.device) // (16 if words else 8)
    rows = even_piece(num_queries, keys // (8 * k + min(num_entities, 4 * _FIRST_CHUNK)))
    most_columns = min(max(keys // rows - 8 * k, _FIRST_CHUNK), num_entities)
    for first in range(0, num_queries, rows):
        span = slice(first, first + rows)
        some = call if rows >= num_queries else call.for_queries(span)
        best = _best_keys(some, k, most_columns, _Screen(some, words) if words else None)
        if k < slots:
            best = torch.nn.functional.pad(best, (0, slots - k), value=torch.iinfo(torch.int64).min)
        launch(native.topk_decode, best, best, call.first_id, scores[span], ids[span])
        del best


def _best_keys(call: RankingCall, k: int, most_columns: int, screen: _Screen | None) -> Tensor:
    num_queries, num_entities, capacity = call.queries.shape[0], call.entities.shape[0], k + most_columns
    keys, best = call.per_query(capacity, dtype=torch.int64), call.per_query(k, dtype=torch.int64)
    sizes, thresholds = best.new_zeros(2, num_queries).unbind()
    few = num_queries <= _FEW_QUERIES and screen is None
    least, growth = (_FEW_FIRST_CHUNK, _FEW_GROWTH) if few else (_FIRST_CHUNK, _GROWTH)
    most_columns, seen = most_columns if screen is None else min(most_columns, screen.most_rows), 0
    while seen < num_entities:
        span = slice(seen, seen + min(max(least, 4 * k, growth * seen), most_columns))
        part = call.for_entities(span)
        # The first chunk has no threshold to screen against.
        codes = screen.of(part, span) if screen is not None and seen else _NO_CODES
        lists = k, capacity, keys, sizes, thresholds, best
        launch(native.topk_append, best, *native_slice(part), *codes, *_excluded(call), seen, *lists)
        seen = span.stop
        del codes
    del keys
    return best.sort(descending=True).values
