import os
import shlex
from contextlib import ExitStack
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils import cpp_extension

import kgscore
from kgscore.runtime.backends import INSTRUCTION_SETS, fallback_reason

from .support import drawing_on_the_cpu

# Libraries that would write under the home folder get a temporary one, in subprocesses too.
_scratch = TemporaryDirectory(prefix="tests-home-")
for variable in ("PYSTOW_HOME", "PYKEEN_HOME", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_HOME"):
    os.environ[variable] = os.path.join(_scratch.name, variable)

# Inductor does not quote this folder in its link command, and so fails in a clone whose path has a space.
cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)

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
    for device in map(torch.device, ["cpu", "cuda"] if "cuda" in BACKENDS else ["cpu"]):
        if kgscore.backend(device) == "reference" and FORCED != "reference":
            raise pytest.UsageError(f"only the fallback would be tested: {fallback_reason(device)}")


def pytest_unconfigure():
    _scratch.cleanup()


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
    """For a property of the native kernels."""
    return backend


@pytest.fixture
def one_per_device(backend):
    """For what never reaches the kernels' own code, where the best instruction set stands for all."""
    return backend


@pytest.fixture
def id_errors(backend):
    """For tests of bad ids, which on a GPU end the process with a device assertion."""
    return backend


BACKENDS_OF_FIXTURES = {
    "native": lambda backend: backend != "reference",
    "one_per_device": lambda backend: backend not in [name for name in BACKENDS if name in INSTRUCTION_SETS][1:],
    "id_errors": lambda backend: not backend.startswith("cuda"),
}


def applies(item):
    """Whether a case meets the conditions of its fixtures and of its `only_if` marks, which take its parameters."""
    conditions = [mark.kwargs["holds"] for mark in item.iter_markers("only_if")]
    conditions += [holds for name, holds in BACKENDS_OF_FIXTURES.items() if name in getattr(item, "fixturenames", ())]
    return all(holds(*(item.callspec.params[name] for name in signature(holds).parameters)) for holds in conditions)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def umls():
    """The folder of PyKEEN's copy of the UMLS graph: 135 entities, on which chance gives an MRR of about 0.05."""
    return Path(find_spec("pykeen").origin).parent / "datasets" / "umls"
