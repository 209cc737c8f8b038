"""Shows that the host build's tests can fail: `make test-cuda-faults`.

Each fault is planted in a copy of one kernel file, which is linked with the other objects of a finished build.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "csrc/cuda/pullback.cu"

# name: (sanitizer, correct text, faulty text, what the run must report)
FAULTS = {
    "a removed barrier": ("thread", "__syncthreads();  // the previous", "// the previous", "data race"),
    "a removed tail guard": ("address", "if (exists) side.partials", "side.partials", "heap-buffer-overflow"),
    "a wrong index": ("none", "weight.at[r], own[r]", "weight.at[3 - r], own[r]", "Tensor-likes are not close"),
}


def faulty_library(sanitizer, correct, faulty, folder):
    build = ROOT / "build" / ("host" if sanitizer == "none" else f"host-{sanitizer}")
    text = SOURCE.read_text()
    assert text.count(correct) == 1, f"{correct!r} is no longer in {SOURCE.name}"
    (folder / "faulty.cu").write_text(text.replace(correct, faulty))
    commands = json.loads((build / "compile_commands.json").read_text())
    (command,) = (shlex.split(entry["command"]) for entry in commands if Path(entry["file"]) == SOURCE)
    flags = command[: command.index("-o")]
    subprocess.run([*flags, "-w", f"-I{SOURCE.parent}", "-c", "faulty.cu"], cwd=folder, check=True)
    # Not every object in the folder, which keeps those of sources that have since moved.
    objects = [build / words[words.index("-o") + 1] for words in (shlex.split(entry["command"]) for entry in commands)]
    others = [path for path in objects if "kgscore_cuda_host.dir" in path.parts and path.stem != SOURCE.name]
    link = [flags[0], "-shared", *(flag for flag in flags if flag.startswith("-fsanitize="))]
    subprocess.run(
        [*link, "faulty.o", *others, f"-L{torch.__path__[0]}/lib", "-ltorch_cpu", "-o", "faulty.so"],
        cwd=folder,
        check=True,
    )
    return folder / "faulty.so"


def is_caught(sanitizer, correct, faulty, report):
    with tempfile.TemporaryDirectory() as folder:
        library = faulty_library(sanitizer, correct, faulty, Path(folder))
        command = ["tests/on_library.sh", sanitizer, library, "-x", "-k", "just_past_a_tile and l1"]
        environment = {**os.environ, "KGSCORE_BACKEND": "cuda-host"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return result.returncode != 0 and report in result.stdout + result.stderr


if __name__ == "__main__":
    caught = {name: is_caught(*fault) for name, fault in FAULTS.items()}
    for name, found in caught.items():
        print(f"{name}: {'caught' if found else 'MISSED'}")
    sys.exit(not all(caught.values()))
