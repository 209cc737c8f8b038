import math

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import kgscore
from kgscore.kernels import KERNELS

from ..support import (
    answers_of,
    assert_near,
    product_rounding,
    random_answers,
    random_operands,
    table_scoring,
    value_and_gradients,
    workspace,
)

pytestmark = pytest.mark.usefixtures("backend")

RULES = {
    "torch": lambda y, n: 0.9 * y + 0.1 / n,
    "conve": lambda y, n: 0.9 * y + 1 / n,
    "pykeen": lambda y, n: 0.9 * y + 0.1 * (1 - y) / (n - 1),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rule", RULES)
def test_equals_torch_on_dense_labels(rule, reduction):
    inputs, answers = random_operands(11, 300, 20), random_answers(11, 300)
    labels = RULES[rule](answers.to_dense(300).double(), 300)

    def plain(q, e, b):
        loss = binary_cross_entropy_with_logits(q @ e.T + b, labels, reduction=reduction)
        return loss.sum(1) if reduction == "none" else loss

    def fused(q, e, b):
        return kgscore.bce_loss(q, e, answers, bias=b, label_smoothing=0.1, smoothing_rule=rule, reduction=reduction)

    expected = value_and_gradients(plain, [tensor.double() for tensor in inputs])
    for ours, theirs in zip(value_and_gradients(fused, inputs), expected, strict=True):
        assert ours.dtype == torch.float32
        assert_near(ours, theirs, 3e-6)


@pytest.mark.parametrize(("rule", "expected"), [("torch", 0.500371), ("conve", 0.444121)])
def test_smoothing_by_hand(rule, expected):
    loss = kgscore.bce_loss(*table_scoring(2, 0, 0, -1), answers_of([0]), label_smoothing=0.1, smoothing_rule=rule)
    assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_a_saturated_wrong_answer_keeps_its_loss_and_gradient():
    loss, _, gradient = value_and_gradients(lambda q, e: kgscore.bce_loss(q, e, answers_of([0])), table_scoring(-100))
    assert (loss.item(), gradient.item()) == (100, -1)


def test_a_confident_right_answer_keeps_its_tiny_loss_and_gradient():
    inputs = table_scoring(30, -30)
    loss, _, gradient = value_and_gradients(lambda q, e: kgscore.bce_loss(q, e, answers_of([0])), inputs)
    tiny = math.exp(-30)
    assert loss.item() == pytest.approx(tiny, rel=1e-5, abs=0)
    assert gradient.flatten().tolist() == pytest.approx([-tiny / 2, tiny / 2], rel=1e-5, abs=0)


def test_a_masked_entity_costs_nothing():
    def loss(q, e):
        return kgscore.bce_loss(q, e, answers_of([0]), bias=torch.tensor([0, -torch.inf]), reduction="sum")

    value, _, gradient = value_and_gradients(loss, table_scoring(0, 5))
    assert value.item() == pytest.approx(math.log(2))
    assert gradient.flatten().tolist() == [-0.5, 0]


def test_a_nan_score_gives_a_nan_loss():
    assert kgscore.bce_loss(*table_scoring(1, torch.nan), answers_of([0])).isnan()


@pytest.mark.slow
def test_a_million_terms_add_up_accurately():
    loss = kgscore.bce_loss(torch.zeros(2, 1), torch.zeros(1_000_000, 1), answers_of([0], [5]))
    assert loss.item() == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_loss_scaling_reaches_float16_gradients_before_they_are_narrowed():
    answers = random_answers(128, 40943)
    inputs = [torch.rand(rows, 4).add(0.5).div(4).half() for rows in (128, 40943)]
    _, *actual = value_and_gradients(lambda q, e: 65536 * kgscore.bce_loss(q, e, answers), inputs)
    precise = [tensor.double() for tensor in inputs]
    _, *expected = value_and_gradients(lambda q, e: 65536 * kgscore.reference.bce_loss(q, e, answers), precise)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours != 0).all()
        assert_near(ours, theirs, max(2e-5, product_rounding(*inputs)))


def test_a_float32_table_beyond_the_workspace_is_scored_once(native, monkeypatch):
    queries, entities, _ = (tensor.requires_grad_() for tensor in random_operands(20, 2000, 16))
    with workspace(entities.nbytes // 4):
        loss = kgscore.bce_loss(queries, entities, random_answers(20, 2000))
        monkeypatch.setattr(KERNELS[native], "loss", None)
        loss.backward()
    assert entities.grad.abs().min() > 0
