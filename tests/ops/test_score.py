import pytest
import torch

import kgscore

from ..support import (
    DTYPES,
    METRICS,
    PLAIN_SCORES,
    assert_matches_reference,
    assert_near,
    random_operands,
    value_and_gradients,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("metric", METRICS)
def test_scores_equal_torch(metric):
    queries, entities, bias = random_operands(13, 301, 46)
    q, e = queries.double(), entities.double()
    expected = PLAIN_SCORES[metric](q[:, None], e)
    assert_near(kgscore.score(queries, entities, metric=metric), expected, 2e-6)
    assert_near(kgscore.score(queries, entities, metric=metric, bias=bias), expected + bias, 2e-6)
    assert_near(kgscore.score(queries, entities, metric=metric, bias=2.5), expected + 2.5, 2e-6)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_activations_and_their_gradients(activation, metric):
    margin = {"dot": 0, "l1": 10, "l2": 3, "modulus": 8}[metric]
    assert_matches_reference(
        lambda ops, q, e, b: ops.score(q, e, bias=b + margin, metric=metric, activation=activation),
        random_operands(9, 275, 19, metric=metric),
    )


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_activations_keep_relative_accuracy_over_their_range(activation):
    extremes = torch.tensor([0, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    logits = torch.cat([torch.linspace(-80, 80, 2001), torch.logspace(-20, 0, 200), extremes])
    actual = kgscore.score(torch.ones(1, 1), logits[:, None], activation=activation)[0]
    expected = getattr(torch, activation)(logits.double())
    torch.testing.assert_close(actual.double(), expected, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_values_are_read_and_rounded_exactly(dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[::3, None]
    factors = torch.tensor([[1.0], [0.751], [3.0]], dtype=dtype)
    exact = factors.float() * every_value.float().T
    normal = ~(exact.abs() < 1e-37)  # a matrix product may flush float32's subnormals
    for queries in (factors.float(), factors):
        actual = kgscore.score(queries, every_value)
        torch.testing.assert_close(actual[normal], exact.to(queries.dtype)[normal], rtol=0, atol=0, equal_nan=True)


def test_the_result_has_the_promoted_dtype():
    queries, entities, bias = random_operands(2, 5, 3)
    assert kgscore.score(queries.half(), entities.half(), bias=1.0).dtype == torch.float16
    assert kgscore.score(queries.half(), entities.bfloat16()).dtype == torch.float32
    assert kgscore.score(queries.half(), entities.half(), bias=bias).dtype == torch.float32
    assert kgscore.score(queries, entities.double()).dtype == torch.float64


@pytest.mark.parametrize("num_queries", [1, 70])
def test_l2_is_exact_near_zero(num_queries):
    queries = torch.full((num_queries, 128), 100.0)
    entities = torch.full((2, 128), 100.0)
    entities[1, 0] += 0.01
    scores = kgscore.score(queries, entities, metric="l2")
    assert (scores[:, 0] == 0).all()
    assert (scores[:, 1] == 100 - entities[1, 0]).all()


@pytest.mark.parametrize("spread", [1e-3, 0.2, 0.3, 1.0])
def test_l2_keeps_its_accuracy_in_a_cluster_far_from_the_origin(spread):
    centre = torch.randn(40)
    inputs = [centre + spread * torch.randn(rows, 40) for rows in (20, 150)]
    assert_matches_reference(lambda ops, q, e: ops.score(q, e, metric="l2"), inputs, 5e-6)


def test_l2_survives_norms_that_overflow():
    rows = torch.tensor([[1e30, 3.0], [1e30, 7.0]])
    assert kgscore.score(rows, rows, metric="l2").tolist() == [[0, -4], [-4, 0]]


@pytest.mark.parametrize("metric", ["l1", "l2"])
def test_a_pair_at_distance_zero_adds_no_gradient(metric):
    query, entities = torch.tensor([[0.0, -0.0, 2.0]]), torch.tensor([[-0.0, 0.0, 2.0], [0.0, 0.0, 5.0]])
    _, d_query, d_entities = value_and_gradients(lambda q, e: kgscore.score(q, e, metric=metric), [query, entities])
    assert_near(d_query, torch.tensor([[0.0, 0, 1]]), 1e-6)
    assert_near(d_entities, torch.tensor([[0.0, 0, 0], [0, 0, -1]]), 1e-6)


@pytest.mark.parametrize("copies", [1, 7])
def test_a_pair_of_equal_complex_numbers_adds_nothing(copies):
    queries, entities = torch.tensor([[1.0, 2, 0, 0]] * copies), torch.tensor([[1.0, 2, 0, -0.0], [1, 2, 3, -4]])
    scores, d_queries, d_entities = value_and_gradients(
        lambda q, e: kgscore.score(q, e, metric="modulus"), [queries, entities]
    )
    assert (scores[:, 0] == 0).all() and (d_queries[:, :2] == 0).all() and (d_entities[0] == 0).all()
    assert_near(scores[0], torch.tensor([0.0, -5]), 3e-7)
    assert_near(d_queries[0], torch.tensor([0, 0, 0.6, -0.8]), 3e-7)


def test_the_modulus_keeps_its_accuracy_over_the_range_of_floats():
    sizes = torch.cat([torch.logspace(-15, 18, 3000), torch.tensor([1e30, torch.inf, torch.nan])])
    entities = torch.stack([0.6 * sizes, -0.8 * sizes], 1)
    expected = -entities.square().double().sum(1).sqrt()
    for copies in (1, 7):
        scores = kgscore.score(torch.zeros(copies, 2), entities, metric="modulus")[-1]
        torch.testing.assert_close(scores.double(), expected, rtol=4e-7, atol=0, equal_nan=True)


def test_a_metric_of_pairs_refuses_an_odd_width():
    with pytest.raises(ValueError, match="'modulus' takes pairs of reals, so the width must be even, got 3"):
        kgscore.score(torch.ones(1, 3), torch.ones(1, 3), metric="modulus")


def test_scores_may_be_masked_in_place_before_backward():
    def masked(ops, q, e):
        scores = ops.score(q, e)
        scores[:, 0] = 0
        return scores

    assert_matches_reference(masked, random_operands(3, 9, 4)[:2])


def test_a_learnt_scalar_bias_gets_the_summed_gradient():
    queries, entities, _ = random_operands(3, 7, 4)
    _, gradient = value_and_gradients(lambda b: kgscore.score(queries, entities, bias=b), [torch.tensor(1.0)])
    assert gradient.item() == 21
