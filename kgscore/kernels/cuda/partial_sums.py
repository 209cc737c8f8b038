"""Finishes gradients: adds their partial sums, scales them and narrows them."""

from typing import NamedTuple

from torch import Tensor

from .launch import launch, native


class PartialsJob(NamedTuple):
    """``out = sum of parts``, or ``out +=`` that; see csrc/cuda/reduce_partials.cu."""

    out: Tensor
    parts: Tensor
    add: bool = False


def reduce_partials(
    jobs: list[PartialsJob],
    factor: float = 1.0,
    device_factor: Tensor | None = None,
    second_factor: Tensor | None = None,
) -> None:
    if jobs:
        launch(
            native.reduce_partials,
            jobs[0].out,
            factor,
            device_factor,
            second_factor,
            *[field for job in jobs for field in job],
        )
