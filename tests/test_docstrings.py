"""The API reference is generated from docstrings, so their examples must run."""

import doctest
import importlib
from pathlib import Path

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
