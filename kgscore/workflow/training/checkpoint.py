"""Writes and reads the model file, as docs/model-file.md describes. The writer and the reader run the same checks."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args
from zipfile import ZipFile

import numpy
import torch
from torch import Tensor, nn
from torch.utils.serialization import config as serialization_config

from ...runtime.checks import check_range
from ..data.dataset import Ancestry, Dataset, check_weights
from .memory import is_out_of_memory
from .recipe import OPTIONS_ADDED_LATER, Recipe
from .rules import EFFORTS
from .trainer import Trainer
from .trials import TRIED_VALUES

# `weights_only` unpickles in Python, which takes seconds for a million names. More than these are stored as JSON.
MOST_LISTED_NAMES = 200_000
_BYTES_AT_ONCE = 1 << 20  # few enough to be checked and copied while they are in cache

FORMAT_VERSION = 3
# The lists of names. A file with very many packs them into its entry `names`, and these checks see them unpacked.
_NAME_KEYS = ("entities", "relations", "dropped_entities", "dropped_relations")

# What the file's entries must be, in the notation of `_check_form`. The weights' forms follow from the recipe.
_TRIPLES = torch.int32, None, 3
_COUNTERS = {"epoch": int, "steps": int, "loss_sum": float | int, "best_epoch": int, "best_mrr": float | int}
_HISTORY = [{"epoch": int, "loss": float | int, "mrr": float | int | None}]
_SEARCH = {"effort": int, "open": dict, "curves": [[float]]}
_TABLES = "weights", "average", "optimizer"  # the entries of the training state that hold tensors
_MISSING = object()


class Checkpoint(NamedTuple):
    """What a model file holds."""

    recipe: Recipe
    dataset: Dataset
    weights: dict[str, Tensor]  # of the best epoch
    training: dict[str, Any]  # the trainer's `state_dict`


def write_checkpoint(trainer: Trainer, file: BinaryIO) -> None:
    """Writes the trainer's run, or raises ValueError if `load_checkpoint` would refuse it."""
    dataset, ancestry, training = trainer.dataset, trainer.dataset.ancestry, trainer.state_dict()
    names = dataset.entities, dataset.relations, ancestry.entities, ancestry.relations
    content = {
        "kgscore_format": FORMAT_VERSION,
        "recipe": asdict(trainer.recipe),
        # A dataset that was built by hand may have NumPy's strings.
        **{key: list(map(str, value)) for key, value in zip(_NAME_KEYS, names, strict=True)},
        "splits": [split.int() for split in dataset.splits],
        "ancestry": {"train": ancestry.train.int(), "valid": ancestry.valid.int()},
        **({} if dataset.weights is None else {"triple_weights": dataset.weights.detach().to("cpu", torch.float64)}),
        # No epoch may have been validated yet, or the copying of the best one may have been interrupted.
        "weights": trainer.best_weights or training["weights"] | training["average"],
        "training": training,
    }
    try:
        _check_forms(content)
        _check_values(content)
    except (ValueError, IndexError) as error:
        raise ValueError(f"this run cannot be saved: {error}") from None
    if sum(map(len, names)) > MOST_LISTED_NAMES:
        text = json.dumps({key: content.pop(key) for key in _NAME_KEYS}, ensure_ascii=False)
        content["names"] = torch.frombuffer(bytearray(text, "utf-8", "surrogatepass"), dtype=torch.uint8)
    try:
        # The program may have switched torch's checksums off.
        with serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save(content, file)
    except RuntimeError as error:
        # torch's writer reports a failed or interrupted write as a RuntimeError, raised while handling the cause.
        raise error.__context__ or OSError(error) from None


def load_checkpoint(
    path: str | Path, *, weights: bool = True, training: bool = True, untrained: bool = False
) -> Checkpoint:
    """Reads a model file in the present format, or raises ValueError if what it reads is damaged or does not fit.

    Args:
        weights: Whether to read the best epoch's weights, which are otherwise an empty dictionary.
        training: Whether to read all of the training state, or only its counters, history and search.
        untrained: Whether to accept a run that was stopped during its trials.
    """
    not_a_model = f"{path} is not a model written by `kgscore train`"
    with open(path, "rb") as file:
        with _failing_with(f"{not_a_model}, or it is damaged"):
            archive = _Archive(file)
            content = archive.load_mapped()
            version = content.get("kgscore_format")
        if type(version) is not int:
            raise ValueError(f"{not_a_model}: it has no kgscore_format number")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}; upgrade kgscore, which reads 1 to {FORMAT_VERSION}")
        try:
            if "names" in content:
                with _failing_with("names must be a tensor of JSON text that passes its checksum"):
                    packed = archive.reader("names", content.pop("names"))()
                    names = json.loads(packed.numpy().tobytes().decode(errors="surrogatepass"))
                    content |= {key: names[key] for key in _NAME_KEYS}
            _migrate(content)
            _check_forms(content)
            if not weights:
                content["weights"] = {}
            if not training:
                content["training"] |= {key: {} for key in _TABLES}
            # The mapping ends with its last tensor, before any is read, so that `ulimit -v` need not allow for both.
            keys = "splits", "ancestry", "triple_weights", "weights", "training"
            readers = {key: archive.reader(key, content[key]) for key in keys if key in content}
            content = {key: content[key] for key in ("recipe", *_NAME_KEYS)}
            content |= {key: read() for key, read in readers.items()}
            _check_values(content)
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    if content["training"]["search"].get("open") and not untrained:
        raise ValueError(f"{path} has no trained weights, as it was stopped during its trials; --resume continues it")
    earlier = (content["ancestry"][split].long() for split in ("train", "valid"))
    ancestry = Ancestry(content["dropped_entities"], content["dropped_relations"], *earlier)
    train, valid, test = (split.long() for split in content["splits"])
    names, triple_weights = (content["entities"], content["relations"]), content.get("triple_weights")
    dataset = Dataset(*names, train, valid, test, ancestry=ancestry, weights=triple_weights)
    return Checkpoint(Recipe(**content["recipe"]), dataset, content["weights"], content["training"])


