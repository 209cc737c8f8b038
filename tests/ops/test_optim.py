"""`kgscore.optim` against torch's optimisers."""

import copy
import pickle
import subprocess
import sys
from unittest.mock import Mock, patch

import pytest
import torch

import kgscore

from ..allocations import NewTensors
from ..support import threads

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore:Sparse invariant")]
OPTIONS = [
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.5, "initial_accumulator_value": 0.2, "eps": 0.01, "maximize": True}),
    ("SparseAdam", {}),
    ("SparseAdam", {"lr": torch.tensor(0.3), "betas": (0.5, 0.7), "eps": 0.01, "maximize": True}),
]
each_optimizer = pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])


def sparse_gradient(like, count):
    """Its values are eighths, so that the order in which repeats are added does not matter."""
    values = torch.randint(-20, 20, (count, *like.shape[1:])).to(like.dtype) / 8
    return torch.sparse_coo_tensor(torch.randint(len(like), (1, count)), values, like.shape)


def both(name, weights, **options):
    return [
        getattr(module, name)([weight.clone().requires_grad_() for weight in weights], **options)
        for module in (kgscore.optim, torch.optim)
    ]


def assert_same_step(optimizers, gradients):
    for optimizer in optimizers:
        for weight, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
            weight.grad = None if gradient is None else gradient.clone()
        optimizer.step()
    ours, theirs = (
        (one.param_groups[0]["params"], [weight.grad for weight in one.param_groups[0]["params"]], one.state_dict())
        for one in optimizers
    )
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=2e-6)


@pytest.mark.edges
@pytest.mark.parametrize("shape", [(70000, 1), (40, 37), (9,), (12, 3, 2), (1, 8)], ids=str)
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_sparse_steps_give_torch_s_weights_and_state(name, options, shape):
    weights = [torch.randn(shape)]
    optimizers = both(name, weights, **options)
    for count in (100, 0, 1, 30):
        assert_same_step(optimizers, [sparse_gradient(weights[0], count)])


@pytest.mark.parametrize("shape", [(40, 37), (9,), (), (12, 3, 2), (0, 3)], ids=str)
def test_adagrad_takes_dense_gradients_too(shape):
    optimizers = both("Adagrad", [torch.randn(shape)], lr=0.3, lr_decay=0.1)
    for _ in range(3):
        assert_same_step(optimizers, [torch.randn(shape)])


@each_optimizer
def test_the_kernel_runs_and_makes_nothing_as_long_as_the_table(native, name):
    weight = torch.randn(5000, 4, requires_grad=True)
    optimizer, weight.grad = getattr(kgscore.optim, name)([weight]), sparse_gradient(weight, 50)
    optimizer.step()
    made, before = NewTensors(), weight.detach().clone()
    with (
        patch.object(kgscore.optim, "is_being_traced", lambda: False),
        patch.object(getattr(torch.optim, name), "step", None),
        made,
    ):
        optimizer.step()
    assert max(made.sizes, default=0) <= 50 * 4 and not torch.equal(weight, before)


@each_optimizer
def test_parameters_without_a_kernel_get_torch_s_step_and_hooks_run_once(name):
    weights = [torch.randn(9, 4), torch.randn(9, 4).double(), torch.randn(4, 9).T, torch.randn(9, 4), torch.randn(9, 4)]
    optimizers, hook = both(name, weights), Mock(return_value=None)
    optimizers[0].register_step_post_hook(hook)
    for _ in range(2):
        elementwise = torch.randn(9, 4).relu().to_sparse()
        assert_same_step(optimizers, [*(sparse_gradient(weight, 20) for weight in weights[:3]), elementwise, None])
    assert hook.call_count == 2


def test_options_without_a_kernel_get_torch_s_step_and_errors():
    assert_same_step(both("Adagrad", [torch.randn(9, 4)], weight_decay=0.5), [torch.randn(9, 4)])
    with pytest.raises(RuntimeError, match="weight_decay option is not compatible with sparse"):
        assert_same_step(
            both("Adagrad", [torch.ones(9, 4)], weight_decay=0.5)[:1], [sparse_gradient(torch.ones(9, 4), 2)]
        )
    with pytest.raises(RuntimeError, match="SparseAdam does not support dense"):
        assert_same_step(both("SparseAdam", [torch.ones(9, 4)])[:1], [torch.ones(9, 4)])


@each_optimizer
def test_state_passes_between_the_two_and_a_scheduler_sets_the_rate(name):
    weight = torch.randn(9, 4)
    optimizers = both(name, [weight])
    assert_same_step(optimizers, [sparse_gradient(weight, 20)])
    states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    optimizers = pickle.loads(pickle.dumps(optimizers))
    for optimizer, state in zip(optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(state)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 30) for optimizer in optimizers]
    for _ in range(2):
        assert_same_step(optimizers, [sparse_gradient(weight, 20)])
        for scheduler in schedulers:
            scheduler.step()


@each_optimizer
def test_a_closure_is_run_and_a_stale_graph_is_noticed(name):
    table = torch.nn.Embedding(9, 4, sparse=True)
    optimizer, stale = getattr(kgscore.optim, name)(table.parameters()), table.weight.square().sum()
    with torch.no_grad():
        assert optimizer.step(lambda: table(torch.arange(3)).sum().backward() or 7) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_optimizer
def test_the_bits_do_not_depend_on_the_threads(native, name):
    weight = torch.randn(300, 40)
    gradient, results = sparse_gradient(weight, 2000) * 0.123, []
    for count in (1, 3):
        leaf = weight.clone().requires_grad_()
        leaf.grad = gradient
        with threads(count):
            getattr(kgscore.optim, name)([leaf]).step()
        results.append(leaf)
    assert torch.equal(*results)


def test_an_id_outside_the_table_changes_nothing(native, id_errors):
    weight = torch.ones(9, 4, requires_grad=True)
    weight.grad = torch.sparse_coo_tensor(torch.tensor([[0, 9]]), torch.ones(2, 4), (9, 4), check_invariants=False)
    with pytest.raises(IndexError, match="the sparse gradient holds the id 9"):
        kgscore.optim.Adagrad([weight]).step()
    assert (weight == 1).all()


@pytest.mark.slow
def test_pykeen_can_be_imported_afterwards_and_keeps_torch_s_optimizers(one_per_device, native):
    pytest.importorskip("pykeen")
    code = "import kgscore, torch; from pykeen.optimizers import optimizer_resolver as r; "
    subprocess.run([sys.executable, "-c", f"{code}assert r.lookup('adagrad') is torch.optim.Adagrad"], check=True)
