"""Mixed precision. Where a backend has 16-bit products, these tests are what reaches them with a float32 table."""

import pytest
import torch
import torch.nn.functional as F

import kgscore

from ..marks import on_cpu, only_if
from ..support import (
    DIFFERENTIABLE,
    LAYOUTS,
    METRICS,
    assert_near,
    differentiable_calls,
    multiplies_in,
    random_answers,
    random_operands,
    threads,
    value_and_gradients,
    workspace,
)

pytestmark = pytest.mark.usefixtures("backend")
FOLLOWING = [op for op in DIFFERENTIABLE if op != "score_candidates"]
HALVES = [torch.bfloat16, torch.float16]


def under_autocast(function, dtype=torch.bfloat16):
    def wrapped(*inputs):
        with torch.autocast(inputs[0].device.type, dtype):
            return function(*inputs)

    return wrapped


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", FOLLOWING)
def test_scores_take_the_dtype_of_autocast_and_losses_stay_float32(op, dtype):
    call, (queries, entities, bias) = differentiable_calls(7, 40)[op], random_operands(7, 40, 6)
    for ops in (kgscore, kgscore.reference):
        function = under_autocast(lambda *leaves, ops=ops: call(ops, *leaves), dtype)
        results = value_and_gradients(function, [queries.bfloat16(), entities, bias])
        expected = [dtype if op == "score" else torch.float32, torch.bfloat16, torch.float32, torch.float32]
        assert [result.dtype for result in results] == expected
        assert function(queries.double(), entities).dtype == torch.float64


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("op", DIFFERENTIABLE)
@only_if(lambda op, metric: metric != "dot" or op not in FOLLOWING)
def test_distances_and_candidates_ignore_autocast(op, metric):
    call, inputs = differentiable_calls(7, 40, metric)[op], random_operands(7, 40, 6)
    plain = lambda *leaves: call(kgscore, *leaves)  # noqa: E731
    assert all(map(torch.equal, value_and_gradients(under_autocast(plain), inputs), value_and_gradients(plain, inputs)))


