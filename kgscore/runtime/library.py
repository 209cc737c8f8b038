"""Loads the native library, and reads the constants that it exports."""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALL = "`pip install --no-build-isolation .`"


def _native_callers(package: Path) -> dict[Path, bytes]:
    """The Python files that must agree with a library's schemas."""
    return {path.relative_to(package): path.read_bytes() for path in package.glob("kernels/**/*.py")}


def _find() -> tuple[str | None, str]:
    """Python that is started in a checkout imports the source folder, which `pip install .` leaves without a library.
    The installed copy's library then serves, if that copy calls it in the same way."""
    problem = f"it was installed without its native library; build that with {_INSTALL}"
    for package in (_PACKAGE, *(Path(folder, "kgscore") for folder in sys.path)):
        if spec := PathFinder.find_spec("_C", [str(package)]):
            if package == _PACKAGE or _native_callers(package) == _native_callers(_PACKAGE):
                return spec.origin, ""
            problem = (
                f"Python imported the source folder {_PACKAGE}, which has no native library and differs from the "
                f"installed {package}; start Python in another folder, or install this source with {_INSTALL}"
            )
    return None, problem


def _load() -> tuple[str | None, str]:
    """The library's path, or None and the reason."""
    path, problem = (chosen, "") if (chosen := os.environ.get("KGSCORE_LIBRARY")) else _find()
    if not path:
        return None, problem
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return None, f"{path} failed to load: {error.__cause__ or error}"
    return path, ""


@cache
def cpu_op(name: str) -> Callable[..., Any]:
    """One of the CPU kernels. Going through `torch.ops` would cost a microsecond on each call."""
    op = getattr(torch.ops.kgscore_cpu, name).default
    return getattr(op, "_op", op)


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


def why_no_cuda() -> str:
    """The reason for a library without CUDA kernels, from the note that setup.py leaves beside it."""
    note = Path(library_path or _PACKAGE).with_name("_C.without_cuda.txt")
    return library_problem or f"it was built without CUDA{f': {note.read_text()}' if note.exists() else ''}"
