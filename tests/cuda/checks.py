"""What `bench.gpu_check` checks with nothing but torch: python -m tests.cuda.checks cuda|cpu NAME

Each check yields its cases, as a name and a function. They run as a user's calls do. The op tests set a default device
on CUDA, which sends every op through the dispatcher.
"""

import copy
import os
import re
import subprocess
import sys
import tempfile
import traceback
from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import torch.nn.functional as F

import kgscore
from bench.harness.data import generated_graph, write_graph
from kgscore.kernels.cuda.routes import ROUTES, taking
from kgscore.runtime.screening import screening

from ..support import (
    DTYPES,
    METRICS,
    assert_matches_reference,
    assert_near,
    differentiable_calls,
    drawing_on_the_cpu,
    matmul_flag,
    random_answers,
    random_operands,
    value_and_gradients,
    workspace,
)
from ..tracing import assert_compiles, assert_opcheck_passes


def assert_ranks_as_in_float64(queries, entities, metric):
    """A pair whose two scores are within float32's rounding may fall either way."""
    options = {"metric": metric, "exclude": random_answers(len(queries), len(entities))}
    precise = queries.double(), entities.double()
    scores, ids = kgscore.topk(queries, entities, 5, **options)
    assert_near(scores, kgscore.reference.topk(*precise, 5, **options)[0])
    assert_near(scores, kgscore.reference.score_candidates(*precise, ids, metric=metric))
    best, worst = kgscore.rank(queries, entities, ids[:, 3], ties="bounds", **options)
    assert (best <= 4).all() and (worst >= 4).all() and (best >= 3).any()
    with screening("always"):
        assert all(map(torch.equal, kgscore.topk(queries, entities, 5, **options), (scores, ids)))
        assert torch.equal(kgscore.rank(queries, entities, ids[:, 3], ties="bounds", **options)[0], best)


def assert_every_op(shape, dtype, metric, tolerance=2e-5):
    inputs = random_operands(*shape, dtype, metric)
    inputs[1][-1] = inputs[0][-1]  # a pair at distance 0
    for call in differentiable_calls(*shape[:2], metric, label_smoothing=0.1).values():
        assert_matches_reference(call, inputs, tolerance, floor=1e-2 / shape[0])
    assert_matches_reference(lambda ops, q, e: ops.score(q, e, metric=metric), inputs[:2], tolerance)
    assert_ranks_as_in_float64(*inputs[:2], metric)


def under(context, function, *arguments):
    with context:
        function(*arguments)


def precisions(device):
    shape = (70, 2403, 40) if device == "cuda" else (9, 131, 8)
    for metric, dtype, rows in product(METRICS, DTYPES, (1, shape[0])):
        yield f"{metric}, {dtype}, B = {rows}", partial(assert_every_op, (rows, *shape[1:]), dtype, metric)
    for metric in ("dot", "l2"):
        yield (
            f"{metric}, tf32",
            partial(under, matmul_flag("fp32_precision", "tf32"), assert_every_op, shape, torch.float32, metric, 5e-3),
        )
        yield (
            f"{metric}, autocast",
            partial(
                under,
                torch.autocast(device, torch.bfloat16),
                assert_every_op,
                shape,
                torch.float32,
                metric,
                2e-2 if metric == "dot" else 2e-5,
            ),
        )
    yield (
        "float16 sums allowed",
        partial(under, matmul_flag("allow_fp16_accumulation", True), assert_every_op, shape, torch.float16, "dot"),
    )


def beyond_the_workspace(device):
    def check(dtype, loss):
        count = 2_200_003 if device == "cuda" else 4003
        inputs, target = random_operands(64, count, 64, dtype)[:2], torch.randint(count, (64,))
        answers = kgscore.Answers.from_pairs(torch.arange(64, device=device), target, 64)
        fused, plain = {
            "bce": (
                lambda q, e: kgscore.bce_loss(q, e, answers, reduction="sum") / 1024,
                lambda q, e: (F.softplus(q @ e.T).sum() - (q * e[target]).sum()) / 1024,
            ),
            "cross-entropy": (
                lambda q, e: kgscore.cross_entropy(q, e, target),
                lambda q, e: F.cross_entropy(q @ e.T, target),
            ),
        }[loss]
        with workspace(256_000_000 if device == "cuda" else 400_000):
            assert inputs[1].nbytes > kgscore.workspace_limit()
            actual = value_and_gradients(fused, inputs)
        for ours, theirs in zip(actual, value_and_gradients(plain, [x.double() for x in inputs]), strict=True):
            assert_near(ours, theirs, max(1e-4, torch.finfo(dtype).eps))

    for dtype, loss in product(DTYPES, ("bce", "cross-entropy")):
        yield f"{loss}, {dtype}", partial(check, dtype, loss)


