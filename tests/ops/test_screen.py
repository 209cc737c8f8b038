"""Screening never changes a bit of `rank` or `topk`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kgscore
from kgscore.runtime.screening import screening

from ..marks import has_screen, on_cpu, on_cuda, only_if
from ..support import DTYPES, LAYOUTS, METRICS, random_answers, random_operands, threads, workspace

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("metric", METRICS), only_if(has_screen)]


def results(queries, table, target, k, **options):
    ranks = kgscore.rank(queries, table, target, ties="bounds", **options)
    scores, ids = kgscore.topk(queries, table, k, **options)
    return ranks.nan_to_num(-1), scores.view(torch.int32), ids


def assert_unchanged(queries, entities, metric, target=None, k=10, when="always", **options):
    target = torch.randint(len(entities), (len(queries),)) if target is None else target
    with screening("never"):
        expected = results(queries, entities, target, k, metric=metric, **options)
    with screening(when):
        for table in (entities, kgscore.prepare(entities, metric=metric)):
            for ours, exact in zip(results(queries, table, target, k, metric=metric, **options), expected, strict=True):
                assert torch.equal(ours, exact)


def spoil(value, share):
    return lambda x: x.masked_fill(torch.rand(x.shape) < share, value)


def one_huge_coordinate(x):
    return x.scatter(1, torch.randint(x.shape[1], (len(x), 1)), 1e4)


# Each makes hard rows out of normal ones.
HARD = {
    "plain": lambda x: x,
    "duplicates": lambda x: x[torch.arange(len(x)) % 50],
    "near_duplicates": lambda x: x[torch.arange(len(x)) % 50] * (1 + 2e-7 * torch.randn(x.shape)),
    "one_cluster": lambda x: 1 + 1e-4 * x,
    "one_huge_coordinate": one_huge_coordinate,
    "very_different_norms": lambda x: x * 10 ** (60 * torch.rand(len(x), 1) - 35),
    "zero_rows": lambda x: x * (torch.rand(len(x), 1) < 0.7),
    "all_zero": torch.zeros_like,
    "sparse": spoil(0, 0.95),
    "subnormal": lambda x: x * 1e-41,
    "squares_underflow": lambda x: x * 3e-23,
    "barely_screened": lambda x: x * 1e-11,
    "near_overflow": lambda x: x * 1e17,
    "squares_overflow": lambda x: x * 3e19,
    "infinities": lambda x: spoil(torch.inf, 2e-4)(spoil(-torch.inf, 2e-4)(x)),
    "nan": spoil(torch.nan, 2e-5),
    # The largest integer sums, which would show saturation or wrapping.
    "signs": torch.sign,
    "constant_rows": lambda x: x[:, :1].expand_as(x).clone(),
    # The codes are exact, so only the slack for float32 rounding keeps the bound true.
    "exact_codes": lambda x: ((x * 90).round().clamp(-127, 127) * (1 + 2**-7)).index_fill(
        1, torch.tensor([0]), 127 * (1 + 2**-7)
    ),
    # Every coordinate rounds the same way, which makes the Cauchy-Schwarz bound nearly tight.
    "aligned_errors": lambda x: (100.499 + 0.002 * torch.rand(len(x), 1) + 0 * x).index_fill(1, torch.tensor([0]), 127),
}


@pytest.mark.parametrize("kind", HARD)
def test_hard_rows(metric, kind):
    queries, entities, bias = random_operands(7, 2300, 36)
    hard = HARD[kind](torch.cat([queries, entities]))
    assert_unchanged(hard[:7], hard[7:], metric, exclude=random_answers(7, 2300))
    assert_unchanged(torch.cat([queries[:4], hard[7:10]]), hard[7:], metric, bias=bias)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 1e7, -3e38])
def test_hard_biases(metric, value):
    queries, entities, bias = random_operands(7, 2300, 20)
    assert_unchanged(queries, entities, metric, bias=spoil(value, 0.003)(bias))
    assert_unchanged(queries, entities, metric, bias=spoil(value, 0.999)(bias))


@pytest.mark.parametrize("width", [79, 80, 81, 2000])
def test_wide_rows_do_not_overflow_the_integer_sums(metric, width):
    entities = torch.randn(150, 1).sign() * (1 + 0.05 * torch.rand(150, width))
    entities[::3] *= torch.rand(50, width) < 0.1
    assert_unchanged(entities[:7], entities, metric)


@pytest.mark.edges
@pytest.mark.parametrize(("num_queries", "num_entities"), [(1, 1), (17, 257), (129, 130), (3, 2177)])
def test_just_past_a_screened_tile(metric, num_queries, num_entities):
    queries, entities, bias = random_operands(num_queries, num_entities, 33)
    assert_unchanged(queries, entities, metric, bias=bias, exclude=random_answers(num_queries, num_entities))


@given(
    shape=st.tuples(st.integers(0, 20), st.integers(1, 700), st.integers(1, 100)),
    k=st.sampled_from([1, 10, 33, 70, 1000]),
    kinds=st.lists(st.sampled_from(list(HARD)), min_size=2, max_size=2),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    resources=st.tuples(st.integers(1, 3), st.sampled_from([20_000, 10**8])),
    seed=st.integers(0, 2**16),
)
def test_any_call(metric, shape, k, kinds, dtype, layout, resources, seed):
    torch.manual_seed(seed)
    queries, entities, bias = random_operands(*shape)
    queries, entities = (HARD[kind](rows).to(dtype) for kind, rows in zip(kinds, (queries, entities), strict=True))
    options = {"bias": bias if seed % 2 else None, "exclude": random_answers(*shape[:2])}
    with threads(resources[0]), workspace(resources[1]):
        assert_unchanged(queries, LAYOUTS[layout](entities), metric, k=k, **options)


@pytest.mark.parametrize("easy_share", [0, 0.8, 1])
@on_cpu
def test_a_call_that_divides_its_queries_between_the_paths(backend, metric, easy_share):
    queries, entities, _ = random_operands(400, 9000, 128)
    target = torch.randint(9000, (400,))
    easy = torch.rand(400) < easy_share
    # An easy query stands near its target. A zero one ties every dot product, so that top-k gives it up too.
    queries = torch.where(easy[:, None], entities[target] + queries, queries * (torch.rand(400, 1) < 0.5))
    assert_unchanged(queries, entities, metric, target, when="automatic", exclude=random_answers(400, 9000))


@pytest.mark.parametrize("clustered", [False, True])
@on_cpu
def test_wide_rows_whose_path_is_chosen_by_a_trial(backend, metric, clustered):
    queries, entities, _ = random_operands(600, 1500, 1000)
    if clustered:  # ten entities stand out for each query, so the trial succeeds
        centres = 3 * torch.randn(150, 1000)
        queries, entities = queries + centres[torch.arange(600) % 150], entities + centres.repeat(10, 1)
    assert_unchanged(queries, entities, metric, when="automatic")


@pytest.mark.parametrize("when", ["automatic", "always"])
@on_cpu
def test_threads_that_divide_the_queries_and_share_the_codes(backend, metric, when):
    queries, entities, bias = random_operands(300, 3000, 64)
    target = torch.randint(3000, (300,))
    with threads(2):
        assert_unchanged(
            entities[target] + queries,
            entities,
            metric,
            target,
            when=when,
            bias=bias / 9,
            exclude=random_answers(300, 3000),
        )


@pytest.mark.parametrize("when", ["always", "automatic"])
@only_if(lambda backend, when: when == "always" or not backend.startswith("cuda"))
def test_the_codes_decide_most_pairs(backend, metric, when):
    """Without this, the tests above would pass with a screen that rescored everything, or that never ran."""
    queries, entities, _ = random_operands(1, 12000, 64)
    with screening(when):
        prepared = kgscore.prepare(entities, metric=metric)
        best = kgscore.topk(queries, prepared, 5)[1]
        worst = kgscore.score(queries, entities, metric=metric)[0].argsort()[:6000]
        # Against the rules: only the codes now hide these rows. CUDA's top-k scores its first 2,048 exactly.
        prepared.entities[worst[worst >= 2048]] = torch.nan
        assert kgscore.rank(queries, prepared, best[:, -1]).item() == 5
        assert torch.equal(kgscore.topk(queries, prepared, 5)[1], best)
    with screening("never"):
        assert kgscore.rank(queries, prepared, best[:, -1]).isnan()


@on_cpu
def test_a_large_batch_is_screened_by_default_without_being_prepared(backend, metric):
    queries, entities, _ = random_operands(256, 12000, 64)
    target = torch.randint(12000, (256,))
    queries = entities[target] + queries / 4
    # The kernels count the queries that the screen has settled.
    screened = torch.ops.kgscore_cpu.screened_queries
    for when, share in (("automatic", 1), ("never", 0)):
        before = screened()
        with screening(when):
            kgscore.rank(queries, entities, target, metric=metric)
            assert screened() - before == 256 * share
            kgscore.topk(queries, entities, 10, metric=metric)
            assert screened() - before >= 500 if share else screened() == before


@pytest.mark.parametrize("kind", ["ascending", "crowded", "clustered", "masked_at_first"])
@pytest.mark.parametrize("num_threads", [1, 3])
@on_cpu
def test_topk_stays_screened_where_many_entities_are_candidates(backend, metric, kind, num_threads):
    queries, entities, _ = random_operands(4, 9000, 64)
    order = torch.arange(9000.0)
    bias = {
        "ascending": order,  # each entity beats all the earlier ones
        "crowded": -1e3 * (order % 3 > 0),
        "clustered": -1e3 * (order >= 500),
        "masked_at_first": torch.zeros(9000).masked_fill(order < 8000, -torch.inf),
    }[kind]
    if kind == "crowded":  # hundreds of intervals overlap the tenth best's
        entities[::3] = entities[0] + 0.15 * entities[::3]
    if kind == "clustered":  # more of them than a list holds, which only their exact scores tell apart
        entities[:500] = entities[0] + 1e-3 * entities[:500]
    with threads(num_threads):
        assert_unchanged(queries, entities, metric, bias=bias)
        before = torch.ops.kgscore_cpu.screened_queries()
        with screening("always"):
            kgscore.topk(queries, entities, 10, metric=metric, bias=bias)
    assert torch.ops.kgscore_cpu.screened_queries() - before == 4


@pytest.mark.parametrize("width", [200, 512, 1024])
@on_cuda
def test_targets_in_the_middle_of_the_pack_leave_cuda_few_enough_pairs(backend, metric, width):
    queries, entities, _ = random_operands(128, 128, width)
    bias, target = torch.zeros(128).index_fill(0, torch.tensor([0]), -1e3), torch.randint(1, 128, (128,))
    with screening("always"):
        prepared = kgscore.prepare(entities, metric=metric)
        prepared.entities[0] = torch.nan  # a tile that gave up would score it
        assert not kgscore.rank(queries, prepared, target, bias=bias).isnan().any()
