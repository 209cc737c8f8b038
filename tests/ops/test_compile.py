import pytest
import torch
from torch.library import opcheck

import kgscore
from kgscore import AnswerIndex, Answers

from ..support import METRICS, assert_near, random_answers, random_operands, value_and_gradients, workspace
from ..tracing import assert_compiles, assert_opcheck_passes

pytestmark = pytest.mark.tracing
ops = torch.ops.kgscore


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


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


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_relational_aggregation_traces_into_one_graph(one_per_device, reduce):
    def layer(graph, mask, x, relations):
        return kgscore.aggregate(graph.reversed(), x, relations=relations, reduce=reduce, edge_mask=mask)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    graph = kgscore.Graph(torch.randint(12, (2, 60)), 12, edge_type=torch.randint(3, (60,)), num_relations=3)
    mask, inputs = torch.rand(60) < 0.7, [torch.randn(2, 12, 4), torch.randn(2, 3, 4)]
    results = (value_and_gradients(lambda *rows, f=f: f(graph, mask, *rows), inputs) for f in (compiled, layer))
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
    assert_opcheck_passes(dtype)


def test_opcheck_of_the_helper_ops():
    answers, ids = random_answers(5, 20), torch.randint(5, (9,))
    opcheck(ops.answers_from_pairs, (ids, ids, 5))
    opcheck(ops.answers_from_dense, (answers.to_dense(20),))
    opcheck(ops.answer_mask, (answers.starts, answers.ends, answers.ids, 3, 10))
    opcheck(ops.checked_ends, ("answers", answers.starts, answers.ends, answers.ids, 20))
    opcheck(ops.ids_in_range, ("ids", ids, 5, 0))
    opcheck(ops.ordered_scores, (torch.randn(3, 1, 4), torch.randn(5, 4), "l1"))
