"""`SharedNegatives`."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import kgscore
from kgscore import SharedNegatives

from ..support import assert_near, random_answers, random_operands

pytestmark = pytest.mark.usefixtures("one_per_device")


def test_the_correction_is_minus_the_log_of_the_chance_of_being_a_candidate():
    shares = torch.tensor([0.5, 0.3, 0.1, 0.1, 0, 0, 0, 0])
    negatives, counts = SharedNegatives(shares, 3, batch_size=4), torch.zeros(8)
    for _ in range(2000):
        counts[negatives.draw(torch.multinomial(shares, 4, True))[0]] += 1
    torch.testing.assert_close(counts / 2000, (-negatives.corrections).exp(), atol=0.035, rtol=0)
    assert SharedNegatives(torch.ones(1), 3, 4).corrections.tolist() == [0]


@pytest.mark.edges
@pytest.mark.parametrize(("batch_size", "count"), [(1, 1), (33, 70), (100, 5)])
def test_each_candidate_counts_once_with_its_correction(batch_size, count):
    queries, entities, _ = random_operands(batch_size, 60, 8)
    negatives, answers = SharedNegatives(torch.rand(60) / 30, count, batch_size), torch.randint(60, (batch_size,))
    ids, places, bias = negatives.draw(answers)
    distinct = ids.unique()
    assert torch.equal(ids[places], answers) and torch.equal(ids[bias.isfinite()].sort().values, distinct)
    logits = queries @ entities[distinct].T + negatives.corrections[distinct]
    expected = cross_entropy(logits, torch.searchsorted(distinct, answers))
    assert_near(kgscore.cross_entropy(queries, entities[ids], places, bias=bias), expected, floor=1)


def test_sets_of_answers_keep_their_entities():
    answers = random_answers(9, 200)
    ids, places, bias = SharedNegatives(torch.full((200,), 0.01), 5, 9).draw(answers)
    assert torch.equal(places.to_dense(len(ids)), answers.to_dense(200)[:, ids]) and bias.isfinite().all()
    assert places.to_dense(len(ids)).sum() == answers.to_dense(200).sum()


def test_bad_arguments_are_named(id_errors):
    with pytest.raises(ValueError, match="shares must hold a number from 0 to 1"):
        SharedNegatives(torch.tensor([3.0, 1.0]), 5, 2)
    with pytest.raises(IndexError, match="answers holds the id 2"):
        SharedNegatives(torch.ones(2) / 2, 5, 1).draw(torch.tensor([2]))
