"""An unsuitable nvcc never costs the CPU kernels. These run setup.py on one empty source file for each device."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# It describes itself as the real one does, and compiles nothing.
NVCC = """#!/bin/sh
case "$*" in
  *--dryrun*) echo "_HERE_=$(dirname "$0")"; echo "-D__CUDACC_VER_MAJOR__={0} -D__CUDACC_VER_MINOR__=4" ;;
  --list-gpu-code) echo sm_75 sm_80 sm_90 ;;
  *version*|-V) echo "release {0}.4, V{0}.4.0" ;;
  *) exit 1 ;;
esac
"""


def build(folder, nvcc, **environment):
    shutil.copy(Path(__file__).parents[1] / "setup.py", folder)
    files = {"csrc/bindings/cpu.cpp": "", "csrc/bindings/cuda.cpp": "", "csrc/cuda/a.cu": "", "cuda/bin/nvcc": nvcc}
    for name, text in {**files, "kgscore/__init__.py": "", "setup.cfg": "[options]\npackages = kgscore"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    settings = {"CUDA_HOME": str(folder / "cuda"), "KGSCORE_CUDA": "", "TORCH_CUDA_ARCH_LIST": "8.0", **environment}
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    return subprocess.run(command, cwd=folder, env={**os.environ, **settings}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("nvcc", "cards", "reason"),
    [
        (NVCC.format(11), "8.0", "nvcc 11.4 has no C++20"),
        (NVCC.format(13), "7.0;8.0", "nvcc 13.4 cannot compile for sm_70;"),
        ("#!/bin/sh\nexit 127", "8.0", "nvcc does not work"),
        (NVCC.format(12), "8.0", "the build with nvcc 12.4 failed"),
    ],
    ids=["old", "wrong_card", "broken", "fails_to_compile"],
)
def test_an_unsuitable_nvcc_leaves_the_cpu_kernels_and_its_reason(tmp_path, nvcc, cards, reason):
    result = build(tmp_path, nvcc, TORCH_CUDA_ARCH_LIST=cards)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "kgscore" / "_C.abi3.so").exists()
    assert reason in result.stderr
    assert reason in (tmp_path / "kgscore" / "_C.without_cuda.txt").read_text()


def test_cuda_can_be_demanded(tmp_path):
    result = build(tmp_path, NVCC.format(11), KGSCORE_CUDA="1")
    assert result.returncode and "KGSCORE_CUDA=1, but nvcc 11.4 has no C++20" in result.stderr
