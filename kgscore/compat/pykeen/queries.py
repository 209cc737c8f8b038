"""Turns a model's ids into the vectors of a row, and checks the row's scores against the model's own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..stock import agree
from .fallback import NotFused
from .form import Row, Vectors, select

CHECKED_RELATIONS, CHECKED_ENTITIES = 4, 16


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


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def trial(model: Any) -> Iterator[None]:
    """For a check during training, which must leave no trace. Two trials in a row draw the same dropout masks.

    The modules work on copies of their buffers and weights, which batch norm, a regulariser or a quantiser updates in
    place. Embedding tables are large and only read, so they are not copied. The attributes are restored too, because
    R-GCN and CompGCN keep their last output, and the next step would train on that, without gradients.
    """
    attributes = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module in attributes:
            for kind in ("_buffers",) if isinstance(module, nn.Embedding) else ("_buffers", "_parameters"):
                tensors = vars(module)[kind].items()
                vars(module)[kind] = {name: None if old is None else old.detach().clone() for name, old in tensors}
        with forked_rng(model.device), failures_as_reasons():
            yield
    finally:
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)


def spread(length: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spaced positions below `length`, the first and the last among them."""
    count = min(count, length)
    return torch.arange(count, device=device) * (length - 1) // max(count - 1, 1)


def varied_sample(relations: Tensor) -> Tensor:
    """The positions of a few queries to check: the first, the last, and some with different relations."""
    ordered, order = relations.sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1]
    middles = order[counts.cumsum(0) - 1 - counts // 2]
    chosen = middles[spread(len(middles), CHECKED_RELATIONS, order.device)]
    return torch.cat([chosen, spread(len(order), 2, order.device)]).unique()
