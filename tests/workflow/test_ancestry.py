"""A model that starts from another knows what all its ancestors trained and validated on."""

import json
import random

import pytest

import kgscore
from kgscore.workflow import trainer_from

from .test_dataset import named, write

_draw = random.Random(0).randrange
TRIPLES = sorted({(f"e{_draw(100)}", f"r{_draw(4)}", f"e{_draw(100)}") for _ in range(600)})


@pytest.fixture
def train(run, tmp_path):
    """Trains on rows or a folder, and gives the model's file and its three splits as sets of named triples."""

    def train(name, data, *options):
        source, out = write(tmp_path / f"{name}.tsv", data) if isinstance(data, list) else data, tmp_path / f"{name}.pt"
        train.output = run("train", source, "--dim", 64, "--epochs", 1, "--out", out, *options).out
        return out, *map(set, named(kgscore.load_model(out).dataset))

    return train


def test_a_model_is_not_tested_on_what_its_parent_trained_on(run, train, tmp_path):
    first, learnt, _, _ = train("all", TRIPLES, "--epochs", 30, "--holdout", 0, "--n3", 0)
    second, *_ = train("half", TRIPLES[::2], "--from", first)
    new = [("e1", "r0", f"e{i}") for i in range(0, 100, 5) if ("e1", "r0", f"e{i}") not in learnt]
    everything = write(tmp_path / "everything.tsv", TRIPLES + new)
    result = json.loads(run("evaluate", second, everything, "--json").out)
    assert [result[key] for key in ("triples", "left_out", "trained_on")] == [len(new), len(TRIPLES), 0]
    assert result["mrr"] < 0.2
    result = json.loads(run("evaluate", second, everything, "--json", "--include-trained").out)
    assert (result["trained_on"], result["mrr"] > 0.8) == (len(TRIPLES), True)
    trained = kgscore.load_model(second)
    answers = trained.predict_many([(head, relation, "?") for head, relation, _ in TRIPLES[::2]], k=1)
    assert not {best[0][:3] for best in answers} & learnt


def test_no_descendant_holds_out_what_an_ancestor_saw_even_if_names_were_dropped_between(run, train, tmp_path):
    model, learnt, validated, _ = train("first", TRIPLES)
    without_names = [row for row in TRIPLES if row[1] != "r0" and row[0] < "e6" and row[2] < "e6"]
    for generation, rows in enumerate([without_names[::-1], without_names[::3], TRIPLES[::-1], TRIPLES], 1):
        model, training, valid, test = train(f"g{generation}", rows, "--from", model, "--seed", generation)
        assert not (valid | test) & learnt
        assert not test & validated
        learnt, validated = learnt | training, validated | valid
        run("train", model.with_suffix(".tsv"), "--out", model, "--resume", "--epochs", 2)
        report = kgscore.load_model(model).evaluate(tmp_path / "first.tsv", include_trained=True)
        assert report.trained_on == len(learnt)
        assert report.validated_on >= len(validated - learnt)
    assert valid and test


def test_a_run_on_the_same_data_keeps_its_parents_held_out_triples_apart(train):
    first, *splits = train("first", TRIPLES)
    assert list(train("second", TRIPLES[::-1], "--from", first, "--seed", 1)[1:]) == splits


def test_a_folders_held_out_triples_that_an_ancestor_trained_on_count_in_no_metric(run, train, tmp_path):
    first, *_ = train("first", TRIPLES[:-40:2] + TRIPLES[-35:-20:3] + TRIPLES[-10:], "--holdout", 0)
    (folder := tmp_path / "folder").mkdir()
    for split, rows in (("train", TRIPLES[:-40]), ("valid", TRIPLES[-40:-20]), ("test", TRIPLES[-20:])):
        write(folder / f"{split}.txt", rows)
    assert len(trainer_from(first, folder).validation) == 15
    second, *_ = train("second", folder, "--from", first)
    assert "15 held-out triples are left out of the metrics" in train.output
    trained = kgscore.load_model(second)
    for report in (trained.evaluate(), trained.evaluate(folder)):
        assert (report.triples, report.left_out, report.trained_on) == (10, 10, 0)
    assert trained.evaluate(folder, include_trained=True).trained_on == 10
    everything, *_ = train("everything", folder, "--holdout", 0)
    train("third", folder, "--from", everything)
    assert "with no validation" in train.output
    assert "test MRR" not in train.output


def test_a_shortage_of_triples_to_hold_out_is_blamed_on_its_cause(train):
    first, *_ = train("first", TRIPLES[6:], "--holdout", 0)
    train("second", TRIPLES, "--from", first)
    assert f"held out 6 of {len(TRIPLES) // 10 * 2} triples" in train.output
    assert f"an earlier model trained on {len(TRIPLES) - 6}\n" in train.output
