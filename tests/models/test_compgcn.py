import pytest
import torch

import kgscore
from bench.jobs.relational import pykeen_layer

from ..support import assert_near, value_and_gradients


def typed_graph(nodes=11, num_edges=70, num_relations=3):
    edges, types = torch.randint(nodes, (2, num_edges)), torch.randint(num_relations, (num_edges,))
    return kgscore.Graph(edges, nodes, edge_type=types, num_relations=num_relations)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("width", [6, 7])
@pytest.mark.parametrize("composition", ["mult", "sub", "corr"])
def test_a_layer_equals_pykeen_s(composition, width, training):
    graph, model = typed_graph(), kgscore.CompGCN([width, 5], 3, composition=composition).train(training)
    torch.nn.init.normal_(model.layers[0].bias)
    theirs, their_weights = pykeen_layer(model, graph)
    inputs, upstream = [torch.randn(11, width), torch.randn(6, width)], torch.randn(17, 5)

    def results(function, weights):
        return value_and_gradients(lambda *rows: torch.cat(function(*rows)), inputs, upstream) + torch.autograd.grad(
            torch.cat(function(*inputs)), weights, upstream
        )

    layer = model.layers[0]
    ours = results(lambda x, r: model(x, r, graph), [*layer.weights, layer.loop, layer.relation_map.weight])
    for mine, expected in zip(ours, results(theirs, their_weights), strict=True):
        assert_near(mine, expected, 1e-4, floor=0.1)


@pytest.mark.parametrize("composition", ["mult", "sub", "corr"])
def test_it_runs_under_autocast_and_with_dropout(composition):
    model = kgscore.CompGCN([6, 6, 6], 3, composition=composition, dropout=0.5, residual=True)
    arguments = torch.randn(11, 6), torch.randn(6, 6), typed_graph()
    assert not torch.equal(model(*arguments)[0], model(*arguments)[0])
    exact = model.eval()(*arguments)
    with torch.autocast("cpu"):
        for rounded, expected in zip(model(*arguments), exact, strict=True):
            assert_near(rounded.float(), expected, 5e-2)


def test_a_link_predictor_s_decoder_sees_both_of_its_tables():
    graph, ids = typed_graph(), torch.arange(3)
    model = kgscore.LinkPredictor(
        kgscore.DistMult(), 11, 3, 6, kgscore.CompGCN([6, 4], 3), graph=graph, reciprocal=True
    )
    x, relations = model.encoder(model.entities.weight, model.relations.weight, graph)
    assert_near(model(ids, ids, side="head"), (x[ids] * relations[ids + 3]) @ x.T)
    with pytest.raises(ValueError, match="reciprocal=True"):
        kgscore.LinkPredictor(kgscore.DistMult(), 11, 3, 6, model.encoder, graph=graph)


def test_errors():
    model, x = kgscore.CompGCN([6, 4], 3), torch.ones(11, 6)
    with pytest.raises(ValueError, match="must have 6 rows, the inverses last"):
        model(x, x[:3], typed_graph())
    with pytest.raises(ValueError, match="edge_type and num_relations=3, got None"):
        model(x, x[:6], kgscore.Graph(torch.zeros(2, 1, dtype=torch.int64), 11))
    with pytest.raises(ValueError, match="the layer's width, 6, got 6 and 5"):
        model(x, x[:6, :5], typed_graph())
    with pytest.raises(ValueError, match="RotatE's are not"):
        kgscore.LinkPredictor(kgscore.RotatE(), 11, 3, 6, model, graph=typed_graph(), reciprocal=True)
    with pytest.raises(ValueError, match="residual needs equal widths"):
        kgscore.CompGCN([6, 4], 3, residual=True)
