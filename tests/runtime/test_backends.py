import inspect
import os
import shutil
import subprocess
import sys

import pytest
import torch

import kgscore
from kgscore.kernels.cuda.launch import advice
from kgscore.runtime.library import library_path
from release.checks import unstable_imports

SCORE_TWICE = """
import torch, kgscore
for _ in range(2):
    print(kgscore.backend(), kgscore.score(torch.ones(1, 2), torch.ones(1, 2)).item())
"""


def run(folder=None, **environment):
    command = [sys.executable, "-W", "always", "-c", SCORE_TWICE]
    return subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)


@pytest.fixture
def broken_library(tmp_path):
    (tmp_path / "_C.so").write_text("not a library")
    return str(tmp_path / "_C.so")


def test_a_library_that_fails_to_load_says_why_once_and_falls_back(broken_library):
    result = run(KGSCORE_LIBRARY=broken_library, KGSCORE_BACKEND="")
    assert result.stdout.splitlines() == ["reference 2.0"] * 2
    assert result.stderr.count("slower PyTorch fallback") == 1
    assert f"{broken_library} failed to load" in result.stderr


@pytest.mark.parametrize("edited", [False, True])
def test_python_in_a_checkout_takes_the_installed_library_or_says_why_not(tmp_path, edited):
    checkout, installed = tmp_path / "checkout", tmp_path / "installed"
    for folder in (checkout, installed):
        shutil.copytree(kgscore.__path__[0], folder / "kgscore", ignore=shutil.ignore_patterns("_C.*", "__pycache__"))
    (installed / "kgscore" / "_C.abi3.so").symlink_to(library_path)
    if edited:
        (checkout / "kgscore" / "kernels" / "another.py").touch()
    result = run(checkout, PYTHONPATH=str(installed), KGSCORE_BACKEND="")
    assert result.stdout.split()[0] == ("reference" if edited else kgscore.backend())
    assert (f"imported the source folder {checkout}" in result.stderr) == ("fallback" in result.stderr) == edited


def test_native_turns_the_fallback_into_an_error(broken_library):
    result = run(KGSCORE_LIBRARY=broken_library, KGSCORE_BACKEND="native")
    assert "RuntimeError: the backend is 'native', but kgscore has no kernels" in result.stderr


def test_the_environment_forces_a_backend_without_a_warning():
    result = run(KGSCORE_BACKEND="reference")
    assert result.stdout.splitlines() == ["reference 2.0"] * 2
    assert "fallback" not in result.stderr


def test_an_unknown_backend_lists_the_choices():
    with pytest.raises(ValueError, match=r"one of auto, native, .*reference.*got 'avx3'"), kgscore.use_backend("avx3"):
        pass


def test_a_device_without_kernels_uses_the_reference():
    assert kgscore.backend("mps") == "reference"


def test_a_card_that_the_build_has_no_code_for_is_told_the_fix(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "V100")
    message = advice(209, torch.device("cuda"))
    assert "no code for the V100 (sm_70)" in message
    assert "TORCH_CUDA_ARCH_LIST=7.0" in message


def test_meta_tensors_give_shapes():
    assert kgscore.score(torch.empty(2, 3, device="meta"), torch.empty(5, 3, device="meta")).shape == (2, 5)


@pytest.mark.parametrize("name", kgscore.reference.__all__)
def test_each_reference_has_the_signature_of_its_op(name):
    assert inspect.signature(getattr(kgscore.reference, name)) == inspect.signature(getattr(kgscore, name))


@pytest.mark.skipif(not (library_path and shutil.which("nm")), reason="needs the library and nm")
def test_the_library_imports_nothing_outside_the_stable_abi():
    assert unstable_imports(library_path) == []
    assert unstable_imports(f"{torch.__path__[0]}/lib/libtorch_python.so")
