"""Whole objects that `torch.save` wrote under version 0.1.0, each after a call, with what it then computed."""

from pathlib import Path

import pytest
import torch

from kgscore.compat import pyg

from ..support import assert_near
from .test_graph4nlp import GraphData


@pytest.fixture(scope="module")
def saved():
    return torch.load(Path(__file__).parent / "saved_by_0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("name", ["conv", "cached_conv", "cached_weighted_flipped_conv"])
def test_gcn_conv(saved, name, calls, monkeypatch):
    monkeypatch.setattr(pyg, "_LEAST_WORK", 0)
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
