"""Answers, scores, exports and curves from a saved model, and a new run from it."""

import io
import json
import sys

import numpy
import pytest
import torch

import kgscore
from kgscore.cli import main
from kgscore.workflow import Scored, trainer_from


def objects(output):
    return [Scored(**json.loads(line)) for line in output.splitlines()]


@pytest.mark.parametrize("encoder", ["none", "gcn", "compgcn"])
def test_queries_scores_and_exported_vectors_agree(run, graph, tmp_path, encoder):
    model, queries = tmp_path / "m.pt", tmp_path / "queries.csv"
    run("train", graph, "--model", "distmult", "--encoder", encoder, "--dim", 4, "--epochs", 2, "--out", model)
    queries.write_text("e0,next,?\n?,skip,e5\ne7,skip,?\ne0,next,?\n")
    answers = objects(run("predict", model, "--queries", queries, "-k", 3, "--json").out)
    singly = [("--head", "e0", "next"), ("--tail", "e5", "skip"), ("--head", "e7", "skip"), ("--head", "e0", "next")]
    outputs = [
        run("predict", model, end, name, "--relation", kind, "-k", 3, "--json").out for end, name, kind in singly
    ]
    assert answers == objects("".join(outputs))
    assert len(answers) == 12

    run("export", model, tmp_path / "out")
    entities, relations = ((tmp_path / f"out/{name}.txt").read_text().split() for name in ("entities", "relations"))
    table = numpy.load(tmp_path / "out/entities.npy")
    for side, name, triples in (("tail", "relations", answers[:3]), ("head", "inverse_relations", answers[3:6])):
        kinds, scores = numpy.load(tmp_path / f"out/{name}.npy"), [triple.score for triple in triples]
        rows = [
            (table[entities.index(h)], kinds[relations.index(r)], table[entities.index(t)]) for h, r, t, _ in triples
        ]
        assert [(h * r * t).sum() for h, r, t in rows] == pytest.approx(scores, rel=1e-6, abs=1e-7)
        queries.write_text("".join(",".join(triple[:3]) + "\n" for triple in triples))
        scored = objects(run("score", model, queries, "--side", side, "--json").out)
        assert [own[:3] for own in scored] == [triple[:3] for triple in triples]
        assert [own.score for own in scored] == pytest.approx(scores, rel=1e-6, abs=1e-7)
        lines = run("score", model, queries, "--side", side).out.splitlines()
        assert lines == [f"{h}\t{r}\t{t}\t{score:.4f}" for h, r, t, score in scored]


def test_among_lists_only_its_names_and_still_filters(run, model, tmp_path):
    (tmp_path / "names").write_bytes(b'\xef\xbb\xbfe4\r\n\r\n e1 \r\n"e9"\r\ne0\r\ne4')
    question = ("predict", model, "--head", "e0", "--relation", "next", "--among", tmp_path / "names")
    everything = kgscore.load_model(model).predict(head="e0", relation="next", k=99)
    assert run(*question).out.split()[::2] == [name for name, _ in everything if name in ("e4", "e9")]
    for content, message in (("nobody\n", "no entity named 'nobody'"), ("\n", "at least one name")):
        (tmp_path / "names").write_text(content)
        assert message in run(*question, status=1).err


def test_unknown_names_are_all_counted_and_among_goes_on_without_them(run, model, tmp_path):
    strangers = [f"stranger{i}" for i in range(7)]
    (tmp_path / "names").write_text("\n".join([*strangers, "e4", *strangers]))
    output = run("predict", model, "--head", "e0", "--relation", "next", "--among", tmp_path / "names")
    assert output.out.split()[::2] == ["e4"]
    assert "lacks 7 of the entity names: 'stranger0', 'stranger1'" in output.err
    for command, tail in ((("score", model), "e1"), (("predict", model, "--queries"), "?")):
        rows = [f"{name},next,{tail}\n" for name in strangers] + [f"e0,nxt,{tail}\n"]
        (tmp_path / "rows.csv").write_text("".join(rows))
        error = run(*command, tmp_path / "rows.csv", status=1).err
        assert "lacks 7 of the entity names: 'stranger0', 'stranger1'" in error
        assert "no relation named 'nxt'; did you mean 'next'?" in error


def test_the_given_entity_is_listed_only_if_its_relation_has_self_loops(run, graph, tmp_path):
    graph.write_text(graph.read_text() + "e3\tskip\te3\n")
    run("train", graph, "--dim", 4, "--epochs", 1, "--out", tmp_path / "m.pt")
    queries = [("e0", "next", "?"), ("?", "next", "e0"), ("e0", "skip", "?"), ("?", "skip", "e0")]
    for known in (False, True):
        lists = kgscore.load_model(tmp_path / "m.pt").predict_many(queries, k=99, include_known=known)
        assert [any(own.head == own.tail for own in best) for best in lists] == [False, False, True, True]


def test_an_untrained_name_is_announced(run, graph, tmp_path):
    for name, content in (("train", graph.read_text()), ("valid", "e0,next,e5\n"), ("test", "e0,odd,new\n")):
        (tmp_path / f"{name}.txt").write_text(content)
    run("train", tmp_path, "--dim", 4, "--epochs", 1, "--out", tmp_path / "m.pt")
    assert not run("predict", tmp_path / "m.pt", "--head", "e0", "--relation", "next").err
    assert "'new' was never trained" in run("predict", tmp_path / "m.pt", "--tail", "new", "--relation", "next").err
    assert "relation 'odd' was never trained" in run("score", tmp_path / "m.pt", tmp_path / "test.txt").err


