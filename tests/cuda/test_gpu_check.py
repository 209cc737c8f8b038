"""`bench.gpu_check` gets few chances to run on a GPU, so its parts are kept working here."""

import os
import sys

import pytest

from bench import gpu_check, gpu_timings

from . import checks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["precisions", "beyond_the_workspace", "one_rank", "graph4nlp", "pyg", "pykeen"])
def test_a_check_passes_on_the_cpu(name, capsys):
    assert not checks.main("cpu", name), capsys.readouterr().out
    assert ": passed" in capsys.readouterr().out


def test_a_failing_case_is_reported_and_the_next_one_runs(monkeypatch, capsys):
    monkeypatch.setitem(checks.CHECKS, "edges", lambda device: [("first", lambda: 1 / 0), ("second", lambda: None)])
    assert checks.main("cpu", "edges")
    report = capsys.readouterr().out
    assert "first: FAILED" in report and "ZeroDivisionError" in report and "second: passed" in report


def test_a_timing_has_a_ratio_to_its_peer():
    for case in (gpu_timings.Case("cross_entropy_step", (8, 50, 4), "autocast"), gpu_timings.Case("topk", (1, 50, 4))):
        assert "x eager" in gpu_timings.row(case, "cpu")[4]


def test_a_step_that_hangs_keeps_what_it_printed():
    lines, step = (
        [],
        gpu_check.Step("hangs", 1, [sys.executable, "-uc", "import time; print('a row'); time.sleep(600)"]),
    )
    assert gpu_check.run(step, 2, dict(os.environ), lines.append).startswith("OUT OF TIME")
    assert lines == ["a row"]


def test_a_step_that_lacks_a_package_is_left_out():
    step = gpu_check.Step("needs more", 1, ["false"], ("no_such_package",))
    assert gpu_check.run(step, 1, {}, print) == "left out, for lack of no_such_package"
