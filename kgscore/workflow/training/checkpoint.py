"""Writes and reads the model file: plain data that ``torch.load(weights_only=True)`` opens."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

import numpy
import torch
from torch import Tensor
from torch.utils.serialization import config as serialization_config

from ..data.dataset import Ancestry, Dataset
from .memory import is_out_of_memory
from .model_format import FORMAT_VERSION, NAME_KEYS, PROGRESS_FORMS, check_forms, check_values, migrate
from .recipe import Recipe
from .trainer import Trainer

# `weights_only` unpickles in Python, which takes seconds for a million names. More than these are stored as JSON.
MOST_LISTED_NAMES = 200_000
_BYTES_AT_ONCE = 1 << 20  # few enough to be checked and copied while they are in cache


class Checkpoint(NamedTuple):
    """What a model file holds."""

    recipe: Recipe
    dataset: Dataset
    weights: dict[str, Tensor]  # of the best epoch
    training: dict[str, Any]  # the trainer's `state_dict`


def write_checkpoint(file: BinaryIO, trainer: Trainer) -> None:
    """Writes the trainer's run, or raises ValueError if `load_checkpoint` would refuse it."""
    dataset, ancestry, training = trainer.dataset, trainer.dataset.ancestry, trainer.state_dict()
    names = dataset.entities, dataset.relations, ancestry.entities, ancestry.relations
    # A dataset that was built by hand may have NumPy's strings.
    names_by_key = {key: list(map(str, value)) for key, value in zip(NAME_KEYS, names, strict=True)}
    content = {
        "kgscore_format": FORMAT_VERSION,
        "recipe": asdict(trainer.recipe),
        **names_by_key,
        "splits": [split.int() for split in dataset.splits],
        "ancestry": {"train": ancestry.train.int(), "valid": ancestry.valid.int()},
        # No epoch may have been validated yet, or the copying of the best one may have been interrupted.
        "weights": trainer.best_weights or training["weights"] | training["average"],
        "training": training,
    }
    try:
        check_forms(content)
        check_values(content)
    except (ValueError, IndexError) as error:
        raise ValueError(f"this run cannot be saved: {error}") from None
    if sum(map(len, names)) > MOST_LISTED_NAMES:
        text = json.dumps({key: content.pop(key) for key in NAME_KEYS}, ensure_ascii=False)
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
    """Reads a model file, and raises ValueError unless its entries fit each other and those that are read are whole.

    Args:
        path: The model file.
        weights: Whether to read the best epoch's weights.
        training: Whether to read all of the training state, or only its counters, history and search.
        untrained: Whether to accept a run that was stopped during its trials.

    Returns:
        The file's content in the present format. Weights that were not read are an empty dictionary.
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
            raise ValueError(
                f"{path} has format version {version}, but this kgscore reads up to {FORMAT_VERSION}; upgrade kgscore"
            )
        try:
            if "names" in content:
                with _failing_with("names must be a tensor of JSON text that passes its checksum"):
                    packed = archive.reader("names", content.pop("names"))()
                    names = json.loads(packed.numpy().tobytes().decode(errors="surrogatepass"))
                    content |= {key: names[key] for key in NAME_KEYS}
            migrate(content)
            check_forms(content)
            if not weights:
                content["weights"] = {}
            if not training:
                content["training"] = {key: content["training"][key] for key in (*PROGRESS_FORMS, "history", "search")}
            # The mapping ends with its last tensor, before any is read, so that `ulimit -v` need not allow for both.
            readers = {key: archive.reader(key, content[key]) for key in ("splits", "ancestry", "weights", "training")}
            content = {key: content[key] for key in ("recipe", *NAME_KEYS)}
            content |= {key: read() for key, read in readers.items()}
            check_values(content)
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    if content["training"]["search"].get("open") and not untrained:
        raise ValueError(
            f"{path} has no trained weights, because it was stopped during its trials; --resume continues it"
        )
    earlier = (content["ancestry"][split].long() for split in ("train", "valid"))
    ancestry = Ancestry(content["dropped_entities"], content["dropped_relations"], *earlier)
    train, valid, test = (split.long() for split in content["splits"])
    dataset = Dataset(content["entities"], content["relations"], train, valid, test, ancestry=ancestry)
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
        if isinstance(value, (list, tuple)):
            container, items = type(value), [self.reader(f"{name}.{i}", item) for i, item in enumerate(value)]
            return lambda: container(read() for read in items)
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
