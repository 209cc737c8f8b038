"""Imports the optional dependencies, and names the extra that installs one that is missing."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports the module, or raises a ValueError that says what `purpose`, such as "drawing", needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(
            f"{purpose} needs {package}, which is kgscore's {extra} extra: "
            f"run pip install --no-build-isolation '.[{extra}]' in kgscore's source folder, or pip install {package}"
        ) from None
