"""Checks of the ops under torch's tracers, which the tests and `bench.gpu_check` share."""

from functools import partial
from unittest.mock import patch

import torch
from torch.library import opcheck
from torch.profiler import ProfilerActivity
from torch.utils._pytree import tree_map_only

import kgscore
from kgscore.ops.dispatch import Op

from .support import assert_near, random_answers, random_operands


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


def assert_opcheck_passes(dtype):
    """Runs `opcheck` on the very arguments that the public functions and their backward passes give each op."""
    queries, entities, bias = random_operands(5, 20, 6)
    leaves = [tensor.requires_grad_() for tensor in (queries, entities.to(dtype), bias, torch.rand(50), torch.randn(6))]
    (queries, entities, bias, weights, shift), calls = leaves, []
    graph = kgscore.Graph(torch.randint(20, (2, 50)), 20, edge_type=torch.randint(5, (50,)), num_relations=5)
    run = Op.dispatched

    def record(op, call, keys=None):
        if keys is None:
            calls.append((op.registered, [getattr(call, name) for name in op.names]))
        return run(op, call, keys)

    with patch.object(Op, "dispatched", record), torch.profiler.profile(activities=[ProfilerActivity.CPU]):
        loss = every_op(queries, entities, bias, random_answers(5, 20), torch.randint(20, (5,)), "l2")[0]
        loss = loss + kgscore.aggregate(graph, entities, edge_weight=weights, bias=shift, activation="relu").sum()
        loss = loss + kgscore.aggregate(graph, entities, edge_weight=weights, relations=queries, reduce="max").sum()
        loss.backward()
    names = "score bce_loss cross_entropy rank topk score_candidates aggregate"
    backward = "score_backward loss_pass score_candidates_backward aggregate_backward"
    assert {op.name() for op, _ in calls} == {f"kgscore::{name}" for name in f"{names} {backward}".split()}
    for op, arguments in calls:
        trains = op.name().removeprefix("kgscore::") in names.split()
        opcheck(op, tree_map_only(torch.Tensor, partial(_leaf, trains), tuple(arguments)))


def _leaf(trains, tensor):
    return tensor.detach().clone().requires_grad_(trains and tensor.requires_grad)
