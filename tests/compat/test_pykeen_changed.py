"""However PyKEEN is customised, the drop-ins give its own values."""

import copy
import math

import pytest
import torch
from pykeen import evaluation, losses, models, training
from pykeen.datasets import Nations
from pykeen.models.cli import build_cli_from_cls
from pykeen.nn import modules
from pykeen.training.callbacks import TrainingCallback
from torch import nn

from kgscore.compat import pykeen as fused

from ..support import assert_near
from .test_pykeen import NAMES, QUIET, _fuse_at_any_size, fused_and_host  # noqa: F401

DATA = Nations()
LOOPS = (fused.LCWATrainingLoop, training.LCWATrainingLoop)
EVALUATORS = (fused.RankBasedEvaluator, evaluation.RankBasedEvaluator)


def generic(interaction="distmult", interaction_kwargs=None, **embedding):
    options = {"shape": 8, **embedding}
    return models.ERModel(
        triples_factory=DATA.training,
        interaction=interaction,
        interaction_kwargs=interaction_kwargs,
        entity_representations_kwargs=dict(options),
        relation_representations_kwargs=dict(options),
        loss="bcewithlogits",
        random_seed=1,
    )


def assert_trained_alike(model, loops=LOOPS, prepare=lambda loop: None, **options):
    """The losses, the weights and the state of the random numbers."""
    results = []
    for kind in loops:
        torch.manual_seed(2)
        loop = kind(
            model=copy.deepcopy(model),
            triples_factory=DATA.training,
            optimizer="sgd",
            optimizer_kwargs={"lr": 0.1},
            automatic_memory_optimization=False,
        )
        prepare(loop)
        curve = loop.train(DATA.training, num_epochs=1, batch_size=256, pin_memory=False, **QUIET, **options)
        results.append((torch.tensor(curve), *loop.model.parameters(), torch.rand(3)))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


def assert_evaluated_alike(model, evaluators=EVALUATORS, triples=DATA.testing.mapped_triples, **options):
    results = []
    for kind in evaluators:
        torch.manual_seed(2)
        evaluator = kind(metrics=["mrr", "amri"], add_defaults=False)
        filters = {"additional_filter_triples": DATA.training.mapped_triples, "batch_size": 64}
        metrics = evaluator.evaluate(model, triples, **filters, **QUIET, **options).to_flat_dict()
        results.append({**metrics, "next draw": torch.rand(1).item()})
    assert results[0] == pytest.approx(results[1], rel=1e-6, nan_ok=True)


def after(change):
    def make():
        change(model := generic())
        return model

    return make


def negated(module, inputs, output):
    return -output


class Squared(modules.DistMultInteraction):
    def forward(self, h, r, t):
        return super().forward(h, r, t) ** 2


class Shifted(models.ERModel):
    def _get_representations(self, *arguments, **options):
        return tuple(vectors + 1 for vectors in super()._get_representations(*arguments, **options))


