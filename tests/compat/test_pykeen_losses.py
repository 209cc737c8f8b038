"""PyKEEN's losses, samplers and penalties under the two fused loops."""

import pytest
import torch
from pykeen import models, regularizers
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory
from pykeen.triples.weights import RelationLossWeighter

from .test_pykeen import _fuse_at_any_size  # noqa: F401
from .test_pykeen_interactions import (
    ENTITIES,
    RELATIONS,
    TRAIN,
    assert_ranked_alike,
    assert_stepped_alike,
    build,
    factory,
)


@pytest.mark.parametrize(
    ("loss", "loss_options", "smoothing", "is_fused"),
    [
        ("softplus", {}, 0.0, True),
        ("softplus", {}, 0.1, False),
        ("bceaftersigmoid", {"reduction": "sum"}, 0.1, True),
        ("bcewithlogits", {"pos_weight": 3.5}, 0.0, True),
        ("bcewithlogits", {"pos_weight": 3.5, "reduction": "sum"}, 0.2, True),
        ("bcewithlogits", {"pos_weight": 0.25}, 0.6, True),
        ("bcewithlogits", {"pos_weight": 3.5}, 0.6, False),
        ("marginranking", {}, 0.0, False),
        ("nssa", {}, 0.0, False),
        ("infonce", {}, 0.1, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["DistMA", "RotatE"])
def test_lcwa_losses(name, loss, loss_options, smoothing, is_fused, calls, caplog):
    model, data = build(name, loss=loss, loss_kwargs=loss_options)
    assert_stepped_alike(model, data, label_smoothing=smoothing, sub_batch_size=20)
    assert ("bce_loss" in calls) == is_fused
    assert caplog.text.count("The scores are fused, but their loss is not fused") == (not is_fused)
    assert "Training is not fused" not in caplog.text


@pytest.mark.parametrize("shift", [-40.0, 30.0])
def test_a_saturated_sigmoid_gives_pykeens_loss(shift, calls):
    model, data = build("ConvE", True, embedding_dim=12, loss="bceaftersigmoid")
    next(model.entity_representations[1].parameters()).data[:5] += shift
    assert_stepped_alike(model, data, label_smoothing=0.1)
    assert calls == {"score"}


@pytest.mark.parametrize("target", ["head", "tail"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("loss", "loss_options", "smoothing"),
    [
        ("crossentropy", {}, 0.1),
        ("softplus", {}, 0.0),
        ("bceaftersigmoid", {}, 0.1),
        ("bcewithlogits", {}, 0.1),
        ("bcewithlogits", {"pos_weight": 3.5}, 0.1),
    ],
    ids=str,
)
def test_a_weight_for_each_relation_is_fused(loss, loss_options, smoothing, reduction, target, calls, caplog):
    model, data = build("DistMult", loss=loss, loss_kwargs={"reduction": reduction, **loss_options})
    options = {"loss_weighter": RelationLossWeighter(torch.tensor([0.0, 2.0, 0.5])), "target": target}
    # Some sub-batches have one query, whose weight may be 0.
    assert_stepped_alike(model, data, loop_options=options, label_smoothing=smoothing, sub_batch_size=31)
    assert ("cross_entropy" if loss == "crossentropy" else "bce_loss") in calls
    assert "is not fused" not in caplog.text


def test_other_weights_and_repeated_labels(calls):
    class ByEntity(RelationLossWeighter):
        def __call__(self, h, r, t):
            return self.weights[r] * torch.linspace(0, 2, ENTITIES)

    model, data = build("DistMult", loss="bcewithlogits")
    assert_stepped_alike(model, data, loop_options={"loss_weighter": ByEntity(torch.tensor([1.0, 2.0, 0.5]))})
    assert_stepped_alike(model, CoreTriplesFactory.create(torch.cat([TRAIN, TRAIN[:9]]), ENTITIES, RELATIONS))
    assert calls == {"score"}


def test_a_callback_that_gives_each_pair_a_weight(calls, caplog):
    class Reweigher(TrainingCallback):
        def on_batch(self, epoch, batch, batch_loss, **options):
            batch["weights"] = batch["weights"][:, :1] * torch.linspace(0, 2, ENTITIES)

    options = {"loss_weighter": RelationLossWeighter(torch.tensor([1.0, 2.0, 0.5]))}
    model, data = build("DistMult", loss="bcewithlogits")
    assert_stepped_alike(model, data, loop_options=options, callbacks=Reweigher, sub_batch_size=20)
    assert "bce_loss" in calls and "not one constant for each query" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "sampler", "reason"),
    [
        ("ComplEx", {"loss": "softplus"}, {}, None),
        ("ComplEx", {"loss": "crossentropy"}, {"filtered": True, "filterer": "pythonset"}, None),
        ("DistMult", {"regularizer_kwargs": {"apply_only_once": True}}, {"corruption_scheme": ["head"]}, None),
        ("DistMult", {"regularizer_kwargs": {"dim": None}}, {}, "regulariser"),
        ("DistMult", {}, {"corruption_scheme": ["relation", "tail"]}, "more than the head or the tail"),
        ("DistMult", {"entity_representations_kwargs": {"dropout": 0.2}}, {}, "dropout"),
        ("DistMult", {}, {"num_negs_per_pos": 2}, "negatives for each positive"),
        ("TransH", {}, {}, "a table for each relation"),
        ("CompGCN", {}, {}, "encoder"),
    ],
    ids=str,
)
def test_slcwa_options(name, options, sampler, reason, calls, caplog):
    caplog.set_level("INFO", "kgscore")
    loop_options = {"negative_sampler_kwargs": {"num_negs_per_pos": 17, **sampler}}
    assert_stepped_alike(*build(name, True, **options), "SLCWATrainingLoop", loop_options, batch_size=151)
    said = [record.message for record in caplog.records if record.name.startswith("kgscore")]
    assert [reason in message for message in said] == ([True] if reason else [])
    assert bool(calls) == (reason is None)


def test_a_penalty_on_scalars_spans_the_batch(calls):
    model, data = build("MuRE")
    model.entity_representations[1].regularizer = regularizers.LpRegularizer()
    assert_stepped_alike(model, data, "SLCWATrainingLoop", {"negative_sampler_kwargs": {"num_negs_per_pos": 17}})
    assert not calls


@pytest.mark.parametrize("name", ["RESCAL", "TuckER", "CompGCN"])
def test_what_autocast_rounds_is_left_to_pykeen(name, calls, caplog):
    model, data = build(name, True, loss="bcewithlogits")
    with torch.autocast("cpu"):
        assert_stepped_alike(model, data)
        assert_ranked_alike(model)
    assert not calls
    assert "autocast" in caplog.text


def test_scores_that_depend_on_the_batch_are_left_to_pykeen(calls):
    model, _ = build("TuckER")
    model.interaction.head_batch_norm = torch.nn.BatchNorm1d(8, track_running_stats=False)
    assert_ranked_alike(model)
    along_the_batch = {"shape": 8, "normalizer": "normalize", "normalizer_kwargs": {"dim": 0}}
    assert_ranked_alike(
        models.ERModel(
            triples_factory=factory(),
            interaction="distmult",
            entity_representations_kwargs={"shape": 8},
            relation_representations_kwargs=along_the_batch,
            random_seed=1,
        )
    )
    assert "rank" not in calls
