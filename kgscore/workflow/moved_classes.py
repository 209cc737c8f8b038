"""Lets pickle and `torch.load` find the classes that earlier releases saved under other module names."""

import sys

import torch

from ..models import SharedNegatives
from .data.dataset import Dataset
from .data.numbering import Triples
from .trained.report import Report
from .trained.trained_model import Scored, TrainedModel
from .training.recipe import Recipe
from .training.trainer import Trainer


class Adagrad:
    """Holds the attributes of the optimiser in a Trainer of version 0.2.0, which `Trainer.__setstate__` replaces."""


_OLD_MODULES: dict[str, list[type]] = {
    "kgscore.workflow.adagrad": [Adagrad],
    "kgscore.workflow.dataset": [Dataset],
    "kgscore.workflow.negatives": [SharedNegatives],
    "kgscore.workflow.recipe": [Recipe],
    "kgscore.workflow.report": [Report],
    "kgscore.workflow.trained_model": [TrainedModel, Scored],
    "kgscore.workflow.trainer": [Trainer],
    "kgscore.workflow.triples": [Triples],
}

for old_module, classes in _OLD_MODULES.items():
    sys.modules[old_module] = sys.modules[classes[0].__module__]
    # `weights_only` allows classes by name, so a user's `add_safe_globals([Triples])` covers only the present name.
    torch.serialization.add_safe_globals([(cls, f"{old_module}.{cls.__name__}") for cls in classes])
