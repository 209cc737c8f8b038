import pytest
import torch

import kgscore

from ..support import answers_of, table_scoring, workspace

pytestmark = pytest.mark.usefixtures("backend")


def test_nan_comes_first_and_ties_go_to_the_lower_id():
    scores, ids = kgscore.topk(*table_scoring(1, torch.nan, 3, -0.0, 3, -torch.inf, -torch.nan, 0.0, torch.inf), 9)
    assert ids.tolist() == [[1, 6, 8, 2, 4, 0, 3, 7, 5]]
    assert scores.dtype == torch.float32
    assert scores[0, :2].isnan().all()
    assert scores[0, 2:].tolist() == [torch.inf, 3, 3, 1, 0, 0, -torch.inf]


@pytest.mark.parametrize("limit", [1 << 17, 1 << 28])
def test_each_list_is_a_prefix_of_the_next(limit):
    queries, entities = -torch.randint(1, 9, (5, 6)).float(), torch.randint(1, 9, (700, 6)).float().repeat(3, 1)
    expected = (queries @ entities.T).sort(dim=1, descending=True, stable=True)
    for k in (1, 15, 64, 65, 300, 2100):
        with workspace(limit):
            scores, ids = kgscore.topk(queries, entities, k)
        assert torch.equal(ids, expected.indices[:, :k])
        assert torch.equal(scores, expected.values[:, :k])


@pytest.mark.edges
@pytest.mark.parametrize("k", [3, 100])
def test_scores_that_keep_rising(k):
    assert kgscore.topk(*table_scoring(*range(2500)), k)[1].tolist() == [list(range(2499, 2499 - k, -1))]


def test_slots_that_exclusion_leaves_empty():
    scores, ids = kgscore.topk(*table_scoring(*range(100)), 3, exclude=answers_of(set(range(100)) - {4, 70}))
    assert ids.tolist() == [[70, 4, -1]]
    assert scores.tolist() == [[70, 4, -torch.inf]]


def test_a_product_of_minus_infinity_is_listed_before_an_empty_slot():
    scores, ids = kgscore.topk(*table_scoring(5, -torch.inf), 3, exclude=answers_of([0]))
    assert ids.tolist() == [[1, -1, -1]]
    assert scores.tolist() == [[-torch.inf] * 3]


def test_k_zero_and_an_empty_table():
    assert [part.shape for part in kgscore.topk(torch.ones(2, 3), torch.ones(4, 3), 0)] == [(2, 0)] * 2
    assert kgscore.topk(torch.ones(2, 3), torch.ones(0, 3), 2)[1].tolist() == [[-1, -1]] * 2
