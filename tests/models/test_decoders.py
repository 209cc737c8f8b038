import io

import pytest
import torch

import kgscore
from kgscore import ComplEx, DistMult, LinkPredictor, TransE

from ..support import assert_near, random_answers, value_and_gradients

pytestmark = pytest.mark.usefixtures("backend")

DECODERS = [DistMult(), ComplEx(), ComplEx("halves"), TransE(1, margin=4.0), TransE(2)]
FORMS = {
    "complex": lambda z, layout: z,
    "conjugate_view": lambda z, layout: z.conj().resolve_conj().conj(),
    "pair": lambda z, layout: (z.real, z.imag),
    "real": lambda z, layout: torch.stack([z.real, z.imag], -1 if layout == "interleaved" else -2).flatten(-2),
}


def three_ways(decoder, head, relation, tail):
    scores = decoder.score_triples(head, relation, tail), decoder(head, relation, tail)
    return [score.item() for score in (*scores, decoder(tail, relation, head, side="head"))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_complex_by_hand(layout, form):
    h, r, t = (FORMS[form](torch.tensor([[z, 0]]), layout) for z in (1 + 2j, 3 + 4j, 5 + 6j))
    assert three_ways(ComplEx(layout), h, r, t) == [35] * 3
    assert three_ways(ComplEx(layout), t, r, h) == [67] * 3


@pytest.mark.parametrize("table_form", FORMS)
@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_complex_forms_mix_and_have_torchs_gradients(layout, table_form):
    def fused(h, r, e):
        return ComplEx(layout)(FORMS["real"](h, layout), FORMS["pair"](r, layout), FORMS[table_form](e, layout))

    inputs = [torch.randn(rows, 5, dtype=torch.complex64) for rows in (3, 3, 8)]
    expected = value_and_gradients(lambda h, r, e: ((h * r) @ e.conj().T).real, inputs)
    torch.testing.assert_close(value_and_gradients(fused, inputs), expected)


@pytest.mark.parametrize("form", ["real", "complex"])
@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_complex_does_not_copy_the_table(layout, form, monkeypatch):
    table = FORMS[form](torch.randn(8, 5, dtype=torch.complex64), layout)
    for op in ("score", "topk"):
        monkeypatch.setattr(kgscore.ops, op, lambda queries, entities, *k, **options: entities)
    assert ComplEx(layout)(table[:2], table[:2], table).data_ptr() == table.data_ptr()
    assert ComplEx(layout).topk(table[:2], table[:2], table, 1).data_ptr() == table.data_ptr()


def near_ties(layout, form):
    """Anchors, relations and a table whose rows differ in their last bits, so that rounding decides the ranks."""
    table = torch.randn(24, dtype=torch.complex64) + 2e-7 * torch.randn(200, 24, dtype=torch.complex64)
    return [FORMS[form](z, layout) for z in (*torch.randn(2, 40, 24, dtype=torch.complex64), table)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_preparing_changes_no_rank(layout, form):
    decoder, (*vectors, table), target = ComplEx(layout), near_ties(layout, form), torch.randint(200, (40,))
    prepared, file = decoder.prepare(table), io.BytesIO()
    torch.save(prepared, file)
    for other in (prepared, torch.load(io.BytesIO(file.getvalue())), prepared.to("cpu").to(target.device)):
        assert len(other) == 200
        assert torch.equal(decoder.rank(*vectors, other, target), decoder.rank(*vectors, table, target))
        lists = decoder.topk(*vectors, other, 5, "head"), decoder.topk(*vectors, table, 5, "head")
        assert all(map(torch.equal, *lists))


@pytest.mark.parametrize("count", [5, 40], ids=["unprepared", "prepared"])
def test_evaluate_ranks_a_complex_table_as_the_decoder_does(count):
    decoder, (_, relations, table) = ComplEx("halves"), near_ties("halves", "complex")
    heads, kinds, tails = triples = torch.randint(40, (3, count))
    metrics = kgscore.evaluate(decoder, table, relations, triples.T, known=None)
    assert torch.equal(metrics.tail.ranks, decoder.rank(table[heads], relations[kinds], table, tails).cpu())


def test_a_prepared_complex_table_takes_the_decoders_queries_in_the_ops():
    decoder, (*vectors, table) = ComplEx("halves"), near_ties("halves", "complex")
    queries = decoder.query(*vectors)
    lists = kgscore.topk(queries, decoder.prepare(table), 5), kgscore.topk(queries, decoder.as_real(table), 5)
    assert all(map(torch.equal, *lists))


@pytest.mark.parametrize("metric", ["cosine", "L2", None])
def test_an_unknown_metric_is_an_error_in_every_method(metric):
    decoder = type("Custom", (DistMult,), {"metric": metric})()
    x, ids = torch.ones(40, 4), torch.zeros(40, dtype=torch.int64)
    for call in (
        lambda: decoder.score_triples(x, x, x),
        lambda: decoder(x, x, x),
        lambda: decoder.bce_loss(x, x, x, random_answers(40, 40)),
        lambda: decoder.cross_entropy(x, x, x, ids),
        lambda: decoder.rank(x, x, x, ids),
        lambda: decoder.topk(x, x, kgscore.prepare(x), 1),
        lambda: decoder.score_candidates(x, x, x, ids[:, None]),
        lambda: decoder.prepare(x),
        lambda: kgscore.evaluate(decoder, x, x, ids.expand(3, -1).T, known=None),
        lambda: LinkPredictor(decoder, 40, 1, 4).score_triples(ids, ids, ids),
    ):
        with pytest.raises(ValueError, match=f"metric must be one of .* got {metric!r}"):
            call()


def test_a_triples_side_chooses_the_query_map():
    class Lopsided(DistMult):
        def head_query(self, relation, tail):
            return relation + tail

    vectors = torch.tensor([[[2.0]], [[3.0]], [[5.0]]])
    assert [Lopsided().score_triples(*vectors, side=side).item() for side in ("tail", "head")] == [30, 16]
    with pytest.raises(ValueError, match="side must be one of"):
        Lopsided().score_triples(*vectors, side="left")


@pytest.mark.parametrize(("decoder", "expected"), [(TransE(1), -4), (TransE(2), -2.828427), (TransE(1, 9.0), 5)])
def test_transe_by_hand(decoder, expected):
    h, r, t = torch.tensor([[[1.0, 2.0]], [[1.0, -1.0]], [[0.0, 3.0]]])
    assert three_ways(decoder, h, r, t) == pytest.approx([expected] * 3)


def test_distmult_by_hand():
    assert three_ways(DistMult(), *torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]], [[5.0, 6.0]]])) == [63] * 3


