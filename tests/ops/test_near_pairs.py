"""L2 runs on matrix products, which cancel for rows that are close together and far from the origin. Those pairs take
another path, whose choice depends on how many there are."""

import pytest
import torch

import kgscore

from ..support import assert_matches_reference, assert_near, differentiable_calls, value_and_gradients

pytestmark = pytest.mark.usefixtures("backend")


def scattered(queries, entities):
    entities[torch.arange(0, len(queries), 3) * 7 % len(entities)] = queries[::3] * (
        1 + 1e-4 * torch.randn(queries[::3].shape)
    )


def one_crowded_corner(queries, entities):
    centre = torch.randn(queries.shape[1])
    queries[-5:], entities[140:170] = (centre + 1e-3 * rows for rows in (queries[-5:], entities[140:170]))


def common_mean(queries, entities):
    queries += 1000
    entities += 1000


@pytest.mark.parametrize("arrange", [scattered, pytest.param(one_crowded_corner, marks=pytest.mark.edges), common_mean])
@pytest.mark.parametrize("num_queries", [3, 40, 140])
def test_values_and_gradients_keep_their_accuracy(arrange, num_queries):
    queries, entities = torch.randn(num_queries, 10), torch.randn(290, 10)
    arrange(queries, entities)
    scores = kgscore.score(queries, entities, metric="l2")
    exact = -(queries.double()[:, None] - entities.double()).norm(dim=2)
    torch.testing.assert_close(scores.double(), exact, rtol=3e-6, atol=0)
    for op in ("score", "cross_entropy"):
        assert_matches_reference(differentiable_calls(num_queries, 290, "l2")[op], [queries, entities], 5e-6)


@pytest.mark.parametrize("arrange", [scattered, one_crowded_corner, common_mean])
def test_a_pair_scores_the_same_on_every_path(arrange):
    queries, entities = torch.randn(70, 10), torch.randn(290, 10)
    arrange(queries, entities)
    scores, ids = kgscore.topk(queries, entities, 290, metric="l2")
    for rows in (slice(0, 1), slice(66, 70), slice(50, 70)):
        assert all(map(torch.equal, kgscore.topk(queries[rows], entities, 290, metric="l2"), (scores[rows], ids[rows])))
    assert (kgscore.rank(queries, entities, ids[:, 0], metric="l2", ties="optimistic") == 1).all()


def test_a_near_pair_s_gradient_is_a_unit_vector():
    queries, entities = torch.randn(40, 16) + 100, torch.randn(200, 16) * 100
    entities[150] = queries[33]
    entities[150, 2] += 0.01
    upstream = torch.zeros(40, 200)
    upstream[33, 150] = 1
    _, d_queries, d_entities = value_and_gradients(
        lambda q, e: kgscore.score(q, e, metric="l2"), [queries, entities], upstream
    )
    assert_near(d_queries[33], torch.eye(16)[2], 1e-6)
    assert_near(d_entities[150], -torch.eye(16)[2], 1e-6)
