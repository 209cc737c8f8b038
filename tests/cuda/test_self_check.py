"""A card on which the kernels cannot start, or are wrong, warns once and takes the fallback."""

import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import kgscore
from kgscore.kernels import cuda
from kgscore.runtime import backends, cards

from ..marks import on_cuda
from ..support import assert_matches_reference, differentiable_calls, random_operands

pytestmark = [on_cuda, pytest.mark.usefixtures("backend")]


@pytest.fixture(autouse=True)
def check(monkeypatch):
    """A process in which no card has been checked yet."""
    monkeypatch.setattr(cards, "_checked", set())
    monkeypatch.setattr(cards, "_problems", {})
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(cards, "self_check", Mock(wraps=cards.self_check))
    return cards.self_check


def assert_falls_back(cause):
    inputs = random_operands(7, 40, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in differentiable_calls(7, 40).values():
            assert_matches_reference(call, inputs)
    (warning,) = [str(warning.message) for warning in caught if "fallback" in str(warning.message)]
    assert cause in warning and cause in backends.fallback_reason(inputs[0].device)
    assert kgscore.backend(inputs[0].device) == "reference"


@pytest.mark.parametrize(
    ("kernel", "output", "op"),
    [
        ("score", lambda call, scores: scores, "score"),
        ("score_backward", lambda call, out: out.entities, "score"),
        ("loss", lambda call, value, out, *_: out.queries, "bce_loss"),
        ("rank", lambda call, scores, counts: counts, "rank"),
        ("topk", lambda call, scores, ids: ids, "topk"),
        ("edge_scores", lambda *arguments: arguments[-1], "score_candidates"),
        ("aggregate", lambda *arguments: arguments[-1], "score_candidates"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, kernel, output, op):
    right = getattr(cuda, kernel)

    def wrong(*arguments):
        returned = right(*arguments)
        result = output(*arguments).view(-1)
        result[0] += 0.002 * result.abs().max() if result.is_floating_point() else 1
        return returned

    monkeypatch.setattr(cuda, kernel, wrong)
    assert_falls_back(f"{op} failed kgscore's self-check")


def test_a_runtime_that_cannot_start_gives_the_cause_and_the_cure(monkeypatch):
    monkeypatch.setattr(cuda.scores.native, "finish_scores", SimpleNamespace(default=lambda *_: 35))
    assert_falls_back("The driver is older than the CUDA that built kgscore; update it")
    with kgscore.use_backend("native"), pytest.raises(RuntimeError, match="driver is older"):
        kgscore.score(*random_operands(2, 3, 4)[:2])


def test_it_runs_once_and_leaves_the_caller_s_state_alone(backend, check):
    queries, entities, _ = (tensor.requires_grad_() for tensor in random_operands(7, 40, 8))
    state = torch.get_rng_state()
    with torch.autocast(queries.device.type, torch.bfloat16):
        checkpoint(kgscore.score, queries, entities, use_reentrant=False).sum().backward()
    kgscore.score(queries, entities)
    assert check.call_count == 1 and kgscore.backend(queries.device) == backend
    assert torch.equal(torch.get_rng_state(), state)


def test_it_waits_while_a_call_is_traced(check):
    inputs = tuple(random_operands(7, 40, 8)[:2])
    make_fx(lambda q, e: kgscore.score(q, e), tracing_mode="fake")(*inputs)
    assert check.call_count == 0
    kgscore.score(*inputs)
    assert check.call_count == 1


def test_it_waits_while_a_graph_is_captured(monkeypatch, check):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert cards.problem_with(torch.device("cuda", 0)) == "" and check.call_count == 0
