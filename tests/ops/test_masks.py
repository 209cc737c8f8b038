"""A bias of -inf masks an entity everywhere."""

import math

import pytest
import torch
import torch.nn.functional as F

import kgscore
from kgscore.runtime.screening import screening

from ..support import (
    DIFFERENTIABLE,
    DTYPES,
    METRICS,
    answers_of,
    assert_near,
    differentiable_calls,
    random_answers,
    random_operands,
    table_scoring,
    value_and_gradients,
    workspace,
)

pytestmark = pytest.mark.usefixtures("backend")
N = 1500


@pytest.mark.parametrize("limit", [1 << 16, 1 << 28])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy", "soft_cross_entropy"])
def test_a_loss_is_that_of_the_other_entities_with_their_own_labels(op, smoothing, reduction, limit):
    queries, entities, bias = random_operands(7, N, 8)
    bias[:900] = bias[1200:] = bias[1001::7] = -torch.inf
    kept = bias.isfinite()
    # These sets hold masked entities too.
    target = torch.randint(900, 1000, (7,)) if op == "cross_entropy" else random_answers(8, N)[1:]
    truth = (F.one_hot(target, N) if op == "cross_entropy" else target.to_dense(N)).double()
    shares = truth if op == "bce_loss" else truth / truth.sum(1, keepdim=True).clamp(min=1)
    labels = ((1 - smoothing) * shares + smoothing / N)[:, kept]

    def plain(q, e, b):
        scores = q @ e[kept].T + b[kept]
        if op == "bce_loss":
            losses = F.binary_cross_entropy_with_logits(scores, labels, reduction="none").sum(1)
        else:
            losses = -(labels * scores.log_softmax(1)).sum(1) * truth.any(1)
        return losses if reduction == "none" else losses.mean() / (N if op == "bce_loss" else 1)

    def fused(q, e, b):
        loss = getattr(kgscore, op.removeprefix("soft_"))
        return loss(q, e, target, bias=b, label_smoothing=smoothing, reduction=reduction)

    with workspace(limit):
        actual = value_and_gradients(fused, [queries, entities, bias])
    for ours, theirs in zip(
        actual, value_and_gradients(plain, [queries.double(), entities.double(), bias.double()]), strict=True
    ):
        assert_near(ours, theirs, 3e-6)
    assert (actual[2][~kept] == 0).all() and (actual[3][~kept] == 0).all()


@pytest.mark.parametrize("op", [kgscore.bce_loss, kgscore.cross_entropy])
def test_a_wholly_masked_table_costs_nothing(op):
    def loss(q, e):
        return op(q, e, answers_of([1]), bias=-math.inf, label_smoothing=0.1)

    assert all((part == 0).all() for part in value_and_gradients(loss, table_scoring(1, 2, 3)))


def test_a_query_whose_one_target_is_masked_costs_infinity_as_in_torch():
    def loss(q, e):
        return kgscore.cross_entropy(q, e, torch.tensor([0]), bias=torch.tensor([-torch.inf, 0]))

    value, _, gradient = value_and_gradients(loss, table_scoring(1, 2))
    assert (value.item(), gradient[0].item()) == (math.inf, 0)


@pytest.mark.edges
@pytest.mark.parametrize("when", ["never", "always"])
@pytest.mark.parametrize("num_queries", [1, 5])
def test_topk_never_lists_a_masked_entity(when, num_queries):
    queries, entities, _ = random_operands(num_queries, 2300, 4)
    bias = torch.full((2300,), -torch.inf).index_copy(0, torch.tensor([2200, 7]), torch.tensor([100.0, 0]))
    entities[3] = torch.nan  # which would otherwise come first
    with screening(when):
        scores, ids = kgscore.topk(queries, entities, 4, bias=bias)
    assert ids.tolist() == [[2200, 7, -1, -1]] * num_queries
    assert (scores[:, 2:] == -torch.inf).all()


def small_and_huge_masked_rows(num_queries, dtype):
    """Queries, a bias, and two tables that differ only in their masked rows: ordinary in one, and huge in the other."""
    queries, small, bias = random_operands(num_queries, 300, 64, dtype)
    masked, largest = torch.tensor([0, 7, 8, 130, 255, 299]), torch.finfo(dtype).max
    sizes = torch.tensor([1e20, 3e38, largest] * 2).clamp(max=largest)[:, None]
    huge = small.index_copy(0, masked, (small[masked].sign() * sizes).to(dtype))
    return 4 * queries, bias.index_fill(0, masked, -math.inf), small, huge


def assert_masked_rows_change_nothing(call, queries, bias, small, huge):
    expected, actual = (
        value_and_gradients(lambda *leaves: call(kgscore, *leaves), [queries, table, bias]) for table in (small, huge)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(gradient.isfinite().all() for gradient in actual[1:])
    assert not actual[2][bias.isinf()].any() and not actual[3][bias.isinf()].any()


@pytest.mark.parametrize("num_queries", [1, 3, 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_huge_masked_row_changes_no_value_or_gradient(op, metric, dtype, num_queries):
    call = differentiable_calls(num_queries, 300, metric, label_smoothing=0.1)[op]
    assert_masked_rows_change_nothing(call, *small_and_huge_masked_rows(num_queries, dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_masked_row_that_autocast_rounds_to_infinity_changes_nothing(op, dtype):
    queries, *others = small_and_huge_masked_rows(9, torch.float32)
    with torch.autocast(queries.device.type, dtype):
        assert_masked_rows_change_nothing(differentiable_calls(9, 300)[op], queries, *others)


@pytest.mark.parametrize("when", ["never", "always"])
@pytest.mark.parametrize("num_queries", [1, 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("metric", METRICS)
def test_a_huge_masked_row_scores_minus_infinity_and_changes_no_ranking(metric, dtype, num_queries, when):
    queries, bias, small, huge = small_and_huge_masked_rows(num_queries, dtype)
    target, options = torch.arange(num_queries) + 6, {"bias": bias, "metric": metric}  # two targets are masked
    with screening(when):
        expected, actual = (
            (kgscore.rank(queries, table, target, **options), *kgscore.topk(queries, table, 5, **options))
            for table in (small, huge)
        )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (kgscore.score(queries, huge, **options)[:, bias.isinf()] == -math.inf).all()
