"""The API reference is generated from docstrings, so every public name needs one, and their examples must run."""

import doctest
import importlib
import inspect
from functools import cached_property
from pathlib import Path
from types import FunctionType

import pytest
import torch

import kgscore

# Importing every module would load PyKEEN and PyG, for several seconds, even where none has an example.
PACKAGE = Path(kgscore.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch, "kgscore": kgscore})
    assert results.attempted > 0
    assert results.failed == 0


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name for name, value in vars(module).items() if not name.startswith("_") and inspect.getmodule(value) is module
    ]


def has_docstring(value):
    """Dataclasses and named tuples make one up from their signature, which does not count."""
    text = (value.__doc__ or "").strip()
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented_members(cls):
    """An override needs no docstring if the method that it overrides has one. `Module.forward`'s says nothing."""
    kinds = (FunctionType, property, cached_property, staticmethod, classmethod)
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("kgscore.") else ():
            # PyG generates `collect` on a layer's class when one is first built.
            if isinstance(member, kinds) and not name.startswith("_") and name != "collect":
                owners = [owner for owner in base.__mro__ if (owner, name) != (torch.nn.Module, "forward")]
                if not any(has_docstring(vars(owner)[name]) for owner in owners if name in vars(owner)):
                    yield f"{base.__module__}.{base.__name__}.{name}"


@pytest.mark.parametrize(
    "path",
    ["", ".distributed", ".optim", ".workflow", ".compat.graph4nlp", ".compat.pyg", ".compat.pykeen", ".compat.ultra"],
)
def test_every_public_name_has_a_docstring(path):
    module = importlib.import_module(f"kgscore{path}")
    values = {name: getattr(module, name) for name in public_names(module)}
    missing = {name for name, value in values.items() if not has_docstring(value)}
    missing.update(*(undocumented_members(value) for value in values.values() if isinstance(value, type)))
    assert values
    assert not missing, "no docstring: " + ", ".join(sorted(missing))
