"""Each `check_` function runs on every process, and compares the sharded op with the single-process one."""

import inspect
import itertools

import pytest
import torch
import torch.distributed as dist

import kgscore
from kgscore import distributed
from kgscore.distributed import ShardedEntities
from kgscore.runtime.screening import screening

from ..support import METRICS, assert_near, random_answers, random_operands, value_and_gradients

N = 600
# By the number of processes: even, uneven and empty shards.
CUTS = {1: [(0, N)], 2: [(0, 301, N), (0, 0, N), (0, N, N)], 3: [(0, 200, 400, N), (0, 1, 1, N)]}
PATHS = [("auto", torch.float32), ("auto", torch.bfloat16), ("auto", torch.float64), ("reference", torch.float32)]


def own_spans():
    return [slice(*cuts[dist.get_rank() :][:2]) for cuts in CUTS[dist.get_world_size()]]


def check_losses(metric, backend, dtype):
    inputs, answers = random_operands(9, N, 10, dtype), random_answers(9, N)
    among = torch.randperm(N)[:150]
    padded, options = (
        among[:9].masked_fill(torch.arange(9) % 3 == 0, -100),
        {"weights": torch.rand(9), "exclude": random_answers(9, N)},
    )
    calls = [
        ("cross_entropy", padded, {"among": among}),
        ("cross_entropy", padded, {"label_smoothing": 0.1, **options}),
        ("bce_loss", answers, options),
        ("bce_loss", answers, {"label_smoothing": 0.1}),
        (
            "bce_loss",
            answers,
            {"label_smoothing": 0.2, "smoothing_rule": "pykeen", "reduction": "none", "among": among},
        ),
        ("score_candidates", torch.randint(-1, N, (9, 7)), {}),
        ("score_candidates", torch.randint(-1, N, (9, 7)), {"sparse_grad": True}),
        ("score", None, {"among": among, "sparse_grad": True}),
        ("cross_entropy", among[:9], {"among": among, "sparse_grad": True}),
        ("score", None, {"activation": "tanh"}),
        ("score", None, {"among": among.repeat(2)}),
        ("cross_entropy", torch.randint(N, (9,)), {}),
        ("cross_entropy", answers, {"label_smoothing": 0.1, "reduction": "none"}),
        ("cross_entropy", among[:9], {"label_smoothing": 0.1, "reduction": "sum", "among": among}),
    ]
    for span, (name, labels, options) in itertools.product(own_spans(), calls):

        def loss(ops, wrap, name=name, labels=labels, options=options):
            ids = [] if labels is None else [labels]
            return lambda q, e, b: getattr(ops, name)(q, wrap(e), *ids, bias=b, metric=metric, **options)

        upstream = torch.randn(loss(kgscore, lambda e: e)(*inputs).shape)
        with kgscore.use_backend(backend):
            whole = value_and_gradients(loss(kgscore, lambda e: e), inputs, upstream)
            shard = [inputs[0], inputs[1][span], inputs[2][span]]
            actual = value_and_gradients(loss(distributed, ShardedEntities), shard, upstream)
        for ours, theirs, rows in zip(actual, whole, (..., ..., span, span), strict=True):
            assert (ours.dtype, ours.is_sparse) == (theirs.dtype, theirs.is_sparse)
            ours, theirs = ours.to_dense(), theirs.to_dense()
            assert_near(
                ours,
                theirs[rows],
                max(2e-5, torch.finfo(ours.dtype).eps),
                theirs.nan_to_num(neginf=0).abs().max().item(),
            )


def check_rankings(metric, backend, dtype):
    queries, entities, bias = random_operands(9, N, 10, dtype)
    # Every row has copies in every shard.
    entities, bias = entities[torch.arange(N) % 90], bias[torch.arange(N) % 90]
    queries[0], bias[7] = torch.nan, -torch.inf
    among = torch.randperm(N)[:150]
    for span, subset, when in itertools.product(own_spans(), (None, among), ("never", "always")):
        table, options = (
            ShardedEntities(entities[span]),
            {"metric": metric, "exclude": random_answers(9, N), "among": subset},
        )
        calls = [("rank", among[:9], {"ties": "bounds"}), *(("topk", k, {}) for k in (0, 10, N + 5))]
        for name, argument, more in calls:
            with kgscore.use_backend(backend), screening(when):
                expected = getattr(kgscore, name)(queries, entities, argument, bias=bias, **options, **more)
                actual = getattr(distributed, name)(queries, table, argument, bias=bias[span], **options, **more)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("check", [check_losses, check_rankings])
def test_results_are_those_of_one_process(processes, check, metric, backend, dtype):
    processes.run(check, metric, backend, dtype)


def check_leading_axes():
    (queries, entities, _), ids = random_operands(6, N, 10), torch.randint(N, (2, 3, 4))
    queries, table = queries.view(2, 3, 10), ShardedEntities(entities[own_spans()[0]])
    for name, *arguments in [("score",), ("score_candidates", ids), ("rank", ids[..., 0]), ("topk", 4)]:
        expected = getattr(kgscore, name)(queries, entities, *arguments)
        torch.testing.assert_close(getattr(distributed, name)(queries, table, *arguments), expected)
    for name, labels in ("cross_entropy", ids[..., 0]), ("bce_loss", random_answers(6, N)):
        expected = getattr(kgscore, name)(queries, entities, labels, reduction="none")
        torch.testing.assert_close(getattr(distributed, name)(queries, table, labels, reduction="none"), expected)


