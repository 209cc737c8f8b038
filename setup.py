"""Builds kgscore/_C: one shared library on torch's stable ABI, which is opened with torch.ops.load_library.

The CUDA kernels are included whenever nvcc is found, whatever the build of torch. docs/building.md lists the switches.
"""

import os
import re
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import setup

# The oldest torch that the binary runs under: 2.10, in hexadecimal.
TORCH_TARGET = "-DTORCH_TARGET_VERSION=0x020a000000000000"

# Ranking needs every pair's score to be rounded the same way, so the compilers may not fuse or reorder arithmetic.
CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
    TORCH_TARGET,
]
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-fvisibility=hidden"]

# For a build on a machine that shows no GPU. Newer cards compile the PTX on first use.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def find_cuda() -> tuple[Path, str] | None:
    """The toolkit's folder and version."""
    wanted, home = os.environ.get("KGSCORE_CUDA"), os.environ.get("CUDA_HOME")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if wanted == "1" and not nvcc:
        sys.exit(f"KGSCORE_CUDA=1, but there is no nvcc {f'in {home}/bin' if home else 'on PATH'}; set CUDA_HOME")
    if wanted == "0" or not nvcc:
        return None
    # nvcc may be a wrapper, but a dry run names the real one.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "empty.cu"], capture_output=True, text=True, check=True).stderr
    (folder,), (major, minor) = re.findall(r"_HERE_=(.*)", plan), re.findall(r"CUDACC_VER_M..OR__=(\d+)", plan)[:2]
    return Path(home or Path(folder).parent), f"{major}.{minor}"


def native_build() -> dict:
    if not shutil.which(compiler := os.environ.get("CXX", "c++").split()[0]):
        sys.exit(
            f"kgscore needs a C++20 compiler, but {compiler} was not found. Install one or set CXX; "
            "or set KGSCORE_PURE_PYTHON=1 to install without the kernels, on the slower PyTorch fallback."
        )
    import torch
    from torch.utils import cpp_extension

    sources = [*sorted(glob("csrc/cpu/**/*.cpp", recursive=True)), "csrc/bindings/cpu.cpp"]
    options: dict = {}
    if cuda := find_cuda():
        # CUDAExtension refuses a CPU-only torch. Nothing here links to torch's CUDA, so its version does not matter.
        if not torch.cuda.is_available():
            os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)
        cpp_extension.CUDA_HOME, torch.version.cuda = str(cuda[0]), cuda[1]
        sources += [*sorted(glob("csrc/cuda/*.cu")), "csrc/bindings/cuda.cpp"]
        options = {
            "library_dirs": [str(cuda[0] / "lib64"), str(cuda[0] / "lib")],
            "libraries": ["stdc++", "cudart_static", "dl", "rt", "pthread"],
        }
    extension = cpp_extension.CppExtension(
        "kgscore._C",
        sources,
        depends=sorted(glob("csrc/**/*h", recursive=True)),
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        extra_link_args=["-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else [],
        py_limited_api=True,
        **options,
    )
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": cpp_extension.BuildExtension},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(**({} if os.environ.get("KGSCORE_PURE_PYTHON") == "1" else native_build()))
