"""The ops behave as torch's own do under autograd's modes."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kgscore

from ..support import DIFFERENTIABLE, LOSSES, METRICS, assert_near, differentiable_calls, random_operands
from ..support import value_and_gradients as differentiate

pytestmark = pytest.mark.usefixtures("backend")
SHAPE = (9, 70, 10)


def setup(op, metric="dot", **options):
    """The op as a scalar function, leaves for it, and their float64 gradients."""
    call = differentiable_calls(*SHAPE[:2], metric, **options)[op]
    leaves = [tensor.requires_grad_() for tensor in random_operands(*SHAPE)]
    _, *expected = differentiate(lambda *xs: call(kgscore.reference, *xs).sum(), [leaf.double() for leaf in leaves])
    return (lambda *xs: call(kgscore, *xs)), leaves, expected


def assert_gradients(leaves, expected, factor=1):
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert_near(leaf.grad, factor * gradient)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_an_expanded_upstream_gradient(op):
    function, leaves, expected = setup(op, reduction="none")
    function(*leaves).sum().backward()
    assert_gradients(leaves, expected)


@pytest.mark.parametrize("op", LOSSES)
def test_a_loss_scaled_in_place(op):
    function, leaves, expected = setup(op)
    loss = function(*leaves)
    loss *= 65536
    loss.backward()
    assert_gradients(leaves, expected, 65536)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_backward_repeats_and_leaves_inputs_alone(op):
    function, leaves, expected = setup(op)
    before = [leaf.detach().clone() for leaf in leaves]
    loss = function(*leaves).sum() + 2 * function(*leaves).sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert_gradients(leaves, expected, 6)
    loss.backward()
    assert_gradients(leaves, expected, 9)
    assert all(map(torch.equal, leaves, before))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_any_input_may_be_the_only_one_trained(op, metric):
    function, leaves, expected = setup(op, metric)
    for i, leaf in enumerate(leaves):
        function(*[other if other is leaf else other.detach() for other in leaves]).sum().backward()
        assert_near(leaf.grad, expected[i])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    queries, entities = torch.zeros(2, 4, requires_grad=True), torch.zeros(3, 4, requires_grad=True)
    with mode():
        loss = kgscore.cross_entropy(queries, entities, torch.tensor([0, 2]))
    assert loss.item() == pytest.approx(math.log(3))
    assert not loss.requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("op", LOSSES)
def test_activation_checkpointing(op, reentrant):
    function, leaves, expected = setup(op)
    (3 * checkpoint(function, *leaves, use_reentrant=reentrant)).backward()
    assert_gradients(leaves, expected, 3)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_table_changed_behind_autograd_is_read_again(op):
    function, (queries, entities, _), _ = setup(op)
    function(queries, entities)
    entities.data.mul_(2)
    assert torch.equal(function(queries, entities), function(queries, entities.clone()))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", [(100, 700, 16), (700, 100, 16)], ids=str)
def test_the_bits_repeat(shape, metric):
    inputs = random_operands(*shape)
    for call in differentiable_calls(*shape[:2], metric).values():
        first, *others = (differentiate(lambda *xs, call=call: call(kgscore, *xs), inputs) for _ in range(3))
        assert all(all(map(torch.equal, first, other)) for other in others)


def test_rankings_carry_no_gradient():
    queries, entities = (tensor.requires_grad_() for tensor in random_operands(*SHAPE)[:2])
    assert not kgscore.topk(queries, entities, 3)[0].requires_grad
    assert not kgscore.rank(queries, entities, torch.zeros(9, dtype=torch.int32)).requires_grad


def every_op():
    queries, entities, _ = (tensor.requires_grad_() for tensor in random_operands(*SHAPE))
    for call in differentiable_calls(*SHAPE[:2], "l1").values():
        call(kgscore, queries, entities).sum().backward()
    kgscore.rank(queries, entities, torch.arange(9))
    kgscore.topk(queries, entities, 3)
    kgscore.aggregate(kgscore.Graph(torch.randint(9, (2, 5)), 9), queries).sum().backward()


def test_the_kernels_run_and_not_the_fallback(native, monkeypatch):
    # Every formula, and every kernel of the fallback, cuts its work with one of these.
    monkeypatch.setattr(kgscore.kernels.fallback.tiles, "floats_per_piece", None)
    monkeypatch.setattr(kgscore.formulas.tiles, "floats_per_piece", None)
    monkeypatch.setattr(kgscore.formulas.piecewise, "floats_per_piece", None)
    every_op()
    with kgscore.use_backend("reference"), pytest.raises(TypeError, match="not callable"):
        every_op()


def test_the_profiler_sees_each_op_by_name(native):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        every_op()
    names = ("score", "score_candidates", "aggregate", "bce_loss", "cross_entropy", "rank", "topk")
    assert {f"kgscore::{name}" for name in names} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_negated_view_is_read_as_its_values(op):
    function, (queries, entities, _), _ = setup(op)
    view = torch.complex(entities, -entities).detach().conj().imag
    assert view.is_neg()
    assert_near(function(queries, view), function(queries, entities))
