"""An entity table that is known not to change, so that its quantised copy can be kept."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Codes(NamedTuple):
    """A table quantised to 8 bits, for screening. The layout differs between backends, so `maker` names the backend
    that wrote `data`, and any other backend ignores these codes."""

    data: Tensor
    maker: str


class Prepared:
    """A snapshot of an entity table with its 8-bit codes, made by [`prepare`][kgscore.prepare].

    `rank` and `topk` take it in place of the table. `torch.save` stores only its rows and its metric.

    Attributes:
        entities (Tensor): the rows [N, d]. They may be read, but must never be written.
        metric (Metric): the metric that the codes were made for.
    """

    def __init__(self, entities: Tensor, metric: str) -> None:
        self.entities, self.metric = entities, metric
        # Keyed by backend. An op adds its backend's codes when it first needs them.
        self.codes: dict[str, Codes] = {}

    def __len__(self) -> int:
        return self.entities.shape[0]

    def __repr__(self) -> str:
        return f"Prepared(shape={list(self.entities.shape)}, metric={self.metric!r}, device={self.entities.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the rows are stored, so another machine or version can load them."""
        return type(self), (self.entities, self.metric)

    def to(self, device: torch.device | str) -> "Prepared":
        """Moves the table. Its codes are made again on the new device, when they are first needed.

        Args:
            device: where to put the rows.

        Returns:
            A prepared table on that device, or this one if it is there already.
        """
        moved = self.entities.to(torch.device(device))
        return self if moved is self.entities else type(self)(moved, self.metric)


torch.serialization.add_safe_globals([Prepared])
