"""Scores the B x N pairs a tile at a time, and takes a tile's gradient back to the queries, the table and the bias."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ...arguments import METRICS, LossCall, Slice
from ...formulas.piecewise import floats_per_piece, rows_of, spans
from ...runtime.rows import add_rows
from ...runtime.workspace import workspace_limit
from ..buffers import Gradients
from . import amx

# The scratch for each pair of a tile: the scores alone, or also labels, masks, distances and the places of near pairs.
# Both allow for what an allocator keeps of freed temporaries.
LEAN_PAIR_BYTES, PAIR_BYTES = 8, 48
# A matrix product with fewer queries than this is limited by reading the table.
_LEAST_ROWS = 128
# On the CPU, a tile of this number of pairs stays in the last cache between its elementwise passes.
_CACHED_PAIRS = 1 << 21
# A float32 sum of ones counts exactly up to here.
_MOST_COLUMNS = 1 << 24


class Tiles:
    """The division of one call into `batches` of queries and `chunks` of entities. There is at least one of each."""

    def __init__(self, call: Slice, pair_bytes: int = PAIR_BYTES, workspace: int = 0) -> None:
        self.call, self.queries = call, call.queries.float()
        entities, (num_queries, width) = call.entities, call.queries.shape
        workspace = workspace or workspace_limit(entities.device)
        pair_bytes += 4 * (uses_amx := amx.serves(call))
        pairs = max(workspace // (pair_bytes if METRICS[call.metric].is_product else PAIR_BYTES), 1)
        cached = min(pairs, _CACHED_PAIRS) if entities.is_cpu else pairs
        # The whole table is one chunk if that leaves a tile enough queries, since cross-entropy then scores only once.
        columns, least_rows = max(entities.shape[0], 1), max(min(num_queries, _LEAST_ROWS), 1)
        if columns * least_rows > pairs:
            columns = cached // max(min(num_queries, int(cached**0.5)), 1)
        if entities.dtype != torch.float32 or not entities.is_contiguous() or call.bias is not None or uses_amx:
            columns = min(columns, workspace // (32 * max(width, 1)))  # a chunk's rows and their gradient are copied
        columns = min(max(columns, 1), _MOST_COLUMNS)
        rows = max(min(max(cached // columns, 2 * _LEAST_ROWS), pairs // columns, num_queries), 1)
        self.batches, self.columns = spans(num_queries, rows), columns
        self.is_one_chunk = columns >= entities.shape[0]
        self._whole_table = Chunk(call, slice(0, None)) if self.is_one_chunk else None
        self._buffer = self.queries.new_empty(min(rows, num_queries), min(columns, entities.shape[0]))

    def __iter__(self) -> Iterator["Tile"]:
        """The tiles chunk by chunk, and each chunk's batches in order, as `Tile.backward` needs them."""
        return (self.tile(batch, chunk) for chunk in self.chunks() for batch in self.batches)

    def chunks(self) -> Iterator["Chunk"]:
        for first in range(0, max(self.call.entities.shape[0], 1), self.columns):
            yield self._whole_table or Chunk(self.call, slice(first, first + self.columns))

    def tile(self, batch: slice, chunk: "Chunk") -> "Tile":
        """The next tile. It takes over the last one's memory."""
        queries, values = rows_of(self.queries, batch), self._buffer
        if values.shape != (shape := (queries.shape[0], chunk.entities.shape[0])):
            values = values.view(-1)[: shape[0] * shape[1]].view(shape)
        return Tile(batch, queries, chunk, values)


