"""From triple files to a trained model: what the command line is a thin layer over."""

from .dataset import Dataset, load_dataset
from .destination import reserve
from .recipe import Recipe
from .runs import new_trainer, resumed_trainer, trainer_from
from .trained_model import Scored, TrainedModel, load_model
from .trainer import Trainer
from .triples import Triples, load_triples

__all__ = [
    "Dataset",
    "Recipe",
    "Scored",
    "TrainedModel",
    "Trainer",
    "Triples",
    "load_dataset",
    "load_model",
    "load_triples",
    "new_trainer",
    "reserve",
    "resumed_trainer",
    "trainer_from",
]
