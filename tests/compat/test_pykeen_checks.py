"""Inputs on which a fused form could silently differ from PyKEEN: cancellation, batches, state and NaN."""

import copy
from functools import partial

import pytest
import torch
from pykeen import evaluation, losses, models, regularizers, utils
from pykeen import nn as parts
from pykeen.nn import modules
from pykeen.training.callbacks import TrainingCallback
from torch import nn
from torch.ao.quantization import FakeQuantize

from kgscore.compat import pykeen as fused

from ..support import assert_near
from .test_pykeen import _fuse_at_any_size  # noqa: F401
from .test_pykeen_interactions import (
    ENTITIES,
    RELATIONS,
    SQUARED,
    TEST,
    assert_ranked_alike,
    assert_stepped_alike,
    build,
    factory,
    ranks_of,
)

SAMPLED = "SLCWATrainingLoop", {"negative_sampler_kwargs": {"num_negs_per_pos": 16}}


def table(representation):
    return representation._embeddings.weight.data


def clustered(name, shift, **options):
    """Entities a few units apart and far from the origin, in 64ths so that PyKEEN's own differences are exact."""
    model, data = build(name, **options)
    for weight in model.parameters():
        weight.data = (weight.data * 64).round() / 64
    table(model.entity_representations[0]).add_(shift)
    model.entity_representations[0].constrainer = None
    if name == "MuRE":
        table(model.relation_representations[1]).fill_(1)
    return model, data


@pytest.mark.parametrize("name", ["MuRE", "TransE", "UM"])
def test_ranks_of_entities_clustered_far_from_the_origin(name, calls, caplog):
    assert_ranked_alike(clustered(name, 1000, **({} if name == "MuRE" else SQUARED))[0])
    assert "rank" in calls and "is not fused" not in caplog.text


@pytest.mark.parametrize("outlier", [1e9, -1e9])
def test_one_huge_bias_does_not_swamp_the_others(outlier, caplog):
    model, _ = build("MuRE")
    for biases in model.entity_representations[1:]:
        table(biases)[0] = outlier
    assert_ranked_alike(model, triples=TEST[(TEST[:, ::2] > 0).all(1)])
    assert "is not fused" not in caplog.text


@pytest.mark.parametrize("loop", [{}, {"target": "head"}, SAMPLED[1]], ids=["tails", "heads", "sampled"])
@pytest.mark.parametrize("loss", ["crossentropy", "bcewithlogits"])
@pytest.mark.parametrize("name", ["MuRE", "TransE"])
def test_a_step_on_entities_clustered_far_from_the_origin(name, loss, loop, calls, caplog):
    model, data = clustered(name, 300, loss=loss, **({} if name == "MuRE" else SQUARED))
    # MuRE's scale has a gradient of 300 times a sum near 0, which is mostly rounding in PyKEEN too.
    model.relation_representations[1:].requires_grad_(False)
    assert_stepped_alike(model, data, SAMPLED[0] if loop is SAMPLED[1] else "LCWATrainingLoop", loop, batch_size=256)
    assert calls and "Training is not fused" not in caplog.text


def test_sampled_rotate_with_large_moduli(caplog):
    """PyKEEN's |h - t conj(r)| is small for the heads near 64 t, where |h r - t| is huge."""
    model, data = clustered("RotatE", 1, relation_constrainer=None, loss="softplus")
    table(model.relation_representations[0]).copy_(torch.tensor([64.0, 0.0]).repeat(8))
    entities = table(model.entity_representations[0])
    entities[::2] += 63
    entities[1::2] = 1 + (entities[1::2] - 1) / 64
    assert_stepped_alike(model, data, *SAMPLED, batch_size=256)
    assert "is not fused" not in caplog.text


def test_a_clamp_around_sampled_rotate_stops_the_gradient(calls):
    model, data = build("RotatE", loss="softplus")
    model.post_parameter_update()
    model.interaction = modules.ClampedInteraction(base=model.interaction, clamp_score=(-3.0, 0.0))
    assert_stepped_alike(model, data, *SAMPLED, batch_size=256)
    assert calls == {"score_candidates"}


@pytest.mark.parametrize(
    ("loss", "changes", "op"),
    [
        ("softplus", {"reduction": "sum"}, "bce_loss"),
        ("softplus", {"_reduction_method": torch.sum}, "bce_loss"),
        ("softplus", {"_reduction_method": torch.max}, None),
        ("softplus", {"pos_weight": torch.tensor(3.0)}, "bce_loss"),
        ("softplus", {"margin": nn.Parameter(torch.tensor(0.0))}, None),
        ("bceaftersigmoid", {"pos_weight": torch.tensor(3.0)}, "bce_loss"),
        ("bcewithlogits", {"reduction": "sum"}, "bce_loss"),
        ("bcewithlogits", {"pos_weight": torch.tensor(1e-6)}, None),
        ("crossentropy", {"reduction": "sum"}, "cross_entropy"),
    ],
    ids=str,
)
def test_a_loss_changed_after_it_was_built(loss, changes, op, calls):
    model, data = build("DistMult", loss=loss)
    for name, value in changes.items():
        setattr(model.loss, name, value)
    assert_stepped_alike(model, data)
    assert calls == {"score", op} - {None}


def test_a_loss_changed_during_a_run():
    class Change(TrainingCallback):
        def post_batch(self, epoch, batch, **options):
            self.loss.reduction = "sum"

    assert_stepped_alike(*build("DistMult", loss="softplus"), callbacks=Change)


def test_a_loss_that_differs_for_an_unforeseen_reason(monkeypatch, caplog):
    monkeypatch.setattr(losses, "apply_label_smoothing", lambda labels, epsilon, num_classes: (1 - epsilon) * labels)
    model, data = build("DistMult", loss="bcewithlogits")
    for weight in model.parameters():
        weight.data *= 1e-3
    assert_stepped_alike(model, data, label_smoothing=0.1)
    assert "the fused loss differs" in caplog.text