def test_mistaken_questions_are_named(run, model, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("predict", model, "--head", "e0", "--head", "e1", "--relation", "next")
    assert "--head may be given only once" in capsys.readouterr().err
    assert "give two of" in run("predict", model, "--head", "e0", status=1).err
    for row, message in (("e0,next,e1", "exactly one end"), ("?,next,?", "exactly one end"), ("x,next,?", "named 'x'")):
        (tmp_path / "queries").write_text(f"e1,next,?\n{row}\n")
        output = run("predict", model, "--queries", tmp_path / "queries", status=1)
        assert (message in output.err, output.out) == (True, "")


def test_a_name_that_the_terminal_cannot_show_is_escaped(run, tmp_path, monkeypatch):
    (tmp_path / "g.tsv").write_text("a\tnear\tb\nb\tnear\tŁódź\n", encoding="utf-8")
    assert (
        "first triple: head 'a', relation 'near', tail 'b'"
        in run("train", tmp_path / "g.tsv", "--epochs", 1, "--out", tmp_path / "m.pt").out
    )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["predict", str(tmp_path / "m.pt"), "--head", "a", "--relation", "near"]) == 0
    assert sys.stdout.buffer.getvalue().startswith(b"\\u0141\xf3d\\u017a\t")


def test_metrics_by_relation_and_side(run, graph, model, tmp_path):
    (tmp_path / "more.txt").write_text("nobody\tskip\te1\ne0\todd\te1\n" + graph.read_text())
    arguments = ("evaluate", model, tmp_path / "more.txt", "--include-trained", "--by-relation")
    result, trained = json.loads(run(*arguments, "--json").out), kgscore.load_model(model)
    assert [(name, own["triples"]) for name, own in result["by_relation"].items()] == [
        ("skip", 21),
        ("next", 20),
        ("odd", 1),
    ]
    triples = torch.cat(trained.dataset.splits)
    expected = trained.model.evaluate(triples[triples[:, 1] == 0], known=trained.dataset.known)
    assert result["by_relation"]["next"]["head"] == pytest.approx(expected.head.as_dict())
    assert result["by_relation"]["next"]["tail"] == pytest.approx(expected.tail.as_dict())
    lines = run(*arguments).out.splitlines()
    assert lines[1].split()[:3] == ["heads", "MRR", f"{result['head']['mrr']:.4f}"]
    assert lines[-2].split("\t")[:3] == ["20", f"{expected.mrr:.4f}", f"{expected.head.mrr:.4f}"]


def test_info_prints_the_recipe_and_the_curve_across_a_resume(run, graph, model, tmp_path, monkeypatch):
    epoch = run("train", graph, "--out", model, "--resume", "--epochs", 2).out.splitlines()[1]
    lines = run("info", model, "--plot", tmp_path / "curve.svg").out.splitlines()
    assert "--dim 4 --epochs 2" in lines[1]
    assert lines[2].startswith("epoch 1: loss")
    assert lines[3] == epoch.partition(" (")[0]
    assert "validation MRR" in (tmp_path / "curve.svg").read_text()
    assert "would overwrite the model" in run("info", model, "--plot", model, "--force", status=1).err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "'.[plot]'" in run("info", model, "--plot", tmp_path / "curve.png", status=1).err


def test_version(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    assert capsys.readouterr().out == f"kgscore {kgscore.__version__}\n"


def test_a_new_run_starts_from_a_models_vectors_and_never_tests_on_what_it_learnt(run, graph, model, tmp_path):
    grown = tmp_path / "grown.tsv"
    lines = [line for line in graph.read_text().splitlines(keepends=True) if "e19" not in line]
    grown.write_text("".join([f"new{i % 3}\tnear\te{i}\n" for i in range(9)] + lines[::-1]))
    old, sums = kgscore.load_model(model), torch.load(model)["training"]["optimizer"][0]["sum"]
    trainer = trainer_from(model, grown, holdout=0.2, seed=3)
    new = kgscore.workflow.TrainedModel(trainer.model, trainer.dataset)
    triples = [line.split() for line in lines]
    for side in ("head", "tail"):
        assert new.score(triples, side=side) == old.score(triples, side=side)
    assert torch.equal(trainer.optimizer_state[0]["sum"][new.entity_ids["e4"]], sums[old.entity_ids["e4"]])

    def named(model, ids):
        return {(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in ids.tolist()}

    held_out = named(new, torch.cat(new.dataset.splits[1:]))
    assert held_out
    assert not held_out & named(old, old.dataset.train)

    arguments = ("train", grown, "--from", model, "--out", tmp_path / "new.pt")
    assert "was trained with --dim 4, not 8" in run(*arguments, "--dim", 8, status=1).err
    assert f"19 entities start from {model}, 3 are new, and 1 that" in run(*arguments).out
    assert "--resume in place of --from" in run(*arguments, status=1).err
    assert "give only one of them" in run(*arguments, "--resume", status=1).err
    assert "epoch 2:" in run("train", grown, "--out", tmp_path / "new.pt", "--resume", "--epochs", 2).out