MODELS = {
    "complex_on_reals": lambda: generic("complex"),
    "transe_on_complex": lambda: generic("transe", {"p": 1}, dtype=torch.cfloat),
    "own_normaliser": lambda: generic(normalizer=lambda x: x - x.mean()),
    "own_interaction": lambda: generic(Squared),
    "own_lookup": after(lambda model: setattr(model, "__class__", Shifted)),
    "interaction_hook": after(lambda model: model.interaction.register_forward_hook(negated)),
    "interaction_forward": after(lambda model: setattr(model.interaction, "forward", Squared().forward)),
    "embedding_hook": after(lambda model: model.entity_representations[0].register_forward_hook(negated)),
    "max_norm": after(lambda model: setattr(model.entity_representations[0]._embeddings, "max_norm", 9.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_modified_model(name, calls):
    assert_trained_alike(MODELS[name]())
    assert_evaluated_alike(MODELS[name]())
    assert not calls


@pytest.mark.parametrize("embedding", [{}, {"dropout": 0.3, "regularizer": "lp"}, {"normalizer": "normalize"}], ids=str)
def test_unmodified_parts_stay_fused_and_the_check_leaves_no_trace(embedding, calls):
    with torch.autocast("cpu"):
        assert_trained_alike(generic(**embedding))
        assert_evaluated_alike(generic(**embedding))
    assert calls == {"score", "bce_loss", "rank"}


def test_scores_that_differ_for_an_unforeseen_reason_are_not_relied_on(calls, monkeypatch):
    monkeypatch.setattr(modules, "tensor_product", lambda h, r, t: h * r * t.sin())
    assert_trained_alike(generic())
    assert_evaluated_alike(generic())
    assert calls == {"score"}


def test_a_hook_on_every_module(calls, cleanup):
    cleanup(nn.modules.module.register_module_forward_hook(negated))
    assert_trained_alike(generic())
    assert_evaluated_alike(generic())
    assert not calls


def test_a_loop_with_its_own_step():
    def subclass(base):
        class Doubled(base):
            @staticmethod
            def _process_batch_static(**options):
                return 2 * base._process_batch_static(**options)

        return Doubled

    assert_trained_alike(generic(), map(subclass, LOOPS))


LOOP_CHANGES = {
    "score_method": lambda loop: setattr(loop, "score_method", lambda *a, **k: -loop.model.score_t(*a, **k)),
    "loss_hook": lambda loop: loop.loss.register_forward_hook(negated),
    "loss_subclass": lambda loop: setattr(loop.model, "loss", losses.InfoNCELoss()),
    "num_targets": lambda loop: setattr(loop, "num_targets", 5),
}


@pytest.mark.parametrize("name", LOOP_CHANGES)
def test_a_changed_loop(name):
    assert_trained_alike(generic(), prepare=LOOP_CHANGES[name], label_smoothing=0.1)


def test_a_callback_reads_pykeens_batches(calls):
    seen = []

    class Reader(TrainingCallback):
        def post_batch(self, epoch, batch, **options):
            seen.append(dict(batch))

    assert_trained_alike(generic(), callbacks=Reader)
    torch.testing.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], rtol=0, atol=0)
    assert seen and "bce_loss" in calls


@pytest.mark.parametrize("what", ["labels", "model"])
def test_a_callback_changes_a_run_under_way(what, calls):
    class Meddler(TrainingCallback):
        def on_batch(self, epoch, batch, batch_loss, **options):
            if what == "labels":
                batch["target"].fill_(0.5)
            else:
                self.model.interaction.register_forward_hook(negated)

    assert_trained_alike(generic(), callbacks=Meddler, sub_batch_size=100)
    assert "bce_loss" in calls


@pytest.mark.parametrize("embedding", [{}, {"regularizer": "lp"}, {"dropout": 0.3}], ids=str)
def test_slices(embedding, calls):
    assert_trained_alike(generic(**embedding), slice_size=5)
    assert ("bce_loss" in calls) == (not embedding)


@pytest.mark.parametrize(
    "subset",
    [torch.arange(14) < 10, (torch.arange(14) < 10).tolist(), [*range(10), 3, 3], [*range(10), -1], range(9, -1, -1)],
    ids=["mask", "listed_mask", "repeats", "negative", "distinct"],
)
def test_restricted_entities(subset, calls):
    triples = DATA.testing.mapped_triples
    triples = triples[(triples[:, ::2] < 10).all(1)]
    assert_evaluated_alike(generic(), triples=triples, restrict_entities_to=subset, do_time_consuming_checks=False)
    assert ("rank" in calls) == isinstance(subset, range)


def test_an_infinite_score_is_no_candidate():
    model, triples = generic("transe", {"p": 1}), DATA.testing.mapped_triples
    next(model.parameters()).data[0] = math.inf
    assert_evaluated_alike(model, triples=triples[(triples[:, ::2] > 0).all(1)])


def test_sixteen_bit_scores_keep_their_ties():
    assert_evaluated_alike(generic().bfloat16())


def test_a_pykeen_without_the_evaluators_private_method_gets_the_whole_filter(monkeypatch):
    def evaluate(self, model, mapped_triples, additional_filter_triples=None):
        return additional_filter_triples

    monkeypatch.delattr(evaluation.Evaluator, "_evaluate_on_device")
    monkeypatch.setattr(evaluation.Evaluator, "evaluate", evaluate)
    monkeypatch.setattr(
        fused.guards, "is_unmodified", lambda *arguments, **options: True
    )  # as it would be in that version
    triples = DATA.training.mapped_triples
    assert fused.RankBasedEvaluator().evaluate(generic(), triples, triples) is triples


def test_a_pykeen_that_calls_only_the_loops_loader_gets_dense_labels(monkeypatch, calls):
    monkeypatch.delattr(fused.training.FusedLoop, "_process_batch")
    assert_trained_alike(generic())
    assert not calls


@pytest.mark.parametrize("name", NAMES)
def test_the_command_line_has_the_same_options(name):
    commands = [build_cli_from_cls(getattr(package, name)) for package in (fused, models)]
    ours, theirs = ([(option.name, option.default) for option in command.params] for command in commands)
    assert ours == theirs
    assert "embedding_dim" in dict(ours)


@pytest.mark.parametrize("name", NAMES)
def test_scores_under_autocast(name, calls):
    pairs, ids = torch.randint(14, (6, 2)), torch.randint(14, (6, 5))
    with torch.autocast("cpu"):
        for options in ({}, {"heads": ids}):
            actual, expected = (model.eval().score_h(pairs, **options) for model in fused_and_host(name, DATA))
            assert actual.dtype == expected.dtype
            assert_near(actual, expected)
    assert calls == {"score", "score_candidates"}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.interaction.register_forward_hook(negated),
        lambda model: model.entity_representations[0].register_forward_hook(lambda *call: call[2] + call[2].ndim),
        lambda model: setattr(model.entity_representations[0]._embeddings, "padding_idx", 3),
    ],
    ids=["interaction_hook", "embedding_hook", "padding"],
)
def test_candidates_of_a_changed_model(change):
    pairs, results = torch.randint(14, (6, 2)), []
    for model in fused_and_host("TransE", DATA):
        change(model)
        scores = model.score_t(pairs, tails=torch.arange(12).view(6, 2))
        results.append((scores, *torch.autograd.grad(scores.sin().sum(), list(model.parameters()))))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)