def test_a_penalty_that_differs_for_an_unforeseen_reason(monkeypatch, caplog):
    monkeypatch.setattr(regularizers, "lp_norm", lambda x, **options: x.abs().sum(-1) / len(x))
    assert_stepped_alike(*build("DistMult"), *SAMPLED, batch_size=256)
    assert "Training is not fused" in caplog.text


def embedding(count, **options):
    return parts.Embedding(max_id=count, shape=8, initializer="normal", **options)


def transformed(layer):
    return lambda count: parts.TransformedRepresentation(layer(), max_id=count, base=embedding(count))


def text(count):
    """All the labels but one are long, so that only a batch of that one id escapes the padding."""
    labels = [f"label {i:02}" if i != 1 else "x" for i in range(count)]
    return parts.TextRepresentation(labels, encoder="characterembedding", encoder_kwargs={"dim": 8})


BATCH_DEPENDENT = {
    "text": text,
    "softmax": partial(embedding, normalizer="softmax"),
    "softmax_layer": transformed(lambda: nn.Softmax(0)),
    "norm_of_the_batch": partial(embedding, normalizer=partial(utils.clamp_norm, maxnorm=14.0)),
    "rare_dropout": partial(embedding, normalizer=partial(nn.functional.dropout, p=0.002)),
    "quantiser": lambda count: embedding(count, normalizer=FakeQuantize()),
}


def model_of(make, position, **options):
    torch.manual_seed(1)
    return models.ERModel(
        triples_factory=factory(),
        interaction="distmult",
        entity_representations=(make if position == "entities" else embedding)(ENTITIES),
        relation_representations=(make if position == "relations" else embedding)(RELATIONS),
        loss="bcewithlogits",
        random_seed=1,
        **options,
    )


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("position", ["entities", "relations"])
@pytest.mark.parametrize("name", BATCH_DEPENDENT)
def test_vectors_that_depend_on_the_batch_or_on_past_calls(name, position, calls):
    model, results = model_of(BATCH_DEPENDENT[name], position), []
    for package in (fused, evaluation):
        torch.manual_seed(2)
        results.append((ranks_of(package.RankBasedEvaluator, model, batch_size=2), torch.rand(3)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_stepped_alike(model, factory(), *SAMPLED, batch_size=128)
    assert not calls
    # The LCWA loop fetches vectors in PyKEEN's batches, so it stays fused.
    assert_stepped_alike(model, factory())
    assert "bce_loss" in calls


@pytest.mark.parametrize("restricted", [False, True])
def test_message_passing_on_a_batchs_neighbourhood_counts_other_degrees(restricted, calls):
    def encoder(count):
        options = {"layers": "gcn", "layers_kwargs": {"in_channels": 8, "out_channels": 8}, "base": embedding(count)}
        return parts.SimpleMessagePassingRepresentation(triples_factory=factory(), restrict_k_hop=restricted, **options)

    model = model_of(encoder, "entities")
    if restricted:
        with pytest.raises(fused.guards.NotFused, match="may depend on its batch"):
            fused.guards.require_rowwise(model)
    else:
        assert_ranked_alike(model)
        assert "rank" in calls


@pytest.mark.parametrize("layer", [nn.Tanh, lambda: nn.Softmax(-1), lambda: nn.LayerNorm(8)])
def test_layers_that_treat_each_row_alone_stay_fused(layer, calls):
    assert_ranked_alike(model_of(transformed(layer), "entities"))
    assert "rank" in calls


def test_the_checked_queries_have_different_relations(monkeypatch, caplog):
    """The sample must reach a relation that only one triple has, wherever that triple stands."""
    model, _ = build("DistMult")
    table(model.relation_representations[0])[2] = 3
    monkeypatch.setattr(modules, "tensor_product", lambda h, r, t: h * r.clamp(max=2.5) * t)
    triples = TEST.clone()
    triples[:, 1] = 0
    triples[7, 1] = 2
    assert_ranked_alike(model, triples=triples)
    assert "differ from the model's own" in caplog.text


@pytest.mark.parametrize("name", ["ConvE", "CompGCN", "ComplEx", "quantiser"])
def test_the_check_changes_nothing(name):
    model = model_of(BATCH_DEPENDENT[name], "entities") if name == "quantiser" else build(name, True)[0]
    data = factory(name != "quantiser")
    loop = fused.LCWATrainingLoop(model=model.train(), triples_factory=data)
    model.interaction.eval()
    state, seed, tensors = copy.deepcopy(model.state_dict()), torch.get_rng_state(), model.state_dict(keep_vars=True)
    attributes = [dict(vars(module)) for module in model.modules()]
    loop._check_scores(loop._formula(), TEST[:, :2])
    assert torch.equal(torch.get_rng_state(), seed)
    for key, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is tensors[key] and torch.equal(tensor, state[key])
    for module, before in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == before.keys() and all(vars(module)[key] is before[key] for key in before)


@pytest.mark.parametrize("role", ["candidate", "target", "relation"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("DistMult", {}), ("DistMult", {"predict_with_sigmoid": True}), ("MuRE", {}), ("TransH", {})],
    ids=str,
)
def test_a_nan_row_gives_pykeens_ranks(name, options, role):
    model, _ = build(name, **options)
    table((model.relation_representations if role == "relation" else model.entity_representations)[0])[2] = torch.nan
    triples = TEST[(TEST[:, ::2] != 2).all(1)] if role == "candidate" else TEST
    assert_near(*(ranks_of(package.RankBasedEvaluator, model, triples) for package in (fused, evaluation)), 0)
