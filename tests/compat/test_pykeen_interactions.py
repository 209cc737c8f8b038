"""Every formula, against PyKEEN's own scores, ranks and training steps."""

import copy
from functools import cache

import numpy
import pytest
import torch
from pykeen import evaluation, models, training
from pykeen.triples import CoreTriplesFactory, TriplesNumericLiteralsFactory

from kgscore.compat import pykeen as fused
from kgscore.compat.pykeen.interactions import FORMULAS, model_formula

from ..support import assert_near
from .test_pykeen import QUIET, _fuse_at_any_size  # noqa: F401

ENTITIES, RELATIONS = 23, 3
TRIPLES = torch.cartesian_prod(*map(torch.arange, (ENTITIES, RELATIONS, ENTITIES)))
TRIPLES = TRIPLES[torch.randperm(len(TRIPLES), generator=torch.Generator().manual_seed(0))]
TRAIN, TEST = TRIPLES[:200], TRIPLES[200:240]
SQUARED, L1 = {"scoring_fct_norm": 2, "power_norm": True}, {"scoring_fct_norm": 1, "power_norm": False}

# Each model's defaults come first.
SHARED = {
    "DistMult": [{}, {"predict_with_sigmoid": True}],
    "ComplEx": [{}, {"regularizer": "powersum", "regularizer_kwargs": {"p": 3}}],
    "TransE": [{}, SQUARED, {"scoring_fct_norm": 2}],
    "UM": [{}, SQUARED],
    "RotatE": [{}, {"relation_constrainer": None}],
    "RESCAL": [{}],
    "HolE": [{}, {"embedding_dim": 7}],
    "QuatE": [{}, {"relation_normalizer": None}],
    "CP": [{"rank": 3}],
    "SimplE": [{}, {"clamp_score": 0.3}],
    "AutoSF": [{}, {"num_components": 3, "coefficients": [(0, 0, 1, 1), (2, 1, 1, -1), (0, 2, 0, 1)]}],
    "DistMA": [{}],
    "TransF": [{}],
    "MuRE": [{}],
}
SHARED_FOR_TAILS = {
    "ConvE": [
        {"embedding_dim": 12},
        {"embedding_dim": 24, "input_channels": 2, "embedding_height": 3, "kernel_width": 2},
    ],
    "TuckER": [{}, {"relation_dim": 5, "apply_batch_normalization": False}],
    "ERMLPE": [{}, {"hidden_dim": 5, "hidden_dropout": 0.1}],
    "ProjE": [{}, {"inner_non_linearity": "relu", "outer_activation": "Tanh"}],
    "CrossE": [{}, {"combination_activation": "prelu", "combination_dropout": None}],
    "MuRE": [{"p": 1, "power_norm": False}, {"power_norm": False}],
}
PROJECTED = {
    "TransH": [{}, L1, SQUARED],
    "TransR": [{}, {**SQUARED, "relation_dim": 5, "max_projection_norm": 1.5}],
    "TransD": [{}, {"relation_dim": 5, "interaction_kwargs": {"p": 1}}, {"relation_dim": 11}],
    "SE": [{}, SQUARED],
    "PairRE": [{}, {"p": 2, "power_norm": True}],
}
ENCODED = {
    "CompGCN": [{}],
    "RGCN": [{}, {"interaction": "transe", "interaction_kwargs": {"p": 2}}],
    "NodePiece": [{}, {"interaction": "rotate", "aggregation": "mlp"}],
    "DistMultLiteral": [{}],
    "ComplExLiteral": [{}],
}


def cases(*tables):
    return [
        pytest.param(name, options, id=f"{name}{options or ''}")
        for table in tables
        for name, variants in table.items()
        for options in variants
    ]


@cache
def factory(inverse=False, literals=False):
    if not literals:
        return CoreTriplesFactory.create(TRAIN, ENTITIES, RELATIONS, create_inverse_triples=inverse)
    return TriplesNumericLiteralsFactory(
        mapped_triples=TRAIN,
        entity_to_id={str(i): i for i in range(ENTITIES)},
        relation_to_id={str(i): i for i in range(RELATIONS)},
        create_inverse_triples=inverse,
        numeric_literals=numpy.random.default_rng(0).normal(size=(ENTITIES, 2)).astype("float32"),
        literals_to_id={"a": 0, "b": 1},
    )


def build(name, inverse=False, **options):
    """With every weight drawn anew, since a bias of 0 or a batch norm that does nothing would hide a mistake."""
    inverse = name in ("CompGCN", "NodePiece") or (inverse and name != "RGCN")
    data = factory(inverse, "Literal" in name)
    outer = options.pop("outer_activation", None)  # which only ProjE's interaction takes
    model = getattr(models, name)(triples_factory=data, random_seed=1, **{"embedding_dim": 8, **options})
    if outer:
        model.interaction.outer_activation = getattr(torch.nn, outer)()
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) / 2
    for key, buffer in model.named_buffers():
        if "running_" in key:
            buffer.uniform_(0.5, 1.0).sub_(0.75 * key.endswith("mean"))
    return model, data


def ranks_of(kind, model, triples=TEST, mode=None, **options):
    evaluator = kind(metrics=["mrr"], add_defaults=False, clear_on_finalize=False, mode=mode)
    options = {"additional_filter_triples": TRAIN, "batch_size": 64, **QUIET, **options}
    evaluator.evaluate(copy.deepcopy(model), triples, **options)
    lists = {**evaluator.ranks, **evaluator.num_candidates}
    return torch.tensor(numpy.stack([numpy.concatenate(lists[key]) for key in sorted(lists, key=str)]))


