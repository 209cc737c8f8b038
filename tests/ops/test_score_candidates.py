import pytest
import torch

import kgscore

from ..support import METRICS, assert_matches_reference, assert_near, random_operands, value_and_gradients

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("metric", METRICS)]


def test_equals_a_gather_of_all_scores(metric):
    inputs, ids, upstream = random_operands(9, 30, 21, metric=metric), torch.randint(30, (9, 40)), torch.randn(9, 40)
    actual = value_and_gradients(
        lambda q, e, b: kgscore.score_candidates(q, e, ids, metric=metric, bias=b), inputs, upstream
    )
    expected = value_and_gradients(
        lambda q, e, b: kgscore.score(q, e, metric=metric, bias=b).gather(1, ids), inputs, upstream
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


def test_an_empty_slot_scores_minus_infinity_and_touches_nothing(metric):
    queries, entities, bias = random_operands(2, 3, 9, metric=metric)
    entities[0] = bias[0] = torch.nan
    ids, upstream = torch.tensor([[-1, 1], [2, -1]]), torch.tensor([[torch.nan, 1], [1, torch.inf]])
    scores, *gradients = value_and_gradients(
        lambda q, e, b: kgscore.score_candidates(q, e, ids, metric=metric, bias=b), [queries, entities, bias], upstream
    )
    assert torch.equal(scores == -torch.inf, ids < 0)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (gradients[1][0] == 0).all()


@pytest.mark.edges
@pytest.mark.parametrize("shape", [(2, 2100), (1100, 3), (4, 0)])
def test_long_lists_and_popular_entities(metric, shape):
    ids = torch.randint(-1, 2, shape)
    assert_matches_reference(
        lambda ops, q, e: ops.score_candidates(q, e, ids, metric=metric),
        random_operands(shape[0], 4, 37, metric=metric)[:2],
    )


def test_a_candidate_equal_to_its_query(metric):
    rows = torch.randn(3, 12)
    assert_matches_reference(
        lambda ops, q, e: ops.score_candidates(q, e, torch.arange(3).repeat(3, 1), metric=metric), [rows, rows]
    )


@pytest.mark.parametrize("bad", [3, -2])
def test_a_bad_id(id_errors, metric, bad):
    with pytest.raises(IndexError, match=rf"candidates holds the id {bad}, outside \[-1, 3\)"):
        kgscore.score_candidates(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([[bad]]), metric=metric)