class Chunk:
    """A run of the call's entities, in float32. A masked row is replaced by zeros, so that it cannot overflow."""

    def __init__(self, call: Slice, span: slice) -> None:
        self.call, self.span, self.first_id, self.metric = call, span, call.first_id + span.start, call.metric
        self.entities, self.bias = rows_of(call.entities, span).float(), None
        self.is_masked: Tensor | None = None
        if call.bias is not None:
            self.bias = rows_of(call.bias, span)
            is_masked = self.bias == -torch.inf
            if not is_masked.is_cpu or is_masked.any():
                self.entities, self.is_masked = self.entities.masked_fill(is_masked[:, None], 0), is_masked
        self.rounded = self.entities.bfloat16() if amx.serves(call) else None
        self.staged: Tensor | None = None  # the float32 sums of a 16-bit table's gradient

    @cached_property
    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.entities, dim=1)


def ordered_scores(queries: Tensor, entities: Tensor, metric: str) -> Tensor:
    """The metric along the last axis, summed as a tree that depends only on the width. `mm` and `sum` choose their
    order by the tensors' shapes, so identical rows would not always tie."""
    terms = METRICS[metric].terms(queries, entities)
    while (count := terms.shape[-1]) > 1:
        terms[..., : count // 2].add_(terms[..., count - count // 2 :])
        terms = terms[..., : count - count // 2]
    return METRICS[metric].finish(terms.sum(-1))


def _slopes(differences: Tensor, metric: str) -> Tensor:
    """The derivative of an L1 or modulus score by the entity's row, from q - e. It is 0 where the two are equal."""
    if metric == "l1":
        return differences.sign_()
    pairs = differences.unflatten(-1, (-1, 2))
    moduli = torch.hypot(pairs[..., :1], pairs[..., 1:])
    return pairs.div_(moduli.masked_fill_(moduli == 0, 1)).flatten(-2)


class Tile:
    """A batch of queries against a chunk of entities."""

    def __init__(self, batch: slice, queries: Tensor, chunk: Chunk, buffer: Tensor) -> None:
        self.batch, self.queries, self.chunk, self.buffer = batch, queries, chunk, buffer
        self.metric, self.piece = METRICS[chunk.metric], floats_per_piece(torch.float32, queries.device)

    def scores(self, for_backward: bool = False) -> Tensor:
        """The scores, bias included, which the caller may overwrite."""
        queries, entities, scores = self.queries, self.chunk.entities, self.buffer
        if self.chunk.rounded is not None:
            amx.multiply(scores, queries.bfloat16(), self.chunk.rounded.t(), isinstance(self.chunk.call, LossCall))
        elif self.metric.is_product:
            torch.mm(queries, entities.t(), out=scores)
        elif self.metric.expands:
            self._fill_distances()
            scores = scores.neg() if for_backward else scores.neg_()
        elif self.chunk.metric == "l1" and queries.is_cpu and queries.numel():
            torch.neg(torch.cdist(queries, entities, p=1), out=scores)
        else:
            for span in self._broadcast_spans():
                scores[:, span] = ordered_scores(queries[:, None], entities[span], self.chunk.metric)
        return scores if self.chunk.bias is None else scores.add_(self.chunk.bias)

    def _fill_distances(self) -> None:
        """|q - e|^2 = |q|^2 + |e|^2 - 2 q.e cancels for two rows that are near each other and far from the origin. Such
        a near pair, and one whose expansion is NaN, is summed directly."""
        queries, entities, squares = self.queries, self.chunk.entities, self.buffer
        query_squares = queries.square().sum(1, keepdim=True)
        torch.addmm(self.chunk.norms.square(), queries, entities.t(), alpha=-2, out=squares).add_(query_squares)
        self.near = (squares > query_squares / 8).logical_not_().view(-1).nonzero()[:, 0]
        for rows, columns in self.pairs(self.near):
            squares[rows, columns] = (queries[rows] - entities[columns]).square_().sum(1)
        squares.sqrt_()

    def pairs(self, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows and columns of these places in the flattened tile, few enough at a time to gather their vectors."""
        for part in places.split(max(self.piece // max(self.queries.shape[1], 1), 1)) if len(places) else ():
            yield part // self.buffer.shape[1], part % self.buffer.shape[1]

    def _broadcast_spans(self) -> list[slice]:
        """Runs of entities that are short enough for a [queries, entities, d] temporary."""
        return spans(self.buffer.shape[1], max(self.piece // max(self.queries.numel(), 1), 1))

    def backward(self, weights: Tensor, out: Gradients) -> None:
        """Adds to `out` from the gradient of the tile's scores, which is overwritten for L2."""
        chunk, adds_entities = self.chunk, self.batch.start > 0
        weights = weights if chunk.is_masked is None else weights.masked_fill(chunk.is_masked, 0)
        d_queries = None if out.queries is None else rows_of(out.queries, self.batch)
        d_entities = target = None if out.entities is None else rows_of(out.entities, chunk.span)
        if target is not None and target.dtype != torch.float32:
            d_entities = chunk.staged = chunk.staged if adds_entities else torch.empty_like(target, dtype=torch.float32)
        if out.bias is not None:
            d_bias = rows_of(out.bias, chunk.span)
            d_bias.add_(weights.sum(0)) if adds_entities else torch.sum(weights, 0, out=d_bias)
        if self.metric.is_product:
            self._multiply(weights, d_queries, d_entities)
        elif self.metric.expands:
            self._l2_backward(weights, d_queries, d_entities)
        else:
            self._elementwise_backward(weights, d_queries, d_entities)
        is_last_batch = self.batch.start + weights.shape[0] == chunk.call.queries.shape[0]
        if is_last_batch and target is not None and chunk.staged is not None:
            target.copy_(chunk.staged)

    def _multiply(self, weights: Tensor, d_queries: Tensor | None, d_entities: Tensor | None) -> None:
        queries, entities = self.queries, self.chunk.entities
        if self.chunk.rounded is not None:
            queries, entities, weights = queries.bfloat16(), self.chunk.rounded, weights.bfloat16()
        products = (d_queries, weights, entities, self.chunk.span), (d_entities, weights.t(), queries, self.batch)
        for out, left, right, summed in products:
            if out is not None and out.dtype == left.dtype:
                out.addmm_(left, right, beta=int(summed.start > 0))
            elif out is not None:
                out.add_(left @ right) if summed.start > 0 else out.copy_(left @ right)

    def _l2_backward(self, weights: Tensor, d_queries: Tensor | None, d_entities: Tensor | None) -> None:
        """With w = gradient / distance, a query gets sum(w e) - sum(w) q, and an entity the same the other way around.
        That would cancel for near pairs, so they are taken out and added directly."""
        queries, entities, distances = self.queries, self.chunk.entities, self.buffer
        weights.div_(distances)
        near_weights = weights.view(-1)[self.near].masked_fill_(distances.view(-1)[self.near] == 0, 0)
        self._multiply(weights.view(-1).index_fill_(0, self.near, 0).view_as(distances), d_queries, d_entities)
        if d_queries is not None:
            d_queries.addcmul_(weights.sum(1, keepdim=True), queries, value=-1)
        if d_entities is not None:
            d_entities.addcmul_(weights.sum(0)[:, None], entities, value=-1)
        for rows, columns in self.pairs(self.near):
            terms = (queries[rows] - entities[columns]).mul_(near_weights[: len(rows), None])
            near_weights = near_weights[len(rows) :]
            if d_queries is not None:
                add_rows(d_queries, rows, -terms)
            if d_entities is not None:
                add_rows(d_entities, columns, terms)

    def _elementwise_backward(self, weights: Tensor, d_queries: Tensor | None, d_entities: Tensor | None) -> None:
        if d_queries is not None and self.chunk.span.start == 0:
            d_queries.zero_()
        if d_entities is not None and self.batch.start == 0:
            d_entities.zero_()
        for span in self._broadcast_spans():
            terms = _slopes(self.queries[:, None] - self.chunk.entities[span], self.chunk.metric)
            terms.mul_(weights[:, span, None])
            if d_queries is not None:
                d_queries.sub_(terms.sum(1))
            if d_entities is not None:
                d_entities[span] += terms.sum(0)
