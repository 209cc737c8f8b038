"""Shows that the host build's tests can fail: `make test-cuda-faults`.

Each fault is planted in a copy of one kernel file, which is linked with the other objects of a finished build.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "csrc/cuda"
PLAIN, FUSED = "just_past_a_tile and l1", "just_past_the_tensor_core_tiles"
WRONG = "are not close"  # torch's words, for tensors and for scalars
REFUSED = "failed kgscore's self-check"  # which runs before any test


class Fault(NamedTuple):
    file: str
    correct: str
    faulty: str
    tests: str = FUSED
    sanitizer: str = "none"
    report: str = WRONG  # what the run must print


FAULTS = {
    "a removed barrier": Fault(
        "distance_backward.cu", "__syncthreads();  // the previous", "// the previous", PLAIN, "thread", "data race"
    ),
    "a removed tail guard": Fault(
        "distance_backward.cu", "if (exists) side.partials", "side.partials", PLAIN, "address", "heap-buffer-overflow"
    ),
    "a wrong index": Fault(
        "distance_backward.cu", "weight.at[r], self[r]", "weight.at[3 - r], self[r]", PLAIN, report=REFUSED
    ),
    "cp.async without its wait": Fault("fused_pass.cuh", "finish_copies();\n      __sync", "__sync"),
    "cp.async without its barrier": Fault(
        "fused_pass.cuh", "__syncthreads();  // this", "// this", FUSED, "thread", "data race"
    ),
    "cp.async without its zeros": Fault("tensor_tile.cuh", "row < rows && i < present", "row < rows"),
    "ldmatrix without its transposition": Fault("tensor_tile.cuh", "load_matrices<true>", "load_matrices<false>"),
    "ldmatrix on the wrong rows": Fault(
        "tensor_tile.cuh", "lane / 16 * 8, col + lane / 8 % 2", "lane / 8 % 2 * 8, col + lane / 16"
    ),
    "mma in the wrong format": Fault("tensor_tile.cuh", "mma<!kScaled>(", "mma<false>("),
    "mma without a low part": Fault("tensor_tile.cuh", "mma<false>(part, left_low, right), ", ""),
    "cvt with its halves swapped": Fault("tensor_tile.cuh", "first{{a[0], a[1],", "first{{a[1], a[0],"),
    "ex2 taken for exp": Fault("fused_pass.cuh", "x * 1.44269504f", "x"),
}


def faulty_library(fault, folder):
    build = ROOT / "build" / ("host" if fault.sanitizer == "none" else f"host-{fault.sanitizer}")
    source = KERNELS / (fault.file if fault.file.endswith(".cu") else "fused_loss.cu")
    copies, text = shutil.copytree(KERNELS.parent, folder / "csrc") / "cuda", (KERNELS / fault.file).read_text()
    assert text.count(fault.correct) == 1, f"{fault.correct!r} is no longer in {fault.file}"
    (copies / fault.file).write_text(text.replace(fault.correct, fault.faulty))
    commands = json.loads((build / "compile_commands.json").read_text())
    (command,) = (shlex.split(entry["command"]) for entry in commands if Path(entry["file"]) == source)
    flags = command[: command.index("-o")]
    subprocess.run([*flags, "-w", "-O1", "-c", copies / source.name, "-o", "faulty.o"], cwd=folder, check=True)
    # Not every object in the folder, which keeps those of sources that have since moved.
    objects = [build / words[words.index("-o") + 1] for words in (shlex.split(entry["command"]) for entry in commands)]
    others = [path for path in objects if "kgscore_cuda_host.dir" in path.parts and path.stem != source.name]
    link = [flags[0], "-shared", *(flag for flag in flags if flag.startswith("-fsanitize="))]
    subprocess.run(
        [*link, "faulty.o", *others, f"-L{torch.__path__[0]}/lib", "-ltorch_cpu", "-o", "faulty.so"],
        cwd=folder,
        check=True,
    )
    return folder / "faulty.so"


def is_caught(fault):
    with tempfile.TemporaryDirectory() as folder:
        library = faulty_library(fault, Path(folder))
        command = ["tests/on_library.sh", fault.sanitizer, library, "-x", "-k", fault.tests]
        environment = {**os.environ, "KGSCORE_BACKEND": "cuda-host"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return result.returncode != 0 and fault.report in result.stdout + result.stderr


if __name__ == "__main__":
    caught = {name: is_caught(fault) for name, fault in FAULTS.items() if "".join(sys.argv[1:]) in name}
    for name, found in caught.items():
        print(f"{name}: {'caught' if found else 'MISSED'}")
    sys.exit(not all(caught.values()))
