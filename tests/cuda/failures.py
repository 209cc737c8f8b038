"""A pytest plugin for `bench.gpu_check`. It prints each failure at once, since the run may be killed before its end."""

import pytest
import torch


def pytest_configure(config):
    config.option.no_summary = config.option.continue_on_collection_errors = True


def pytest_collectreport(report):
    pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if not report.failed:
        return
    print(f"\nFAILED {report.nodeid}\n```\n{report.longreprtext}\n```", flush=True)
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            pytest.exit("a kernel has faulted, so every later test would fail too", 1)
