"""Builds kgscore for this machine's GPU and checks all that only a GPU can show.

python -m bench.gpu_check --part tests|timings|routes|sanitizers --report FILE

It needs torch, NumPy and nvcc, uses no network and installs nothing. A step that needs more says so and is left out.
Every line goes to the screen and to the report as it comes, and each step has its own process and its own share of
the part's nine minutes. So a hang or a crash loses only the rest of that step.
"""

import argparse
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("tests", "timings", "routes", "sanitizers")
# Nine minutes, less the time to start and to stop.
PART_SECONDS, BUILD_SECONDS = 515, 400
# Its line for each file is the whole command.
_NINJA = re.compile(r"\[\d+/\d+\] ")
Say = Callable[[str], None]


class Step(NamedTuple):
    name: str
    share: int  # of the time that is left after the build, beside the later steps' shares
    command: list[str]
    needs: tuple[str, ...] = ()  # Python packages
    environment: tuple[tuple[str, str], ...] = ()


def module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def test_steps(device: str) -> list[Step]:
    def check(name: str, share: int, *needs: str) -> Step:
        return Step(name.replace("_", " "), share, module("tests.cuda.checks", device, name), needs)

    def suite(name: str, share: int, *arguments: str) -> Step:
        command = module(
            "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.cuda.failures", *arguments
        )
        return Step(name, share, command, ("pytest", "hypothesis"), (("KGSCORE_EXAMPLES", "15"),))

    return [
        check("precisions", 3),
        check("beyond_the_workspace", 3),
        check("train_command", 3, "tqdm"),
        suite(
            "streams, graph replay and sizes past 2^31",
            5,
            "tests/cuda/test_gpu.py",
            "tests/test_large.py",
            "-k",
            "streams or limits or two_to",
        ),
        check("one_rank", 2),
        check("graph4nlp", 1),
        check("pyg", 2, "torch_geometric", "tqdm"),
        check("pykeen", 2, "pykeen"),
        check("opcheck_and_compiler", 6),
        suite(
            "op tests", 14, "tests/ops", "tests/models/test_gcn.py", "tests/compat/test_ultra.py", "-m", "not tracing"
        ),
    ]


def timing_steps(device: str) -> list[Step]:
    """What needs no compiler comes first, because a cold compilation can take twenty seconds."""
    shares = {"eager": 5, "rankings": 3, "graphs": 2, "compiled": 10, "compiled_large": 5}
    steps = [Step(name, share, module("bench.gpu_timings", device, name)) for name, share in shares.items()]
    return [*steps, Step("chunk and tile sizes", 1, module("bench.sweep_sizes", device))]


def route_steps(device: str) -> list[Step]:
    """The verdicts of `kgscore tune`, and then the checks and timings with every tensor-core route on."""
    has_routes = device == "cuda" or "KGSCORE_LIBRARY" in os.environ  # a rehearsal needs the host build
    steps = [
        Step("kgscore tune", 12, module("kgscore", "tune", f"--device={device}"), ("tqdm",)),
        Step("every op on each route", 1, module("tests.cuda.checks", device, "routes")),
    ] * has_routes
    switch = (("KGSCORE_TENSOR_CORES", "1"),)
    tests = module("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/cuda/test_routes.py")
    return [
        *steps,
        Step("the routes' tests", 2, tests, ("pytest", "hypothesis")),
        Step("the routes against compiled PyTorch", 5, module("bench.gpu_timings", device, "compiled"), (), switch),
    ]


