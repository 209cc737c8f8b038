import copy
import math

import pytest
import torch

import kgscore
from kgscore import RotatE, self_adversarial_loss

from ..support import assert_near, value_and_gradients

pytestmark = pytest.mark.usefixtures("backend")
FORMS = {
    "complex": lambda z, layout: z,
    "pair": lambda z, layout: (z.real, z.imag),
    "real": lambda z, layout: torch.stack([z.real, z.imag], -1 if layout == "interleaved" else -2).flatten(-2),
}


def plain(head, rotation, tail, p):
    return 3 - torch.linalg.vector_norm((head * rotation - tail).abs(), p, -1)


@pytest.mark.parametrize(("p", "expected"), [(1, 9 - 7), (2, 9 - math.sqrt(29))])
def test_by_hand(p, expected):
    # (1, 2i) turned by a quarter and a half is (i, -2i), which lies 5 and 2 from (3 + 5i, 0).
    head, phases, tail = (
        torch.tensor([[1.0, 0, 0, 2]]),
        torch.tensor([[0.5, 1]]) * math.pi,
        torch.tensor([[3.0, 5, 0, 0]]),
    )
    decoder = RotatE(p, margin=9.0)
    for score in (
        decoder.score_triples(head, phases, tail),
        decoder(head, phases, tail),
        decoder(tail, phases, head, "head"),
    ):
        assert score.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("relation_form", ["phases", "complex", "pair"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["interleaved", "halves"])
@pytest.mark.parametrize("p", [1, 2])
def test_every_form_gives_the_formula(p, layout, form, relation_form):
    decoder, entities, phases = RotatE(p, 3.0, layout), torch.randn(40, 5, dtype=torch.complex64), torch.randn(4, 5)
    rotations = torch.polar(torch.ones(()), phases)
    triples = torch.stack([torch.randint(size, (33,)) for size in (40, 4, 40)], 1)
    h, r, t = triples.T

    def rows(ids=...):
        return FORMS[form](entities[ids], layout)

    def relations(ids=...):
        return phases[ids] if relation_form == "phases" else FORMS[relation_form](rotations[ids], layout)

    tails, heads = (
        plain(entities[h, None], rotations[r, None], entities, p),
        plain(entities, rotations[r, None], entities[t, None], p),
    )
    assert_near(decoder(rows(h), relations(r), rows()), tails)
    assert_near(decoder(rows(t), relations(r), rows(), "head"), heads)
    assert_near(decoder.score_triples(rows(h), relations(r), rows(t)), tails.gather(1, t[:, None])[:, 0])
    assert_near(
        decoder.score_candidates(rows(h), relations(r), rows(), triples[:, ::2]), tails.gather(1, triples[:, ::2])
    )
    assert torch.equal(decoder.topk(rows(h), relations(r), decoder.prepare(rows()), 3)[1], tails.topk(3).indices)
    ranks = [(scores >= scores.gather(1, own[:, None])).sum(1) for scores, own in ((heads, h), (tails, t))]
    assert torch.equal(
        kgscore.evaluate(decoder, rows(), relations(), triples, known=None).ranks.long(), torch.cat(ranks)
    )


@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_a_model_has_one_phase_for_each_number_and_the_formula_s_gradients(layout):
    model = kgscore.LinkPredictor(RotatE(1, 3.0, layout), 30, 4, 12)
    ids, kinds, leaves = torch.randint(30, (9,)), torch.randint(4, (9,)), list(model.parameters())
    assert model.relations.weight.shape == (4, 6) and model.relations.weight.std() > 1
    entities, rotations = torch.complex(*model.decoder.parts(leaves[0])), torch.polar(torch.ones(()), leaves[1])
    expected = torch.nn.functional.cross_entropy(plain(entities[ids, None], rotations[kinds, None], entities, 1), kinds)
    for ours, theirs in zip(
        *(torch.autograd.grad(loss, leaves) for loss in (model.cross_entropy(ids, kinds, kinds), expected)), strict=True
    ):
        assert_near(ours, theirs)


def test_queries_and_tables_in_halves_are_never_read_as_pairs():
    decoder, entities, phases = RotatE(1, 0.0, "halves"), torch.randn(40, 10), torch.randn(4, 5)
    expected = decoder(entities[:4], phases, entities).topk(3).indices
    table = copy.deepcopy(decoder.prepare(entities))
    assert torch.equal(kgscore.topk(decoder.query(entities[:4], phases), table, 3)[1], expected)
    assert torch.equal(decoder.topk(entities[:4], phases, table, 3)[1], expected)
    with pytest.raises(ValueError, match="the decoder's own `prepare`"):
        decoder.topk(entities[:4], phases, kgscore.prepare(entities, metric="modulus"), 3)


def test_masked_scores_add_nothing_to_the_self_adversarial_loss():
    positive, negatives = torch.tensor([0.0, -math.inf]), torch.full((2, 3), torch.finfo().min)
    loss = self_adversarial_loss(positive, negatives, temperature=1.5, weights=torch.tensor([1.0, 0]))
    assert loss.item() == pytest.approx(math.log(2) / 2)


def test_bad_widths():
    with pytest.raises(ValueError, match="one phase for each of an entity's 2 complex numbers, got 4"):
        RotatE()(torch.ones(1, 4), torch.ones(1, 4), torch.ones(3, 4))
    with pytest.raises(ValueError, match="must be even for RotatE, got 5"):
        kgscore.LinkPredictor(RotatE(), 3, 3, 5)


@pytest.mark.parametrize("temperature", [0.0, 0.5])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_self_adversarial_loss_by_hand(temperature, weighted):
    positive, negatives = torch.tensor([1.0, -2, 0]), torch.tensor([[0.0, 2, -math.inf], [1, 1, 1], [-math.inf] * 3])
    weights = torch.tensor([1.0, 3, 4]) if weighted else None
    value, d_positive, d_negatives = value_and_gradients(
        lambda p, n: self_adversarial_loss(p, n, temperature=temperature, weights=weights), [positive, negatives]
    )
    hard = 1 / (1 + math.exp(-2 * temperature))
    shares = torch.tensor([[1 - hard, hard, 0], [1 / 3] * 3, [0] * 3])
    rows = (weights / 8 if weighted else torch.full((3,), 1 / 3)) / 2
    assert_near(value, rows @ ((-positive).exp().log1p() + (shares * negatives.exp().log1p()).sum(1)))
    assert_near(d_positive, -rows * (-positive).sigmoid())
    assert_near(d_negatives, rows[:, None] * shares * negatives.sigmoid())  # nothing flows through the shares


def test_the_self_adversarial_loss_names_a_bad_argument():
    scores = torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"positive must have shape \[B\], got \[2, 1\]"):
        self_adversarial_loss(scores[:, :1], scores)
    with pytest.raises(ValueError, match=r"weights must have one entry per positive score \(2\), got 3"):
        self_adversarial_loss(scores[:, 0], scores, weights=scores[0])
    with pytest.raises(ValueError, match="temperature must be finite and at least 0, got -1"):
        self_adversarial_loss(scores[:, 0], scores, temperature=-1)
