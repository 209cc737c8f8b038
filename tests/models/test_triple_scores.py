import pytest
import torch

from kgscore import ComplEx, DistMult, RotatE, TransE
from kgscore.models import lookups

from ..allocations import NewTensors
from ..support import assert_near, value_and_gradients

DECODERS = [DistMult(), ComplEx(), ComplEx("halves"), TransE(1, margin=2.0), TransE(2), RotatE(), RotatE(2)]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setitem(lookups._REALS_AT_ONCE, "cpu", 256)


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
    assert max(made.sizes) <= 2 * 256  # a chunk's heads and tails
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


FORMS = {"complex": lambda z: (z,), "pair": lambda z: (z.real.clone(), z.imag.clone())}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("count", [0, 10, 200])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("decoder", [ComplEx(), ComplEx("halves"), RotatE(), RotatE(2, 1.0, "halves")], ids=str)
def test_trainable_complex_tables_and_pairs_at_any_number_of_triples(decoder, form, count, sparse):
    triples, upstream = torch.stack([torch.randint(size, (count,)) for size in (9, 3, 9)], 1), torch.randn(count)
    inputs = [part for rows in (9, 3) for part in FORMS[form](torch.randn(rows, 4, dtype=torch.complex64))]

    def by_ids(*x):
        return decoder.score_ids(*(x if form == "complex" else (x[:2], x[2:])), triples, sparse_grad=sparse)

    def by_rows(*x):
        return gathered(decoder, triples)(*(x if form == "complex" else (torch.complex(*x[:2]), torch.complex(*x[2:]))))

    scores, *gradients = value_and_gradients(by_ids, inputs, upstream)
    assert all(gradient.is_sparse == sparse for gradient in gradients)
    expected = value_and_gradients(by_rows, inputs, upstream)
    torch.testing.assert_close([part.to_dense() for part in (scores, *gradients)], list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("chunk", [256, 1 << 17])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_rows_repeated_gradients_add_up_in_float32(dtype, chunk, sparse, monkeypatch):
    monkeypatch.setitem(lookups._REALS_AT_ONCE, "cpu", chunk)
    tables = [torch.ones(2, 2, dtype=dtype, requires_grad=True) for _ in range(2)]
    DistMult().score_ids(*tables, torch.tensor([[0, 0, 1]] * 4096), sparse_grad=sparse).sum().backward()
    assert [table.grad.to_dense()[:, 0].tolist() for table in tables] == [[4096, 4096], [4096, 0]]


def test_tables_that_have_no_real_score_are_refused():
    triples = torch.zeros(1, 3, dtype=torch.int64)
    for dtype in (torch.int64, torch.complex64):
        with pytest.raises(TypeError, match="real floats"):
            TransE(2).score_ids(torch.ones(2, 2, dtype=dtype), torch.ones(2, 2, dtype=dtype), triples)
    with pytest.raises(ValueError, match="must have one shape"):
        ComplEx().score_ids((torch.ones(2, 2), torch.ones(1, 2)), torch.ones(2, 4), triples)
    with pytest.raises(ValueError, match="queries have width 2 but the tails have width 1"):
        DistMult().score_triples(torch.ones(2), torch.ones(2), torch.ones(1))


@pytest.mark.tracing
def test_sparse_gradients_in_a_compiled_graph():
    decoder = TransE()
    tables, triples = case(decoder)

    def scores(entities, relations):
        return decoder.score_ids(entities, relations, triples, sparse_grad=True)

    actual = value_and_gradients(torch.compile(scores, fullgraph=True, backend="aot_eager"), tables)
    assert all(gradient.is_sparse for gradient in actual[1:])
    for ours, theirs in zip(actual, value_and_gradients(scores, tables), strict=True):
        assert_near(ours.to_dense(), theirs.to_dense())