def test_queries_may_have_leading_axes(processes):
    processes.run(check_leading_axes)


def check_a_whole_step(sparse):
    entities, relation, margin = torch.randn(N, 8), torch.randn(8), torch.tensor(0.5)
    ids, answers = torch.tensor([[0, 599], [300, 0], [1, 1]]), random_answers(3, N)

    def step(ops, table, rows, relation, margin):
        queries = rows.sum(1) * relation
        return ops.bce_loss(queries, table, answers, bias=margin) + ops.cross_entropy(queries, table, ids[:, 1])

    def sharded(rows, *others):
        table = ShardedEntities(rows)
        assert len(table) == N and torch.equal(table.lookup(ids), entities[ids])
        assert table.lookup(ids[:0]).shape == (0, 2, 8)
        return step(distributed, table, table.lookup(ids, sparse=sparse), *others)

    expected = value_and_gradients(lambda e, *others: step(kgscore, e, e[ids], *others), [entities, relation, margin])
    for span in own_spans():
        actual = value_and_gradients(sharded, [entities[span], relation, margin])
        for ours, theirs, rows in zip(actual, expected, (..., span, ..., ...), strict=True):
            assert_near(ours, theirs[rows], floor=theirs.abs().max().item())


@pytest.mark.parametrize("sparse", [False, True])
def test_lookups_and_shared_parameters_get_their_gradient_once(processes, sparse):
    processes.run(check_a_whole_step, sparse)


def check_a_decoder(decoder):
    entities, relations = torch.randn(N, 8), torch.randn(3, decoder.relation_width(8))
    triples = torch.stack([torch.randint(size, (40,)) for size in (N, 3, N)], 1)
    (heads, kinds, tails), known = triples.unbind(1), kgscore.AnswerIndex(triples)
    table, answers = ShardedEntities(entities[own_spans()[0]]), known.heads(kinds, tails)
    for name, *arguments in [
        ("forward",),
        ("bce_loss", answers),
        ("cross_entropy", heads),
        ("rank", heads),
        ("topk", 4),
        ("score_candidates", triples[:, ::2]),
    ]:
        method, vectors = getattr(decoder, name), (table.lookup(tails), relations[kinds])
        torch.testing.assert_close(*(method(*vectors, rows, *arguments, side="head") for rows in (table, entities)))
    sharded, whole = (kgscore.evaluate(decoder, rows, relations, triples, known=known) for rows in (table, entities))
    assert torch.equal(sharded.ranks, whole.ranks)
    with pytest.raises(TypeError, match="cannot be prepared"):
        decoder.prepare(table)
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match=r"evaluate needs the same arguments.*in the triples"):
            kgscore.evaluate(decoder, table, relations, triples[dist.get_rank() :], known=known)


@pytest.mark.parametrize(
    "decoder", [kgscore.ComplEx("halves"), kgscore.TransE(margin=2.0), kgscore.RotatE(layout="halves")], ids=str
)
def test_a_decoder_and_evaluate_take_a_sharded_table(processes, decoder):
    processes.run(check_a_decoder, decoder)


def check_a_masked_shard_and_no_queries():
    queries, entities, bias = random_operands(3, N, 8)
    bias[:401], span, target = -torch.inf, own_spans()[0], torch.tensor([450, 500, 599])
    table = ShardedEntities(entities[span])
    actual = value_and_gradients(lambda q: distributed.cross_entropy(q, table, target, bias=bias[span]), [queries])
    expected = value_and_gradients(lambda q: kgscore.cross_entropy(q, entities, target, bias=bias), [queries])
    torch.testing.assert_close(actual, expected)
    # One triple, whose columns are strided though they have a single element, and a bias on one shard only.
    triple, first_only = torch.tensor([[1, 2, 3]]), None if dist.get_rank() else torch.zeros(len(table.local_rows))
    ranks = distributed.rank(table.lookup(triple[:, 0]), table, triple[:, 2], bias=first_only)
    assert torch.equal(ranks, kgscore.rank(entities[1:2], entities, triple[:, 2]))
    assert distributed.rank(queries[:0], table, target[:0]).shape == (0,)
    assert distributed.topk(queries[:0], table, 3)[1].shape == (0, 3)
    assert distributed.cross_entropy(queries[:0], table, target[:0], reduction="sum") == 0


def test_a_masked_shard_and_no_queries(processes):
    processes.run(check_a_masked_shard_and_no_queries)


def elements_sent(num_entities):
    table, sent = ShardedEntities(torch.randn(num_entities, 8, requires_grad=True)), []
    reduce, gather = dist.all_reduce, dist.all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda x, **options: (sent.append(x.numel()), reduce(x, **options)))
        patch.setattr(dist, "all_gather", lambda out, x, group: (sent.append(x.numel()), gather(out, x, group)))
        distributed.cross_entropy(table.lookup(torch.arange(16)), table, torch.arange(16)).backward()
    return sum(sent)


def test_traffic_does_not_grow_with_the_table(processes):
    small, large = (processes.run(elements_sent, rows)[0] for rows in (20, 20_000))
    assert 2 * 16 * 8 < small == large < 3 * 16 * 8 + 32


@pytest.mark.parametrize("name", ["bce_loss", "cross_entropy", "rank", "topk", "score", "score_candidates"])
def test_the_signatures_are_the_single_process_ones(name):
    ours, theirs = (inspect.signature(getattr(ops, name)).parameters.values() for ops in (distributed, kgscore))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
