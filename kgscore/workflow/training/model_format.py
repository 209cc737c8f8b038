"""What a valid model file holds. The writer and the reader both run these checks; docs/model-file.md is the format."""

from collections import OrderedDict
from dataclasses import fields
from types import NoneType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ...runtime.checks import check_range
from ..data.dataset import Dataset
from .recipe import OPTIONS_ADDED_LATER, Recipe
from .rules import EFFORTS
from .trials import TRIED_VALUES

FORMAT_VERSION = 3
# The lists of names. A file with very many packs them into its entry `names`, and these checks see them unpacked.
NAME_KEYS = ("entities", "relations", "dropped_entities", "dropped_relations")

# A form is a type, the shape of a float32 tensor, or a dictionary with the form of each entry. `object` is plain data.
PROGRESS_FORMS = {"epoch": int, "steps": int, "loss_sum": float | int, "best_epoch": int, "best_mrr": float | int}
_EPOCH_FORM = {"epoch": int, "loss": float | int, "mrr": float | int | None}
_SEARCH_FORM = {"effort": int, "open": dict, "curves": list}
_ANCESTRY_FORM = {"train": object, "valid": object}


def migrate(content: dict[str, Any]) -> None:
    """Brings a file's content to the present version, in place. Malformed entries are left for `check_forms`."""
    if isinstance(content.get("recipe"), dict):
        content["recipe"] = OPTIONS_ADDED_LATER | content["recipe"]
    if content["kgscore_format"] < 2 and isinstance(content.get("training"), dict):
        content["training"] |= {"steps": 0, "loss_sum": 0.0, "history": []}
    if isinstance(content.get("training"), dict):
        content["training"] = {"average": {}, "search": {}} | content["training"]
    if content["kgscore_format"] < 3:
        no_triples = torch.empty(0, 3, dtype=torch.int32, device="cpu")
        content.update(dropped_entities=[], dropped_relations=[], ancestry={"train": no_triples, "valid": no_triples})


