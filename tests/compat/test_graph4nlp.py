"""Against vectors recorded from graph4nlp 0.5.5. KGSCORE_GOLDEN names a folder of further recordings."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from kgscore import Answers
from kgscore.compat import graph4nlp
from kgscore.compat.graph4nlp import GCN, ComplExLayer, DistMult, DistMultLayer, KGLoss, TransE, TransELayer

from ..support import assert_near, value_and_gradients

FOLDER = Path(os.environ.get("KGSCORE_GOLDEN", Path(__file__).parent / "graph4nlp_golden"))


@pytest.fixture(autouse=True, params=["kernels", "plain"])
def route(request, monkeypatch):
    """Both sides of the size below which the decoders use a plain product."""
    if request.param == "kernels":
        monkeypatch.setattr(graph4nlp.decoders, "_MIN_WORK", 0)
    return request.param


class GraphData:
    """All that the adapter may use of graph4nlp's class."""

    def __init__(self, num_nodes=0, edges=()):
        self.node_features, self.edge_features, self.graph_attributes = {}, {}, {}
        self.get_node_num, self.get_all_edges, self.get_edge_num = lambda: num_nodes, lambda: edges, edges.__len__


def recorded_cases():
    for path in sorted(FOLDER.glob("*.npz")):
        for name, meta in json.loads(str(numpy.load(path)["meta"]))["cases"].items():
            if meta.get("cls") != "GCNLayer":  # that class takes a DGL graph
                # The saturated cases record what float32's sigmoid does.
                for dtype in [torch.float32] if "saturated" in name else [torch.float32, torch.float64]:
                    yield pytest.param(path, name, meta, dtype, id=f"{path.stem}-{name}-{dtype}")


def run_gcn(meta, inputs, state, dtype):
    options = dict(meta["kwargs"])
    options["activation"] = options.get("activation") and getattr(torch, options["activation"])
    model = GCN(**options).to(dtype).eval()
    model.load_state_dict(state, strict=True)
    assert list(model.state_dict()) == list(state)
    graph = GraphData(meta["num_nodes"], list(zip(inputs["src"].tolist(), inputs["dst"].tolist(), strict=True)))
    graph.node_features["node_feat"], graph.edge_features = inputs["node_feat"], inputs
    return model, {"node_emb": model(graph).node_features["node_emb"]}


def run_loss(meta, inputs, state, dtype):
    options = {name: meta[name] for name in ("reduction", "adv_temperature") if name in meta}
    loss = KGLoss(meta["loss_type"], weight=inputs.get("weight"), **options).to(dtype)
    if "cls" not in meta:
        loss.load_state_dict(state, strict=True)
    return loss, {"loss": loss(*map(inputs.get, ("input", "target", "p_score", "n_score")))}


def run_decoder(meta, inputs, state, dtype):
    model = getattr(graph4nlp, meta["cls"])(loss_name=meta.get("loss_name") or meta["loss_type"])
    if "positional_order" in meta:
        return model, model(
            GraphData(), *map(inputs.get, meta["positional_order"]), inputs["multi_label"]
        ).graph_attributes
    result = model(**{name: value for name, value in inputs.items() if name != "target"})
    result = result if isinstance(result, tuple) else (result,)
    outputs = dict(zip(("pred", "pred_pos", "pred_neg"), result, strict=False))
    if "loss_type" in meta:
        scores = dict(zip(("input", "p_score", "n_score"), result, strict=True))
        outputs.update(run_loss(meta, {**inputs, **scores}, state, dtype)[1])
    return model, outputs


