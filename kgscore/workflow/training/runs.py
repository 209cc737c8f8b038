"""The three ways to start a run: afresh, from a trained model, or where a saved run stopped."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..data.dataset import Paths, as_paths, listed
from ..data.folders import read_splits
from ..data.holdout import load_dataset
from ..data.triples import Reading
from .checkpoint import Checkpoint, load_checkpoint
from .memory import check_memory, weight_bytes
from .recipe import Negatives, Recipe, RecipeOptions
from .trainer import Trainer

Device = torch.device | str

# A resumed run may change only the options that say when to stop.
_STOPPING = ("epochs", "patience")
# A run that starts from a model must keep the options that say what its weights mean.
_ARCHITECTURE = ("model", "encoder", "dim", "p")
_ROWS_AT_ONCE = 10_000


def new_trainer(
    data: Paths, device: Device = "cpu", reading: Reading | None = None, **options: Unpack[RecipeOptions]
) -> Trainer:
    """Starts a run with new weights, as `kgscore train` does.

    Args:
        data: A file of triples, a folder of splits, or a list of them.
        device: Where to train.
        reading: The options of `load_triples`.
        **options: The fields of `Recipe` that differ from the model's defaults.

    Returns:
        A trainer before its first epoch.

    Examples:
        >>> import pathlib, tempfile
        >>> from kgscore.workflow import load_model, reserve
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data, out = pathlib.Path(folder, "graph.csv"), pathlib.Path(folder, "model.pt")
        ...     _ = data.write_text("".join(f"e{i % 5},near,e{i // 5}\\n" for i in range(20)))
        ...     trainer = new_trainer(data, model="distmult", dim=8, epochs=2)
        ...     with reserve(out) as destination:
        ...         while not trainer.finished:
        ...             loss, metrics = trainer.run_epoch(), trainer.validate()
        ...             destination.save(trainer)
        ...     len(load_model(out).history)
        2
    """
    recipe = Recipe.of(**options)
    return Trainer(load_dataset(data, seed=recipe.seed, holdout=recipe.holdout, **reading or {}), recipe, device)


def resumed_trainer(
    path: str | Path,
    data: Paths,
    device: Device = "cpu",
    reading: Reading | None = None,
    **options: Unpack[RecipeOptions],
) -> Trainer:
    """Continues a saved run on the split that it stored, as `kgscore train --resume` does.

    Args:
        path: The model file.
        data: The files or the folder that the run was started on.
        device: Where to continue. The same device and thread count give the bits of an unbroken run.
        reading: The options of `load_triples` that the run was started with.
        **options: Fields of `Recipe`. Only `epochs` and `patience` may differ from the saved ones.

    Returns:
        A trainer at the step where the run was saved.
    """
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
    path: str | Path,
    data: Paths,
    device: Device = "cpu",
    reading: Reading | None = None,
    **options: Unpack[RecipeOptions],
) -> Trainer:
    """Starts a run from a trained model's vectors, as `kgscore train --from` does.

    Args:
        path: The model file. Each name that it has starts from its vector there, and other names start afresh.
        data: The whole of the new graph: a file of triples, a folder of splits, or a list of them.
        device: Where to train.
        reading: The options of `load_triples`.
        **options: The fields of `Recipe` that differ from the model's. `model`, `encoder`, `dim` and `p` cannot.

    Returns:
        A trainer before its first epoch.
    """
    parent = load_checkpoint(path, weights=False, training=False)
    # The holdout and the choice to score all entities suited the old graph's size, so they are chosen again.
    negatives: Negatives = "auto" if parent.recipe.negatives == "all" else parent.recipe.negatives
    recipe = replace(replace(parent.recipe, holdout="auto", negatives=negatives), **options)
    _check_kept(path, parent.recipe, recipe, _ARCHITECTURE)
    dataset = load_dataset(data, seed=recipe.seed, holdout=recipe.holdout, trained=parent.dataset, **reading or {})
    entities = _matches(parent.dataset.entities, dataset.entities)
    relations = _matches(parent.dataset.relations, dataset.relations)
    if not len(entities):
        raise ValueError(f"{path} knows none of the entities in {listed(data)}")
    notes = [
        f"{len(rows):,} {kind} start from {path}, {len(new) - len(rows):,} are new, "
        f"and {len(old) - len(rows):,} that the data lacks are dropped"
        for kind, rows, old, new in (
            ("entities", entities, parent.dataset.entities, dataset.entities),
            ("relations", relations, parent.dataset.relations, dataset.relations),
        )
    ]
    check_memory(
        dataset, recipe.for_graph(dataset), torch.device(device), 2 * weight_bytes(parent.dataset, parent.recipe)
    )
    parent = load_checkpoint(path)
    del parent.training["weights"]
    trainer = Trainer(replace(dataset, notes=(*dataset.notes, *notes)), recipe, device)
    _carry_over(parent, trainer, entities, relations)
    return trainer


def _check_kept(path: str | Path, old: Recipe, new: Recipe, names: Iterable[str]) -> None:
    for name in names:
        if (kept := getattr(old, name)) != (given := getattr(new, name)):
            raise ValueError(f"{path} was trained with --{name.replace('_', '-')} {kept}, not {given}")


def _matches(old_names: list[str], names: list[str]) -> Tensor:
    """Returns [M, 2]: the new and the old id of each name that both lists have."""
    old_ids = {name: i for i, name in enumerate(old_names)}
    pairs = [(i, old_ids[name]) for i, name in enumerate(names) if name in old_ids]
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2)


def _carry_over(saved: Checkpoint, trainer: Trainer, entities: Tensor, relations: Tensor) -> None:
    """Copies the saved weights of the matched names into the trainer, with Adagrad's sums of squared gradients.

    Without the sums, Adagrad's first step would move each trained weight by the whole learning rate.
    """
    inverses = relations + torch.tensor([len(trainer.dataset.relations), len(saved.dataset.relations)])
    matches = {"entities.weight": entities, "relations.weight": torch.cat([relations, inverses])}
    weights = trainer.model.state_dict()
    for i, name in enumerate(trainer.recipe.weight_shapes(trainer.dataset)):
        sums = trainer.optimizer_state[i]["sum"], saved.training["optimizer"][i]["sum"]
        for new, old in ((weights[name], saved.weights[name]), sums):
            if name not in matches:
                new.copy_(old)
                continue
            for pairs in matches[name].split(_ROWS_AT_ONCE):
                new[pairs[:, 0]] = old[pairs[:, 1]].to(new.device)
