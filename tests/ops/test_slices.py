"""The kernels work on a slice of the table, and their results on slices merge into those on the whole."""

import pytest
import torch

import kgscore
from kgscore.arguments import IdSets, Labels, Slice
from kgscore.distributed.losses import merged_sums
from kgscore.kernels import kernels_of
from kgscore.kernels.views import Gradients, Loss

from ..support import METRICS, assert_near, random_answers, random_operands, value_and_gradients

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.parametrize("metric", METRICS)]
CUTS = [(0, 37), (37, 37), (37, 300)]


def sliced(metric):
    queries, entities, bias = whole = random_operands(11, 300, 10)
    answers = random_answers(11, 300)
    slices = [Slice(queries, entities[first:last], bias[first:last], metric, first, 300) for first, last in CUTS]
    return whole, slices, answers, IdSets(answers.starts, answers.ends, answers.ids), kernels_of(queries)


def test_rivals_add_up(metric):
    (queries, entities, bias), slices, answers, sets, kernels = sliced(metric)
    target, scores, counts = torch.randint(300, (11,)), torch.zeros(11), torch.zeros(3, 3, 11, dtype=torch.int64)
    for part in slices:
        kernels.target_scores(part, target, scores)
    for part, out in zip(slices, counts, strict=True):
        kernels.rank(part, sets, target, scores, out, None)
    expected = kgscore.rank(queries, entities, target, exclude=answers, bias=bias, metric=metric, ties="optimistic")
    assert torch.equal(1 + counts[:, 0].sum(0), expected.long())


def test_softmax_sums_merge_and_give_the_gradients(metric):
    whole, slices, answers, sets, kernels = sliced(metric)
    labels, sums = Labels(sets, 0.9, 0.1 / 300), torch.zeros(3, 11, 4, dtype=torch.float64)
    for part, own in zip(slices, sums, strict=True):
        kernels.cross_entropy(part, Loss(labels, sums=own), Gradients())
    sums = merged_sums(sums)
    parts = [Gradients.allocate(part.queries, part.entities, [True] * 3, torch.float32) for part in slices]
    for part, out in zip(slices, parts, strict=True):
        kernels.cross_entropy(part, Loss(labels, upstream=torch.ones(()), sums=sums), out)

    options = {"metric": metric, "label_smoothing": 0.1, "reduction": "sum"}
    expected = value_and_gradients(lambda q, e, b: kgscore.cross_entropy(q, e, answers, bias=b, **options), whole)
    d_queries, d_entities, d_bias = zip(*parts, strict=True)
    loss = (sums[:, 2] * sums[:, 1].log() + sums[:, 3]).sum()
    for ours, theirs in zip((loss, sum(d_queries), torch.cat(d_entities), torch.cat(d_bias)), expected, strict=True):
        assert_near(ours, theirs)
