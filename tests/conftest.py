import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import kgscore
from kgscore.runtime.backends import INSTRUCTION_SETS

from .support import drawing_on_the_cpu

settings.register_profile(
    "kgscore",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KGSCORE_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("kgscore")

FORCED = os.environ.get("KGSCORE_BACKEND")
BACKENDS = [FORCED] if FORCED in kgscore.available_backends() else list(kgscore.available_backends())


def pytest_sessionstart():
    if kgscore.backend() == "reference" and FORCED != "reference":
        raise pytest.UsageError("kgscore's native library is missing, so only the fallback would be tested")


def pytest_report_header():
    return f"kgscore backends: {', '.join(BACKENDS)}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(int(os.environ.get("KGSCORE_SEED", 0)))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs a test on each backend. New tensors land on that backend's device."""
    name = request.param
    with kgscore.use_backend(name), ExitStack() as stack:
        if name == "cuda":
            stack.enter_context(torch.device("cuda"))
            stack.enter_context(drawing_on_the_cpu("cuda"))
        yield name


@pytest.fixture
def native(backend):
    if backend == "reference":
        pytest.skip("a property of the kernels")
    return backend


@pytest.fixture
def one_per_device(backend):
    """For what never reaches the kernels' own code, where one instruction set stands for all."""
    if backend in INSTRUCTION_SETS and backend != next(name for name in BACKENDS if name in INSTRUCTION_SETS):
        pytest.skip("the same as on the best instruction set")
    return backend


@pytest.fixture
def id_errors(backend):
    """For tests of bad ids, which on a GPU end the process with a device assertion."""
    if backend.startswith("cuda"):
        pytest.skip("a device assertion cannot be caught")


@pytest.fixture(scope="session")
def umls():
    """The folder of PyKEEN's copy of the UMLS graph: 135 entities, on which chance gives an MRR of about 0.05."""
    return Path(find_spec("pykeen").origin).parent / "datasets" / "umls"
