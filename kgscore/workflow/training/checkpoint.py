"""The model file: plain data that ``torch.load(weights_only=True)`` opens. docs/model-file.md gives the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import check_range
from ..data.dataset import Dataset
from .archive import Archive, Stored
from .recipe import Recipe
from .trainer import Trainer

FORMAT_VERSION = 2

_RECIPE_FORMS: dict[str, Any] = {name: type(value) for name, value in asdict(Recipe()).items()}
_RECIPE_FORMS |= {"negatives": int | str, "holdout": int | float | str}
_PROGRESS_FORMS = {"epoch": int, "steps": int, "loss_sum": float, "best_epoch": int, "best_mrr": float}
_EPOCH_FORMS = {"epoch": int, "loss": float, "mrr": float | None}


class Checkpoint(NamedTuple):
    recipe: Recipe
    dataset: Dataset
    weights: dict[str, Tensor]  # of the best epoch
    training: dict[str, Any]


def is_out_of_memory(error: Exception) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error))


def write_checkpoint(file: BinaryIO, trainer: Trainer) -> None:
    dataset, training = trainer.dataset, trainer.state_dict()
    content = {
        "kgscore_format": FORMAT_VERSION,
        "recipe": asdict(trainer.recipe),
        "entities": dataset.entities,
        "relations": dataset.relations,
        "splits": [split.int() for split in dataset.splits],
        "weights": trainer.best_weights or training["weights"],  # the first epoch may not have ended
        "training": training,
    }
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch's writer reports a failed or interrupted write as a RuntimeError, raised while handling the cause.
        raise error.__context__ or OSError(error) from None


def load_checkpoint(path: str | Path, *, weights: bool = True, training: bool = True) -> Checkpoint:
    """Raises ValueError unless all the file's parts fit each other, and those that are read are whole.

    Without `weights`, those of the best epoch are not read. Without `training`, nor are the last epoch's weights and
    the optimiser's state.
    """
    with open(path, "rb") as file:
        with _reading(f"{path} is not a model written by `kgscore train`, or it is damaged"):
            archive = Archive(file)
            version = archive.content.get("kgscore_format")
        if type(version) is not int:
            raise ValueError(f"{path} is not a model written by `kgscore train`: it has no kgscore_format number")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this kgscore reads up to {FORMAT_VERSION}; upgrade kgscore"
            )
        try:
            return _checked(archive, _migrated(archive.content), weights, training)
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None


@contextmanager
def _reading(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(failure) from None


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """The content in the present format. What is malformed is left for `_checked` to name."""
    if content["kgscore_format"] == 1 and all(isinstance(content.get(key), dict) for key in ("recipe", "training")):
        content["recipe"] |= {"precision": "float32", "negatives": "all", "holdout": "auto"}
        content["training"] |= {"steps": 0, "loss_sum": 0.0, "history": []}
    return content


def _checked(archive: Archive, content: dict[str, Any], weights: bool, training: bool) -> Checkpoint:
    forms = {"training": dict, "recipe": _RECIPE_FORMS, "entities": list, "relations": list, "splits": list}
    _check_entries(content, forms)
    try:
        recipe = Recipe(**content["recipe"])
    except TypeError as error:
        raise ValueError(f"recipe.{error}") from None
    dataset = _checked_dataset(archive, content["entities"], content["relations"], content["splits"])

    shapes, state = recipe.weight_shapes(dataset), content["training"]
    optimizer = {i: {"step": (), "sum": shape} for i, shape in enumerate(shapes.values())}
    _check_entries(content, {"weights": shapes})
    _check_entries(state, _PROGRESS_FORMS | {"history": list, "weights": shapes, "optimizer": optimizer}, "training.")
    for i, epoch in enumerate(state["history"]):
        _check_form(f"training.history.{i}", epoch, _EPOCH_FORMS)
    has_best = 1 <= state["best_epoch"] <= state["epoch"] or state["best_epoch"] == state["epoch"] == 0 < state["steps"]
    if not (has_best and state["steps"] >= 0 and 0 <= state["best_mrr"] <= 1):
        raise ValueError(f"no run reaches {', '.join(f'{name} {state[name]}' for name in _PROGRESS_FORMS)}")

    progress = {name: state[name] for name in (*_PROGRESS_FORMS, "history")}
    if training:
        progress["weights"] = _read_finite(archive, "training.weights", state["weights"])
        progress["optimizer"] = {
            i: _read_finite(archive, f"training.optimizer.{i}", own, sums=True) for i, own in state["optimizer"].items()
        }
    return Checkpoint(
        recipe, dataset, _read_finite(archive, "weights", content["weights"] if weights else {}), progress
    )


def _read(archive: Archive, name: str, stored: Stored) -> Tensor:
    with _reading(f"{name} cannot be read, or fails its checksum"):
        return archive.read(stored)


def _read_finite(archive: Archive, name: str, entries: dict[str, Stored], sums: bool = False) -> dict[str, Tensor]:
    """Adagrad's `sums` of squares may have overflowed, which only stops a weight from moving."""
    tensors = {key: _read(archive, f"{name}.{key}", stored) for key, stored in entries.items()}
    for least, most in (tensor.aminmax() for tensor in tensors.values()):
        if not (least >= 0 if sums else least.isfinite() and most.isfinite()):
            raise ValueError(f"{name} holds NaN or {'a negative number' if sums else 'infinity'}")
    return tensors