def sanitizer_steps(device: str) -> list[Step]:
    folders = os.pathsep.join([f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin", os.environ["PATH"]])
    program = shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"
    options = ["--error-exitcode=1", "--launch-timeout=0", "--report-api-errors=no", "--kernel-name=kns=kgscore"]
    edges = module("tests.cuda.checks", device, "edges")
    if device == "cpu":
        return [Step("the sanitizers' workload, without them", 1, edges)]
    # Without torch's caching allocator, each tensor has its own bounds.
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    shares = {"memcheck": 2, "racecheck": 3, "synccheck": 1}
    return [
        Step(tool, share, [program, *options, f"--tool={tool}", *edges], (), uncached) for tool, share in shares.items()
    ]


STEPS = {"tests": test_steps, "timings": timing_steps, "routes": route_steps, "sanitizers": sanitizer_steps}


def run(step: Step, seconds: float, environment: dict[str, str], say: Say, folder: Path = ROOT) -> str:
    """Passes the step's output on line by line, and gives its outcome."""
    if missing := [name for name in step.needs if not find_spec(name)]:
        return f"left out, for lack of {' and '.join(missing)}"
    if not shutil.which(step.command[0]):
        return f"FAILED: {step.command[0]} is not on PATH"
    began, environment = time.monotonic(), {**environment, **dict(step.environment)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace", "start_new_session": True}
    with subprocess.Popen(step.command, cwd=folder, env=environment, **options) as process:
        # The whole group, because the compiler's workers would keep the pipe open.
        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(max(seconds, 1), kill)
        timer.start()
        try:
            for line in process.stdout:
                say(line.rstrip())
            process.wait()
        finally:
            timer.cancel()
            kill()
    taken = time.monotonic() - began
    outcome = "passed" if not process.returncode else "OUT OF TIME" if taken >= seconds else "FAILED"
    return f"{outcome} ({taken:.0f} s)"


def build(device: str, environment: dict[str, str], say: Say) -> Path | None:
    """The library, built unless it is there from these same sources. It is built away from pyproject.toml, which an
    older setuptools cannot read."""
    sources = [ROOT / "setup.py", *sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())]
    card = torch.cuda.get_device_capability() if device == "cuda" else None
    key = hashlib.sha256(repr((card, [path.read_bytes() for path in sources])).encode()).hexdigest()[:12]
    folder = ROOT / "build/gpu-check" / key
    if not (folder / "built").exists():
        shutil.copytree(ROOT / "csrc", folder / "csrc", dirs_exist_ok=True)
        shutil.copy(ROOT / "setup.py", folder)
        switches = (
            {"KGSCORE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*card)} if card else {"KGSCORE_CUDA": "0"}
        )
        step = Step("build", 1, [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", "lib"])
        outcome = run(
            step, BUILD_SECONDS, {**environment, **switches}, lambda line: _NINJA.match(line) or say(line), folder
        )
        say(f"\n**build: {outcome}**")
        if not outcome.startswith("passed"):
            return None
        (folder / "built").touch()
    return next((folder / "lib/kgscore").glob("_C*"))


def check_part(part: str, device: str, options: argparse.Namespace, say: Say) -> bool:
    deadline = time.monotonic() + PART_SECONDS
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    library = os.environ.get("KGSCORE_LIBRARY") or build(device, environment, say)
    if not library:
        return False
    environment["KGSCORE_LIBRARY"] = str(Path(library).resolve())
    environment["KGSCORE_BACKEND"] = "cuda" if device == "cuda" else _best_backend(environment)
    if options.data:
        environment["KGSCORE_GRAPH"] = str(options.data.resolve())
    verdicts: list[str] = []

    def say_and_note(line: str) -> None:
        say(line)
        verdicts.extend([line] * line.startswith("- **Verdict"))

    plan, outcomes = [step for step in STEPS[part](device) if (options.only or "") in step.name], []
    for index, step in enumerate(plan):
        say(f"\n## {part}: {step.name}\n")
        seconds = (deadline - time.monotonic()) * step.share / sum(later.share for later in plan[index:])
        with tempfile.TemporaryDirectory() as cache:  # so that no step reads or replaces the user's tuning file
            outcomes.append(run(step, seconds, {**environment, "XDG_CACHE_HOME": cache}, say_and_note))
        say(f"\n**{step.name}: {outcomes[-1]}**")
    say(f"\n## {part}: summary\n")
    for step, outcome in zip(plan, outcomes, strict=True):
        say(f"- {step.name}: {outcome}")
    for verdict in verdicts:
        say(verdict)
    return all(outcome.startswith(("passed", "left out")) for outcome in outcomes)


def _best_backend(environment: dict[str, str]) -> str:
    """For a rehearsal. The tests would otherwise run on every instruction set and on the reference."""
    command = [sys.executable, "-c", "import kgscore; print(kgscore.backend())"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all four, in this order")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU, on the CPU and at small sizes")
    parser.add_argument("--only", help="run only the steps whose name contains this, with all the time")
    parser.add_argument("--data", type=Path, help="a folder of triples to train on (default: a generated graph)")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(1, f"torch {torch.__version__} sees no GPU; --rehearse tries the steps without one\n")
    if options.data and not options.data.is_dir():
        parser.exit(1, f"--data must be a folder of train, valid and test files, got {options.data}\n")
    device, parts = "cpu" if options.rehearse else "cuda", options.part or PARTS
    if not any((options.only or "") in step.name for part in parts for step in STEPS[part](device)):
        parser.exit(1, f"no step's name contains {options.only!r}\n")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("w", encoding="utf-8") as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report, flush=True)

        say(
            "# Rehearsal on the CPU: no figure here is from a GPU"
            if options.rehearse
            else f"# {torch.cuda.get_device_name()}"
        )
        say(f"\ntorch {torch.__version__}, Python {sys.version.split()[0]}")
        passed = [check_part(part, device, options, say) for part in parts]
    print(f"\nthe report is in {options.report}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
