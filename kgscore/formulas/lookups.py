"""The ops on rows that are looked up by id: the decoders' query maps, and N3."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..arguments import METRICS, N3Call, QueryCall
from ..arguments.messages import MESSAGES
from ..runtime.checks import ids_in_range
from ..runtime.rows import gather_rows


def looked_up(call: QueryCall | N3Call) -> Iterator[Tensor]:
    """Each ``table[ids]`` in the call's precision, in which a dense gradient's repeated rows are also added up."""
    for name, table, ids in call.lookups():
        table = table.to(call.precision) if table.requires_grad and not call.sparse_grad else table
        yield gather_rows(table, ids_in_range(name, ids, table.shape[0]), call.sparse_grad).to(call.precision)


def _as_pairs(rows: Tensor, layout: str) -> Tensor:
    if layout in ("plain", "interleaved"):
        return rows
    half = rows.shape[1] // 2
    parts = [rows.cos(), rows.sin()] if layout == "phases" else [rows[:, :half], rows[:, half:]]
    return torch.stack(parts, 2).flatten(1)


def queries_of_rows(call: QueryCall, entities: Tensor, relations: Tensor) -> Tensor:
    entities, relations = _as_pairs(entities, call.entity_layout), _as_pairs(relations, call.relation_layout)
    if call.inverts:
        relations = -relations if call.message == "add" else torch.stack([relations[:, ::2], -relations[:, 1::2]], 2)
    queries = MESSAGES[call.message](entities, relations.flatten(1)).to(call.dtype)
    return torch.cat([queries[:, ::2], queries[:, 1::2]], 1) if call.query_layout == "halves" else queries


def n3_of_rows(call: N3Call, rows: Tensor) -> Tensor:
    if call.complex is None:
        return rows.abs().pow(3).sum()
    # The modulus metric's terms against 0 are the moduli, with a gradient of 0 at 0.
    pairs = _as_pairs(rows, call.complex)
    return METRICS["modulus"].terms(pairs, pairs.new_zeros(())).pow(3).sum()
