import sys

import pytest

import kgscore

OPS = ("aggregate", "bce_loss", "cross_entropy", "rank", "score", "score_candidates", "topk")


@pytest.fixture
def calls(monkeypatch):
    """The names of the kgscore ops that have run. Without it, a drop-in's tests would pass on its host's own code."""
    seen = set()
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "kgscore"]
    for name in OPS:
        op = getattr(kgscore, name)
        for module in modules:
            if vars(module).get(name) is op:
                monkeypatch.setattr(module, name, lambda *a, op=op, name=name, **k: seen.add(name) or op(*a, **k))
    return seen


@pytest.fixture
def sorts(monkeypatch):
    """Gains an entry whenever a `Graph` is built."""
    built, build = [], kgscore.Graph.__init__
    monkeypatch.setattr(kgscore.Graph, "__init__", lambda *a, **k: built.append(1) or build(*a, **k))
    return built


@pytest.fixture
def cleanup():
    """Takes the handles of hooks on all modules, and removes them after the test."""
    handles = []
    yield handles.append
    for handle in handles:
        handle.remove()
