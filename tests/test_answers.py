import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgscore import AnswerIndex, Answers
from kgscore.arguments.subsets import answers_among

from .support import workspace


def listed(answers):
    return [answers.ids[start:end].tolist() for start, end in zip(answers.starts, answers.ends, strict=True)]


def test_pairs_are_sorted_and_repeats_dropped():
    answers = Answers.from_pairs(torch.tensor([2, 0, 2, 2]), torch.tensor([7, 3, 1, 7], dtype=torch.int32), 4)
    assert listed(answers) == [[3], [], [1, 7], []]
    assert [part.tolist() for part in answers.pairs()] == [[0, 2, 2], [3, 1, 7]]
    assert listed(answers[torch.tensor([2, 2, 0])]) == [[1, 7], [1, 7], [3]]


def test_a_row_outside_the_batch_is_refused():
    with pytest.raises(IndexError, match=r"rows holds the id 4, outside \[0, 4\)"):
        Answers.from_pairs(torch.tensor([4]), torch.tensor([0]), 4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32, torch.bfloat16])
def test_dense_labels_come_back(dtype):
    labels = (torch.rand(9, 6) < 0.3).T
    assert torch.equal(Answers.from_dense(labels.to(dtype)).to_dense(9), labels)


@pytest.mark.parametrize("value", [0.9, -1, 2, torch.nan])
def test_dense_labels_must_be_zero_or_one(value):
    with pytest.raises(ValueError, match=f"only 0 and 1, got {value}"):
        Answers.from_dense(torch.tensor([[1, 0, value]]))


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=40))
def test_the_index_finds_what_a_scan_does(triples):
    index = AnswerIndex(torch.tensor(triples, dtype=torch.int64).view(-1, 3))
    pairs = [(entity, relation) for entity in range(-1, 6) for relation in (-1, 0, 1, 4, 5, 2**31)]
    entities, relations = torch.tensor(pairs).unbind(1)
    assert listed(index.tails(entities, relations)) == [
        sorted({t for h, r, t in triples if (h, r) == p}) for p in pairs
    ]
    assert listed(index.heads(relations, entities)) == [
        sorted({h for h, r, t in triples if (t, r) == p}) for p in pairs
    ]


def test_the_index_takes_large_ids_and_refuses_larger():
    most = torch.tensor([2**32 - 1, 2**31 - 1, 2**32 - 2])
    assert listed(AnswerIndex(most[None]).tails(most[:1], most[1:2])) == [[2**32 - 2]]
    with pytest.raises(IndexError, match="relation column of triples holds the id 2147483648"):
        AnswerIndex(torch.tensor([[0, 2**31, 0]]))


def test_triples_must_have_three_columns():
    with pytest.raises(ValueError, match=r"shape \[T, 3\].*got \[3, 5\]"):
        AnswerIndex(torch.zeros(3, 5, dtype=torch.int64))


def test_both_follow_to_and_a_lookup_has_a_static_shape():
    index = AnswerIndex(torch.tensor([[0, 0, 1], [0, 0, 2]]))
    ids = torch.zeros(4, dtype=torch.int64)
    assert index.tails(ids, ids).to("meta").device.type == "meta"
    assert len(index.to("meta").tails(ids.to("meta"), ids.to("meta"))) == 4
    assert index.device.type == "cpu"


@given(seed=st.integers(0, 2**16), limit=st.sampled_from([4096, 256_000_000]))
def test_rows_may_overlap_nest_and_skip_parts_of_the_ids(seed, limit):
    torch.manual_seed(seed)
    ids, (starts, ends) = torch.arange(9000) * 2, torch.randint(9001, (2, 6)).sort(0).values
    ends[0] = starts[0]
    answers, among = Answers(starts, ends, ids), torch.randperm(18000)[:7000].sort().values
    dense = torch.zeros(6, 18000, dtype=torch.bool)
    dense[answers.pairs()] = True
    with workspace(limit):
        assert torch.equal(answers.to_dense(18000), dense)
        assert torch.equal(
            Answers(*answers_among("answers", starts, ends, ids, among, 18000)).to_dense(7000), dense[:, among]
        )
        place = seed % 8999 + 1
        ids[place] = ids[place - 1]
        if ((starts < place) & (place < ends)).any():
            with pytest.raises(ValueError, match="once, ascending"):
                answers.check("answers", 18000)
        else:
            answers.check("answers", 18000)
