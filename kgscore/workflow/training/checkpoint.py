"""Writes and reads the model file: plain data that ``torch.load(weights_only=True)`` opens."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

import numpy
import torch
from torch import Tensor
from torch.utils.serialization import config as serialization_config

from ..data.dataset import Ancestry, Dataset
from .memory import is_out_of_memory
from .model_format import FORMAT_VERSION, PROGRESS_FORMS, check_forms, check_values, migrate
from .recipe import Recipe
from .trainer import Trainer

_BYTES_AT_ONCE = 1 << 20  # few enough to be checked and copied while they are in cache


class Checkpoint(NamedTuple):
    """What a model file holds."""

    recipe: Recipe
    dataset: Dataset
    weights: dict[str, Tensor]  # of the best epoch
    training: dict[str, Any]  # the trainer's `state_dict`


class _PicklerWithoutMemo(pickle.Pickler):
    """`weights_only` unpickles in Python, and would spend over half its time on each name's entry in the memo."""

    def __init__(self, file: BinaryIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self.fast = True


def write_checkpoint(file: BinaryIO, trainer: Trainer) -> None:
    """Writes the trainer's run, or raises ValueError if `load_checkpoint` would refuse it."""
    dataset, ancestry, training = trainer.dataset, trainer.dataset.ancestry, trainer.state_dict()
    content = {
        "kgscore_format": FORMAT_VERSION,
        "recipe": asdict(trainer.recipe),
        "entities": list(map(str, dataset.entities)),  # a dataset that was built by hand may have NumPy's strings
        "relations": list(map(str, dataset.relations)),
        "splits": [split.int() for split in dataset.splits],
        "ancestry": ancestry._replace(train=ancestry.train.int(), valid=ancestry.valid.int())._asdict(),
        "weights": trainer.best_weights or training["weights"],  # no epoch may have been validated yet
        "training": training,
    }
    try:
        check_forms(content)
        check_values(content)
    except (ValueError, IndexError) as error:
        raise ValueError(f"this run cannot be saved: {error}") from None
    try:
        # The program may have switched torch's checksums off.
        with serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save(content, file, SimpleNamespace(__name__="pickle", Pickler=_PicklerWithoutMemo))
    except RuntimeError as error:
        # torch's writer reports a failed or interrupted write as a RuntimeError, raised while handling the cause.
        raise error.__context__ or OSError(error) from None


def load_checkpoint(path: str | Path, *, weights: bool = True, training: bool = True) -> Checkpoint:
    """Reads a model file, and raises ValueError unless its entries fit each other and those that are read are whole.

    Args:
        path: The model file.
        weights: Whether to read the best epoch's weights.
        training: Whether to read all of the training state, or only its counters and history.

    Returns:
        The file's content in the present format. Weights that were not read are an empty dictionary.
    """
    not_a_model = f"{path} is not a model written by `kgscore train`"
    with open(path, "rb") as file:
        with _failing_with(f"{not_a_model}, or it is damaged"):
            mapped = _MappedFile(file)
            version = (content := mapped.content).get("kgscore_format")
        if type(version) is not int:
            raise ValueError(f"{not_a_model}: it has no kgscore_format number")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this kgscore reads up to {FORMAT_VERSION}; upgrade kgscore"
            )
        try:
            migrate(content)
            check_forms(content)
            if not weights:
                content["weights"] = {}
            if not training:
                content["training"] = {key: content["training"][key] for key in (*PROGRESS_FORMS, "history")}
            for key in ("splits", "ancestry", "weights", "training"):
                content[key] = mapped.read(key, content[key])
            check_values(content)
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    ancestry = Ancestry(**content["ancestry"])
    ancestry = ancestry._replace(train=ancestry.train.long(), valid=ancestry.valid.long())
    train, valid, test = (split.long() for split in content["splits"])
    dataset = Dataset(content["entities"], content["relations"], train, valid, test, ancestry=ancestry)
    return Checkpoint(Recipe(**content["recipe"]), dataset, content["weights"], content["training"])


class _MappedFile:
    """A `torch.save` file, whose tensors in `content` are mapped into memory, so far unread and unverified.

    The file is a zip archive with a CRC-32 for each member. `torch.load` ignores those, and `zipfile` verifies them.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._zip = ZipFile(file)
        self._folder = self._zip.namelist()[0].partition("/")[0]
        self._zip.read(f"{self._folder}/data.pkl")  # for its checksum
        self._addresses: list[int] = []  # of each storage; torch loads them in the order of their members' numbers

        def keep_on_cpu(storage: Any, _: str) -> Any:
            self._addresses.append(storage.data_ptr())
            return storage

        # Mapping needs a path. This one names the open file, even if a run has just saved another in its place.
        self.content = torch.load(f"/dev/fd/{file.fileno()}", keep_on_cpu, weights_only=True, mmap=True)

    def read(self, name: str, value: Any) -> Any:
        """A part of `content`, with a verified and contiguous copy of each tensor. Copies outlive the file."""
        if isinstance(value, dict):
            return {key: self.read(f"{name}.{key}", entry) for key, entry in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(self.read(f"{name}.{i}", entry) for i, entry in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        with _failing_with(f"{name} cannot be read, or fails its checksum"):
            return self._read_tensor(value) if value.numel() else value.new_empty(value.shape)

    def _read_tensor(self, mapped: Tensor) -> Tensor:
        storage = mapped.untyped_storage()
        copy = numpy.empty(storage.nbytes(), "uint8")  # NumPy asks for huge pages, which fill much faster
        # Copying from the mapping would keep the file's pages in memory beside the copy.
        with self._zip.open(f"{self._folder}/data/{self._addresses.index(storage.data_ptr())}") as member:
            for start in range(0, len(copy), _BYTES_AT_ONCE):
                copy.data[start : start + _BYTES_AT_ONCE] = member.read(_BYTES_AT_ONCE)
        numbers = torch.from_numpy(copy).view(mapped.dtype)
        return numbers.as_strided(mapped.shape, mapped.stride(), mapped.storage_offset()).contiguous()


@contextmanager
def _failing_with(message: str) -> Iterator[None]:
    """On damaged input, zipfile and torch raise errors of nearly every type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(message) from None
