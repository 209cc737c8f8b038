"""Checks of the ops under torch's tracers, which the tests and `bench.gpu_check` share."""

import torch
from torch.library import opcheck

import kgscore

from .support import assert_near, random_answers, random_operands

ops = torch.ops.kgscore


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
    queries, entities, bias = random_operands(5, 20, 6)
    frozen = (queries, entities.to(dtype), bias)
    trained = tuple(tensor.clone().requires_grad_() for tensor in frozen)
    answers, target, wanted = random_answers(5, 20), torch.randint(20, (5,)), [True, True, False]
    sets, whole = (answers.starts, answers.ends, answers.ids), ("l2", 0, None)
    opcheck(ops.score, (*trained, "l2", None, "tanh", dtype))
    opcheck(ops.score_backward, (*frozen[:2], torch.randn(5, 20), None, "l2", None, None, wanted))
    for softmax, op in enumerate((ops.bce_loss, ops.cross_entropy)):
        mean, each = ((bool(softmax), *whole, None, 0.1, "torch", reduction) for reduction in ("mean", "none"))
        opcheck(op, (*trained, *sets, *mean))
        opcheck(op, (*trained, None, None, target, *each))
        opcheck(ops.loss_pass, (*frozen, *sets, None, None, *mean, wanted, torch.float32))
        opcheck(ops.loss_pass, (*frozen, *sets, torch.randn(5), torch.rand(5, 4).double() + 1, *each, wanted, dtype))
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
    graph = kgscore.Graph(torch.randint(20, (2, 50)), 20, edge_type=torch.randint(5, (50,)), num_relations=5)
    _, forward, backward, grouped, sources = graph.types
    groups = (*graph.incoming, forward, *graph.outgoing, backward, *grouped, sources)
    opcheck(
        ops.combine,
        (trained[1], trained[0], weights, None, None, *groups, "mul", "max", 0.0, True, torch.float32, *[False] * 3),
    )
    rows = (frozen[1], frozen[0], None, torch.randn(20, 6), None)
    opcheck(ops.combine_backward, (*rows, *groups, "complex", "sum", 0.0, True, dtype, *wanted))
