import pytest
import torch
from torch.library import opcheck

import kgscore
from kgscore import AnswerIndex, Answers

from ..support import METRICS, assert_near, random_answers, random_operands, value_and_gradients, workspace

pytestmark = pytest.mark.tracing
ops = torch.ops.kgscore


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_op(queries, entities, bias, answers, target, metric):
    options = {"metric": metric, "bias": bias}
    loss = kgscore.score(queries, entities, activation="sigmoid", **options).mean()
    loss = loss + kgscore.bce_loss(queries, entities, answers, label_smoothing=0.1, **options)
    loss = loss + 3 * kgscore.cross_entropy(queries, entities, target, **options)
    loss = loss + kgscore.cross_entropy(queries, entities, answers, reduction="none", **options).square().mean()
    loss = loss + kgscore.score_candidates(queries, entities, target[:, None], **options).mean()
    ranks = kgscore.rank(queries, entities, target, exclude=answers, **options)
    return loss, ranks, *kgscore.topk(queries, entities, 4, exclude=answers, **options)


def assert_compiles(compiler, metric, batch_sizes=(128, 37)):
    compiled = torch.compile(every_op, fullgraph=True, dynamic=True, backend=compiler)
    for size in batch_sizes:
        leaves = [tensor.requires_grad_() for tensor in random_operands(size, 50, 8)]
        arguments = (*leaves, random_answers(size, 50), torch.randint(50, (size,)), metric)
        results = [function(*arguments) for function in (compiled, every_op)]
        actual, expected = ((*result, *torch.autograd.grad(result[0], leaves)) for result in results)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_near(ours.double(), theirs.double())


@pytest.mark.parametrize("metric", METRICS)
def test_every_op_traces_into_one_graph(one_per_device, metric):
    assert_compiles("aot_eager", metric)


def test_every_op_compiles_once_for_all_batch_sizes(one_per_device, native):
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_compiles("aot_eager", "dot")


def test_every_op_runs_under_inductor(one_per_device, native):
    assert_compiles("inductor", "dot")


def test_a_small_workspace_traces_too(one_per_device):
    with workspace(4096 if one_per_device != "reference" else 400_000):
        assert_compiles("aot_eager", "dot", batch_sizes=[37])


@pytest.mark.parametrize("norm", ["right", "weighted"])
def test_a_gcn_traces_into_one_graph(one_per_device, norm):
    model = kgscore.GCN([4, 6, 3], direction="fused" if norm == "right" else "given", residual=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes in (12, 37):
        graph = kgscore.Graph(torch.randint(nodes, (2, 5 * nodes)), nodes, norm=norm, self_loops=True)
        inputs = [torch.randn(nodes, 4), torch.rand(5 * nodes)]
        results = (value_and_gradients(lambda x, w, f=f, g=graph: f(x, g, w), inputs) for f in (compiled, model))
        for ours, theirs in zip(*results, strict=True):
            assert_near(ours, theirs)


def test_among_traces_into_one_graph(one_per_device, native):
    def call(queries, entities, answers, among):
        ids = kgscore.topk(queries, entities, 3, exclude=answers, among=among)[1]
        return kgscore.bce_loss(queries, entities, answers, among=among), ids

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = (*random_operands(6, 30, 4)[:2], random_answers(6, 30))
    torch.testing.assert_close(*(function(*arguments, torch.tensor([9, 2, 17, 4, 8])) for function in (compiled, call)))
    with pytest.raises(ValueError, match="among repeats an id"):
        compiled(*arguments, torch.tensor([9, 9, 17, 4, 8]))


def test_answers_are_built_inside_a_graph(one_per_device, native):
    index = AnswerIndex(torch.randint(5, (40, 3)))

    def loss(queries, entities, ids, labels):
        built = (index.tails(ids, ids), Answers.from_pairs(ids, ids, len(queries)), Answers.from_dense(labels))
        return sum(kgscore.bce_loss(queries, entities, answers) for answers in built)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs, ids, labels = random_operands(6, 5, 3)[:2], torch.randint(5, (6,)), torch.rand(6, 5) < 0.3
    actual, expected = (value_and_gradients(lambda q, e, f=f: f(q, e, ids, labels), inputs) for f in (compiled, loss))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(one_per_device, native, dtype):
    queries, entities, bias = random_operands(5, 20, 6)
    frozen = (queries, entities.to(dtype), bias)
    trained = tuple(tensor.clone().requires_grad_() for tensor in frozen)
    answers, target, wanted = random_answers(5, 20), torch.randint(20, (5,)), [True, True, False]
    sets, whole = (answers.starts, answers.ends, answers.ids), ("l2", 0, None)
    opcheck(ops.score, (*trained, "l2", "tanh", dtype))
    opcheck(ops.score_backward, (*frozen[:2], torch.randn(5, 20), None, "l2", None, wanted))
    for softmax, op in enumerate((ops.bce_loss, ops.cross_entropy)):
        mean, each = ((bool(softmax), *whole, 0.1, "torch", reduction) for reduction in ("mean", "none"))
        opcheck(op, (*trained, *sets, *mean))
        opcheck(op, (*trained, None, None, target, *each))
        opcheck(ops.loss_pass, (*frozen, *sets, None, None, *mean, wanted, torch.float32))
        opcheck(ops.loss_pass, (*frozen, *sets, torch.randn(5), torch.ones(5, 4).double(), *each, wanted, dtype))
    opcheck(ops.rank, (*frozen, *sets, target, None, "", "l2", "realistic"))
    opcheck(ops.rank, (*frozen, None, None, None, target, None, "", "l2", "bounds"))
    opcheck(ops.topk, (*frozen, *sets, None, "", *whole, 3))
    candidates = torch.randint(20, (5, 3), dtype=torch.int32)
    opcheck(ops.score_candidates, (*trained[:2], candidates, "l2"))
    opcheck(ops.score_candidates_backward, (*frozen[:2], torch.randn(5, 3), None, candidates, "l1", wanted))
    graph = kgscore.Graph(torch.randint(20, (2, 50)), 20)
    sides, weights = (*graph.incoming, *graph.outgoing), torch.rand(50, requires_grad=True)
    opcheck(ops.aggregate, (trained[1], weights, torch.randn(6, requires_grad=True), *sides, True, dtype))
    opcheck(ops.edge_dots, (trained[1], trained[1], *sides))


def test_opcheck_of_the_helper_ops():
    answers, ids = random_answers(5, 20), torch.randint(5, (9,))
    opcheck(ops.answers_from_pairs, (ids, ids, 5))
    opcheck(ops.answers_from_dense, (answers.to_dense(20),))
    opcheck(ops.answer_mask, (answers.starts, answers.ends, answers.ids, 3, 10))
    opcheck(ops.checked_ends, ("answers", answers.starts, answers.ends, answers.ids, 20))
    opcheck(ops.ids_in_range, ("ids", ids, 5, 0))
    opcheck(ops.chained_scores, (torch.randn(3, 1, 4), torch.randn(5, 4), "l1"))