@pytest.mark.parametrize("p", [1, 2])
def test_an_exact_translation_has_finite_gradients(p):
    entities, relation = torch.tensor([[1.0, 2.0], [2.0, 1.0], [0.0, 5.0]]), torch.tensor([[1.0, -1.0]])
    results = value_and_gradients(
        lambda r, e: TransE(p).cross_entropy(e[:1], r, e, torch.tensor([2])), [relation, entities]
    )
    assert all(result.isfinite().all() for result in results)
    assert (results[2][1] == 0).all()


@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("decoder", DECODERS, ids=repr)
def test_every_method_agrees_with_the_triple_scores(decoder, side):
    anchor, relation, entities, bias = torch.randn(7, 6), torch.randn(7, 6), torch.randn(30, 6), torch.randn(30)
    ends = (anchor[:, None], entities) if side == "tail" else (entities, anchor[:, None])
    scores = decoder.score_triples(ends[0], relation[:, None], ends[1]) + bias
    target, answers, functional = torch.randint(30, (7,)), random_answers(7, 30), torch.nn.functional
    vectors, options = (anchor, relation, entities), {"side": side, "bias": bias}
    assert_near(decoder(*vectors, **options), scores)
    assert_near(decoder.cross_entropy(*vectors, target, **options), functional.cross_entropy(scores, target))
    dense_bce = functional.binary_cross_entropy_with_logits(scores, answers.to_dense(30).float())
    assert_near(decoder.bce_loss(*vectors, answers, **options), dense_bce)
    assert torch.equal(decoder.topk(*vectors, 5, **options)[1], scores.topk(5).indices)
    ranks = (scores >= scores.gather(1, target[:, None])).sum(1)
    assert torch.equal(decoder.rank(*vectors, target, **options).long(), ranks)
    assert not list(decoder.parameters())


