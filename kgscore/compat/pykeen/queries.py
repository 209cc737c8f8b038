"""Turns a model's ids into the vectors of a fused op, and checks the outcome against the model's own scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...models import Decoder
from ...runtime.modes import without_autocast
from ..stock import agree

_CHECKED_QUERIES, _CHECKED_ENTITIES = 4, 16


def one_to_n_vectors(model: Any, pairs: Tensor, side: str) -> tuple[Tensor, Tensor, Tensor]:
    """Anchors, relations and all entities for (head, relation) or (relation, tail) pairs.

    They are fetched in the shapes and the order of the model's own scoring, so that normalisers, regularisers and
    dropout all act alike.
    """
    entities, relations = model.entity_representations[0], model.relation_representations[0]
    first, second = pairs[:, :1], pairs[:, 1:]
    if side == "tail":
        anchor, relation, table = entities(indices=first), relations(indices=second), entities(indices=None)
    else:
        table, relation, anchor = entities(indices=None), relations(indices=first), entities(indices=second)
    return anchor.squeeze(1), relation.squeeze(1), table


def prediction_pairs(model: Any, triples: Tensor, side: str) -> tuple[Tensor, str]:
    """The pairs, in the model's own relation ids, and the side with which it predicts one side of these triples."""
    if not model.use_inverse_triples:
        return triples[:, :2] if side == "tail" else triples[:, 1:], side
    if side == "tail":
        return model.relation_inverter.map(batch=triples[:, :2], index=1), "tail"
    return model.relation_inverter.map(batch=triples[:, 1:], index=0, invert=True).flip(1), "tail"


def predictions_agree(model: Any, decoder: Decoder, triples: Tensor, side: str) -> bool:
    """Whether the decoder gives what `model.predict` does, on a few of the triples."""
    with _trial(model) as ids:
        triples = _spread(triples, _CHECKED_QUERIES)
        return _gives(model.predict(triples, side, ids=ids), model, decoder, *prediction_pairs(model, triples, side))


def scores_agree(model: Any, decoder: Decoder, pairs: Tensor, side: str) -> bool:
    """Whether the decoder gives what `model.score_t` or `model.score_h` does, on a few of the pairs."""
    with _trial(model) as ids:
        pairs = _spread(pairs, _CHECKED_QUERIES).to(model.device)
        expected = model.score_t(pairs, tails=ids) if side == "tail" else model.score_h(pairs, heads=ids)
        return _gives(expected, model, decoder, pairs, side)


def _gives(expected: Tensor, model: Any, decoder: Decoder, pairs: Tensor, side: str) -> bool:
    anchor, relation, table = one_to_n_vectors(model, pairs, side)
    with without_autocast(table.device):
        return agree(decoder(anchor, relation, _spread(table, _CHECKED_ENTITIES), side), expected)


@contextmanager
def _trial(model: Any) -> Iterator[Tensor]:
    """Yields the entities to check. No trace is left: regularisers and dropout are off, and the seeds are restored."""
    device, modes = model.device, {module: module.training for module in model.modules()}
    on_cpu = device.type == "cpu"
    try:
        with torch.no_grad(), torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            model.eval()
            yield _spread(torch.arange(model.num_entities, device=device), _CHECKED_ENTITIES)
    finally:
        for module, mode in modes.items():
            module.training = mode


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(len(rows) // count, 1)][:count]