def test_topk_ignores_autocast():
    inputs = random_operands(9, 300, 20)[:2]
    assert all(map(torch.equal, under_autocast(lambda q, e: kgscore.topk(q, e, 5))(*inputs), kgscore.topk(*inputs, 5)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", ["score", "bce_loss", "cross_entropy"])
def test_errors_are_no_larger_than_those_of_eager_pytorch(op, dtype):
    inputs, target, answers = random_operands(50, 300, 40), torch.randint(300, (50,)), random_answers(50, 300)
    inputs[0] *= 3
    labels = answers.to_dense(300)
    ours, plain = {
        "score": (lambda q, e, b: kgscore.score(q, e, bias=b), F.linear),
        "bce_loss": (
            lambda q, e, b: kgscore.bce_loss(q, e, answers, bias=b, reduction="none"),
            lambda q, e, b: F.binary_cross_entropy_with_logits(F.linear(q, e, b), labels.to(q), reduction="none").sum(
                1
            ),
        ),
        "cross_entropy": (
            lambda q, e, b: kgscore.cross_entropy(q, e, target, bias=b, reduction="none"),
            lambda q, e, b: F.cross_entropy(F.linear(q, e, b), target, reduction="none"),
        ),
    }[op]
    upstream = torch.randn(plain(*inputs).shape).to(dtype)
    exact = value_and_gradients(plain, [tensor.double() for tensor in inputs], upstream)
    results = (value_and_gradients(under_autocast(function, dtype), inputs, upstream) for function in (ours, plain))
    for mine, eager, truth in zip(*results, exact, strict=True):
        assert error(mine, truth) <= 1.01 * error(eager, truth)


def test_a_backend_with_bfloat16_products_uses_them_only_when_it_may(native):
    # 1 + 2^-10 rounds to 1, so the difference of the two columns shows whether the table was rounded.
    queries, entities = torch.tensor([[1.0, -1.0]]).repeat(8, 1), torch.tensor([[1 + 2**-10, 1.0]])
    rounds = multiplies_in(torch.bfloat16, queries.device)
    assert (under_autocast(kgscore.score)(queries, entities) == (0 if rounds else 2**-10)).all()
    assert (kgscore.score(queries.bfloat16(), entities) == 2**-10).all()


# Odd and even sizes round each way of pairing: columns, entities a vector apart, and queries across chunks.
@pytest.mark.parametrize("shape", [(5, 1, 1), (6, 9, 2), (7, 17, 7), (9, 33, 65), (101, 49, 16), (12, 531, 19)])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset"])
def test_small_integers_are_multiplied_exactly(shape, layout):
    (b, n, d), draw = shape, lambda *size: torch.randint(-1, 2, size).float()
    inputs, upstream = [draw(b, d), LAYOUTS[layout](draw(n, d)), draw(n)], draw(b, n)
    function = under_autocast(lambda q, e, bias: kgscore.score(q, e, bias=bias))
    for ours, exact in zip(*(value_and_gradients(f, inputs, upstream) for f in (function, F.linear)), strict=True):
        assert torch.equal(ours.float(), exact)


@pytest.mark.parametrize("op", FOLLOWING)
@pytest.mark.parametrize(
    ("shape", "limit"), [((801, 21, 9), 1 << 28), ((803, 70, 9), 1 << 16), ((9, 900, 33), 1 << 16)]
)
def test_groups_panels_and_threads_agree_with_float64(op, shape, limit):
    call = differentiable_calls(*shape[:2], label_smoothing=0.1)[op]
    inputs = [tensor.bfloat16().float() for tensor in random_operands(*shape)]
    inputs[2][3] = -torch.inf if op in ("bce_loss", "soft_cross_entropy") else 0
    exact = value_and_gradients(lambda *leaves: call(kgscore.reference, *leaves), [x.double() for x in inputs])
    with threads(3), workspace(limit):
        actual = value_and_gradients(under_autocast(lambda *leaves: call(kgscore, *leaves)), inputs)
    assert_near(actual[0], exact[0])
    for ours, theirs in zip(actual[1:], exact[1:], strict=True):
        assert_near(ours, theirs, torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])
def test_a_float16_loss_scale_does_not_overflow_or_underflow(op):
    call, inputs = differentiable_calls(9, 3000)[op], [tensor.half().float() for tensor in random_operands(9, 3000, 8)]
    exact = value_and_gradients(lambda *leaves: call(kgscore.reference, *leaves), [x.double() for x in inputs])
    function = under_autocast(lambda *leaves: call(kgscore, *leaves), torch.float16)
    for ours, theirs in zip(value_and_gradients(function, inputs, torch.tensor(2.0**20))[1:], exact[1:], strict=True):
        assert error(ours / 2**20, theirs) < 1e-3


@pytest.mark.tracing
@pytest.mark.parametrize("op", ["score", "cross_entropy"])
def test_a_compiled_function_follows_autocast_inside_it_and_round_it(one_per_device, op):
    call, inputs = differentiable_calls(7, 40)[op], random_operands(7, 40, 6)
    plain = lambda *leaves: call(kgscore, *leaves)  # noqa: E731
    torch.compiler.reset()
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    inside = torch.compile(under_autocast(plain), fullgraph=True, backend="aot_eager")
    mixed, around = under_autocast(plain), under_autocast(compiled)
    for function, expected in (compiled, plain), (around, mixed), (inside, mixed):
        ours, theirs = value_and_gradients(function, inputs), value_and_gradients(expected, inputs)
        assert [tensor.dtype for tensor in ours] == [tensor.dtype for tensor in theirs]
        assert_near(ours[0], theirs[0])
        # torch traces a backward pass under the autocast round the call, which then rounds the fallback's own `mm`.
        rounds = function is around and one_per_device == "reference"
        for gradient, wanted in zip(ours[1:], theirs[1:], strict=True):
            assert_near(gradient, wanted, torch.finfo(torch.bfloat16).eps if rounds else 2e-5)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_backward_pass_keeps_the_backend_of_its_forward_pass(backend, op):
    call, inputs = differentiable_calls(9, 70, reduction="none")[op], random_operands(9, 70, 24)
    function = under_autocast(lambda *leaves: call(kgscore, *leaves))
    _, *expected = value_and_gradients(function, inputs)
    for other in kgscore.available_backends():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        value = function(*leaves)
        with kgscore.use_backend(other):
            assert all(map(torch.equal, torch.autograd.grad(value, leaves, torch.ones_like(value)), expected))


@on_cpu  # CUDA never keeps a 16-bit gradient for later, and its rounded weights would hide the difference
@pytest.mark.parametrize("num_queries", [3, 40, 400])
@pytest.mark.parametrize("limit", [60_000, 10**8])
@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])
def test_a_scaled_loss_rounds_a_bfloat16_table_s_gradient_once(op, limit, num_queries):
    inputs = random_operands(num_queries, 500, 32, torch.bfloat16)[:2]

    def error(reduction):
        torch.manual_seed(0)
        call = differentiable_calls(num_queries, 500, reduction=reduction)[op]

        def gradient(operands):
            return value_and_gradients(lambda *leaves: call(kgscore, *leaves).mean() * 0.2, operands)[2]

        precise = gradient([x.double() for x in inputs])
        with workspace(limit):
            return (gradient(inputs) - precise).norm() / precise.norm()

    # Per-query losses compute their gradient once the scale is known. A second rounding would add up to 41%.
    assert error("mean") < 1.12 * error("none")
