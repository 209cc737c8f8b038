"""`complete`: which triples it lists, in what order, and what its confidence means."""

import json
import random
from dataclasses import replace
from itertools import product

import pytest
import torch

import kgscore
from kgscore.workflow import Dataset, Link, Recipe, TrainedModel, Trainer
from kgscore.workflow.trained import search
from kgscore.workflow.trained.completion import fit

UNFITTED = "unfitted order"
pytestmark = pytest.mark.filterwarnings(f"ignore:.*{UNFITTED}")


def named(dataset, triples):
    return {(dataset.entities[h], dataset.relations[r], dataset.entities[t]) for h, r, t in triples.tolist()}


def drug_graph():
    """60 drugs and 40 diseases in 5 families. Links stay within a family, and "resembles" is stored one way only."""
    chance = random.Random(0)
    treats = [(drug, 0, ill) for drug, ill in product(range(60), range(60, 100)) if drug % 5 == ill % 5]
    resembles = [chance.sample([a, b], 2) for a, b in product(range(60), repeat=2) if a < b and a % 5 == b % 5]
    rows = treats + [(a, 1, b) for a, b in resembles]
    triples = torch.tensor(chance.sample(rows, len(rows) * 9 // 10))
    names = [f"drug{i}" for i in range(60)] + [f"disease{i}" for i in range(40)]
    return Dataset(names, ["treats", "resembles"], triples[200:], triples[:100], triples[100:200])


def train(dataset, epochs=1, **options):
    trainer = Trainer(dataset, Recipe.of(**{"dim": 8, "batch_size": 200, "lr": 0.1, "n3": 0.01, **options}))
    for _ in range(epochs):
        trainer.run_epoch()
    return TrainedModel(trainer.model, dataset)


@pytest.fixture(scope="module")
def drugs():
    return train(drug_graph(), epochs=20, dim=16)


@pytest.fixture(scope="module")
def everything(drugs):
    return drugs.complete(top=10**6)


def test_it_finds_the_hidden_triples_far_better_than_chance(drugs):
    data = drugs.dataset
    links = TrainedModel(drugs.model, replace(data, test=data.test[:0])).complete(top=100)
    assert len({link[:3] for link in links} & named(data, data.test)) > 35  # half of the missing links are test triples


def test_the_links_are_new_distinct_best_first_and_scored_as_by_score(drugs, everything):
    triples = [link[:3] for link in everything]
    assert len(set(triples)) == len(triples) > 5000
    assert not set(triples) & named(drugs.dataset, torch.cat(drugs.dataset.splits))
    assert all(head != tail for head, _, tail in triples)
    confidences = [link.confidence for link in everything]
    assert confidences == sorted(confidences, reverse=True)
    assert 0 <= confidences[-1] < confidences[0] <= 1
    assert [link.score for link in everything] == pytest.approx([s.score for s in drugs.score(triples)], abs=1e-5)
    assert "fitted on 100 validation triples" in everything.coverage


def test_the_fit_learns_the_types_and_that_reversed_links_are_not_new(drugs, everything):
    known = named(drugs.dataset, torch.cat(drugs.dataset.splits))
    for head, relation, tail, *_ in everything[:80]:
        assert head.startswith("drug")
        assert tail.startswith("disease" if relation == "treats" else "drug")
        assert (tail, relation, head) not in known


def test_it_is_repeatable_in_any_grad_mode_and_leaves_the_random_state_alone(drugs, everything):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert drugs.complete(top=7) == everything[:7]
    assert torch.equal(state, torch.get_rng_state())
    assert all(weight.requires_grad for weight in drugs.model.parameters())


def test_a_restricted_list_is_the_whole_list_filtered(drugs, everything):
    names = [f"{kind}{i}" for kind in ("drug", "disease") for i in range(12)]
    links = drugs.complete(top=20, relation="treats", among=names)
    expected = [link for link in everything if link.relation == "treats" and {link.head, link.tail} <= set(names)][:20]
    assert [link[:3] for link in links] == [link[:3] for link in expected]
    assert [link.confidence for link in links] == pytest.approx([link.confidence for link in expected], rel=1e-3)


def test_a_symmetric_link_is_listed_once_and_never_if_its_reversal_is_known(drugs):
    links = drugs.complete(top=10**6, relation=["resembles"], among=drugs.entities[:60], symmetric="resembles")
    known = {frozenset((h, t)) for h, _, t in named(drugs.dataset, torch.cat(drugs.dataset.splits))}
    pairs = [frozenset((link.head, link.tail)) for link in links]
    assert len(set(pairs)) == len(pairs)
    assert (
        set(pairs)
        == {frozenset(pair) for pair in product(drugs.entities[:60], repeat=2) if len(set(pair)) == 2} - known
    )
    assert len(drugs.complete(top=50, relation="resembles", symmetric=["resembles"])) == 50


@pytest.mark.parametrize(("count", "cause"), [(0, "no validation triples"), (5, "under 20 validation triples")])
def test_with_too_few_validation_triples_the_order_is_unfitted_and_still_useful(drugs, count, cause):
    data = drugs.dataset
    with pytest.warns(UserWarning, match=f"{cause}.*{UNFITTED}"):
        links = TrainedModel(drugs.model, replace(data, valid=data.valid[:count], test=data.test[:0])).complete(
            top=100, relation="treats"
        )
    assert {link.confidence for link in links} == {None}
    assert len({link[:3] for link in links} & named(data, torch.cat([data.valid, data.test]))) > 50


@pytest.mark.parametrize(
    "options",
    [
        {"model": "distmult", "loss": "bce"},
        {"model": "complex", "encoder": "gcn"},
        {"model": "distmult", "encoder": "compgcn"},
        {"model": "transe", "p": 1},
        {"model": "transe", "loss": "bce"},
        {"model": "rotate"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_kind_of_model_is_completed(options):
    trained = train(drug_graph(), **options)
    links = trained.complete(top=30)
    assert all(0 < link.confidence < 1 for link in links)
    assert [link.score for link in links] == pytest.approx(
        [s.score for s in trained.score(t[:3] for t in links)], abs=1e-4
    )
    assert len(links) == 30


def test_untrained_names_are_never_listed_and_self_loops_only_where_the_relation_has_one():
    triples = torch.tensor([[0, 0, 1], [1, 0, 2], [2, 0, 0], [0, 1, 0], [1, 1, 2], [2, 1, 1], [3, 2, 0]])
    data = Dataset(["a", "b", "c", "new"], ["next", "sees", "odd"], triples[:6], triples[:0], triples[6:])
    expected = {(h, r, t) for h, r, t in product("abc", ["next", "sees"], "abc") if h != t or r == "sees"}
    assert {link[:3] for link in train(data).complete()} == expected - named(data, triples)


def test_a_graph_with_nothing_missing_gives_an_empty_list():
    triples = torch.tensor([[0, 0, 1], [1, 0, 0]])
    assert train(Dataset(["a", "b"], ["knows"], triples, triples[:0], triples[:0])).complete() == []


def test_what_an_ancestor_saw_is_not_missing(run, graph, model, tmp_path):
    lines = graph.read_text().splitlines(keepends=True)
    (tmp_path / "less.tsv").write_text("".join(line for line in lines[8:] if "e9\t" not in line and "e9\n" not in line))
    run("train", tmp_path / "less.tsv", "--from", model, "--epochs", 1, "--out", tmp_path / "child.pt")
    parent, child = kgscore.load_model(model).dataset, kgscore.load_model(tmp_path / "child.pt")
    listed = {link[:3] for link in child.complete(top=10**6)}
    assert len(listed) > 100
    assert not listed & named(parent, torch.cat([parent.train, parent.valid]))


def test_a_large_table_gets_fewer_queries_and_says_so(drugs, monkeypatch):
    monkeypatch.setattr(search, "_MULTIPLY_ADDS", 30 * 100 * (16 + search._SELECTION_COST))
    asked, topk = [], drugs.model.decoder.topk
    monkeypatch.setattr(
        drugs.model.decoder, "topk", lambda a, *rest, **kw: asked.append(len(a)) or topk(a, *rest, **kw)
    )
    links = drugs.complete(top=10)
    assert sum(asked) == 60
    assert len(links) == 10
    assert f"from 30 of the {len(search.Roles(drugs.dataset.train, 100, 2).queries)} queries" in links.coverage


def test_queries_with_answers_come_first_and_then_those_that_suit_the_entity(monkeypatch):
    monkeypatch.setattr(search, "_ENTITIES_AT_ONCE", 2)
    # People 0 to 3 were born in 4, and 0 to 2 work for 5. Roles: born, works, birthplace, employer.
    triples = torch.tensor([[0, 0, 4], [1, 0, 4], [2, 0, 4], [3, 0, 4], [0, 1, 5], [1, 1, 5], [2, 1, 5]])
    counted = search.Roles(triples, 6, 2)
    assert counted.affinities(torch.tensor([3 * 4 + 1, 4 * 4 + 1, 0 * 4 + 1])).tolist() == [0.75, 0, 0.875]
    everyone = torch.ones(6, dtype=torch.bool), torch.ones(4, dtype=torch.bool)
    assert counted.best_queries(*everyone, 2)[0].tolist() == [4 * 4 + 2, 5 * 4 + 3]
    queries, answered = counted.best_queries(*everyone, 99)
    assert (queries[answered:].tolist(), answered) == ([3 * 4 + 1], 9)


def test_the_confidence_is_the_share_of_the_other_candidates_that_a_second_sample_holds():
    generator = torch.Generator().manual_seed(0)
    features, relations = torch.randn(150_000, 1, generator=generator), torch.arange(150_000) % 2
    is_true = torch.rand(150_000, generator=generator) < torch.sigmoid(3 * features[:, 0] + 2 * relations - 4)
    is_valid = is_true & (torch.rand(150_000, generator=generator) < 0.5)
    inputs = features, relations, features[:, 0]
    confidences, is_test = fit(*inputs, is_valid, 2)(*inputs).detach().sigmoid()[~is_valid], is_true[~is_valid].float()
    for tenth in range(10):
        rows = (confidences * 10).long() == tenth
        assert abs(is_test[rows].mean() - confidences[rows].mean()) < 0.06


def test_the_command_prints_the_methods_list(run, model, tmp_path):
    (tmp_path / "names").write_text("".join(f"e{i}\n" for i in range(9)))
    options = "--top", 5, "--relation", "next", "--symmetric", "next", "--among", tmp_path / "names"
    links = kgscore.load_model(model).complete(top=5, relation="next", symmetric="next", among=tmp_path / "names")
    output = run("complete", model, *options)
    assert output.out.splitlines() == [f"{h}\t{r}\t{t}\t{score:.4f}\t-" for h, r, t, score, _ in links]
    assert len(links) == 5
    assert links.coverage in output.err
    assert [Link(**json.loads(line)) for line in run("complete", model, *options, "--json").out.splitlines()] == links
    (tmp_path / "names").write_text("e1")
    assert "both the head and the tail" in run("complete", model, *options).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top", 0), "top must be at least 1"),
        (("--relation", "nxt"), "did you mean 'next'?"),
        (("--symmetric", "skp"), "did you mean 'skip'?"),
    ],
)
def test_a_bad_option_is_named(run, model, options, message):
    assert message in run("complete", model, *options, status=1).err
