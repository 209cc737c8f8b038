"""The three ways to start a run on a file or folder: afresh, from a trained model, or where a saved run stopped.

`reading` holds the options of `load_triples`, and `options` the fields of `Recipe` that the caller chose.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.dataset import Paths, as_paths, listed, load_dataset
from ..data.folders import read_splits
from .checkpoint import Checkpoint, load_checkpoint
from .memory import check_memory, weight_bytes
from .recipe import Recipe
from .trainer import Trainer

Device = torch.device | str
Reading = dict[str, Any] | None

# These only say when to stop, so a resumed run may change them.
_STOPPING = ("epochs", "patience")
# These say what the weights mean, so a run that starts from a model must keep them.
_ARCHITECTURE = ("model", "encoder", "dim", "p")
_ROWS_AT_ONCE = 10_000


def new_trainer(data: Paths, device: Device = "cpu", reading: Reading = None, **options: Any) -> Trainer:
    recipe = Recipe.of(**options)
    return Trainer(load_dataset(data, seed=recipe.seed, holdout=recipe.holdout, **reading or {}), recipe, device)


def resumed_trainer(
    path: str | Path, data: Paths, device: Device = "cpu", reading: Reading = None, **options: Any
) -> Trainer:
    """Continues a saved run, on the split that it stored."""
    saved = load_checkpoint(path, weights=False, training=False)
    recipe = replace(saved.recipe, **options).for_graph(saved.dataset)
    _check_kept(path, saved.recipe, recipe, [name for name in options if name not in _STOPPING])
    if not saved.dataset.is_read_from(read_splits(as_paths(data), *saved.dataset.numberings(), **reading or {})):
        raise ValueError(
            f"{path} was trained on other triples than those in {listed(data)}; --from starts from it on those"
        )
    check_memory(saved.dataset, recipe, torch.device(device))  # before the tables are read
    del saved
    saved = load_checkpoint(path)
    trainer = Trainer(saved.dataset, recipe, device, saved.training["weights"])
    trainer.restore(saved.training, saved.weights)
    if trainer.best_epoch < trainer.epoch and not trainer.steps and trainer.history and not trainer.history[-1]["mrr"]:
        trainer.validate()  # the run was saved between an epoch and its validation
    return trainer


def trainer_from(
    path: str | Path, data: Paths, device: Device = "cpu", reading: Reading = None, **options: Any
) -> Trainer:
    """A new run, in which each name that the model has starts from its vector. Its recipe supplies the defaults."""
    saved = load_checkpoint(path, weights=False, training=False)
    # These two suit a graph's size, which has changed.
    negatives = "auto" if saved.recipe.negatives == "all" else saved.recipe.negatives
    recipe = replace(saved.recipe, **{"negatives": negatives, "holdout": "auto", **options})
    _check_kept(path, saved.recipe, recipe, _ARCHITECTURE)
    dataset = load_dataset(data, seed=recipe.seed, holdout=recipe.holdout, trained=saved.dataset, **reading or {})
    entities = _matches(saved.dataset.entities, dataset.entities)
    relations = _matches(saved.dataset.relations, dataset.relations)
    if not len(entities):
        raise ValueError(f"{path} knows none of the entities in {listed(data)}")
    notes = [
        f"{len(rows):,} {kind} start from {path}, {len(new) - len(rows):,} are new, "
        f"and {len(old) - len(rows):,} that the data lacks are dropped"
        for kind, rows, old, new in (
            ("entities", entities, saved.dataset.entities, dataset.entities),
            ("relations", relations, saved.dataset.relations, dataset.relations),
        )
    ]
    check_memory(
        dataset, recipe.for_graph(dataset), torch.device(device), 2 * weight_bytes(saved.dataset, saved.recipe)
    )
    saved = load_checkpoint(path)
    del saved.training["weights"]
    trainer = Trainer(replace(dataset, notes=(*dataset.notes, *notes)), recipe, device)
    _carry_over(saved, trainer, entities, relations)
    return trainer


def _check_kept(path: str | Path, old: Recipe, new: Recipe, names: Any) -> None:
    for name in names:
        if (kept := asdict(old)[name]) != (given := asdict(new)[name]):
            raise ValueError(f"{path} was trained with --{name.replace('_', '-')} {kept}, not {given}")


def _matches(old_names: list[str], names: list[str]) -> Tensor:
    """[M, 2]: the new and the old id of each name that both have."""
    old_ids = {name: i for i, name in enumerate(old_names)}
    pairs = [(i, old_ids[name]) for i, name in enumerate(names) if name in old_ids]
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2)


def _carry_over(saved: Checkpoint, trainer: Trainer, entities: Tensor, relations: Tensor) -> None:
    """Adagrad's sums come along. Without them its first step would move each trained weight by the whole rate."""
    inverses = relations + torch.tensor([len(trainer.dataset.relations), len(saved.dataset.relations)])
    matches = {"entities.weight": entities, "relations.weight": torch.cat([relations, inverses])}
    weights = trainer.model.state_dict()
    for i, name in enumerate(trainer.recipe.weight_shapes(trainer.dataset)):
        sums = trainer.optimizer.state[i]["sum"], saved.training["optimizer"][i]["sum"]
        for new, old in ((weights[name], saved.weights[name]), sums):
            if name not in matches:
                new.copy_(old)
                continue
            for pairs in matches[name].split(_ROWS_AT_ONCE):
                new[pairs[:, 0]] = old[pairs[:, 1]].to(new.device)
