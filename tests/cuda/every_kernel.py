"""A pytest plugin that fails a run on the host build unless its tests have run every CUDA kernel."""

import ctypes
import os
import re
import subprocess

import pytest

# A kernel's name and parameters, and not a lambda inside it or a clone of a part of it.
KERNEL = re.compile(r"^[^(]*(\(anonymous namespace\)::)?\w+_kernel[<(](?!.*(lambda|\[clone)).*\)$")


def kernels_never_run(path: str) -> list[str]:
    lines = subprocess.check_output(["nm", "--demangle", "--defined-only", path], text=True).splitlines()
    symbols = {name: int(offset, 16) for offset, _, name in (line.split(maxsplit=2) for line in lines)}
    kernels = sorted(filter(KERNEL.match, symbols))
    assert kernels, f"{path} names no kernel"
    has_run = ctypes.CDLL(path).kgscore_has_run
    has_run.argtypes, has_run.restype = [ctypes.c_void_p], ctypes.c_bool
    base = ctypes.cast(has_run, ctypes.c_void_p).value - symbols["kgscore_has_run"]
    return [name for name in kernels if not has_run(base + symbols[name])]


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.OK and (missed := kernels_never_run(os.environ["KGSCORE_LIBRARY"])):
        print("\nNo test runs these kernels:", *missed, sep="\n")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
