import pytest
import torch

from kgscore import ComplEx, DistMult, RotatE, TransE
from kgscore.models import triple_scores

from ..allocations import NewTensors
from ..support import assert_near, value_and_gradients

DECODERS = [DistMult(), ComplEx(), ComplEx("halves"), TransE(1, margin=2.0), TransE(2), RotatE(), RotatE(2)]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setitem(triple_scores._REALS_AT_ONCE, "cpu", 256)


def case(decoder):
    triples = torch.stack([torch.randint(size, (100,)) for size in (9, 3, 9)], 1)
    return [torch.randn(9, 8), torch.randn(3, decoder.relation_width(8))], triples


def gathered(decoder, triples, side="tail"):
    return lambda e, r: decoder.score_triples(e[triples[:, 0]], r[triples[:, 1]], e[triples[:, 2]], side)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("decoder", DECODERS, ids=str)
def test_equals_the_scores_of_gathered_rows_and_gathers_no_more_than_a_piece(decoder, side, sparse):
    (tables, triples), upstream = case(decoder), torch.randn(100)
    with NewTensors() as made:
        actual = value_and_gradients(
            lambda e, r: decoder.score_ids(e, r, triples, side, sparse_grad=sparse), tables, upstream
        )
    assert max(made.sizes) <= triples.numel()
    assert [gradient.is_sparse for gradient in actual[1:]] == [sparse] * 2
    for ours, theirs in zip(
        actual, value_and_gradients(gathered(decoder, triples, side), tables, upstream), strict=True
    ):
        assert_near(ours.to_dense(), theirs)


def test_other_derivatives_and_a_frozen_table():
    decoder = ComplEx()
    (entities, relations), triples = case(decoder)
    entities.requires_grad_()

    def derivatives(scores):
        (first,) = torch.autograd.grad(scores(entities, relations).square().sum(), entities, create_graph=True)
        rows = torch.autograd.grad(scores(entities, relations), entities, torch.eye(100)[:3], is_grads_batched=True)
        tangent = torch.func.jvp(scores, (entities, relations), (entities, relations))[1]
        return *torch.autograd.grad(first.square().sum(), entities), *rows, tangent.detach()

    ours = derivatives(lambda e, r: decoder.score_ids(e, r, triples))
    for actual, expected in zip(ours, derivatives(gathered(decoder, triples)), strict=True):
        assert_near(actual, expected)


def test_a_decoder_with_weights_and_batch_statistics_sees_all_the_rows():
    class Normalised(DistMult):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(8)

        def tail_query(self, head, relation):
            return self.norm(head) * relation

    decoder = Normalised()
    tables, triples = case(decoder)
    ours, theirs = decoder.score_ids(*tables, triples), gathered(decoder, triples)(*tables)
    assert_near(*(torch.autograd.grad(scores.square().sum(), decoder.norm.weight)[0] for scores in (ours, theirs)))


def test_a_bad_id_names_its_column():
    with pytest.raises(IndexError, match="the relation column of triples holds the id 3"):
        DistMult().score_ids(torch.ones(9, 2), torch.ones(3, 2), torch.tensor([[0, 3, 0]]))