def _checked_dataset(archive: Archive, entities: list[Any], relations: list[Any], stored: list[Any]) -> Dataset:
    for kind, names in (("entities", entities), ("relations", relations)):
        if set(map(type, names)) != {str} or len(set(names)) < len(names):
            raise ValueError(f"{kind} must be names, as text, with no repeats")
    if len(stored) != 3:
        raise ValueError(f"splits must be the train, valid and test triples, but it has {len(stored)} items")
    splits = []
    for i, split in enumerate(stored):
        _check_tensor(f"splits.{i}", split, torch.int32)
        if split.shape[1:] != (3,) or (i == 0 and split.shape[0] == 0):
            raise ValueError(f"splits.{i} must have shape [T, 3], with T at least 1 in train, got {list(split.shape)}")
        splits.append(_read(archive, f"splits.{i}", split).long())
        check_range(f"an entity column of splits.{i}", splits[i][:, ::2], len(entities))
        check_range(f"the relation column of splits.{i}", splits[i][:, 1], len(relations))
    return Dataset(entities, relations, splits[0], splits[1], splits[2])


def _check_entries(values: dict[Any, Any], forms: dict[Any, Any], prefix: str = "") -> None:
    for key, form in forms.items():
        if key not in values:
            raise ValueError(f"{prefix}{key} is missing")
        _check_form(f"{prefix}{key}", values[key], form)


def _check_form(name: str, value: Any, form: Any) -> None:
    """`form` is a type, the shape of a float32 tensor, or a dictionary with the form of each entry."""
    if isinstance(form, dict):
        _check_form(name, value, dict)
        _check_entries(value, form, f"{name}.")
        for key in value.keys() - form.keys():
            raise ValueError(f"{name} has the unexpected entry {key!r}")
    elif isinstance(form, tuple):
        _check_tensor(name, value, torch.float32)
        if value.shape != form:
            raise ValueError(f"{name} has shape {list(value.shape)}, but the names and the recipe need {list(form)}")
    elif isinstance(value, bool) or not isinstance(value, (int, float) if form is float else form):
        raise ValueError(f"{name} must be of type {getattr(form, '__name__', form)}, got {type(value).__name__}")


def _check_tensor(name: str, value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, Stored) or value.dtype != dtype:
        raise ValueError(f"{name} must be a dense tensor of {dtype} that holds its values")
