import resource
import signal
from contextlib import contextmanager

import pytest

from kgscore.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def graph(tmp_path_factory):
    """A file of 40 triples over 20 entities, which splits into 32, 4 and 4."""
    path = tmp_path_factory.mktemp("graph") / "graph.tsv"
    path.write_text("".join(f"e{i}\tnext\te{(i + 1) % 20}\ne{i}\tskip\te{(i + 2) % 20}\n" for i in range(20)))
    return path


@pytest.fixture
def model(run, graph, tmp_path):
    """The file of one epoch on `graph`, alone in its folder."""
    run("train", graph, "--dim", 4, "--epochs", 1, "--out", tmp_path / "model.pt")
    return tmp_path / "model.pt"


@contextmanager
def files_limited_to(size):
    """A write beyond this size fails, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
