"""Every op against the float64 reference, over shapes, strides, dtypes, thread counts and workspaces."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kgscore

from ..support import (
    DIFFERENTIABLE,
    DTYPES,
    LAYOUTS,
    LOSSES,
    METRICS,
    TIES,
    assert_matches_reference,
    assert_near,
    differentiable_calls,
    random_answers,
    random_operands,
    threads,
    workspace,
)

pytestmark = pytest.mark.usefixtures("backend")

problems = {
    "shape": st.tuples(st.integers(1, 110), st.integers(1, 600), st.integers(1, 80)),
    "metric": st.sampled_from(METRICS),
    "dtypes": st.tuples(*[st.sampled_from(DTYPES)] * 3),
    "layouts": st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    "num_threads": st.integers(1, 3),
    "seed": st.integers(0, 2**31),
}


def stored_as(tensors, dtypes, layouts):
    return [LAYOUTS[layout](tensor.to(dtype)) for tensor, dtype, layout in zip(tensors, dtypes, layouts, strict=True)]


def assert_same_rankings(queries, entities, bias, metric, k=5, ties="realistic"):
    """For small integers, whose scores are exact in any arithmetic and tie often."""
    shape = len(queries), len(entities)
    target = torch.randint(shape[1], (shape[0], 3))[:, 2]
    options = {"metric": metric, "exclude": random_answers(*shape)}
    # A bias would separate, in float64, roots that float32 rounds together.
    bias = None if metric in ("l2", "modulus") else bias
    precise = {**options, "bias": bias if bias is None else bias.double()}
    ranks = kgscore.rank(queries, entities, target, ties=ties, bias=bias, **options)
    scores, ids = kgscore.topk(queries, entities, k, bias=bias, **options)
    assert torch.equal(ranks, kgscore.reference.rank(queries.double(), entities.double(), target, ties=ties, **precise))
    expected_scores, expected_ids = kgscore.reference.topk(queries.double(), entities.double(), k, **precise)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(scores, expected_scores.float(), rtol=1e-5 if metric == "modulus" else 2e-7, atol=0)


def small_integers(shape, metric):
    queries, entities, bias = (
        torch.randint(-3, 4, tensor.shape).float() for tensor in random_operands(*shape, metric=metric)
    )
    if metric == "modulus":  # each root is 0 or 10: exact in any order of sums, and beyond the biases' spread
        for rows in (queries, entities):
            rows[:, 1::2] = 8 * (rows[:, ::2] > 0)
            rows[:, ::2] = 6 * (rows[:, ::2] > 0)
    return queries, entities, bias


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@given(**problems, reduction=st.sampled_from(["mean", "sum", "none"]), smoothing=st.sampled_from([0.0, 0.2]))
def test_values_and_gradients(op, shape, metric, dtypes, layouts, num_threads, seed, reduction, smoothing):
    torch.manual_seed(seed)
    call = differentiable_calls(*shape[:2], metric, reduction=reduction, label_smoothing=smoothing)[op]
    inputs = stored_as(random_operands(*shape, metric=metric), dtypes, layouts)[: 2 + seed % 2]
    with threads(num_threads):
        assert_matches_reference(call, inputs, floor=1e-2 / shape[0] if "entropy" in op else 0)


@given(**problems, k=st.integers(0, 90), ties=st.sampled_from(TIES))
def test_rankings(shape, metric, dtypes, layouts, num_threads, seed, k, ties):
    torch.manual_seed(seed)
    with threads(num_threads):
        assert_same_rankings(*stored_as(small_integers(shape, metric), dtypes, layouts), metric, k, ties)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((70000, 3, 4), marks=pytest.mark.slow),
        pytest.param((3, 70000, 4), marks=pytest.mark.slow),
        *[(7, 67, width) for width in (0, 1, 3, 46, 201, 530)],
        (0, 5, 3),
        (400, 90, 12),
        (130, 300, 24),
    ],
    ids=str,
)
def test_awkward_shapes(shape, metric):
    inputs = [LAYOUTS["offset"](tensor) for tensor in random_operands(*shape, metric=metric)]
    # These metrics' gradients add up terms of size 1 that mostly cancel, so a long sum shows float32's rounding.
    long_sums = metric in ("l1", "modulus") and (shape[2] > 200 or max(shape) > 10_000)
    for call in differentiable_calls(*shape[:2], metric).values():
        assert_matches_reference(call, inputs, tolerance=2e-4 if long_sums else 2e-5)
    assert_same_rankings(*small_integers(shape, metric), metric)


@pytest.mark.edges
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((67, 131, 35), torch.float32, "contiguous"),
        ((3, 261, 12), torch.bfloat16, "contiguous"),
        ((5, 1030, 5), torch.float16, "transposed"),
    ],
    ids=str,
)
def test_just_past_a_tile(shape, dtype, layout, metric):
    calls = differentiable_calls(*shape[:2], metric, label_smoothing=0.1)
    inputs = stored_as(random_operands(*shape, metric=metric), [dtype] * 3, [layout] * 3)
    inputs[1][-1] = inputs[0][-1]  # a pair at distance 0
    for op in ("score", "bce_loss", "soft_cross_entropy"):
        assert_matches_reference(calls[op], inputs)
    assert_same_rankings(*stored_as(small_integers(shape, metric), [dtype] * 3, [layout] * 3), metric)


def test_an_empty_table():
    queries = torch.ones(2, 3, requires_grad=True)
    scores = kgscore.score(queries, torch.ones(0, 3))
    loss = kgscore.bce_loss(queries, torch.ones(0, 3), random_answers(2, 0), reduction="sum")
    (scores.sum() + loss).backward()
    assert (scores.shape, loss.item()) == ((2, 0), 0)
    assert (queries.grad == 0).all()


@pytest.mark.parametrize("metric", METRICS)
def test_expanded_rows(metric):
    for call in differentiable_calls(5, 40, metric).values():
        queries, entities, _ = random_operands(5, 40, 10)
        assert_near(call(kgscore, queries[:1].expand(5, 10), entities), call(kgscore, queries[[0] * 5], entities))
        assert_near(call(kgscore, queries, entities[:1].expand(40, 10)), call(kgscore, queries, entities[[0] * 40]))


# From the smallest workspace up, the losses recompute everything, then keep the gradients, then keep panels of scores.
@pytest.mark.parametrize(
    ("shape", "limit"),
    [((20, 500, 12), 20_000), ((60, 500, 12), 60_000), ((130, 300, 12), 150_000), ((400, 70, 4), 90_000)],
    ids=str,
)
@pytest.mark.parametrize("metric", METRICS)
def test_a_small_workspace_changes_only_the_rounding(native, metric, shape, limit):
    calls = differentiable_calls(*shape[:2], metric, label_smoothing=0.1)
    with workspace(limit):
        for op, dtype in zip(LOSSES, [torch.float32, torch.float32, torch.bfloat16], strict=True):
            assert_matches_reference(calls[op], random_operands(*shape, dtype))


@pytest.mark.parametrize("metric", METRICS)
def test_the_reference_gives_the_same_in_many_tiles(metric):
    with kgscore.use_backend("reference"), workspace(120_000):
        for call in differentiable_calls(30, 50, metric, label_smoothing=0.1).values():
            assert_matches_reference(call, random_operands(30, 50, 4))
        assert_same_rankings(*small_integers((30, 50, 4), metric), metric)
        half = random_operands(30, 50, 4, torch.bfloat16)
        # The slope is taken from the rounded result, as torch takes it.
        tanh = lambda ops, q, e, b: ops.score(q, e, bias=b, metric=metric, activation="tanh")  # noqa: E731
        assert_matches_reference(tanh, half, tolerance=2**-6, floor=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("num_queries", "width"), [(1, 7), (1, 37), (3, 32), (4, 21)])
def test_few_queries(native, num_queries, width, metric, dtype):
    """They take paths of their own, forward and backward. One entity lies on a query and one beside it."""
    queries, entities, bias = random_operands(num_queries, 290, width, dtype, metric)
    entities[5], entities[288] = queries[0], queries[-1] * 1.05
    for op, call in differentiable_calls(num_queries, 290, metric).items():
        assert_matches_reference(call, [queries, entities, bias], floor=1e-2 if "entropy" in op else 0)
    alone, in_a_batch = (
        kgscore.topk(rows, entities, 290, metric=metric) for rows in (queries[:1], queries.repeat(7, 1))
    )
    assert all(torch.equal(one[0], many[0]) for one, many in zip(alone, in_a_batch, strict=True))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("shape", "limit"),
    [((6, 1500, 12), 20_000), ((40, 300, 4), 30_000), ((900, 9, 4), 30_000), ((2, 8300, 4), 10**8)],
    ids=str,
)
def test_16_bit_tables_in_chunks_groups_and_slots(native, shape, limit, reduction, dtype):
    calls = differentiable_calls(*shape[:2], label_smoothing=0.1, reduction=reduction)
    with workspace(limit):
        for op in ("score", "bce_loss", "soft_cross_entropy"):
            assert_matches_reference(calls[op], random_operands(*shape, dtype))
