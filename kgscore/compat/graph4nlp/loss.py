"""`KGLoss`. It receives finished scores, which is too late to fuse; the layers' `loss` method is the fused way."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...options import Reduction

LossType = Literal["BCELoss", "MSELoss", "SoftMarginLoss", "SoftplusLoss", "SigmoidLoss"]


class _PairLoss(nn.Module):
    """Half the sum of mean softplus(-positive) and mean softplus(negative), the latter optionally self-adversarial."""

    def __init__(self, adv_temperature: float | None) -> None:
        super().__init__()
        value = None if adv_temperature is None else torch.tensor([float(adv_temperature)])
        self.adv_temperature = None if value is None else nn.Parameter(value, requires_grad=False)

    def forward(self, p_score: Tensor, n_score: Tensor) -> Tensor:
        negative = softplus(n_score)
        if self.adv_temperature is not None:
            negative = (negative * (self.adv_temperature * n_score).softmax(-1).detach()).sum(-1)
        return (softplus(-p_score).mean() + negative.mean()) / 2


class KGLoss(nn.Module):
    """graph4nlp's choice of five losses.

    Args:
        loss_type: one of three losses of torch, or SoftplusLoss or SigmoidLoss, which are the same pairwise loss.
        reduction: for the losses of torch, as are the deprecated `size_average` and `reduce`.
        adv_temperature: for the pairwise loss, the temperature of a softmax that weights the negatives.
        weight: for BCELoss, each element's weight.
    """

    def __init__(
        self,
        loss_type: LossType,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Reduction = "mean",
        adv_temperature: float | None = None,
        weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.loss_type = loss_type
        self.loss_function: nn.Module
        if loss_type == "BCELoss":
            self.loss_function = nn.BCELoss(weight, size_average, reduce, reduction)
        elif loss_type in ("MSELoss", "SoftMarginLoss"):
            self.loss_function = getattr(nn, loss_type)(size_average, reduce, reduction)
        elif loss_type in ("SoftplusLoss", "SigmoidLoss"):
            self.loss_function = _PairLoss(adv_temperature)
        else:
            raise NotImplementedError(f"loss_type must be one of {', '.join(get_args(LossType))}, got {loss_type!r}")

    def forward(
        self,
        input: Tensor | None = None,
        target: Tensor | None = None,
        p_score: Tensor | None = None,
        n_score: Tensor | None = None,
    ) -> Tensor:
        """A loss of torch takes the predictions `input` and their labels `target`. The pairwise loss takes the scores
        of true triples, `p_score`, and of false triples, `n_score`."""
        pairwise = isinstance(self.loss_function, _PairLoss)
        first, second = (p_score, n_score) if pairwise else (input, target)
        if first is None or second is None:
            raise ValueError(f"{self.loss_type} needs {'p_score and n_score' if pairwise else 'input and target'}")
        return self.loss_function(first, second)
