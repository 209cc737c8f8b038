"""Loads the native library, and reads the constants that it exports."""

import os
from importlib.util import find_spec
from typing import Any

import torch


def _load() -> tuple[str | None, str]:
    """The library's path, or None and the reason."""
    spec = find_spec("kgscore._C")
    path = os.environ.get("KGSCORE_LIBRARY") or (spec and spec.origin)
    if not path:
        return None, "it was installed without its native library (build it with `pip install --no-build-isolation .`)"
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return None, f"{path} failed to load: {error.__cause__ or error}"
    return path, ""


class Constants:
    """The enums and sizes of one half of the library. A half that was not built has none, and gives zeros."""

    def __init__(self, ops: Any) -> None:
        self.built = hasattr(ops, "constants")
        lines = ops.constants().splitlines() if self.built else []
        self._words = {name: words for name, *words in map(str.split, lines)}

    def enum(self, name: str) -> dict[str, int]:
        return {word: value for value, word in enumerate(self._words[name])} if self.built else {}

    def number(self, name: str) -> int:
        return int(self._words[name][0]) if self.built else 0


library_path, library_problem = _load()
CPU, CUDA = Constants(torch.ops.kgscore_cpu), Constants(torch.ops.kgscore_cuda)
