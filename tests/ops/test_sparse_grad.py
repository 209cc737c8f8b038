import pytest
import torch

import kgscore

from ..allocations import NewTensors
from ..support import METRICS, answers_of, assert_near, random_operands, value_and_gradients

pytestmark = pytest.mark.usefixtures("one_per_device")
OPS = ["score", "bce_loss", "cross_entropy", "score_candidates"]


def call(ops, name, queries, entities, bias, **options):
    """Three queries against the rows 2, 5 and 7. `ops` is a module, or a function from a name to an op."""
    among = torch.tensor([7, 2, 5, 2])
    own = {
        "score": (),
        "bce_loss": (answers_of([2], [], [5, 7, 8]),),
        "cross_entropy": (among[:3],),
        "score_candidates": (torch.tensor([[7, 2], [-1, 2], [5, 5]]),),
    }
    options |= {} if name == "score_candidates" else {"among": among}
    op = ops(name) if callable(ops) else getattr(ops, name)
    return op(queries, entities, *own[name], bias=bias, **options)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", OPS)
def test_gives_the_dense_gradients_on_the_named_rows_only(name, metric):
    inputs = random_operands(3, 9, 6)
    expected = value_and_gradients(lambda *x: call(kgscore, name, *x, metric=metric), inputs)
    for ops in (kgscore, kgscore.reference):
        actual = value_and_gradients(lambda *x, ops=ops: call(ops, name, *x, metric=metric, sparse_grad=True), inputs)
        assert [part.coalesce().indices().tolist() for part in actual[2:]] == [[[2, 5, 7]]] * 2
        for ours, theirs in zip(actual, expected, strict=True):
            assert_near(ours.to_dense(), theirs)


@pytest.mark.parametrize("bias_shape", [(5000,), ()])
@pytest.mark.parametrize("name", OPS)
def test_nothing_is_as_long_as_the_table_even_with_a_margin_and_a_narrow_bias(name, bias_shape):
    decoder, (queries, entities, _) = kgscore.TransE(margin=3.0), random_operands(3, 5000, 4)
    inputs = queries, entities, torch.randn(bias_shape).bfloat16()

    def method(name):
        return lambda q, *rest, **options: getattr(decoder, name, decoder)(q, q, *rest, **options)

    with NewTensors() as made:
        actual = value_and_gradients(lambda *x: call(method, name, *x, sparse_grad=True), inputs)
    assert max(made.sizes) < 500
    for ours, theirs in zip(actual, value_and_gradients(lambda *x: call(method, name, *x), inputs), strict=True):
        assert_near(ours.to_dense(), theirs, floor=1)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.parametrize("name", OPS)
def test_torchs_sparse_optimisers_move_only_those_rows(name, optimizer):
    queries, *before = random_operands(3, 9, 6)
    weights = [tensor.clone().requires_grad_() for tensor in before]
    call(kgscore, name, queries, *weights, sparse_grad=True).exp().sum().backward()
    optimizer(weights, lr=0.1).step()
    for old, new in zip(before, weights, strict=True):
        assert (old != new).view(9, -1).any(1).nonzero()[:, 0].tolist() == [2, 5, 7]


def test_only_empty_slots():
    nothing = torch.full((3, 2), -1)
    scores, _, *gradients = value_and_gradients(
        lambda q, e, b: kgscore.score_candidates(q, e, nothing, bias=b, sparse_grad=True), random_operands(3, 9, 6)
    )
    assert (scores == -torch.inf).all()
    assert not any(gradient.to_dense().any() for gradient in gradients)


def test_what_cannot_be_sparse_is_refused():
    queries, entities, _ = random_operands(3, 9, 6)
    with pytest.raises(ValueError, match="sparse_grad needs among"):
        kgscore.score(queries, entities, sparse_grad=True)
    with pytest.raises(ValueError, match="one real tensor"):
        kgscore.ComplEx()(queries, queries, entities.chunk(2, 1), among=torch.arange(2), sparse_grad=True)


@pytest.mark.tracing
@pytest.mark.parametrize("op", ["score", "score_candidates"])
def test_a_compiled_call_gives_eager_s_sparse_gradients(one_per_device, op):
    leaves = [tensor.requires_grad_() for tensor in random_operands(4, 30, 8)]
    candidates = torch.tensor([[3, 3, -1], [7, 29, 3], [-1, -1, -1], [1, 2, 7]])
    options = {"candidates": candidates} if op == "score_candidates" else {"among": candidates[1]}

    def loss(queries, entities, bias):
        return getattr(kgscore, op)(queries, entities, **options, bias=bias, sparse_grad=True).sigmoid().sum()

    torch._dynamo.reset()
    compiled, eager = (torch.autograd.grad(f(*leaves), leaves) for f in (torch.compile(loss, fullgraph=True), loss))
    assert [gradient.is_sparse for gradient in compiled] == [False, True, True]
    torch.testing.assert_close([x.to_dense() for x in compiled], [x.to_dense() for x in eager])
