"""The kernels work on a slice of the table, and their results on slices merge into those on the whole."""

from dataclasses import replace

import pytest
import torch

import kgscore
from kgscore.arguments import LossCall, RankingCall
from kgscore.formulas.losses import merged_sums
from kgscore.kernels import KERNELS
from kgscore.kernels.buffers import Gradients

from ..support import METRICS, assert_near, random_answers, random_operands, value_and_gradients

pytestmark = pytest.mark.parametrize("metric", METRICS)
CUTS = [slice(0, 37), slice(37, 37), slice(37, 300)]


def sliced(record, metric, **fields):
    queries, entities, bias = whole = random_operands(11, 300, 10)
    answers = random_answers(11, 300)
    call = record(queries, entities, metric, bias, starts=answers.starts, ends=answers.ends, ids=answers.ids, **fields)
    return whole, answers, [call.for_entities(span) for span in CUTS]


def test_the_counts_of_a_rank_add_up(backend, metric):
    target, scores, counts = torch.randint(300, (11,)), torch.zeros(11), torch.zeros(3, 3, 11, dtype=torch.int64)
    (queries, entities, bias), answers, slices = sliced(RankingCall, metric, target=target)
    for part in slices:
        KERNELS[backend].target_scores(part, scores)
    for part, out in zip(slices, counts, strict=True):
        KERNELS[backend].rank(part, scores, out)
    expected = kgscore.rank(queries, entities, target, exclude=answers, bias=bias, metric=metric, ties="optimistic")
    assert torch.equal(1 + counts[:, 0].sum(0), expected.long())


def test_softmax_sums_merge_and_give_the_gradients(backend, metric):
    whole, answers, slices = sliced(LossCall, metric, softmax=True, label_smoothing=0.1, wanted=[True] * 3)
    sums = torch.zeros(3, 11, 4, dtype=torch.float64)
    for part, of_part in zip(slices, sums, strict=True):
        KERNELS[backend].loss(replace(part, sums=of_part), None, Gradients())
    sums, parts = merged_sums(sums), [Gradients.allocate(part) for part in slices]
    for part, out in zip(slices, parts, strict=True):
        KERNELS[backend].loss(replace(part, upstream=torch.ones(()), sums=sums), None, out)

    options = {"metric": metric, "label_smoothing": 0.1, "reduction": "sum"}
    expected = value_and_gradients(lambda q, e, b: kgscore.cross_entropy(q, e, answers, bias=b, **options), whole)
    d_queries, d_entities, d_bias = zip(*parts, strict=True)
    loss = (sums[:, 2] * sums[:, 1].log() + sums[:, 3]).sum()
    for ours, theirs in zip((loss, sum(d_queries), torch.cat(d_entities), torch.cat(d_bias)), expected, strict=True):
        assert_near(ours, theirs)
