"""An entity table that is known not to change, so that its quantised copy can be kept."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Codes(NamedTuple):
    """A table's coarse copy for the screen. Each backend has its own layout, so kernels use only codes whose `maker`
    is the one that they would write themselves."""

    data: Tensor
    maker: str


class Prepared:
    """What `prepare` gives. Rows may be read from `entities`, but must never be written."""

    def __init__(self, entities: Tensor, metric: str) -> None:
        self.entities, self.metric = entities, metric
        # By backend, since each has its own layout. The ops fill it.
        self.codes: dict[str, Codes] = {}

    def __len__(self) -> int:
        return self.entities.shape[0]

    def __repr__(self) -> str:
        return f"Prepared(shape={list(self.entities.shape)}, metric={self.metric!r}, device={self.entities.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the rows are stored, so another machine or version can load them."""
        return type(self), (self.entities, self.metric)

    def to(self, device: torch.device | str) -> "Prepared":
        moved = self.entities.to(torch.device(device))
        return self if moved is self.entities else type(self)(moved, self.metric)


torch.serialization.add_safe_globals([Prepared])


def table_and_metric(entities: Tensor | Prepared, metric: str | None) -> tuple[Tensor, str]:
    if not isinstance(entities, Prepared):
        return entities, "dot" if metric is None else metric
    if metric is not None and metric != entities.metric:
        raise ValueError(f"entities were prepared for the metric {entities.metric!r}, got metric {metric!r}")
    return entities.entities, entities.metric
