"""The three ways to start a run: afresh, from a trained model, or where a saved run stopped."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ...runtime.checks import check_choice
from ..data.dataset import Paths, listed
from ..data.folders import read_splits
from ..data.holdout import load_dataset, weights_of
from ..data.layout import Reading
from .checkpoint import load_checkpoint
from .memory import check_memory, weight_bytes
from .recipe import Device, Negatives, Recipe, RecipeOptions
from .rules import EFFORTS, Effort, recipe_for
from .trainer import Trainer
from .trials import plan_search, run_trials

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
        reading: The options of `load_triples`, such as `{"weights": "confidence"}`.
        effort: How much work the run and its trials may take.
        defer_trials: Whether to leave the trials to `run_trials`, with which you can watch and save them.
        **options: The fields of `Recipe` that are not to be chosen.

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
    """Continues the run saved in `path`, at its step and on its stored split, as `kgscore train --resume` does.

    The other arguments are those of `new_trainer`. Only `epochs` and `patience` may differ from the run's, and the
    options and `effort` may be left out. The same device and thread count give the bits of an unbroken run.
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
    files = read_splits(data, saved.dataset.numberings(), notes := list[str](), reading or {}, recipe.holdout == 0)
    if not saved.dataset.is_read_from({split: part.ids for split, part in files.items()}):
        raise ValueError(f"{path} was trained on other triples than those in {listed(data)}; --from trains it on those")
    weights, stored = weights_of(saved.dataset.train, files), saved.dataset.weights
    if weights is not None and (stored is None or not torch.allclose(weights, stored, atol=0)):
        raise ValueError(f"{path} was not trained with the weights in {listed(data)}; --from trains it with those")
    check_memory(saved.dataset, recipe, device)  # before the tables are read
    del saved, files
    saved = load_checkpoint(path, untrained=True)
    trainer = Trainer(replace(saved.dataset, notes=tuple(notes)), recipe, device, saved.training["weights"])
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
    """Starts a run from the model in `path`, as `kgscore train --from` does. The other arguments are `new_trainer`'s.

    `data` is the whole of the new graph. Each name that the model has starts from its vector there, and other names
    start afresh. The options default to the model's, and `model`, `encoder`, `dim` and `p` cannot change.
    """
    parent = load_checkpoint(path, weights=False, training=False)
    # The holdout and the choice to score all entities suited the old graph's size, so they are chosen again.
    negatives: Negatives = "auto" if parent.recipe.negatives == "all" else parent.recipe.negatives
    recipe = replace(replace(parent.recipe, holdout="auto", negatives=negatives), **options)
    _check_kept(path, parent.recipe, recipe, _ARCHITECTURE)
    dataset = load_dataset(data, seed=recipe.seed, holdout=recipe.holdout, trained=parent.dataset, **reading or {})
    entities, on_entities = _matches("entities", parent.dataset.entities, dataset.entities, path)
    relations, on_relations = _matches("relations", parent.dataset.relations, dataset.relations, path)
    if not len(entities):
        raise ValueError(f"{path} knows none of the entities in {listed(data)}")
    notes = [*dataset.notes, on_entities, on_relations]
    if parent.dataset.weights is not None and dataset.weights is None:
        notes.append(f"{path} was trained with weights, but this run has none; --weights gives them")
    copies = 3 if parent.recipe.average else 2
    check_memory(dataset, recipe, device, copies * weight_bytes(parent.dataset, parent.recipe))
    parent = load_checkpoint(path)
    del parent.training["weights"], parent.training["average"]
    trainer = Trainer(replace(dataset, notes=tuple(notes)), recipe, device)
    inverses = relations + torch.tensor([len(dataset.relations), len(parent.dataset.relations)])
    matches = {"entities.weight": entities, "relations.weight": torch.cat([relations, inverses])}
    for i, name in enumerate(recipe.weight_shapes(dataset)):
        # Without Adagrad's sums of squared gradients, its first step would move each trained weight by the whole rate.
        sums = trainer.optimizer_state[i]["sum"], parent.training["optimizer"][i]["sum"]
        for new, old in ((trainer.model.get_parameter(name).detach(), parent.weights[name]), sums):
            for pairs in matches[name].split(_ROWS_AT_ONCE) if name in matches else ():
                new[pairs[:, 0]] = old[pairs[:, 1]].to(new.device)
            if name not in matches:
                new.copy_(old)
    return trainer


def _check_kept(path: str | Path, old: Recipe, new: Recipe, names: Iterable[str]) -> None:
    for name in names:
        if (kept := getattr(old, name)) != (given := getattr(new, name)):
            raise ValueError(f"{path} was trained with --{name.replace('_', '-')} {kept}, not {given}")


def _matches(kind: str, old_names: list[str], names: list[str], path: str | Path) -> tuple[Tensor, str]:
    """Returns the new and the old id of each name that both lists have, as [M, 2], and a note that counts them."""
    old_ids = {name: i for i, name in enumerate(old_names)}
    pairs = [(i, old_ids[name]) for i, name in enumerate(names) if name in old_ids]
    note = f"{len(pairs):,} {kind} start from {path}, {len(names) - len(pairs):,} are new, "
    note += f"and {len(old_names) - len(pairs):,} that the data lacks are dropped"
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2), note
