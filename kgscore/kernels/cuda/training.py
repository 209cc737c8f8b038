"""The parts of a sampled training step around its loss: csrc/cuda/training.cu."""

import torch
from torch import Tensor

from ...arguments import N3Call, QueryCall
from ..buffers import RowUpdate, native_n3, native_query
from .launch import launch, native


def query_map(call: QueryCall, queries: Tensor, d_entities: Tensor | None, d_relations: Tensor | None) -> None:
    launch(native.query_map, queries, *native_query(call, queries, d_entities, d_relations))


def n3(call: N3Call, sums: Tensor | None, gradient: Tensor | None) -> None:
    launch(native.n3, call.table, *native_n3(call, sums, gradient))


def update_rows(table: Tensor, ids: Tensor | None, gradient: Tensor, update: RowUpdate) -> None:
    if ids is None:
        ids = order = torch.arange(table.shape[0], device=table.device)
    else:
        ids, order = ids.sort(stable=True)
    launch(native.update_rows, table, table, ids, order, gradient, *update.native())


def join_candidates(answers: Tensor, drawn: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both lists of ids as one, each answer's first place in it, and each id's correction or, for a repeat, -inf."""
    ids, places = answers.new_empty(len(answers) + len(drawn)), torch.empty_like(answers)
    bias = corrections.new_empty(len(ids))
    launch(native.join_candidates, ids, answers, drawn, corrections, ids, places, bias)
    return ids, places, bias