@pytest.mark.parametrize(("path", "name", "meta", "dtype"), list(recorded_cases()))
def test_recorded_outputs_and_gradients(path, name, meta, dtype, route, calls):
    groups = {group: {} for group in ("in", "state", "out", "cot", "grad", "pgrad")}
    for key, array in numpy.load(path).items():
        if key.startswith(f"{name}/"):
            _, group, label = key.split("/")
            tensor = torch.tensor(array)
            groups[group][label] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    inputs = {label: tensor.requires_grad_(label in groups["grad"]) for label, tensor in groups["in"].items()}
    run = run_gcn if meta.get("cls") == "GCN" else run_decoder if "cls" in meta else run_loss
    model, outputs = run(meta, inputs, groups["state"], dtype)
    sum((outputs[label] * weight).sum() for label, weight in (groups["cot"] or {"loss": 1}).items()).backward()

    exact = dtype == torch.float64 and not name.endswith("f32")
    tolerance = (2e-6 if run is run_gcn else 1e-12) if exact else 2e-5
    gradients = {label: tensor.grad for label, tensor in (*inputs.items(), *model.named_parameters())}
    for actual, expected in ((outputs, groups["out"]), (gradients, {**groups["grad"], **groups["pgrad"]})):
        for label, tensor in expected.items():
            assert_near(actual[label], tensor, tolerance)
    assert calls == (
        {"aggregate"} if run is run_gcn else {"score"} if (run, route) == (run_decoder, "kernels") else set()
    )


def test_neither_graph4nlp_nor_any_host_is_imported():
    hosts = "{'graph4nlp', 'dgl', 'pykeen', 'torch_geometric'}"
    code = f"import sys, kgscore, kgscore.compat.graph4nlp; sys.exit(bool({hosts} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("layer", "parts"), [(DistMultLayer(0.3), 1), (ComplExLayer(0.3), 2), (TransELayer(0.3), 1)])
def test_the_fused_loss_equals_the_two_steps(layer, parts, route, calls):
    inputs, labels = (
        [torch.randn(rows, 6) / 2 for rows in [5] * 2 * parts + [20] * parts],
        (torch.rand(5, 20) < 0.2).float(),
    )
    results = []
    for function in (
        lambda *xs: layer.loss(*xs, labels, 0.1),
        lambda *xs: KGLoss("BCELoss")(layer(*xs), 0.9 * labels + 1 / 20),
    ):
        torch.manual_seed(1)
        results.append(value_and_gradients(function, inputs))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs)
    assert ("bce_loss" in calls) == (route == "kernels" or isinstance(layer, TransELayer))
    with pytest.raises(ValueError, match=r"one column per entity \(20\), got 19"):
        layer.loss(*inputs, labels[:, 1:])
    with pytest.raises(ValueError, match="only 0 and 1"):
        layer.loss(*inputs, 0.9 * labels)


class Halved(DistMultLayer):
    def forward(self, *inputs):
        return super().forward(*inputs) / 2


def test_the_loss_follows_a_hook_or_an_overridden_forward():
    hooked, inputs, labels = DistMultLayer(), torch.randn(3, 20, 6), (torch.rand(20, 20) < 0.3).float()
    hooked.register_forward_hook(lambda module, inputs, output: output / 2)
    expected = nn.BCELoss()(DistMultLayer()(*inputs) / 2, 0.9 * labels + 1 / 20)
    for layer in (hooked, Halved()):
        for given in (labels, Answers.from_dense(labels)):
            assert_near(layer.loss(*inputs, given, 0.1), expected)


def test_dropout_masks_are_drawn_in_the_originals_order():
    h_re, h_im, r_re, r_im, e_re, e_im = torch.randn(6, 4, 8)
    torch.manual_seed(1)
    actual = ComplExLayer(0.5)(h_re, h_im, r_re, r_im, e_re, e_im)
    torch.manual_seed(1)
    a, c, b, d = (nn.functional.dropout(part, 0.5) for part in (h_re, r_re, h_im, r_im))
    assert_near(actual, ((a * c - b * d) @ e_re.T + (a * d + b * c) @ e_im.T).sigmoid())


def test_transe_prefers_the_nearest_entity():
    graph = TransE(margin=1.0)(GraphData(), torch.tensor([[1.0]]), torch.tensor([[2.0]]), torch.tensor([[3.0], [7.0]]))
    assert_near(graph.graph_attributes["logits"], torch.tensor([[1.0, -3.0]]).sigmoid())


