"""Checks, then times, one contender on one shape."""

import time
from typing import Any

import pytest
import torch

from .harness.job import LIMIT, OURS, Call, Job, Setting, Unavailable
from .harness.memory import peak_bytes

# The inputs and the first result of the case at hand; one case at a time, since they are large.
_case: dict[str, Any] = {}


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def test_job(benchmark: Any, request: Any, job: Job, setting: Setting, contender: str) -> None:
    if _case.get("key") != (job.name, setting):
        _case.clear()
        _case.update(key=(job.name, setting))
    row: dict[str, Any] = {"job": job.name, "shape": ", ".join(map(str, setting.shape)), "contender": contender}
    request.node.user_properties.append(("row", row))
    try:
        if "inputs" not in _case:
            _case["inputs"] = job.inputs(setting)
        launch = (job.limit if contender == LIMIT else job.contenders[contender])(_case["inputs"])
    except Unavailable as reason:
        row["note"] = str(reason)
        pytest.skip(str(reason))

    def call() -> Any:
        result = launch()
        if setting.device == "cuda":
            torch.cuda.synchronize()
        return result

    benchmark.group = f"{job.name} {row['shape']}"
    # A peer that takes many seconds gains nothing from a warm-up, so the call that is checked is also the one timed.
    once = contender != OURS and setting.shape in job.slow_shapes
    first: dict[str, Any] = {}

    def first_call() -> None:
        start = time.perf_counter()
        first.update(result=benchmark.pedantic(call) if once else call(), seconds=time.perf_counter() - start)

    first_peak = peak_bytes(first_call, setting.device)
    if not first:  # this system cannot measure memory
        first_call()
    # One that takes a few is timed once more. A compiled one spends its first call compiling.
    slow = once or (first["seconds"] > 2 and "compiled" not in contender and contender != OURS)
    result = first.pop("result")
    if contender != LIMIT:
        rounding = torch.bfloat16 if torch.is_autocast_enabled(setting.device) else setting.dtype
        job.check(result, _case.setdefault("expected", result), rounding)
    del result
    row["peak_bytes"] = first_peak if slow else peak_bytes(call, setting.device)
    rounds = 1 if slow else max(int(request.config.getoption("--seconds") / seconds_of(call)), 3)
    if not once:
        benchmark.pedantic(call, rounds=min(rounds, 2000))
    row["seconds"] = benchmark.stats["min"] * (job.limit_count if contender == LIMIT else 1)
    benchmark.extra_info.update(row)
    if contender == "OpenBLAS":
        time.sleep(0.2)  # its threads spin for a while, and would slow the next contender