def check_forms(content: dict[str, Any]) -> None:
    """Raises ValueError unless every entry has its type and shape. It reads no tensor's values."""
    recipe_form = {field.name: object for field in fields(Recipe)}
    lists = dict.fromkeys((*NAME_KEYS, "splits"), list)
    _check_entries(content, {"training": dict, "recipe": recipe_form, "ancestry": _ANCESTRY_FORM} | lists)
    try:
        recipe = Recipe(**content["recipe"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"recipe.{error}") from None
    for kind in ("entities", "relations"):
        names = content[kind] + content[f"dropped_{kind}"]
        if set(map(type, names)) != {str} or len(set(names)) < len(names):
            raise ValueError(f"{kind} must be names, as text, with no repeats")
    if len(content["splits"]) != 3:
        raise ValueError(f"splits must be the train, valid and test triples, but it has {len(content['splits'])} items")
    for name, triples in _triples_by_name(content).items():
        _check_tensor(name, triples, torch.int32)
        if triples.shape[1:] != (3,) or (name == "splits.0" and len(triples) == 0):
            raise ValueError(f"{name} must have shape [T, 3], with T at least 1 in train, got {list(triples.shape)}")

    shapes = recipe.weight_shapes(Dataset(content["entities"], content["relations"], *content["splits"]))
    optimizer = {i: {"step": (), "sum": shape} for i, shape in enumerate(shapes.values())}
    state, required = content["training"], PROGRESS_FORMS | {"history": list, "weights": shapes, "optimizer": optimizer}
    # These two are empty until the first average is taken, and for a run that `new_trainer` did not start.
    for name, form in ("average", shapes), ("search", _SEARCH_FORM):
        required[name] = form if state.get(name) != {} else dict
    # Any further entry of the training state is optional, so the trainer can gain one without a new version.
    _check_entries(content, {"weights": shapes, "training": dict.fromkeys(state, object) | required})
    for i, epoch in enumerate(state["history"]):
        _check_form(f"training.history.{i}", epoch, _EPOCH_FORM)
    if (search := state["search"]) and not (
        search["effort"] in range(len(EFFORTS))
        and all(name in TRIED_VALUES and value == content["recipe"][name] for name, value in search["open"].items())
        and all(type(curve) is list and set(map(type, curve)) == {float} for curve in search["curves"])
    ):
        raise ValueError("training.search must have an effort, options of the recipe, and lists of MRRs")
    if not (0 <= state["best_epoch"] <= state["epoch"] and state["steps"] >= 0 and 0 <= state["best_mrr"] <= 1):
        raise ValueError(f"no run reaches {', '.join(f'{name} {state[name]}' for name in PROGRESS_FORMS)}")


def check_values(content: dict[str, Any]) -> None:
    """Raises IndexError for an id out of range, and ValueError for a weight or a sum of Adagrad's that is impossible.

    The content has passed `check_forms`, but may lack the weights and the optimiser's state if they were not read.
    """
    for name, triples in _triples_by_name(content).items():
        columns = ("entities", "an entity", triples[:, ::2]), ("relations", "the relation", triples[:, 1])
        for kind, column, ids in columns:
            dropped = len(content[f"dropped_{kind}"]) if name.startswith("ancestry") else 0
            check_range(f"{column} column of {name}", ids, len(content[kind]) + dropped)
    state = content["training"]
    tables = {"weights": content["weights"]} | {f"training.{key}": state.get(key, {}) for key in ("weights", "average")}
    for name, weights in tables.items():
        if not all(bound.isfinite() for weight in weights.values() for bound in weight.aminmax()):
            raise ValueError(f"{name} holds NaN or infinity")
    for i, entries in state.get("optimizer", {}).items():
        # A sum of squares may have overflowed, which only stops its weight from moving.
        if not all(tensor.min() >= 0 for tensor in entries.values()):
            raise ValueError(f"training.optimizer.{i} holds NaN or a negative number")


def _triples_by_name(content: dict[str, Any]) -> dict[str, Tensor]:
    inherited = {f"ancestry.{split}": content["ancestry"][split] for split in ("train", "valid")}
    return {f"splits.{i}": split for i, split in enumerate(content["splits"])} | inherited


def _check_entries(values: dict[Any, Any], forms: dict[Any, Any], prefix: str = "") -> None:
    for key, form in forms.items():
        if key not in values:
            raise ValueError(f"{prefix}{key} is missing")
        _check_form(f"{prefix}{key}", values[key], form)


def _check_form(name: str, value: Any, form: Any) -> None:
    """Types must match exactly, because `torch.load` refuses a subclass such as NumPy's float64."""
    actual = dict if type(value) is OrderedDict else type(value)
    if isinstance(form, dict):
        _check_form(name, value, dict)
        _check_entries(value, form, f"{name}.")
        for key in value.keys() - form.keys():
            raise ValueError(f"{name} has the unexpected entry {key!r}")
    elif isinstance(form, tuple):
        _check_tensor(name, value, torch.float32)
        if value.shape != form:
            raise ValueError(f"{name} has shape {list(value.shape)}, but the names and the recipe need {list(form)}")
    elif form is not object:
        if actual not in (get_args(form) or (form,)):
            raise ValueError(f"{name} must be of type {getattr(form, '__name__', form)}, got {actual.__name__}")
    elif actual in (dict, list, tuple):
        for key, entry in value.items() if actual is dict else enumerate(value):
            _check_form(f"a key of {name}", key, int | str)
            _check_form(f"{name}.{key}", entry, object)
    elif isinstance(value, Tensor):
        _check_tensor(name, value, value.dtype)
    else:
        _check_form(name, value, bool | int | float | str | NoneType)


def _check_tensor(name: str, value: Any, dtype: torch.dtype) -> None:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta
    if not is_dense or value.dtype != dtype:
        raise ValueError(f"{name} must be a dense tensor of {dtype} that holds its values")
