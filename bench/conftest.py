"""The options of the benchmarks, and the table that ends a run."""

import shlex
from typing import Any

import pytest
import torch
from threadpoolctl import threadpool_limits
from torch.utils import cpp_extension

import kgscore

from .harness.job import DTYPES, LIMIT, Job, Setting, autocast_for
from .harness.report import summary_table
from .jobs import JOBS
from .jobs.decoders import DECODERS, OPS, decoder_job

# Inductor does not quote this folder in its link command, and so fails in a clone whose path has a space.
cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("kgscore")
    group.addoption("--job", action="append", choices=list(JOBS), help="a job to run (default: all)")
    group.addoption("--op", action="append", choices=OPS, help="in place of --job: an op, through a decoder")
    group.addoption(
        "--decoder", action="append", choices=list(DECODERS), help="the decoder of --op (default: distmult)"
    )
    group.addoption("--shape", action="append", help="a shape such as 256,50000,128 (default: each job's own)")
    group.addoption("--dtype", default="float32", choices=list(DTYPES))
    group.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    group.addoption("--tf32", action="store_true", help="allow tf32 in float32 matrix products, for every contender")
    group.addoption("--threads", type=int, help="default: torch's")
    group.addoption("--seconds", type=float, default=1.0, help="time spent on each contender")


def pytest_configure(config: Any) -> None:
    if config.getoption("--tf32"):
        torch.set_float32_matmul_precision("high")
    if config.getoption("--threads"):
        torch.set_num_threads(config.getoption("--threads"))
    threadpool_limits(torch.get_num_threads(), "blas")
    if kgscore.backend(config.getoption("--device")) == "reference":
        raise pytest.UsageError(f"kgscore has no kernels for {config.getoption('--device')} here; see `kgscore info`")


@pytest.fixture(autouse=True)
def _autocast(request: Any) -> Any:
    option = request.config.getoption
    with autocast_for(option("--dtype"), option("--device")):
        yield


def _chosen_jobs(option: Any) -> list[Job]:
    jobs = [JOBS[name] for name in option("--job") or []]
    if option("--op") or option("--decoder"):
        jobs += [decoder_job(name, op) for name in option("--decoder") or ["distmult"] for op in option("--op") or OPS]
    return jobs or list(JOBS.values())


def pytest_generate_tests(metafunc: Any) -> None:
    if "contender" not in metafunc.fixturenames:
        return
    option = metafunc.config.getoption
    chosen = [
        tuple(int(part) if part.isdigit() else part for part in text.split(",")) for text in option("--shape") or []
    ]
    cases, jobs = [], _chosen_jobs(option)
    for job in jobs:
        for shape in chosen or job.shapes:
            if list(map(type, shape)) != list(map(type, job.shapes[0])) or 0 in shape:
                continue
            setting = Setting(shape, DTYPES[option("--dtype")], option("--device"))
            label = f"{job.name}-{'x'.join(map(str, shape))}"
            cases += [
                pytest.param(job, setting, name, id=f"{label}-{name}")
                for name in [*job.contenders, *[LIMIT] * bool(job.limit)]
            ]
    if not cases:
        raise pytest.UsageError(
            f"--shape must be {' or '.join(sorted({job.axes for job in jobs}))}, with positive sizes"
        )
    metafunc.parametrize(("job", "setting", "contender"), cases)


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info["kgscore"] = {
        "torch": torch.__version__,
        "backend": kgscore.backend(),
        "threads": torch.get_num_threads(),
    }


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for outcome in ("passed", "skipped") for report in terminalreporter.stats.get(outcome, [])]
    rows = [value for report in reports for name, value in report.user_properties if name == "row"]
    if rows:
        on_gpu = terminalreporter.config.getoption("--device") == "cuda"
        machine = torch.cuda.get_device_name() if on_gpu else f"{kgscore.backend()}, {torch.get_num_threads()} threads"
        terminalreporter.write_line(f"\n{machine}, torch {torch.__version__}\n")
        terminalreporter.write_line(summary_table(rows))
