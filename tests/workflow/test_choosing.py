"""The options that a user leaves out: the rules, the trials, and the command that repeats them."""

import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from kgscore.cli import train
from kgscore.workflow import Dataset, load_model, new_trainer, resumed_trainer, run_trials
from kgscore.workflow.training import trials
from kgscore.workflow.training.memory import weight_bytes
from kgscore.workflow.training.recipe import Recipe
from kgscore.workflow.training.rules import EFFORTS, epoch_work, recipe_for

SHORT = ("--dim", 8, "--epochs", 6, "--batch-size", 2000)


def sized(entities, relations, triples):
    """A graph with only its sizes, which are all that the rules may read."""
    splits = (torch.zeros(1, 3, dtype=torch.int64).expand(count, 3) for count in (triples, 0, 0))
    return Dataset(range(entities), range(relations), *splits)


SIZES = [(3, 1, 2), (60, 4, 160), (2034, 42, 32888), (14541, 237, 272115), (40943, 11, 86835), (10**6, 50, 5 * 10**6)]


def same_weights(first, second):
    first, second = (torch.load(path, weights_only=True) for path in (first, second))
    weights = first["weights"].items()
    return first["recipe"] == second["recipe"] and all(torch.equal(x, second["weights"][name]) for name, x in weights)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("given", [{}, {"model": "rotate", "loss": "bce"}, {"encoder": "gcn"}], ids=str)
def test_more_effort_is_more_work(sizes, given):
    data = sized(*sizes)
    quick, normal, best = (r.epochs * epoch_work(data, r) for r in (recipe_for(data, e, **given) for e in EFFORTS))
    assert quick < normal < best


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_million_entities_take_no_more_than_three_tables_of_256_reals(effort):
    data = sized(*SIZES[-1])
    assert 4 * weight_bytes(data, recipe_for(data, effort)) < 3 * weight_bytes(data, Recipe(dim=256))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_given_option_is_kept(sizes):
    given = {"dim": 10, "epochs": 3, "batch_size": 7, "negatives": 5, "precision": "bfloat16"}
    given |= {"lr": 0.7, "n3": 0.0, "relation_weight": 0.0, "average": 0.0, "n3_power": 0.9}
    for name, value in given.items():
        assert getattr(recipe_for(sized(*sizes), "normal", **{name: value}), name) == value


def test_trials_choose_only_what_was_left_out(umls):
    trainer = new_trainer(umls, dim=8, epochs=6, batch_size=2000, n3=0.02, relation_weight=0.0, defer_trials=True)
    with pytest.raises(RuntimeError, match="run_trials"):
        trainer.run_epoch()
    tried = list(run_trials(trainer))
    assert len(tried) > 1 and all(list(trial.options) == ["lr"] for trial in tried)
    winner = [trial for trial in tried if trial.leads][-1].options["lr"]
    assert winner > 0.1  # twelve steps are too few at the rule's rate
    assert (trainer.recipe.lr, trainer.recipe.n3) == (winner, 0.02)
    assert trainer.optimizer.param_groups[0]["lr"] == winner


@pytest.mark.parametrize("peak", [{"n3": 0.1, "lr": 0.03, "relation_weight": 4.0}, {"n3": 0.0, "lr": 1.0}], ids=str)
def test_the_search_climbs_to_a_peak(umls, monkeypatch, peak):
    def curve(trainer, recipe, floors, progress):
        ladders = trials.TRIED_VALUES
        steps = sum(abs(ladders[name].index(getattr(recipe, name)) - ladders[name].index(peak[name])) for name in peak)
        return [0.9 - 0.08 * steps]

    monkeypatch.setattr(trials, "_validation_curve", curve)
    chosen = new_trainer(umls).recipe
    assert chosen == replace(chosen, **{"relation_weight": 0.0} | peak)


@pytest.mark.parametrize("given", [{}, {"negatives": "all"}, {"loss": "bce"}, {"model": "transe"}], ids=str)
def test_only_a_sparse_graphs_sampled_softmax_gets_the_anchor_term(given):
    weights = [recipe_for(sized(*sizes), "normal", **given).anchor_weight for sizes in SIZES[2:]]
    assert weights == [0, 0, 0 if given else 0.3, 0]