def test_decoder_errors():
    vectors = torch.ones(2, 3)
    with pytest.raises(ValueError, match="even width"):
        ComplEx()(vectors, vectors, vectors)
    with pytest.raises(ValueError, match="one width"):
        DistMult()(vectors, vectors[:, :1], vectors)
    with pytest.raises(ValueError, match="side must be one of"):
        DistMult()(vectors, vectors, vectors, side="left")
    with pytest.raises(ValueError, match="p must be one of 1, 2, got 3"):
        TransE(3)


@pytest.mark.parametrize("reciprocal", [False, True])
def test_a_link_predictor_looks_up_its_tables(reciprocal):
    model = LinkPredictor(ComplEx(), 20, 3, 8, encoder=torch.nn.Linear(8, 8), reciprocal=reciprocal)
    anchors, relations, target = torch.randint(20, (5,)), torch.randint(3, (5,)), torch.randint(20, (5,))
    table, rows = model.encoder(model.entities.weight), model.relations.weight
    tails = model.decoder(table[anchors], rows[relations], table)
    heads = model.decoder(table[anchors], rows[relations + 3 * reciprocal], table, "tail" if reciprocal else "head")
    assert_near(model(anchors, relations), tails)
    assert_near(model(anchors, relations, side="head"), heads)
    assert_near(model.score_triples(anchors, relations, target), tails.gather(1, target[:, None])[:, 0])
    assert_near(model.score_triples(target, relations, anchors, "head"), heads.gather(1, target[:, None])[:, 0])
    assert torch.equal(model.topk(anchors, relations, 1, side="head")[1][:, 0], heads.argmax(1))
    assert (model.rank(anchors, relations, tails.argmax(1)) == 1).all()
    loss = model.cross_entropy(anchors, relations, target) + model.bce_loss(anchors, relations, random_answers(5, 20))
    loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_a_16_bit_link_predictor_adds_up_a_rows_repeated_gradients_in_float32():
    model, ids = LinkPredictor(DistMult(), 2, 1, 2).bfloat16(), torch.zeros(4096, dtype=torch.int64)
    for weight in model.parameters():
        weight.data.fill_(1)
    model(ids, ids)[:, 1].sum().backward()
    assert [weight.grad[:, 0].tolist() for weight in model.parameters()] == [[4096, 4096], [4096]]


def test_a_link_predictor_names_a_bad_id(id_errors):
    model = LinkPredictor(DistMult(), 20, 3, 8, reciprocal=True)
    with pytest.raises(IndexError, match=r"anchors holds the id -1, outside \[0, 20\)"):
        model(torch.tensor([-1]), torch.tensor([0]))
    with pytest.raises(IndexError, match=r"relations holds the id 3, outside \[0, 3\)"):
        model(torch.tensor([0]), torch.tensor([3]), side="head")


def test_sparse_grad_on_a_computed_table_says_why_it_cannot_be():
    ids, weight = torch.arange(3), torch.randn(9, 4, requires_grad=True)
    model = LinkPredictor(DistMult(), 9, 3, 4, encoder=torch.nn.Linear(4, 4))
    for call in (
        lambda: model(ids, ids, among=ids, sparse_grad=True),
        lambda: model.cross_entropy(ids, ids, ids, among=ids, sparse_grad=True),
        lambda: model.bce_loss(ids, ids, random_answers(3, 9), among=ids, sparse_grad=True),
        lambda: model.score_candidates(ids, ids, ids[:, None], sparse_grad=True),
        lambda: TransE()(weight[:3], weight[:3], weight[:5], among=ids, sparse_grad=True),
        lambda: TransE().score_ids(weight.tanh(), weight, ids[None], sparse_grad=True),
        lambda: TransE().score_ids(weight, weight[:5], ids[None], sparse_grad=True),
    ):
        with pytest.raises(ValueError, match=r"sparse_grad needs \w+ to be a leaf tensor.*an encoder"):
            call()
        with torch.no_grad():
            assert call().isfinite().all()


def test_an_encoder_may_give_a_complex_table():
    class ToComplex(torch.nn.Module):
        def forward(self, table):
            return torch.view_as_complex(table.unflatten(1, (-1, 2)))

    ids, model = torch.arange(3), LinkPredictor(ComplEx(), 9, 3, 4)
    gradients = []
    for model.encoder in (None, ToComplex()):
        loss = model.cross_entropy(ids, ids, ids) + model.score_triples(ids, ids, ids).sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
