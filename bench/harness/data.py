"""The benchmark graphs, from the folder that KGSCORE_DATA names (or `make bench DATA=folder`)."""

import os
from functools import lru_cache
from pathlib import Path

from kgscore.workflow import Dataset, load_dataset

from .job import Unavailable


@lru_cache(maxsize=2)
def dataset(name: str) -> Dataset:
    folder = Path(os.environ.get("KGSCORE_DATA", ""), name)
    if not folder.is_dir():
        raise Unavailable(f"needs DATA/{name}")
    return load_dataset(folder)