def routes(device):
    shapes = [(70, 2403, 72), (300, 1001, 256), (33, 700, 300)] if device == "cuda" else [(9, 70, 64)]
    for name, shape in product(ROUTES, shapes):
        for dtype in DTYPES[1:] if name == "fused" else DTYPES[:1]:
            yield f"{name}, {shape}, {dtype}", partial(under, taking(name), assert_every_op, shape, dtype, "dot")


def edges(device):
    """Small shapes that reach the tail of every kernel, for the sanitizers."""
    shapes = [((67, 131, 35), torch.float32), ((3, 2261, 12), torch.bfloat16), ((9, 1030, 4), torch.float16)]
    for (shape, dtype), metric in product(shapes, METRICS):
        yield f"{metric}, {shape}", partial(assert_every_op, shape, dtype, metric)
    for shape, dtype in [*shapes, ((9, 70, 259), torch.float32)]:
        all_routes = taking(*ROUTES, least_queries=1, least_width=1)
        yield f"tensor cores, {shape}", partial(under, all_routes, assert_every_op, shape, dtype, "dot")
    yield "chunks", partial(under, workspace(20_000), assert_every_op, (6, 1500, 12), torch.float16, "dot")

    def relational(reduce):
        edges, types, mask = torch.randint(9, (2, 700)), torch.randint(3, (700,)), torch.rand(700) < 0.9
        graph, options = kgscore.Graph(edges, 9, edge_type=types), {"message": "complex", "reduce": reduce}
        assert_matches_reference(
            lambda ops, x, r, w: ops.aggregate(graph, x, relations=r, edge_weight=w, edge_mask=mask, **options),
            [torch.randn(2, 9, 6), torch.randn(2, 3, 6), torch.randn(700)],
        )

    for reduce in ("sum", "max"):
        yield f"relations, {reduce}", partial(relational, reduce)

    def crowded():
        inputs = [rows + 100 for rows in random_operands(70, 140, 6)[:2]]
        assert_matches_reference(lambda ops, q, e: ops.score(q, e, metric="l2"), inputs)

    def graph():
        hub = kgscore.Graph(torch.randint(30, (2, 900)) // torch.randint(1, 9, (2, 900)), 30, norm="weighted")
        assert_matches_reference(
            lambda ops, x, w: ops.aggregate(hub, x, edge_weight=w), [torch.randn(30, 37), torch.rand(900)]
        )

    yield "near pairs", crowded
    yield "aggregate", graph


def opcheck_and_compiler(device):
    for dtype in DTYPES[:2]:
        yield f"opcheck, {dtype}", partial(assert_opcheck_passes, dtype)
    yield "every op under inductor", partial(assert_compiles, "inductor", "dot")


def one_rank(device):
    def check(name, *arguments):
        inputs, sharded = random_operands(9, 600, 10)[:2], getattr(kgscore.distributed, name)
        ops = (
            lambda q, e: sharded(q, kgscore.distributed.ShardedEntities(e), *arguments),
            lambda q, e: getattr(kgscore, name)(q, e, *arguments),
        )
        results = [op(*inputs) if name in ("rank", "topk") else value_and_gradients(op, inputs) for op in ops]
        torch.testing.assert_close(*results)

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        kind = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(kind, store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        target = torch.randint(600, (9,))
        calls = {
            "bce_loss": random_answers(9, 600),
            "cross_entropy": target,
            "rank": target,
            "topk": 5,
            "score_candidates": target[:, None],
        }
        for name, argument in calls.items():
            yield f"{name} on {kind}", partial(check, name, argument)
        dist.destroy_process_group()


def train_command(device):
    def check():
        with tempfile.TemporaryDirectory() as folder:
            data = os.environ.get("KGSCORE_GRAPH") or write_graph(
                generated_graph(100 if device == "cuda" else 30), folder
            )
            options = ["--dim=200", "--n3=0.05"] if "KGSCORE_GRAPH" in os.environ else ["--dim=64", "--n3=0.005"]
            command = [sys.executable, "-m", "kgscore", "train", data, f"--device={device}", "--epochs=5", *options]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(f"```\n{done.stdout}```")
        assert done.returncode == 0 and f" on {kgscore.backend(device)}" in done.stdout
        assert float(re.search(r"filtered test MRR (\S+)", done.stdout)[1]) > 0.3

    yield "five epochs of ComplEx", check


def graph4nlp(device):
    from kgscore.compat.graph4nlp import DistMultLayer

    def check():
        layer, (heads, table, _), relations = (
            DistMultLayer().to(device),
            random_operands(64, 9001, 64),
            torch.randn(64, 64),
        )
        labels = random_answers(64, 9001).to_dense(9001).float()
        plain = ((heads * relations) @ table.T).sigmoid()
        assert_near(layer(heads, relations, table), plain)
        assert_near(layer.loss(heads, relations, table, labels), F.binary_cross_entropy(plain, labels))

    yield "DistMultLayer", check


def pyg(device):
    from torch_geometric import nn as host

    from kgscore.compat import pyg

    def twins(name, *arguments):
        ours, theirs = (getattr(module, name)(*arguments).to(device) for module in (pyg, host))
        ours.load_state_dict(theirs.state_dict())
        return ours, theirs

    def test(name):
        triples = [torch.randint(size, (90,)) for size in (300, 4, 300)]
        torch.testing.assert_close(
            *(model.test(*triples, 300, log=False) for model in twins(name, 300, 4, 16)), rtol=1e-3, atol=0
        )

    def convolution():
        x, edges = torch.randn(3000, 64), torch.randint(3000, (2, 20000))
        for ours, theirs in zip(
            *(value_and_gradients(lambda x, f=f: f(x, edges), [x]) for f in twins("GCNConv", 64, 64)), strict=True
        ):
            assert_near(ours, theirs)

    for name in ("DistMult", "ComplEx", "TransE", "RotatE"):
        yield f"{name}.test", partial(test, name)
    yield "GCNConv", convolution


def pykeen(device):
    from pykeen import evaluation, models, training, triples

    from kgscore.compat import pykeen

    def check():
        data = generated_graph(12)
        factory = triples.CoreTriplesFactory.create(data.train, len(data.entities), len(data.relations))
        first, results = (
            models.ComplEx(triples_factory=factory, embedding_dim=16, loss="bcewithlogits", random_seed=1),
            [],
        )
        for loop, evaluator in ((pykeen, pykeen), (training, evaluation)):
            model, quiet = copy.deepcopy(first).to(device), {"use_tqdm": False, "batch_size": 256}
            torch.manual_seed(0)
            trainer = loop.LCWATrainingLoop(model=model, triples_factory=factory, automatic_memory_optimization=False)
            losses = trainer.train(factory, num_epochs=2, pin_memory=False, **quiet)
            metrics = evaluator.RankBasedEvaluator().evaluate(
                model, data.test, additional_filter_triples=[data.train], **quiet
            )
            results.append([*losses, metrics.get_metric("mr")])
        torch.testing.assert_close(*results, rtol=1e-3, atol=0)

    yield "ComplEx, trained and evaluated", check


CHECKS = {
    check.__name__: check
    for check in (
        precisions,
        beyond_the_workspace,
        routes,
        edges,
        opcheck_and_compiler,
        one_rank,
        train_command,
        graph4nlp,
        pyg,
        pykeen,
    )
}


def main(device, name):
    """Whether any case failed."""
    assert kgscore.backend(device) != "reference"
    failed = False
    # PyKEEN and the generated graph draw numbers of their own, which have to stay on the CPU.
    with nullcontext() if name in ("pykeen", "train_command") else drawing_on_the_cpu(device):
        for label, case in CHECKS[name](device):
            torch.manual_seed(0)
            try:
                case()
                print(f"- {label}: passed")
            except Exception:
                failed = True
                print(f"- {label}: FAILED\n```\n{traceback.format_exc()}```")
                if device == "cuda":
                    torch.cuda.synchronize()  # after a fault in a kernel this raises too, and ends the check
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
