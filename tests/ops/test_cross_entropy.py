import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import kgscore

from ..support import (
    answers_of,
    assert_near,
    random_answers,
    random_operands,
    table_scoring,
    value_and_gradients,
)

pytestmark = pytest.mark.usefixtures("backend")


def assert_equals_torch(inputs, ours, theirs, **options):
    actual = value_and_gradients(lambda q, e, b: kgscore.cross_entropy(q, e, ours, bias=b, **options), inputs)
    expected = value_and_gradients(
        lambda q, e, b: cross_entropy(q @ e.T + b, theirs, **options), [tensor.double() for tensor in inputs]
    )
    for mine, reference in zip(actual, expected, strict=True):
        assert mine.dtype == torch.float32
        assert_near(mine, reference, 3e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
def test_ids_equal_torch(smoothing, reduction):
    target = torch.randint(300, (11,))
    assert_equals_torch(random_operands(11, 300, 20), target, target, label_smoothing=smoothing, reduction=reduction)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_answers_are_a_uniform_target(smoothing):
    answers = random_answers(11, 300)
    answers = answers[answers.ends > answers.starts]
    labels = answers.to_dense(300).double()
    inputs = random_operands(len(answers), 300, 20)
    assert_equals_torch(inputs, answers, labels / labels.sum(1, keepdim=True), label_smoothing=smoothing)


def test_a_query_without_answers_adds_zero_and_still_counts_in_the_mean():
    def loss(q):
        return kgscore.cross_entropy(q, torch.eye(3), answers_of([], [1]), label_smoothing=0.1)

    value, gradient = value_and_gradients(loss, [torch.zeros(2, 3)])
    assert value.item() == pytest.approx(math.log(3) / 2)
    assert (gradient[0] == 0).all()
    assert (gradient[1] != 0).all()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("level", [torch.finfo(torch.float32).min, -1e18, 1e18, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("count", [50, 9000])
def test_equal_scores_of_any_size_cost_the_log_of_their_number(count, level, smoothing):
    def loss(bias):
        zeros = torch.zeros(count, 1)
        return kgscore.cross_entropy(zeros[:1], zeros, torch.tensor([7]), bias=bias, label_smoothing=smoothing)

    for ours, theirs in zip(*(value_and_gradients(loss, [torch.full((count,), x)]) for x in (level, 0.0)), strict=True):
        assert_near(ours, theirs, 1e-6)
    assert loss(level).item() == pytest.approx(math.log(count), rel=1e-6)


def test_large_scores_lose_no_accuracy():
    loss, _, gradient = value_and_gradients(
        lambda q, e: kgscore.cross_entropy(q, e, torch.tensor([1])), table_scoring(1e6, 1e6, 1e6, -1e6)
    )
    assert loss.item() == pytest.approx(math.log(3), rel=1e-6)
    assert gradient.flatten().tolist() == pytest.approx([1 / 3, -2 / 3, 1 / 3, 0], rel=1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_score_that_torch_cannot_normalise_gives_nan(bad):
    assert kgscore.cross_entropy(*table_scoring(1, bad, 2), torch.tensor([0])).isnan()


def test_each_row_has_its_own_upstream_gradient():
    def losses(q):
        return kgscore.cross_entropy(q, torch.tensor([[1.0], [0.0]]), torch.tensor([0, 0]), reduction="none")

    value, gradient = value_and_gradients(losses, [torch.zeros(2, 1)], torch.tensor([0.0, 2.0]))
    assert value.tolist() == pytest.approx([math.log(2)] * 2)
    assert gradient.flatten().tolist() == pytest.approx([0, -1])