class _Archive:
    """A `torch.save` file: a zip archive whose CRC-32 checksums `torch.load` ignores, and `zipfile` verifies."""

    def __init__(self, file: BinaryIO) -> None:
        # Mapping needs a path. This one names the open file, even if a run has just saved another in its place.
        self._path, self._zip = f"/dev/fd/{file.fileno()}", ZipFile(file)
        self._folder = self._zip.namelist()[0].partition("/")[0]
        self._addresses: list[int] = []  # of each storage; torch loads them in the order of their members' numbers

    def load_mapped(self) -> Any:
        """The saved object. Its tensors are mapped into memory, so far unread and unverified."""

        def keep_on_cpu(storage: Any, _: str) -> Any:
            self._addresses.append(storage.data_ptr())
            return storage

        self._zip.read(f"{self._folder}/data.pkl")  # for its checksum
        return torch.load(self._path, keep_on_cpu, weights_only=True, mmap=True)

    def reader(self, name: str, value: Any) -> Callable[[], Any]:
        """A function that gives this part of the saved object, with a verified, contiguous copy of each tensor."""
        if isinstance(value, dict):
            entries = {key: self.reader(f"{name}.{key}", entry) for key, entry in value.items()}
            return lambda: {key: read() for key, read in entries.items()}
        if isinstance(value, list):
            items = [self.reader(f"{name}.{i}", item) for i, item in enumerate(value)]
            return lambda: [read() for read in items]
        if not isinstance(value, Tensor):
            return lambda: value
        if not value.numel():
            return partial(torch.empty, value.shape, dtype=value.dtype, device="cpu")
        storage, layout = value.untyped_storage(), (value.shape, value.stride(), value.storage_offset())
        member = f"{self._folder}/data/{self._addresses.index(storage.data_ptr())}"
        return partial(self._read_tensor, name, member, storage.nbytes(), value.dtype, layout)

    def _read_tensor(self, name: str, member: str, size: int, dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
        copy = numpy.empty(size, "uint8")  # NumPy asks for huge pages, which fill much faster
        with _failing_with(f"{name} cannot be read, or fails its checksum"), self._zip.open(member) as file:
            for start in range(0, size, _BYTES_AT_ONCE):
                copy.data[start : start + _BYTES_AT_ONCE] = file.read(_BYTES_AT_ONCE)
            if file.read(1):  # the checksum is verified only at a member's end
                raise EOFError
            return torch.from_numpy(copy).view(dtype).as_strided(*layout).contiguous()


@contextmanager
def _failing_with(message: str) -> Iterator[None]:
    """On damaged input, zipfile and torch raise errors of nearly every type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(message) from None


def _migrate(content: dict[str, Any]) -> None:
    """Brings a file's content to the present version, in place. Malformed entries are left for `_check_forms`."""
    if isinstance(content.get("recipe"), dict):
        content["recipe"] = OPTIONS_ADDED_LATER | content["recipe"]
    if isinstance(content.get("training"), dict):
        progress = {"steps": 0, "loss_sum": 0.0, "history": []} if content["kgscore_format"] < 2 else {}
        state = {"average": {}, "search": {}, **progress} | content["training"]
        # A later kgscore may have added entries, which are optional.
        content["training"] = {key: state[key] for key in (*_COUNTERS, *_TABLES, "history", "search") if key in state}
    if content["kgscore_format"] < 3:
        no_triples = torch.empty(0, 3, dtype=torch.int32, device="cpu")
        content.update(dropped_entities=[], dropped_relations=[], ancestry={"train": no_triples, "valid": no_triples})


def _check_forms(content: dict[str, Any]) -> None:
    """Raises ValueError unless every entry has its type and shape. It reads no tensor's values."""

    def check(**forms: Any) -> None:
        for key, form in forms.items():
            _check_form(key, content.get(key, _MISSING), form)

    check(recipe=dict.fromkeys(vars(Recipe()), object), training=dict, **dict.fromkeys(_NAME_KEYS, list))
    check(splits=[_TRIPLES], ancestry={"train": _TRIPLES, "valid": _TRIPLES})
    try:
        recipe = Recipe(**content["recipe"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"recipe.{error}") from None
    for kind in ("entities", "relations"):
        names = content[kind] + content[f"dropped_{kind}"]
        if set(map(type, names)) != {str} or len(set(names)) < len(names):
            raise ValueError(f"{kind} must be names, as text, with no repeats")
    if len(content["splits"]) != 3 or not len(content["splits"][0]):
        raise ValueError("splits must be the train, valid and test triples [T, 3], with T at least 1 in train")
    if "triple_weights" in content:
        check(triple_weights=(torch.float64, None))

    shapes = recipe.weight_shapes(Dataset(content["entities"], content["relations"], *content["splits"]))
    weights, state = {name: (torch.float32, *shape) for name, shape in shapes.items()}, content["training"]
    optimizer = {i: {"step": (torch.float32,), "sum": form} for i, form in enumerate(weights.values())}
    # These two are empty until the first average is taken, and for a run that `new_trainer` did not start.
    optional = {key: form if state[key] != {} else {} for key, form in (("average", weights), ("search", _SEARCH))}
    check(
        weights=weights,
        training=_COUNTERS | optional | {"history": _HISTORY, "weights": weights, "optimizer": optimizer},
    )
    if (search := state["search"]) and not (
        search["effort"] in range(len(EFFORTS))
        and all(name in TRIED_VALUES and value == content["recipe"][name] for name, value in search["open"].items())
        and all(search["curves"])
    ):
        raise ValueError("training.search must have an effort, options of the recipe, and lists of MRRs")
    if not (0 <= state["best_epoch"] <= state["epoch"] and state["steps"] >= 0 and 0 <= state["best_mrr"] <= 1):
        raise ValueError(f"no run reaches {', '.join(f'{name} {state[name]}' for name in _COUNTERS)}")


def _check_form(name: str, value: Any, form: Any) -> None:
    """A form is a type, a tensor's dtype and sizes (None for any), a list of its items' form, or a dictionary of forms.

    Types must match exactly, because `torch.load` refuses a subclass such as NumPy's float64.
    """
    if value is _MISSING:
        raise ValueError(f"{name} is missing")
    if isinstance(form, tuple):
        dtype, *shape = form
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_meta
        if not is_dense or value.dtype != dtype:
            raise ValueError(f"{name} must be a dense tensor of {dtype} that holds its values")
        if value.ndim != len(shape) or any(size not in (None, x) for size, x in zip(shape, value.shape, strict=True)):
            needed = ", ".join("T" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {list(value.shape)}, but the names and the recipe need [{needed}]")
    elif isinstance(form, list):
        _check_form(name, value, list)
        for i, item in enumerate(value):
            _check_form(f"{name}.{i}", item, form[0])
    elif isinstance(form, dict):
        _check_form(name, value, dict)
        for key in form:
            _check_form(f"{name}.{key}", value.get(key, _MISSING), form[key])
        for key in value.keys() - form.keys():
            raise ValueError(f"{name} has the unexpected entry {key!r}")
    elif form is not object and (dict if type(value) is OrderedDict else type(value)) not in (get_args(form) or [form]):
        raise ValueError(f"{name} must be of type {getattr(form, '__name__', form)}, got {type(value).__name__}")


def _check_values(content: dict[str, Any]) -> None:
    """Raises IndexError for an id out of range, and ValueError for a weight or a sum of Adagrad's that is impossible.

    The content has passed `_check_forms`, but the tables that were not read are empty.
    """
    for key, splits in ("splits", enumerate(content["splits"])), ("ancestry", content["ancestry"].items()):
        for split, triples in splits:
            columns = ("entities", "an entity", triples[:, ::2]), ("relations", "the relation", triples[:, 1])
            for kind, column, ids in columns:
                dropped = len(content[f"dropped_{kind}"]) if key == "ancestry" else 0
                check_range(f"{column} column of {key}.{split}", ids, len(content[kind]) + dropped)
    if "triple_weights" in content:
        check_weights(content["triple_weights"], len(content["splits"][0]), "triple_weights")
    state = content["training"]
    tables = {"weights": content["weights"], "training.weights": state["weights"], "training.average": state["average"]}
    for name, weights in tables.items():
        if not all(bound.isfinite() for weight in weights.values() for bound in weight.aminmax()):
            raise ValueError(f"{name} holds NaN or infinity")
    for i, entries in state["optimizer"].items():
        # A sum of squares may have overflowed, which only stops its weight from moving.
        if not all(tensor.min() >= 0 for tensor in entries.values()):
            raise ValueError(f"training.optimizer.{i} holds NaN or a negative number")
