"""What the PyTorch fallback promises beyond the ops' results: few launches, and exact ties on fast products."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kgscore
from kgscore.kernels.fallback import ranking
from kgscore.ops import dispatch

from ..marks import only_if
from ..support import METRICS, random_answers, random_operands, workspace
from .test_screen import HARD, results

pytestmark = only_if(lambda backend: backend == "reference")


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op.name())
        return op(*arguments, **options or {})


def test_a_step_on_another_device_takes_at_most_forty_ops_and_three_products(backend):
    queries, entities = (torch.empty(rows, 200, device="meta", requires_grad=True) for rows in (1024, 14541))
    target = torch.empty(1024, dtype=torch.int64, device="meta")
    # Seen by kgscore, the counter would send the whole loss through the dispatcher as one op.
    with patch.object(dispatch, "mode_of", lambda tensors: "ordinary"), Counter() as counter:
        torch.autograd.grad(kgscore.cross_entropy(queries, entities, target), (queries, entities))
    # The check of the ids is one helper here, which is four ops on a card.
    assert len(counter.names) + 3 <= 40, " ".join(counter.names)
    assert sum("mm" in name for name in counter.names) == 3


def never_trusting_fast_scores():
    return patch.object(ranking, "_error_bound", lambda tile: torch.full((len(tile.queries), 1), torch.inf))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", HARD)
def test_fast_scores_change_no_bit_of_a_ranking(backend, kind, metric):
    queries, entities, bias = random_operands(5, 700, 20)
    rows, target = HARD[kind](torch.cat([queries, entities])), torch.randint(700, (5,))
    for options in ({"exclude": random_answers(5, 700)}, {"bias": bias.masked_fill(bias > 0.5, -torch.inf)}):
        with never_trusting_fast_scores():
            expected = results(rows[:5], rows[5:], target, 4, metric=metric, **options)
        for limit in (10**8, 200_000):
            with workspace(limit):
                assert all(map(torch.equal, results(rows[:5], rows[5:], target, 4, metric=metric, **options), expected))


@pytest.mark.parametrize("metric", METRICS)
def test_fast_scores_settle_nearly_every_pair(backend, metric):
    queries, entities, _ = random_operands(20, 3000, 32)
    with (
        patch.object(ranking, "_pair_scores", wraps=ranking._pair_scores) as rescored,
        patch.object(ranking, "_all_scores", None),
    ):
        results(queries, entities, torch.randint(3000, (20,)), 10, metric=metric)
    assert sum(len(call.args[1]) for call in rescored.call_args_list) < 20 * 3000 / 50


@pytest.mark.parametrize("columns", [4000, 4007])
def test_the_search_by_groups_finds_a_long_row_s_largest_scores(backend, columns):
    scores = torch.randn(5, columns)
    scores[1, -3:] += 10  # in the columns that no group holds
    scores[2, ::500] += 10  # all in one group
    scores[3, 7], scores[4, 5:] = torch.nan, -torch.inf
    found, places = ranking._largest(scores, 15)
    torch.testing.assert_close(found.sort().values, scores.sort().values[:, -15:], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(scores.gather(1, places), found, rtol=0, atol=0, equal_nan=True)
    assert places.sort().values.diff().all()


def test_products_that_round_their_inputs_change_no_ranking(backend, monkeypatch, request):
    queries, entities, _ = random_operands(20, 3000, 32)
    target, multiply = torch.randint(3000, (20,)), torch.mm
    expected = results(queries, entities, target, 10)
    monkeypatch.setattr(torch, "mm", lambda a, b, out: multiply(a.bfloat16().float(), b.bfloat16().float(), out=out))
    assert not torch.equal(results(queries, entities, target, 10)[0], expected[0])
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    assert all(map(torch.equal, results(queries, entities, target, 10), expected))


@pytest.mark.parametrize(("memory", "limit"), [(80e9, 4e9), (141e9, 4e9), (24e9, 1.2e9), (4e9, 256e6)])
def test_the_default_workspace_follows_the_card(backend, memory, limit):
    with patch.object(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": int(memory)})):
        assert (kgscore.workspace_limit("cuda"), kgscore.workspace_limit()) == (limit, 256e6)
        with workspace(10**6):
            assert kgscore.workspace_limit("cuda") == 10**6
