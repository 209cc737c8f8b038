"""From triple files to a trained model: what the command line is a thin layer over."""

from . import moved_classes  # noqa: F401
from .data.dataset import Dataset
from .data.holdout import load_dataset
from .data.numbering import Triples
from .data.triples import load_triples
from .trained.completion import Completion, Link
from .trained.trained_model import Scored, TrainedModel, load_model
from .training.recipe import Recipe
from .training.runs import new_trainer, resumed_trainer, trainer_from
from .training.trainer import Trainer
from .training.trials import Trial, run_trials
from .writing import reserve

__all__ = [
    "Completion",
    "Dataset",
    "Link",
    "Recipe",
    "Scored",
    "TrainedModel",
    "Trainer",
    "Trial",
    "Triples",
    "load_dataset",
    "load_model",
    "load_triples",
    "new_trainer",
    "reserve",
    "resumed_trainer",
    "run_trials",
    "trainer_from",
]
