import pytest
import torch

import kgscore
from kgscore import GCN, GCNLayer, Graph, LinkPredictor

from ..support import assert_near

pytestmark = pytest.mark.usefixtures("backend")
DIRECTIONS = ["given", "separate", "fused"]


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("widths", [(5, 3), (4, 4), (3, 5)])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_layer_equals_its_dense_formula(direction, widths, residual):
    layer = GCNLayer(*widths, direction=direction, activation="relu", residual=residual)
    for bias in layer.biases:
        torch.nn.init.normal_(bias)
    edges, x, weights = torch.randint(9, (2, 30)), torch.randn(9, widths[0]), torch.rand(2, 30)

    def convolve(i):
        sources, targets = edges.flip(0) if i else edges
        matrix = torch.zeros(9, 9).index_put((targets, sources), weights[i], accumulate=True)
        return matrix / targets.bincount(minlength=9).clamp(min=1)[:, None] @ x @ layer.weights[i] + layer.biases[i]

    def finish(value, i=0):
        return (value + layer.residuals[i](x) if residual else value).relu()

    actual = layer(x, Graph(edges, 9, norm="right"), *weights)
    if direction == "given":
        assert_near(actual, finish(convolve(0)))
    elif direction == "separate":
        assert_near(torch.stack(actual), torch.stack([finish(convolve(i), i) for i in (0, 1)]))
    else:
        f, b = convolve(0).relu(), convolve(1).relu()
        gate = layer.gate(torch.cat([f, b, f * b, f - b], 1)).sigmoid()
        assert_near(actual, finish(gate * f + (1 - gate) * b))


@pytest.mark.parametrize("widths", [(8, 2), (2, 8)])
def test_aggregation_runs_on_the_narrower_side(widths, monkeypatch):
    seen = []
    monkeypatch.setattr(kgscore.models.gcn, "aggregate", lambda graph, x, **options: seen.append(x.shape[1]) or x)
    GCNLayer(*widths)(torch.ones(3, widths[0]), Graph(torch.randint(3, (2, 4)), 3))
    assert seen == [2]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_edge_weights_act_in_every_layer_and_direction(direction):
    model = GCN([3, 4, 2], direction=direction, bias=False, activation=None)
    graph, x = Graph(torch.randint(9, (2, 30)), 9), torch.randn(9, 3)
    out = model(x, graph, torch.full((30,), 3.0))
    assert out.shape == (9, model.out_features)
    if direction == "fused":  # the gate is not linear
        assert not model(x, graph, torch.zeros(30)).any()
    else:
        assert_near(out, 9 * model(x, graph))


def test_dropout_acts_only_in_training():
    model, graph, x = GCN([8, 8], dropout=0.5), Graph(torch.randint(9, (2, 30)), 9), torch.randn(9, 8)
    assert not torch.equal(model(x, graph), model(x, graph))
    assert torch.equal(model.eval()(x, graph), model(x, graph))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("decoder", [kgscore.DistMult(), kgscore.ComplEx(), kgscore.TransE()], ids=repr)
def test_the_encoder_feeds_the_decoder(decoder, direction):
    encoder = GCN([8, 6, 4 if direction == "separate" else 8], direction=direction, residual=True)
    model = LinkPredictor(decoder, 20, 3, 8, encoder, graph=Graph(torch.randint(20, (2, 60)), 20))
    heads, relations, tails = torch.randint(20, (16,)), torch.randint(3, (16,)), torch.randint(20, (16,))
    model.cross_entropy(heads, relations, tails).backward()
    assert all(parameter.grad.any() for parameter in encoder.parameters())
    before = model(heads, relations)
    model.graph = Graph(torch.randint(20, (2, 60)), 20)
    assert not torch.allclose(model(heads, relations), before)


def test_the_encoders_refuse_a_rectangular_graph():
    """A residual would otherwise be broadcast from the one source to every target."""
    graph = kgscore.Graph(torch.tensor([[0], [2]]), (1, 3), edge_type=torch.tensor([0]))
    with pytest.raises(ValueError, match="as many sources as targets"):
        kgscore.GCN([4, 4], residual=True)(torch.ones(1, 4), graph)
    with pytest.raises(ValueError, match="as many sources as targets"):
        kgscore.CompGCN([4, 4], 1)(torch.ones(1, 4), torch.ones(2, 4), graph)
