"""The model file: plain data that ``torch.load(weights_only=True)`` opens. docs/command-line.md gives the format."""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import check_range
from .dataset import Dataset
from .recipe import Recipe
from .trainer import Trainer

FORMAT_VERSION = 2


class Checkpoint(NamedTuple):
    recipe: Recipe
    dataset: Dataset
    weights: dict[str, Tensor]  # of the best epoch
    training: dict[str, Any]


def is_out_of_memory(error: Exception) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error))


def write_checkpoint(file: BinaryIO, trainer: Trainer) -> None:
    dataset = trainer.dataset
    content = {
        "kgscore_format": FORMAT_VERSION,
        "recipe": asdict(trainer.recipe),
        "entities": dataset.entities,
        "relations": dataset.relations,
        "splits": [split.int() for split in dataset.splits],
        "weights": trainer.best_weights,
        "training": trainer.state_dict(),
    }
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch's writer reports a failed or interrupted write as a RuntimeError, raised while handling the cause.
        raise error.__context__ or OSError(error) from None


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Raises ValueError unless the file is whole, and all its parts fit each other."""
    with open(path, "rb") as file:
        try:
            content = torch.load(_verified_copy(file), map_location="cpu", weights_only=True)
        except Exception as error:  # on damaged input, zipfile and pickle raise errors of nearly every type
            if is_out_of_memory(error):
                raise
            content = None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a model written by `kgscore train`, or it is damaged")
    if type(content.get("kgscore_format")) is not int:
        raise ValueError(f"{path} is not a model written by `kgscore train`: it has no kgscore_format number")
    if not 1 <= content["kgscore_format"] <= FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {content['kgscore_format']}, but this kgscore reads up to {FORMAT_VERSION}; "
            "upgrade kgscore"
        )
    try:
        return _checked(_migrated(content))
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _verified_copy(file: BinaryIO) -> BinaryIO:
    """A new zip archive of the file's members, each of which has passed its checksum.

    torch reads no checksums, and none covers the archive's directory, which torch and zipfile read differently: torch
    gives uninitialised memory for a member that is flagged as a folder. So torch never sees the original directory.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(file) as archive, zipfile.ZipFile(buffer, "w") as copy:
        for member in archive.infolist():
            copy.writestr(member.filename, archive.read(member))
    buffer.seek(0)
    return buffer


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """The content in the present format. What is malformed is left for `_checked` to name."""
    if content["kgscore_format"] == 1 and isinstance(content.get("recipe"), dict):
        content["recipe"] |= {"precision": "float32"}
    return content


def _checked(content: dict[str, Any]) -> Checkpoint:
    forms = {"recipe": {name: type(value) for name, value in asdict(Recipe()).items()}, "training": dict}
    _check_entries(content, forms | {"entities": list, "relations": list, "splits": list, "weights": dict})
    recipe = Recipe(**content["recipe"])
    dataset = _checked_dataset(content["entities"], content["relations"], content["splits"])

    shapes, training = recipe.weight_shapes(dataset), content["training"]
    optimizer = {i: {"step": (), "sum": shape} for i, shape in enumerate(shapes.values())}
    _check_form("weights", content["weights"], shapes)
    progress = {"epoch": int, "best_epoch": int, "best_mrr": float}
    _check_entries(training, progress | {"weights": shapes, "optimizer": optimizer}, "training.")
    if not 1 <= training["best_epoch"] <= training["epoch"] or not 0 < training["best_mrr"] <= 1:
        raise ValueError(f"no run reaches {', '.join(f'{name} {training[name]}' for name in progress)}")
    for name, weights in (("weights", content["weights"]), ("training.weights", training["weights"])):
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ValueError(f"{name} holds NaN or infinity")
    for i, state in training["optimizer"].items():
        # Fused Adagrad walks its state as one block of memory, whatever the strides.
        if not all(value.is_contiguous() and value.min() >= 0 for value in state.values()):
            raise ValueError(f"training.optimizer.{i} must hold contiguous tensors with no negative number or NaN")
    return Checkpoint(recipe, dataset, content["weights"], training)


def _checked_dataset(entities: list[Any], relations: list[Any], splits: list[Any]) -> Dataset:
    for kind, names in (("entities", entities), ("relations", relations)):
        if set(map(type, names)) != {str} or len(set(names)) < len(names):
            raise ValueError(f"{kind} must be names, as text, with no repeats")
    if len(splits) != 3:
        raise ValueError(f"splits must be the train, valid and test triples, but it has {len(splits)} items")
    for i, split in enumerate(splits):
        _check_tensor(f"splits.{i}", split, torch.int32)
        if split.shape[1:] != (3,) or len(split) == 0:
            raise ValueError(f"splits.{i} must have shape [T, 3] with T at least 1, got {list(split.shape)}")
        check_range(f"an entity column of splits.{i}", split[:, ::2], len(entities))
        check_range(f"the relation column of splits.{i}", split[:, 1], len(relations))
    return Dataset(entities, relations, *(split.long() for split in splits))


def _check_entries(values: dict[Any, Any], forms: dict[Any, Any], prefix: str = "") -> None:
    for key, form in forms.items():
        if key not in values:
            raise ValueError(f"{prefix}{key} is missing")
        _check_form(f"{prefix}{key}", values[key], form)


def _check_form(name: str, value: Any, form: type | tuple[int, ...] | dict[Any, Any]) -> None:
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
        raise ValueError(f"{name} must be of type {form.__name__}, got {type(value).__name__}")


def _check_tensor(name: str, value: Any, dtype: torch.dtype) -> None:
    _check_form(name, value, Tensor)
    if value.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise ValueError(f"{name} must be a dense tensor that holds its values")
