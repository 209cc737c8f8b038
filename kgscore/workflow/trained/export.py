"""Writes a model's vectors as NumPy files, with their names."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy
import torch

from ...models import LinkPredictor
from ..data.dataset import Dataset
from ..writing import Writer, write_files


@torch.no_grad()
def export_vectors(model: LinkPredictor, dataset: Dataset, folder: str | Path, force: bool) -> list[Path]:
    """Does the work of `TrainedModel.export`."""
    entities, relations = (table.detach().cpu().numpy() for table in model.tables())
    count = len(dataset.relations)
    arrays = {"entities": entities, "relations": relations[:count], "inverse_relations": relations[count:]}
    writers: dict[Path, Writer] = {Path(folder, f"{name}.npy"): partial(_write_array, arrays[name]) for name in arrays}
    for kind, names in (("entities", dataset.entities), ("relations", dataset.relations)):
        # Readers differ on where a line ends, and `splitlines` knows the most such characters, U+2028 for one.
        if broken := [name for name in names if len(f"{name}.".splitlines()) > 1]:
            raise ValueError(
                f"{kind}.txt has one name a line, but {len(broken):,} of the names, such as {broken[0]!r}, have a "
                f"character that ends a line; in Python, a loaded model has the names as .{kind}, and the vectors as "
                ".model.tables()"
            )
        writers[Path(folder, f"{kind}.txt")] = partial(_write_lines, names)
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_files(writers, force)
    return list(writers)


def _write_array(array: Any, file: BinaryIO) -> None:
    # Given a real file, NumPy writes through a C buffer of its own, and misses a full disk when it flushes that.
    stream: Any = SimpleNamespace(write=file.write)
    numpy.save(stream, array)


def _write_lines(names: list[str], file: BinaryIO) -> None:
    file.writelines(f"{name}\n".encode() for name in names)
