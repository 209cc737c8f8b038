"""Every way of differentiating an op gives what it gives on the plain formula."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import kgscore

from ..support import METRICS, PLAIN_SCORES, assert_near, random_answers, random_operands, workspace

B, N, D = 5, 12, 6
OPS = ["score", "tanh", "score_candidates", "bce_loss", "cross_entropy", "per_query", "aggregate", "weighted"]


@pytest.fixture(params=[256_000_000, 16384], ids=["one_piece", "many_pieces"], autouse=True)
def _pieces(request, one_per_device):
    with workspace(request.param):
        yield


def functions(op, metric):
    """The op and its plain formula, as functions of queries, entities and a bias."""
    answers, target, ids = random_answers(B, N), torch.randint(N, (B,)), torch.randint(N, (B, 3))
    labels, edges = answers.to_dense(N).double() * 0.9 + 0.1 / N, torch.randint(N, (2, N))
    graph = kgscore.Graph(edges, N, norm="weighted" if op == "weighted" else "none")

    def scores(q, e, b):
        return PLAIN_SCORES[metric](q[:, None], e) + b

    def convolution(q, e, b):
        matrix = torch.einsum("k,kv,ku->vu", b.exp(), *(torch.eye(N).double()[ends] for ends in edges.flip(0)))
        if op == "weighted":
            scales = (matrix.sum(1) + (matrix.sum(1) == 0)).rsqrt() * (matrix.sum(1) > 0)
            matrix = scales[:, None] * matrix * scales
        return (matrix @ e + q[0]).relu()

    options = {"metric": metric, "label_smoothing": 0.1}
    aggregation = (
        lambda q, e, b: kgscore.aggregate(graph, e, edge_weight=b.exp(), bias=q[0], activation="relu"),
        convolution,
    )
    return {
        "score": (lambda q, e, b: kgscore.score(q, e, bias=b, metric=metric), scores),
        "tanh": (
            lambda q, e, b: kgscore.score(q, e, bias=b + 2, metric=metric, activation="tanh"),
            lambda *xs: (scores(*xs) + 2).tanh(),
        ),
        "score_candidates": (
            lambda q, e, b: kgscore.score_candidates(q, e, ids, bias=b, metric=metric),
            lambda *xs: scores(*xs).gather(1, ids),
        ),
        "bce_loss": (
            lambda q, e, b: kgscore.bce_loss(q, e, answers, bias=b, reduction="sum", **options) / 8,
            lambda *xs: (F.softplus(scores(*xs)) - labels * scores(*xs)).sum() / 8,
        ),
        "cross_entropy": (
            lambda q, e, b: kgscore.cross_entropy(q, e, target, bias=b, **options),
            lambda *xs: F.cross_entropy(scores(*xs), target, label_smoothing=0.1),
        ),
        "per_query": (
            lambda q, e, b: kgscore.cross_entropy(q, e, target, bias=b, reduction="none", **options),
            lambda *xs: F.cross_entropy(scores(*xs), target, label_smoothing=0.1, reduction="none"),
        ),
        "aggregate": aggregation,
        "weighted": aggregation,
    }[op]


def leaves(inputs):
    return [tensor.detach().requires_grad_() for tensor in inputs]


def scalar(f):
    """Not linear, so that the upstream gradient depends on the inputs too."""
    return lambda *xs: f(*xs).sin().sum()


def dual_numbers(f, inputs):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(f(*(forward_ad.make_dual(x, x.cos()) for x in inputs))).tangent]


def dual_upstream(f, inputs):
    out = f(*(inputs := leaves(inputs)))
    with forward_ad.dual_level():
        upstream = forward_ad.make_dual(torch.ones_like(out), out.detach().cos())
        return [forward_ad.unpack_dual(part).tangent for part in torch.autograd.grad(out, inputs, upstream)]


def batched_upstream(f, inputs):
    out = f(*(inputs := leaves(inputs)))
    return torch.autograd.grad(out, inputs, torch.stack([out.cos(), out.sin()]).detach(), is_grads_batched=True)


def vmap_of_backward(f, inputs):
    out = f(*(inputs := leaves(inputs)))
    return func.vmap(lambda v: torch.autograd.grad(out, inputs, v))(torch.stack([out.cos(), out.sin()]).detach())


def gradient_penalty(f, inputs, order=2):
    value = scalar(f)(*(inputs := leaves(inputs)))
    for _ in range(order):
        gradients = torch.autograd.grad(value, inputs, create_graph=True)
        value = sum(gradient.square().sum() for gradient in gradients)
    return gradients


def penalty_on_the_op_itself(f, inputs):
    """The upstream gradient is a constant, so nothing that enters the backward pass asks for a gradient."""
    gradients = torch.autograd.grad(f(*(inputs := leaves(inputs))).sum(), inputs, create_graph=True)
    penalty = sum(x.sum() + gradient.square().sum() for x, gradient in zip(inputs, gradients, strict=True))
    return torch.autograd.grad(penalty, inputs)


def tied_inputs(f, inputs):
    (table,) = leaves(inputs[1:2])
    (gradient,) = torch.autograd.grad(scalar(f)(table[:B] * 0.5, table, table[:, 0]), table, create_graph=True)
    return gradient, *torch.autograd.grad(gradient.square().sum(), table)


def constant_under_grad(f, inputs):
    fixed = leaves(inputs)
    return [func.grad(lambda t: (t * f(*fixed)).sum())(inputs[2][0])]


def saved_trace(f, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(f, tuple(leaves(inputs))), file)
    file.seek(0)
    return torch.autograd.grad(scalar(torch.jit.load(file))(*(inputs := leaves([2 * x for x in inputs]))), inputs)


TRANSFORMS = {
    "jvp": lambda f, xs: func.jvp(f, tuple(xs), tuple(x.cos() for x in xs)),
    "jacfwd": lambda f, xs: [func.jacfwd(f, 1)(*xs)],
    "jacrev": lambda f, xs: func.jacrev(f, (0, 1, 2))(*xs),
    "grad": lambda f, xs: func.grad(scalar(f), (0, 1, 2))(*xs),
    "hessian": lambda f, xs: [func.hessian(scalar(f), 1)(*xs)],
    "vmap": lambda f, xs: [func.vmap(f, (0, None, None))(torch.stack([xs[0], -xs[0]]), *xs[1:])],
    "third_derivative": lambda f, xs: gradient_penalty(f, xs, 3),
    **{
        transform.__name__: transform
        for transform in (
            dual_numbers,
            dual_upstream,
            batched_upstream,
            vmap_of_backward,
            gradient_penalty,
            penalty_on_the_op_itself,
            tied_inputs,
            constant_under_grad,
        )
    },
}


def assert_transform_agrees(transform, op, metric):
    (fused, plain), inputs = functions(op, metric), random_operands(B, N, D)
    expected = transform(plain, [tensor.double() for tensor in inputs])
    assert any(part.abs().max() > 1e-4 for part in expected)
    for ours, theirs in zip(transform(fused, inputs), expected, strict=True):
        assert_near(ours.detach(), theirs.detach(), 2e-4, floor=1e-2)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, op):
    # The transforms do not look at the metric, so each takes one, and every op meets them all.
    assert_transform_agrees(TRANSFORMS[name], op, METRICS[list(TRANSFORMS).index(name) % len(METRICS)])


@pytest.mark.tracing
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("op", OPS)
def test_a_saved_trace(op):
    assert_transform_agrees(saved_trace, op, "dot")


@pytest.mark.tracing
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("op", ["score", "score_candidates", "bce_loss", "cross_entropy", "weighted"])
def test_linearize(op):
    assert_transform_agrees(lambda f, xs: [func.linearize(scalar(f), *xs)[1](*(x.cos() for x in xs))], op, "l2")


@pytest.mark.tracing
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("metric", ["dot", "modulus"])
def test_a_trace_of_a_prepared_table_that_has_no_codes(metric):
    queries, entities, _ = random_operands(B, N, D)
    table = copy.deepcopy(kgscore.prepare(entities, metric=metric))
    traced = torch.jit.trace(lambda q: kgscore.topk(q, table, 2)[1], queries, check_trace=False)
    assert torch.equal(traced(-queries), kgscore.topk(-queries, entities, 2, metric=metric)[1])


@pytest.mark.parametrize("norm", ["right", "weighted"])
def test_a_transform_leaves_nothing_in_a_graph(norm):
    graph, x = kgscore.Graph(torch.randint(N, (2, 30)), N, norm=norm), torch.randn(N, 2)
    hessian = func.hessian(scalar(lambda x: kgscore.aggregate(graph.reversed(), x)))
    assert torch.equal(hessian(x), hessian(x))
    assert torch.equal(*(kgscore.aggregate(each.reversed(), x) for each in (copy.deepcopy(graph), graph)))


@pytest.mark.parametrize("op", OPS[:6])
def test_constants_made_in_inference_mode_work_where_they_do_in_the_formula(op):
    (fused, plain), (queries, *constants) = functions(op, "dot"), random_operands(B, N, D)
    with torch.inference_mode():
        made_there = constants[0].clone() if op == "score_candidates" else constants[0], constants[1].clone()
    (gradient,) = torch.autograd.grad(scalar(fused)(queries.requires_grad_(), *made_there), queries)
    assert_near(gradient, func.grad(scalar(plain))(queries.double(), *(x.double() for x in constants)).detach())


@pytest.mark.tracing
@pytest.mark.parametrize("op", ["score", "cross_entropy"])
@pytest.mark.parametrize("name", ["jvp", "grad"])
def test_a_transform_inside_a_compiled_graph(name, op):
    torch.compiler.reset()
    (fused, plain), inputs = functions(op, "dot"), random_operands(B, N, D)
    compiled = torch.compile(lambda *xs: TRANSFORMS[name](fused, xs), backend="aot_eager")
    for ours, theirs in zip(compiled(*inputs), TRANSFORMS[name](plain, [x.double() for x in inputs]), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("op", ["score", "score_candidates", "per_query", "aggregate"])
def test_a_sparse_upstream_gradient(op):
    def transform(f, inputs):
        out = f(*(inputs := leaves(inputs)))
        upstream = out.detach() * (out.detach() > out.median())
        return torch.autograd.grad(out, inputs, upstream if out.dtype == torch.float64 else upstream.to_sparse())

    assert_transform_agrees(transform, op, "l2")


def test_forward_mode_by_hand():
    query, entities = torch.ones(1, 2), torch.tensor([[3.0, 4.0]])
    assert func.jvp(lambda q: kgscore.score(q, entities), (query,), (query,))[1].item() == 7


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_sample_s_own_gradient_and_rank():
    (queries, entities, _), target = random_operands(B, N, D), torch.randint(N, (B,))

    def each(loss):
        return func.vmap(func.grad(lambda e, q, t: loss(q[None], e, t[None])), (None, 0, 0))(entities, queries, target)

    assert_near(each(kgscore.cross_entropy), each(lambda q, e, t: F.cross_entropy(q @ e.T, t)))
    ranks = func.vmap(lambda q, t: kgscore.rank(q[None], entities, t[None])[0])(queries, target)
    assert torch.equal(ranks, kgscore.rank(queries, entities, target))


def test_mining_negatives_under_a_transform():
    queries, entities, _ = random_operands(B, N, D)
    gradient = func.grad(lambda q: kgscore.score_candidates(q, entities, kgscore.topk(q, entities, 2)[1]).sum())(
        queries
    )
    assert_near(gradient, entities[(queries @ entities.T).topk(2).indices].sum(1))


@pytest.mark.parametrize("metric", METRICS[1:])
def test_a_pair_at_distance_zero_has_finite_higher_derivatives(metric):
    rows = torch.randn(3, 4)
    assert func.hessian(lambda q: kgscore.score(q, rows, metric=metric).sum())(rows).isfinite().all()


def test_ids_made_in_inference_mode_can_be_trained_on():
    triples, (queries, entities, _) = torch.randint(3, (40, 3)), leaves(random_operands(B, N, D))
    with torch.inference_mode():
        index = kgscore.AnswerIndex(triples)
        made_there = index.tails(*triples[:B, :2].T), kgscore.Answers.from_dense(torch.eye(B, N))
    for answers in (index.tails(*triples[:B, :2].T), *made_there):
        plain = F.binary_cross_entropy_with_logits(queries @ entities.T, answers.to_dense(N).float())
        assert_near(
            *(torch.autograd.grad(loss, queries)[0] for loss in (kgscore.bce_loss(queries, entities, answers), plain))
        )


def test_candidates_of_an_empty_table_still_have_gradients():
    inputs = leaves([torch.ones(2, 4), torch.ones(0, 4), torch.ones(0)])
    scores = kgscore.score_candidates(*inputs[:2], torch.full((2, 3), -1), bias=inputs[2])
    gradients = torch.autograd.grad(scores, inputs, torch.ones(2, 3))
    assert (scores == -torch.inf).all()
    assert all(torch.equal(gradient, torch.zeros_like(x)) for gradient, x in zip(gradients, inputs, strict=True))
