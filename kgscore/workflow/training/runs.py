"""The three ways to start a run: afresh, from a trained model, or where a saved run stopped."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ...runtime.checks import check_choice
from ..data.dataset import Paths, as_paths, listed
from ..data.folders import read_splits
from ..data.holdout import load_dataset
from ..data.triples import Reading
from .checkpoint import Checkpoint, load_checkpoint
from .memory import check_memory, weight_bytes
from .recipe import Negatives, Recipe, RecipeOptions
from .rules import EFFORTS, Effort, recipe_for
from .trainer import Trainer
from .trials import plan_search, run_trials

Device = torch.device | str

# A resumed run may change only the options that say when to stop.
_STOPPING = ("epochs", "patience")
# A run that starts from a model must keep the options that say what its weights mean.
_ARCHITECTURE = ("model", "encoder", "dim", "p")
_ROWS_AT_ONCE = 10_000


def new_trainer(
    data: Paths,
    device: Device = "cpu",
    reading: Reading | None = None,
    *,
    effort: Effort = "normal",
    defer_trials: bool = False,
    **options: Unpack[RecipeOptions],
) -> Trainer:
    """Starts a run with new weights, and chooses the options that are left out, as `kgscore train` does.

    Args:
        data: A file of triples, a folder of splits, or a list of them.
        device: Where to train.
        reading: The options of `load_triples`.
        effort: How much work the run and its trials may take.
        defer_trials: Whether to leave the trials to `run_trials`, with which you can watch and save them.
        **options: The fields of `Recipe` that are not to be chosen.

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
    check_choice("effort", effort, EFFORTS)
    given = Recipe.of(**options)  # a wrong option is refused before the files are read
    dataset = load_dataset(data, seed=given.seed, holdout=given.holdout, **reading or {})
    trainer = Trainer(dataset, recipe_for(dataset, effort, **options), device)
    trainer.search = plan_search(trainer, effort, options)
    if not defer_trials:
        list(run_trials(trainer))
    return trainer


def resumed_trainer(
    path: str | Path,
    data: Paths,
    device: Device = "cpu",
    reading: Reading | None = None,
    *,
    effort: Effort | None = None,
    defer_trials: bool = False,
    **options: Unpack[RecipeOptions],
) -> Trainer:
    """Continues a saved run on the split that it stored, as `kgscore train --resume` does.

    Args:
        path: The model file.
        data: The files or the folder that the run was started on.
        device: Where to continue. The same device and thread count give the bits of an unbroken run.
        reading: The options of `load_triples` that the run was started with.
        effort: If it is given, it must be the one that the run was started with.
        defer_trials: As in `new_trainer`, for a run that was stopped during its trials.
        **options: Fields of `Recipe`. Only `epochs` and `patience` may differ from the saved ones.

    Returns:
        A trainer at the step where the run was saved.
    """
    check_choice("effort", effort or "normal", EFFORTS)
    saved = load_checkpoint(path, weights=False, training=False, untrained=True)
    search = saved.training["search"]
    if effort and EFFORTS.index(effort) != search.get("effort"):
        kept = f"with --effort {EFFORTS[search['effort']]}" if search else "with options that --effort did not choose"
        raise ValueError(f"{path} was trained {kept}, not --effort {effort}")
    # The first start settled what "auto" stands for.
    given: dict[str, Any] = {name: x for name, x in options.items() if name == "holdout" or x != "auto"}
    recipe = replace(saved.recipe, **given)
    # The trials' length follows from the run's, and the rules' values are not yet the run's own.
    if search.get("open") and (recipe != saved.recipe or given.keys() & search["open"].keys()):
        raise ValueError(f"{path} has saved only its trials; resume it with the options that it was started with")
    _check_kept(path, saved.recipe, recipe, [name for name in given if name not in _STOPPING])
    if not saved.dataset.is_read_from(read_splits(as_paths(data), *saved.dataset.numberings(), **reading or {})):
        raise ValueError(
            f"{path} was trained on other triples than those in {listed(data)}; --from starts from it on those"
        )
    check_memory(saved.dataset, recipe, torch.device(device))  # before the tables are read
    del saved
    saved = load_checkpoint(path, untrained=True)
    trainer = Trainer(saved.dataset, recipe, device, saved.training["weights"])
    trainer.restore(saved.training, saved.weights)
    if trainer.best_epoch < trainer.epoch and not trainer.steps and trainer.history and not trainer.history[-1]["mrr"]:
        trainer.validate()  # the run was saved between an epoch and its validation
    if not defer_trials:
        list(run_trials(trainer))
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
        dataset,
        recipe.for_graph(dataset, device),
        torch.device(device),
        (3 if parent.recipe.average else 2) * weight_bytes(parent.dataset, parent.recipe),
    )
    parent = load_checkpoint(path)
    del parent.training["weights"], parent.training["average"]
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
