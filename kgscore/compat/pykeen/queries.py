"""Turns a model's ids into the vectors of a row, and checks the row's scores against the model's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..stock import agree
from .fallback import NotFused
from .form import Row, Vectors, select

CHECKED_QUERIES, CHECKED_ENTITIES = 4, 16


def fetch(
    model: Any, row: Row, anchors: Tensor, relations: Tensor, candidates: Tensor | None, mode: Any
) -> tuple[Vectors, Vectors, Vectors]:
    """The vectors of anchors [B], of relations [B] or [1], and of candidates [K] or else all entities.

    They are fetched in the shapes and the order of the model's own scoring, so that normalisers, regularisers and
    dropout all act alike.
    """
    ends = (anchors[:, None], candidates)
    heads, tails = ends if row.tail else ends[::-1]
    head, relation, tail = model._get_representations(h=heads, r=relations[:, None], t=tails, mode=mode)
    anchor, table = (head, tail) if row.tail else (tail, head)
    return anchor, relation, select(table, (slice(None), None))


def anchors_and_relations(pairs: Tensor, row: Row) -> tuple[Tensor, Tensor]:
    """From PyKEEN's (head, relation) or (relation, tail) pairs."""
    return (pairs[:, 0], pairs[:, 1]) if row.tail else (pairs[:, 1], pairs[:, 0])


def check_scores(ours: Tensor, theirs: Tensor) -> None:
    if not agree(ours, theirs):
        raise NotFused("the fused scores of a few triples differ from the model's own")


@contextmanager
def failures_as_reasons() -> Iterator[None]:
    """For a check of a few scores. If the fault is the caller's, PyKEEN's own code then reports it in its own words."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise NotFused(f"a check of a few scores raised {error!r}") from error


@contextmanager
def trial(model: Any) -> Iterator[None]:
    """For a check during training, which must leave no trace.

    Regularisers and dropout are off, and the seeds are restored. So are the modules' attributes, because R-GCN and
    CompGCN keep their last output, and the next step would train on that, without gradients.
    """
    device, attributes = model.device, {module: dict(vars(module)) for module in model.modules()}
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type), failures_as_reasons():
            model.eval()
            yield
    finally:
        for module, before in attributes.items():
            vars(module).update(before)


def spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(len(rows) // count, 1)][:count]