@pytest.mark.parametrize(
    ("entities", "given", "power"),
    [
        (100_000, {}, 0.5),
        (100_000, {"model": "distmult"}, 0.5),
        (100_001, {}, 1),
        (100_000, {"model": "transe"}, 1),
        (100_000, {"loss": "bce"}, 1),
    ],
    ids=str,
)
def test_a_products_softmax_moves_n3_to_rare_entities_on_all_but_the_largest_graphs(entities, given, power):
    assert recipe_for(sized(entities, 10, 300_000), "normal", **given).n3_power == power


@pytest.mark.parametrize(
    ("given", "name", "value", "too_little", "enough"),
    [
        ({"epochs": 9}, "n3", 0.003, 0.012, 0.02),
        ({"epochs": 36}, "n3", 0.003, 0.007, 0.012),
        ({"epochs": 36}, "lr", 0.3, 0.03, 0.04),
        ({"epochs": 36}, "n3", 0.025, 0.007, 0.012),
    ],
    ids=str,
)
def test_a_move_must_win_by_its_handicap(umls, monkeypatch, given, name, value, too_little, enough):
    def moves(gain):
        monkeypatch.setattr(trials, "_validation_curve", lambda _, x, *rest: [0.5 + gain * (getattr(x, name) == value)])
        return getattr(new_trainer(umls, **given).recipe, name) == value

    assert moves(enough) and not moves(too_little)


def test_a_hopeless_or_diverging_trial_is_dropped_early(umls):
    trainer = new_trainer(umls, dim=8, epochs=6, batch_size=2000, defer_trials=True)
    assert len(trials._validation_curve(trainer, trainer.recipe, [0.0] * 3, iter)) == 3
    assert len(trials._validation_curve(trainer, trainer.recipe, [0.99] * 3, iter)) == 1
    assert trials._validation_curve(trainer, replace(trainer.recipe, lr=1e30), [], iter) == [0.0]


@pytest.mark.parametrize("options", [{"holdout": 0}, {"effort": "quick"}], ids=str)
def test_the_rules_alone_choose_without_validation_or_effort(umls, options):
    trainer = new_trainer(umls / "train.txt", defer_trials=True, **options)
    assert list(run_trials(trainer)) == [] and trainer.run_epoch() > 0


@pytest.mark.parametrize("options", [("--negatives", 20), ("--model", "rotate", "--p", 2, "--seed", 3)], ids=str)
def test_the_printed_command_repeats_the_model_without_trials(run, umls, tmp_path, options):
    data = tmp_path / "it's a graph.txt"
    data.write_text((umls / "train.txt").read_text().replace("\t", "\x1f"))
    first = run("train", data, "--separator", "\x1f", "--no-header", *SHORT, *options, "--out", tmp_path / "a.pt").out
    (line,) = [line for line in first.splitlines() if "kgscore train" in line]
    second = run(*shlex.split(line.partition("kgscore ")[2]), "--out", tmp_path / "b.pt").out
    assert "trial of" in first and "trial of" not in second
    assert same_weights(tmp_path / "a.pt", tmp_path / "b.pt")


def test_the_choice_ignores_the_test_triples_and_the_name(umls, tmp_path):
    other = shutil.copytree(umls, tmp_path / "FB15k-237")
    (other / "test.txt").write_text((umls / "test.txt").read_text().splitlines()[0])
    first, second = (new_trainer(folder, dim=8, epochs=6, batch_size=2000) for folder in (umls, other))
    assert first.recipe == second.recipe and first.search == second.search


def test_a_run_stopped_during_its_trials_resumes_with_the_next(run, umls, tmp_path, monkeypatch):
    whole = run("train", umls, *SHORT, "--out", tmp_path / "whole.pt").out

    def stopping(*arguments):
        remaining = run_trials(*arguments)
        yield from (next(remaining), next(remaining))
        raise KeyboardInterrupt

    command = ("train", umls, *SHORT, "--effort", "normal", "--out", tmp_path / "m.pt")
    with monkeypatch.context() as patch:
        patch.setattr(train, "run_trials", stopping)
        run(*command, status=130)
    with pytest.raises(ValueError, match="stopped during its trials"):
        load_model(tmp_path / "m.pt")
    with pytest.raises(ValueError, match="the options that it was started with"):
        resumed_trainer(tmp_path / "m.pt", umls, lr=0.1)
    with pytest.raises(ValueError, match="--effort normal, not --effort best"):
        resumed_trainer(tmp_path / "m.pt", umls, effort="best")
    assert run(*command, "--resume").out.count("trial of") == whole.count("trial of") - 2
    assert same_weights(tmp_path / "whole.pt", tmp_path / "m.pt")
