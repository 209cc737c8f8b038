"""Against the real package."""

import pytest
import torch
from pykeen import evaluation, models, training
from pykeen.datasets import UMLS, Nations
from pykeen.pipeline import pipeline
from pykeen.predict import predict_target

from kgscore.compat import pykeen as fused

from ..support import assert_near

NAMES = ["DistMult", "ComplEx", "TransE"]
QUIET = {"use_tqdm": False}


@pytest.fixture(autouse=True)
def _fuse_at_any_size(monkeypatch):
    monkeypatch.setattr(fused.guards, "_MIN_WORK", 0)
    # PyKEEN collects several times an epoch, which would take most of these tests' time.
    monkeypatch.setattr("gc.collect", lambda: 0)
    fused.guards._log_once.cache_clear()


def fused_and_host(name, data, **options):
    options = {"triples_factory": data.training, "embedding_dim": 8, "random_seed": 1, **options}
    return getattr(fused, name)(**options), getattr(models, name)(**options)


@pytest.mark.parametrize(
    ("name", "options", "is_fused"),
    [
        ("DistMult", {}, True),
        ("ComplEx", {}, True),
        ("ComplEx", {"regularizer": None}, True),
        ("TransE", {}, True),
        ("TransE", {"scoring_fct_norm": 2}, True),
        ("TransE", {"scoring_fct_norm": 2, "power_norm": True}, True),
        ("TransE", {"scoring_fct_norm": 3}, False),
    ],
)
def test_scores_and_gradients(name, options, is_fused, calls):
    ours, theirs = fused_and_host(name, Nations(), **options)
    batch, ids = torch.randint(14, (6, 3)), torch.randint(14, (6, 5))
    for score in (
        lambda model: model.score_hrt(batch),
        lambda model: model.score_t(batch[:, :2]),
        lambda model: model.score_h(batch[:1, 1:]),
        lambda model: model.score_r(batch[:, ::2]),
        lambda model: model.score_t(batch[:, :2], tails=ids[0]),
        lambda model: model.score_t(batch[:, :2], tails=ids),
        lambda model: model.score_h(batch[:, 1:], heads=ids),
        lambda model: model.eval().score_h(batch[:, 1:], slice_size=4),
    ):
        results = []
        for model in (ours, theirs):
            scores = score(model)
            total = scores.sin().sum() + model.collect_regularization_term()
            results.append((scores, *torch.autograd.grad(total, list(model.parameters()))))
        for actual, expected in zip(*results, strict=True):
            assert_near(actual, expected)
    assert ("score" in calls) == is_fused
    assert ("score_candidates" in calls) == (is_fused and ours.entity_representations[0].regularizer is None)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_load_strictly_both_ways(name):
    ours, theirs = fused_and_host(name, Nations())
    assert str(ours) == str(theirs)
    for source, target in ((ours, theirs), (theirs, ours)):
        source.reset_parameters_()
        target.load_state_dict(source.state_dict(), strict=True)
        pairs = torch.tensor([[1, 2]])
        assert_near(target.predict_t(pairs), source.predict_t(pairs))


@pytest.mark.parametrize(
    ("name", "loss", "loop_options", "op"),
    [
        ("DistMult", "bcewithlogits", {}, "bce_loss"),
        ("ComplEx", "crossentropy", {}, "cross_entropy"),
        ("ComplEx", "bcewithlogits", {"target": "head"}, "bce_loss"),
        ("TransE", "crossentropy", {}, "cross_entropy"),
        ("DistMult", "softplus", {}, "score"),
    ],
)
def test_loss_curves(name, loss, loop_options, op, calls):
    data, curves = Nations(create_inverse_triples=True), []
    for model, loop in zip(
        fused_and_host(name, data, loss=loss), (fused.LCWATrainingLoop, training.LCWATrainingLoop), strict=True
    ):
        torch.manual_seed(2)
        options = {"model": model, "triples_factory": data.training, "optimizer_kwargs": {"lr": 0.02}, **loop_options}
        run = loop(optimizer="adam", automatic_memory_optimization=False, **options).train
        curves.append(run(data.training, num_epochs=3, batch_size=128, sub_batch_size=48, label_smoothing=0.1, **QUIET))
    # Under L1 a last-bit difference can flip a sign, which Adam then amplifies.
    assert curves[0] == pytest.approx(curves[1], rel=2e-3 if name == "TransE" else 1e-4)
    assert curves[0][-1] < curves[0][0]
    assert calls == {op, "score"}  # the check of a few scores comes first


