"""Builds kgscore/_C: one shared library on torch's stable ABI, which is opened with torch.ops.load_library.

The CUDA kernels are included whenever a suitable nvcc is found, whatever the build of torch, and a failure to build
them leaves the CPU kernels. docs/building.md lists the switches.
"""

import copy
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

CPU_SOURCES = [*sorted(glob("csrc/cpu/**/*.cpp", recursive=True)), "csrc/bindings/cpu.cpp"]
CUDA_SOURCES = [*sorted(glob("csrc/cuda/*.cu")), "csrc/bindings/cuda.cpp"]


class NoCuda(Exception):
    """Why the CUDA kernels cannot be built, and the cure."""


def find_cuda() -> tuple[Path, str]:
    """The folder and version of a toolkit that suits the cards. It settles TORCH_CUDA_ARCH_LIST."""
    import torch

    if os.environ.get("KGSCORE_CUDA") == "0":
        raise NoCuda("KGSCORE_CUDA was 0; reinstall without that")
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    if not (nvcc := next(filter(None, map(shutil.which, places)), None)):
        raise NoCuda(f"there was no nvcc {f'in {home}/bin' if home else 'on PATH'}; set CUDA_HOME, and reinstall")
    try:
        # nvcc may be a wrapper, but a dry run names the real one.
        plan = subprocess.check_output([nvcc, "--dryrun", "-c", "empty.cu"], stderr=subprocess.STDOUT, text=True)
        (folder,), (major, minor) = re.findall(r"_HERE_=(.*)", plan), re.findall(r"CUDACC_VER_M..OR__=(\d+)", plan)[:2]
        if int(major) < 12:
            raise NoCuda(f"nvcc {major}.{minor} has no C++20; set CUDA_HOME to CUDA 12 or later, and reinstall")
        supported = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise NoCuda(f"{nvcc} does not work ({error}); set CUDA_HOME to another toolkit, and reinstall") from None
    cards = {"{}.{}".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())}
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or ";".join(sorted(cards)) or DEFAULT_ARCHITECTURES
    names = [f"sm_{high}{low}" for high, low in re.findall(r"(\d+)\.(\d)", wanted)]
    if missing := ", ".join(name for name in names if name not in supported):
        cure = "set CUDA_HOME to a toolkit that can, or TORCH_CUDA_ARCH_LIST to other cards, and reinstall"
        raise NoCuda(f"nvcc {major}.{minor} cannot compile for {missing}; {cure}")
    os.environ["TORCH_CUDA_ARCH_LIST"] = wanted
    return Path(home or Path(folder).parent), f"{major}.{minor}"


def native_build() -> dict:
    if not shutil.which(compiler := os.environ.get("CXX", "c++").split()[0]):
        sys.exit(
            f"kgscore needs a C++20 compiler, but {compiler} was not found. Install one or set CXX; "
            "or set KGSCORE_PURE_PYTHON=1 to install without the kernels, on the slower PyTorch fallback."
        )
    import torch
    from torch.utils import cpp_extension

    class Build(cpp_extension.BuildExtension):
        def run(self) -> None:
            self.force = True  # the last build may have had another nvcc; ninja still skips the objects that are fresh
            note = Path(self.get_ext_fullpath(extension.name)).with_name("_C.without_cuda.txt")
            note.unlink(missing_ok=True)
            try:
                self.build_with_cuda()
            except NoCuda as reason:
                if os.environ.get("KGSCORE_CUDA") == "1":
                    sys.exit(f"KGSCORE_CUDA=1, but {reason}")
                print(f"warning: kgscore is built without its CUDA kernels: {reason}", file=sys.stderr)
                super().run()
                note.write_text(str(reason))  # pip hides the warning, so the package repeats it on first use of a GPU

        def build_with_cuda(self) -> None:
            home, version = find_cuda()
            # CUDAExtension refuses a CPU-only torch. Nothing links to torch's CUDA, so its version does not matter.
            cpp_extension.CUDA_HOME, torch.version.cuda = str(home), version
            attempt = copy.copy(self)  # a run changes its command, and the CPU-only build may need this one unused
            attempt.extensions = [with_cuda := copy.deepcopy(extension)]
            with_cuda.sources += CUDA_SOURCES
            with_cuda.library_dirs += [str(home / "lib64"), str(home / "lib")]
            with_cuda.libraries[:0] = ["stdc++", "cudart_static", "dl", "rt", "pthread"]
            try:
                cpp_extension.BuildExtension.run(attempt)
            except Exception as error:
                raise NoCuda(f"the build with nvcc {version} failed ({error}); `pip install -v` shows why") from error

    extension = cpp_extension.CppExtension(
        "kgscore._C",
        CPU_SOURCES,
        depends=sorted(glob("csrc/**/*h", recursive=True)),
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        extra_link_args=["-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else [],
        py_limited_api=True,
    )
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": Build},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(**({} if os.environ.get("KGSCORE_PURE_PYTHON") == "1" else native_build()))
