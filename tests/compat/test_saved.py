"""Whole objects that `torch.save` wrote at two releases, each after a call, with what it then computed."""

from pathlib import Path

import pytest
import torch
from pykeen.triples import CoreTriplesFactory

from kgscore.compat import pyg

from ..support import assert_near
from .test_graph4nlp import GraphData


@pytest.fixture(scope="module")
def saved():
    return torch.load(Path(__file__).parent / "saved_by_0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("name", ["conv", "cached_conv", "cached_weighted_flipped_conv"])
def test_gcn_conv(saved, name, calls, monkeypatch):
    monkeypatch.setattr(pyg, "_MIN_WORK", 0)
    layer, expected = saved[name]
    # A cached layer must go on ignoring the edges that it is given.
    assert_near(layer(saved["x"], saved["edges"][:, :3] if layer.cached else saved["edges"]), expected)
    assert calls == {"aggregate"}
    assert not {"_sorted", "_cached"} & set(vars(layer))


def test_pyg_model(saved, calls):
    model, expected = saved["pyg_model"]
    assert model.test(*saved["triples"].T, 9, log=False) == pytest.approx(expected)
    assert "rank" in calls


def test_graph4nlp_gcn(saved):
    (model, expected), graph = saved["gcn"], GraphData(9, saved["edges"].T.tolist())
    graph.node_features["node_feat"] = saved["x"]
    assert_near(model(graph).node_features["node_emb"], expected)


def test_pykeen_model_and_evaluator(saved, calls):
    model, evaluator, expected = saved["pykeen"]
    metrics = evaluator.evaluate(model, saved["triples"], additional_filter_triples=[], use_tqdm=False)
    assert metrics.get_metric("mrr") == pytest.approx(expected)
    assert "rank" in calls


@pytest.fixture(scope="module")
def released():
    return torch.load(Path(__file__).parent / "saved_by_c19bc89.pt", weights_only=False)


@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "TransE"])
def test_a_released_pykeen_loop_predicts_evaluates_and_resumes(released, name, calls):
    (loop, expected), triples = released["pykeen", name], released["triples"]
    assert_near(loop.model.predict_t(triples[:, :2]), expected)
    released["evaluator"].evaluate(loop.model, triples, additional_filter_triples=[], use_tqdm=False)
    assert "rank" in calls
    options = {"continue_training": True, "batch_size": 64, "use_tqdm": False, "pin_memory": False}
    assert len(loop.train(CoreTriplesFactory.create(triples, 6, 2), num_epochs=2, **options)) == 2


def test_released_pyg_modules(released, calls, monkeypatch):
    monkeypatch.setattr(pyg, "_MIN_WORK", 0)
    triples, (layer, expected) = released["triples"], released["conv"]
    assert_near(layer(released["x"], triples[:3, ::2].T), expected)
    for model, expected in (released["pyg", name] for name in ("DistMult", "ComplEx", "TransE", "RotatE")):
        assert model.test(*triples.T, 6, log=False) == pytest.approx(expected)
    assert {"aggregate", "rank"} <= calls


def test_released_graph4nlp_modules(released):
    x, graph = released["x"], GraphData(6, released["triples"][:, ::2].tolist())
    graph.node_features["node_feat"] = x
    (model, expected), (loss, value) = released["gcn"], released["loss"]
    assert_near(model(graph).node_features["node_emb"], expected)
    assert_near(loss(p_score=x[:, 0], n_score=x), value)
    for name, count in (("DistMult", 3), ("ComplEx", 6), ("TransE", 3)):
        model, expected = released["graph4nlp", name]
        assert_near(model(graph, *[x] * count).graph_attributes["logits"], expected)
