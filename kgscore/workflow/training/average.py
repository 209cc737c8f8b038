"""A moving average of a model's weights, which smooths away the noise of Adagrad's last steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# An update passes over whole tables, so it is not made at every step.
_UPDATES_IN_AN_EPOCH = 16


class MovingAverage:
    """An exponential average whose memory grows with the run, so that it forgets the start at the same pace in a short
    run as in a long one.

    Args:
        share: The memory, as a share of the steps so far. With 0 there is no average.
        epoch_steps: The number of steps in an epoch.

    Attributes:
        tensors: The average of each parameter, by its name. It is empty until the first update.
    """

    def __init__(self, model: nn.Module, share: float, epoch_steps: int) -> None:
        self.model, self.share, self.epoch_steps = model, share, epoch_steps
        self.tensors: dict[str, Tensor] = {}

    @torch.no_grad()
    def follow(self, epoch: int, steps: int) -> None:
        """Takes in the weights after `steps` steps of an epoch, if an update is due. One is due at each epoch's end."""
        interval = max(self.epoch_steps // _UPDATES_IN_AN_EPOCH, 1)
        if not self.share or (self.epoch_steps - steps) % interval:
            return
        rate = min(interval / (self.share * (epoch * self.epoch_steps + steps)), 1.0)
        for name, weight in self.model.named_parameters():
            self.tensors[name] = self.tensors[name].lerp_(weight, rate) if name in self.tensors else weight.clone()

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """Inside, the model's parameters hold the averages. Nothing is copied."""
        weights = {name: weight for name, weight in self.model.named_parameters() if name in self.tensors}
        latest = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = self.tensors[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = latest[name]
