"""The entry points, used as PyKEEN's are."""

import inspect
import json
import pickle
import types

import pytest
import torch
from pykeen import evaluation, hpo, training
from pykeen import pipeline as host
from pykeen.nn import modules

from kgscore.compat import pykeen as fused

from .test_pykeen import QUIET, _fuse_at_any_size  # noqa: F401

FEW_METRICS = {"metrics": ["mrr", "hits@k"], "add_defaults": False}


def options(**changes):
    return {
        "dataset": "nations",
        "model": "RotatE",
        "model_kwargs": {"embedding_dim": 4},
        "training_kwargs": {"num_epochs": 1, "batch_size": 400, "pin_memory": False, **QUIET},
        "evaluator_kwargs": FEW_METRICS,
        "evaluation_kwargs": {"batch_size": 256, **QUIET},
        "device": "cpu",
        **changes,
    }


def said(caplog):
    return [record.message for record in caplog.records if record.name.startswith("kgscore")]


def packages_needed(path):
    """The packages whose classes and functions a file from `torch.save` names."""
    packages = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            packages.add(module.partition(".")[0])
            return super().find_class(module, name)

    torch.load(path, weights_only=False, pickle_module=types.SimpleNamespace(__name__="recorder", Unpickler=Recorder))
    return packages


def assert_same_results(ours, theirs):
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-4)
    assert ours.get_metric("mrr") == pytest.approx(theirs.get_metric("mrr"), abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "op"),
    [
        ({"model": "TuckER", "training_loop": "lcwa", "loss": "bcewithlogits"}, "bce_loss"),
        ({"negative_sampler": "basic", "negative_sampler_kwargs": {"num_negs_per_pos": 20}}, "score_candidates"),
    ],
    ids=["lcwa", "slcwa"],
)
def test_a_run_is_pykeens_and_holds_nothing_of_ours(changes, op, tmp_path, calls, caplog):
    stopper = {"stopper": "early", "stopper_kwargs": {"frequency": 1, "best_model_path": tmp_path / "best.pt"}}
    ours, theirs = (package.pipeline(**options(**changes), **stopper, random_seed=1) for package in (fused, host))
    assert_same_results(ours, theirs)
    assert repr(ours.configuration) == repr(theirs.configuration)
    assert {op, "rank"} <= calls and not said(caplog)

    ours.save_to_directory(tmp_path)
    torch.save(ours, tmp_path / "result.pkl")
    for packages in (packages_needed(tmp_path / name) for name in ("trained_model.pkl", "result.pkl")):
        assert "pykeen" in packages and "kgscore" not in packages
    for part in (lambda result: result.training_loop, lambda result: result.stopper.evaluator):
        assert vars(part(ours)).keys() == vars(part(theirs)).keys()


def test_an_evaluator_object_is_fused_and_stays_the_users(calls):
    evaluator = evaluation.RankBasedEvaluator(clear_on_finalize=False, **FEW_METRICS)
    with pytest.raises(KeyError):
        fused.pipeline(**options(model="no such model", evaluator=evaluator))
    assert type(evaluator) is evaluation.RankBasedEvaluator
    fused.pipeline(**options(evaluator=evaluator, evaluator_kwargs=None))
    assert type(evaluator) is evaluation.RankBasedEvaluator and evaluator.ranks and "rank" in calls


def test_saved_configurations(tmp_path, calls):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"metadata": {}, "pipeline": options(training_loop="LCWA", loss="softplus")}))
    assert_same_results(*(package.pipeline_from_path(path, random_seed=1) for package in (fused, host)))
    assert {"bce_loss", "rank"} <= calls
    calls.clear()
    fused.replicate_pipeline_from_path(path, directory=tmp_path, replicates=1)
    assert {"bce_loss", "rank"} <= calls


def test_the_search_tries_and_saves_what_pykeens_does(tmp_path, calls):
    ranges = {"num_negs_per_pos": {"type": "int", "low": 16, "high": 20}}
    search = {"n_trials": 2, "sampler": "random", "sampler_kwargs": {"seed": 1}}
    path = tmp_path / "search.json"
    path.write_text(json.dumps({"pipeline": options(negative_sampler_kwargs_ranges=ranges), "optuna": search}))
    ours, theirs = (package.hpo_pipeline_from_path(path) for package in (fused, hpo))
    assert {"score_candidates", "rank"} <= calls
    assert [trial.params for trial in ours.study.trials] == [trial.params for trial in theirs.study.trials]
    assert "negative_sampler.num_negs_per_pos" in ours.study.best_params
    assert ours.study.user_attrs == theirs.study.user_attrs and ours.objective == theirs.objective
    ours.save_to_directory(tmp_path)
    assert fused.pipeline_from_path(tmp_path / "best_pipeline" / "pipeline_config.json").losses


@pytest.mark.parametrize("name", [name for name in fused.__all__ if "pipeline" in name])
def test_an_entry_point_has_pykeens_signature_and_can_be_sent_to_a_process(name):
    ours = getattr(fused, name)
    assert inspect.signature(ours) == inspect.signature(getattr(hpo if "hpo" in name else host, name))
    assert pickle.loads(pickle.dumps(ours)) is ours


def test_each_reason_is_given_once(calls, caplog):
    for _ in range(2):
        fused.pipeline(**options(model="TorusE", training_loop="lcwa", loss="softplus"))
    fused.pipeline(**options(evaluator="macrorankbased"))
    assert said(caplog) == [
        "Training is not fused: the adapter has no query map for TorusEInteraction.",
        "Evaluation is not fused: the adapter has no query map for TorusEInteraction.",
        "Evaluation is not fused: the adapter has no counterpart of "
        "pykeen.evaluation.rank_based_evaluator.MacroRankBasedEvaluator.",
    ]
    assert not calls


def test_a_pykeen_with_another_training_step(monkeypatch, calls, caplog):
    monkeypatch.setattr(training.TrainingLoop, "_process_batch", lambda self, batch, rows: None)
    changes = options(training_loop="lcwa", loss="softplus", random_seed=1)
    assert_same_results(fused.pipeline(**changes), host.pipeline(**changes))
    assert "lacks TrainingLoop._process_batch(batch, start" in said(caplog)[0]
    assert "bce_loss" not in calls


def test_a_pykeen_whose_interaction_has_other_attributes(monkeypatch, caplog):
    def forward(self, h, r, t):
        return -(h + r - t).norm(dim=-1)

    # As PyKEEN's own code would be in that version.
    forward = types.FunctionType(forward.__code__, vars(modules))
    monkeypatch.setattr(modules.TransEInteraction, "forward", forward)
    monkeypatch.setattr(modules.TransEInteraction, "__init__", lambda self, **_: modules.Interaction.__init__(self))
    assert_same_results(*(package.pipeline(**options(model="TransE"), random_seed=1) for package in (fused, host)))
    assert "lacks TransEInteraction.p" in said(caplog)[0]


def test_a_pykeen_whose_entry_points_call_each_other_differently(caplog):
    assert fused.pipelines._calling(lambda x: x + 1, fused.pipeline)(1) == 2
    assert "lacks a call of pipeline" in said(caplog)[0]
