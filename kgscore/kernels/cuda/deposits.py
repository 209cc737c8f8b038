"""Finishes gradients: adds their partial sums, scales them and narrows them."""

from typing import NamedTuple

from torch import Tensor

from .launch import launch, native


class Deposit(NamedTuple):
    """``out = sum of parts``, or ``out +=`` that; see csrc/cuda/deposit.cu."""

    out: Tensor
    parts: Tensor
    add: bool = False


def deposit(jobs: list[Deposit], factor: float = 1.0, device_factor: Tensor | None = None) -> None:
    if jobs:
        launch(native.deposit, jobs[0].out, factor, device_factor, *[field for job in jobs for field in job])