@pytest.mark.parametrize("variant", ["plain", "inverse", "restricted", "unchecked"])
@pytest.mark.parametrize("name", NAMES)
def test_every_metric(name, variant, calls):
    data = UMLS(create_inverse_triples=variant == "inverse")
    _, model = fused_and_host(name, data)
    # Eighths are exact in any order of summation, so both sides see the same ties.
    for parameter in model.parameters():
        parameter.data = torch.randint(-4, 5, parameter.shape) / 8
    options = {"additional_filter_triples": [data.training.mapped_triples], "batch_size": 256, **QUIET}
    if variant == "restricted":
        options.update(restrict_entities_to=list(range(0, 135, 2)), pre_filtered_triples=False)
    if variant == "unchecked":  # some targets are outside the subset, which only PyKEEN's own code allows
        options.update(restrict_entities_to=list(range(0, 135, 2)), do_time_consuming_checks=False)
    ours, theirs = (
        evaluator().evaluate(model, data.testing.mapped_triples, **options).to_flat_dict()
        for evaluator in (fused.RankBasedEvaluator, evaluation.RankBasedEvaluator)
    )
    assert ours == pytest.approx(theirs, rel=1e-6, nan_ok=True)
    assert calls == (set() if variant == "unchecked" else {"rank", "score"})


def test_a_model_with_its_own_scores_is_not_fused(calls):
    class Reversed(models.DistMult):
        def score_t(self, *arguments, **options):
            return -super().score_t(*arguments, **options)

    data = Nations()
    model, splits = Reversed(triples_factory=data.training, random_seed=1), (data.testing.mapped_triples,)
    options = {"additional_filter_triples": data.training.mapped_triples, "batch_size": 64, **QUIET}
    results = [
        evaluator().evaluate(model, *splits, **options)
        for evaluator in (fused.RankBasedEvaluator, evaluation.RankBasedEvaluator)
    ]
    assert results[0].get_metric("mrr") == results[1].get_metric("mrr")
    assert not calls


@pytest.mark.parametrize("name", NAMES)
def test_the_pipeline_with_early_stopping_and_prediction(name, tmp_path, calls):
    results = []
    for package, loop, evaluator in ((fused, fused.LCWATrainingLoop, fused.RankBasedEvaluator), (models, "lcwa", None)):
        results.append(
            pipeline(
                dataset=Nations(create_inverse_triples=True),
                model=getattr(package, name),
                dimensions=8,
                loss="crossentropy",
                training_loop=loop,
                evaluator=evaluator,
                training_kwargs={"num_epochs": 2, "batch_size": 256, **QUIET},
                evaluation_kwargs=QUIET,
                stopper="early",
                stopper_kwargs={"frequency": 1, "best_model_path": tmp_path / "best.pt"},
                random_seed=1,
                device="cpu",
            )
        )
    ours, theirs = results
    assert ours.losses == pytest.approx(theirs.losses, rel=2e-3)
    assert ours.stopper.results == pytest.approx(theirs.stopper.results, abs=5e-3)
    assert ours.get_metric("mrr") == pytest.approx(theirs.get_metric("mrr"), abs=5e-3)
    tables = [predict_target(r.model, relation="embassy", tail="uk", triples_factory=r.training).df for r in results]
    assert list(tables[0].head_label) == list(tables[1].head_label)
    assert calls == {"cross_entropy", "rank", "score"}