def assert_ranked_alike(model, **options):
    ours, theirs = (ranks_of(kind.RankBasedEvaluator, model, **options) for kind in (fused, evaluation))
    # One near tie may fall the other way.
    assert (ours - theirs).abs().max() <= 1 and (ours != theirs).any(0).sum() <= 1


def assert_stepped_alike(model, data, loop="LCWATrainingLoop", loop_options=(), **options):
    """An epoch's loss, the gradient of each step, batch norm's statistics and the state of the random numbers."""
    results = []
    for package in (fused, training):
        torch.manual_seed(2)
        copied, gradients = copy.deepcopy(model), []
        optimizer = torch.optim.SGD(copied.parameters(), lr=0.01)
        optimizer.state["started"] = {}  # so that PyKEEN keeps the weights
        optimizer.register_step_pre_hook(
            lambda *_, copied=copied, seen=gradients: seen.append(
                torch.cat(
                    [weight.grad.to_dense().flatten() for weight in copied.parameters() if weight.grad is not None]
                )
            )
        )
        run = getattr(package, loop)(
            model=copied, triples_factory=data, optimizer=optimizer, **dict(loop_options)
        ).train
        losses = run(data, continue_training=True, pin_memory=False, **{"batch_size": 32, **QUIET, **options})
        statistics = [buffer for key, buffer in copied.named_buffers() if "running_" in key or "_val" in key]
        results.append((torch.tensor(losses), *gradients, *statistics, torch.rand(3)))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-4)


def test_every_formula_has_a_case():
    assert {f"{name}Interaction" for name in (*SHARED, *SHARED_FOR_TAILS, *PROJECTED)} == set(FORMULAS)


@pytest.mark.parametrize(("name", "options"), cases(SHARED, SHARED_FOR_TAILS, PROJECTED, ENCODED))
def test_scores_and_ranks(name, options, calls, caplog):
    for inverse in (False, True):
        model, _ = build(name, inverse, **options)
        assert_ranked_alike(model)
    assert "is not fused" not in caplog.text
    assert ("rank" in calls) != bool({"predict_with_sigmoid", "clamp_score", "outer_activation"} & set(options))

    anchors, relations = torch.arange(5), torch.full((5,), 2)
    tails = model.eval().score_t(torch.stack([anchors, relations], 1))
    heads = model.score_h(torch.stack([relations, anchors], 1))
    for side, expected in (("tail", tails), ("head", heads)):
        formula = model_formula(model, side)
        assert_near(formula.scores(*formula.fetch(model, anchors, relations[:1], None, None)).compute(), expected)


@pytest.mark.parametrize(("name", "options"), cases(SHARED, SHARED_FOR_TAILS, ENCODED))
def test_lcwa_steps(name, options, calls, caplog):
    model, data = build(name, True, loss="bcewithlogits", **options)
    assert_stepped_alike(model, data, label_smoothing=0.1, batch_size=48)
    assert "Training is not fused" not in caplog.text
    stored = {"clamp_score", "outer_activation"} & set(options) or name == "MuRE" or options == SQUARED
    assert ("but their loss is not fused" in caplog.text) == bool(stored)
    assert stored or "bce_loss" in calls


@pytest.mark.parametrize(("name", "options"), cases(SHARED))
def test_lcwa_steps_for_heads(name, options, calls, caplog):
    model, data = build(name, loss="crossentropy", **options)
    assert_stepped_alike(model, data, loop_options={"target": "head"}, label_smoothing=0.1, batch_size=48)
    assert "Training is not fused" not in caplog.text
    stored = "clamp_score" in options or name == "MuRE" or options == SQUARED
    assert ("but their loss is not fused" in caplog.text) == stored
    assert stored or "cross_entropy" in calls


@pytest.mark.parametrize(("name", "options"), cases(SHARED))
def test_slcwa_steps(name, options, calls, caplog):
    sampler = {"negative_sampler": "bernoulli", "negative_sampler_kwargs": {"num_negs_per_pos": 16}}
    assert_stepped_alike(*build(name, loss="nssa", **options), "SLCWATrainingLoop", sampler, batch_size=128)
    assert calls == {"score_candidates"}
    assert "is not fused" not in caplog.text


@pytest.mark.parametrize("name", ["TransH", "SimplE", "DistMA", "NodePiece"])
def test_ranks_in_several_pieces_among_some_entities(name, monkeypatch, caplog):
    monkeypatch.setattr(fused.evaluator, "_QUERIES_AT_ONCE", 4)
    monkeypatch.setattr(fused.evaluator, "_ENCODED_AT_ONCE", 10)
    model, _ = build(name, **({"clamp_score": 0.3} if name == "SimplE" else {}))
    assert_ranked_alike(model)
    assert_ranked_alike(model.double(), restrict_entities_to=list(range(2, 20)), pre_filtered_triples=False)
    assert "is not fused" not in caplog.text


@pytest.mark.parametrize("name", ["InductiveNodePiece", "InductiveNodePieceGNN"])
def test_inductive_models(name, calls, caplog):
    larger = CoreTriplesFactory.create(TRIPLES[300:600] + torch.tensor([3, 0, 0]), 26, 3, create_inverse_triples=True)
    options = {"embedding_dim": 8, "num_tokens": 3, "aggregation": "mlp", "loss": "bcewithlogits", "random_seed": 1}
    model = getattr(models, name)(triples_factory=factory(True), inference_factory=larger, **options)
    assert_ranked_alike(model, mode="testing")
    assert_stepped_alike(model, factory(True), loop_options={"mode": "training"})
    assert {"rank", "bce_loss"} <= calls
    assert "is not fused" not in caplog.text
