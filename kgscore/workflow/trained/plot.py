"""Draws a run's learning curve."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..extras import import_extra
from ..writing import write_files


def plot_history(history: Sequence[dict[str, Any]], path: str | Path, force: bool) -> None:
    """Does the work of `TrainedModel.plot`."""
    if not history:
        raise ValueError("the model has no curve: its first epoch has not ended, or version 0.1.0 trained it")
    figure = import_extra("matplotlib.figure", "plot", "drawing").Figure(figsize=(9, 3.5), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("loss", "mrr"), ("loss", "validation MRR"), strict=True):
        values = [math.nan if epoch[key] is None else epoch[key] for epoch in history]
        axes.plot([epoch["epoch"] for epoch in history], values, marker=".")
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
    image_format = Path(path).suffix[1:].lower() or "png"
    write_files({Path(path): lambda file: figure.savefig(file, format=image_format)}, force)