def test_edges_are_sorted_once_and_a_change_in_place_is_seen(sorts):
    model, edges = GCN(1, 1, 1, 1, "undirected", weight=False, bias=False, residual=False), [[0, 1]]
    graph = GraphData(3, edges)
    graph.node_features["node_feat"] = torch.tensor([[5.0], [0.0], [0.0]])
    assert model(graph).node_features["node_emb"].flatten().tolist() == [0, 5, 0]
    model(graph)
    assert len(sorts) == 1
    edges[0][1] = 2
    assert model(graph).node_features["node_emb"].flatten().tolist() == [0, 0, 5]


def ring(num_nodes, width):
    graph = GraphData(num_nodes, [(i, (i + step) % num_nodes) for i in range(num_nodes) for step in (1, 2)])
    graph.node_features["node_feat"] = torch.randn(num_nodes, width)
    return graph


def test_the_sorted_graph_follows_the_norm_and_is_not_saved():
    model, graph, sizes = GCN(1, 2, 2, 2, "undirected", weight=False, residual=False), ring(500, 2), []
    for _ in range(2):
        torch.save(model, file := io.BytesIO())
        sizes.append(file.tell())
        mean = model(graph).node_features["node_emb"]
    assert sizes[0] == sizes[1]
    model.gcn_norm = "none"
    assert_near(model(graph).node_features["node_emb"], 2 * mean)


@pytest.mark.parametrize("option", ["undirected", "bi_sep", "bi_fuse"])
def test_a_seed_gives_the_originals_weights(option):
    recorded = numpy.load(Path(__file__).parent / "graph4nlp_seeded.npz")
    torch.manual_seed(7)
    state = {**GCN(3, 3, [4, 4], 2, option).state_dict(), "next_draw": torch.rand(1)}
    assert [f"{option}/{name}" for name in state] == [key for key in recorded if key.startswith(option)]
    for name, tensor in state.items():
        assert_near(tensor, torch.tensor(recorded[f"{option}/{name}"]))


def test_a_hook_on_a_layer_acts():
    model, graph = GCN(1, 3, 3, 3, "undirected"), ring(5, 3)
    plain = model(graph).node_features["node_emb"]
    model.gcn_layers[0].register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(model(graph).node_features["node_emb"], -plain)


def test_autocast_gives_the_originals_dtypes():
    head, relation, table = torch.randn(3, 5, 8)
    with torch.autocast("cpu"):
        actual, expected = DistMultLayer()(head, relation, table), torch.mm(head * relation, table.T).sigmoid()
        assert GCN(1, 3, 3, 6, "undirected")(ring(5, 3)).node_features["node_emb"].dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class GCNDistMult(nn.Module):
    """The model of graph4nlp's guide when `table` is "node_feat", and its repair when it is "node_emb"."""

    def __init__(self, table):
        super().__init__()
        self.emb_e, self.emb_rel = nn.Embedding(12, 8, padding_idx=0), nn.Embedding(3, 8, padding_idx=0)
        self.gnn, self.distmult = GCN(2, 8, 8, 8, "bi_fuse", feat_drop=0.1), DistMult(0.1)
        self.loss, self.table = nn.BCELoss(), table

    def forward(self, e1, rel, graph):
        graph.node_features["node_feat"] = self.emb_e(torch.arange(12))
        nodes = self.gnn(graph).node_features[self.table]
        candidates = self.emb_e if self.table == "node_feat" else nodes
        return self.distmult(graph, nodes[e1], self.emb_rel(rel), candidates).graph_attributes["logits"]


@pytest.mark.parametrize("table", ["node_feat", "node_emb"])
def test_a_whole_model_trains_and_only_the_repair_reads_its_encoder(table):
    model, graph = GCNDistMult(table), GraphData(12, [(i, i % 11 + 1) for i in range(1, 12)])
    e1, rel, labels = (
        torch.arange(1, 12),
        torch.ones(11, dtype=torch.int64),
        torch.eye(12)[torch.arange(1, 12) % 11 + 1],
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(80):
        optimizer.zero_grad()
        losses.append(model.loss(model(e1, rel, graph), 0.9 * labels + 1 / 12))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    assert {parameter.grad is not None for parameter in model.gnn.parameters()} == {table == "node_emb"}
