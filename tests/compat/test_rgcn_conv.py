"""PyG's `RGCNConv` and `FastRGCNConv`, against the real package."""

import copy
import inspect
import io

import pytest
import torch
import torch_geometric
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as host
from torch_geometric.explain.algorithm.utils import set_masks

from kgscore.compat import pyg

from ..support import assert_near
from .test_gcn_conv import TRACERS
from .test_pyg import doubled, fused_and_host

each_layer = pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])
RELATIONS = 8


@pytest.fixture
def any_size(monkeypatch):
    """Fuses at any size, and sorts new edges at once."""
    monkeypatch.setattr(pyg, "_MIN_WORK", -(10**9))


def some_edges(sources=13, targets=13, count=60):
    """With repeats, and with a node and two relations that have no edge."""
    edges = torch.stack([torch.randint(1, sources, (count,)), torch.randint(1, targets, (count,))])
    types = torch.tensor([0, 1, 3, 4, 5, 6])[torch.randint(6, (count,))]
    return edges.repeat(1, 2)[:, : count + 5], types.repeat(2)[: count + 5]


def assert_alike(layers, x, edges, types, tolerance=1e-4):
    """The outputs and all gradients."""
    ends, results = x if isinstance(x, tuple) else [x], []
    leaves = [end.requires_grad_() for end in ends if end is not None and end.is_floating_point()]
    for layer in layers:
        out = layer(x, edges, types)
        upstream = torch.arange(out.numel()).sin().view(out.shape).to(out.dtype)
        results.append(
            (out, *torch.autograd.grad(out, [*leaves, *layer.parameters()], upstream, materialize_grads=True))
        )
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, tolerance)


# Blocks of up to six output columns take another form than wider ones, and so do two bases under ids.
WEIGHTS = [{}, {"num_bases": 2}, {"num_bases": 5}, {"num_blocks": 2}, {"num_blocks": 4}]


@each_layer
@pytest.mark.parametrize("aggr", ["mean", "add"])
@pytest.mark.parametrize("options", WEIGHTS, ids=str)
def test_features(name, options, aggr, any_size, calls):
    assert_alike(fused_and_host(name, 12, 16, RELATIONS, aggr=aggr, **options), torch.randn(13, 12), *some_edges())
    layers = fused_and_host(name, (12, 5), 16, RELATIONS, aggr=aggr, bias=False, **options)
    assert calls == {"aggregate"}
    calls.clear()
    assert_alike(layers, (torch.randn(13, 12), torch.randn(7, 5)), *some_edges(13, 7))
    assert calls == {"aggregate"}


@each_layer
@pytest.mark.parametrize("options", WEIGHTS[:3], ids=str)
@pytest.mark.parametrize("form", ["none", "ids", "none and ids", "pair of ids"])
def test_ids_or_no_features(name, options, form, any_size, calls):
    first, second = torch.randint(13, (11,)), torch.randint(13, (9,))
    x = {"none": None, "ids": first, "none and ids": (None, second), "pair of ids": (first, second)}[form]
    assert_alike(fused_and_host(name, 13, 6, RELATIONS, **options), x, *some_edges(11, 9))
    assert calls == {"aggregate"}


def patched_message(layer):
    message = layer.message
    layer.message = lambda **options: message(**options).tanh()


# Each with whether the layer stays fused.
CHANGES = {
    "no_root": (lambda layer: setattr(layer, "root", None), True),
    "flipped": (lambda layer: setattr(layer, "flow", "target_to_source"), False),
    "message": (patched_message, False),
    "message_hook": (lambda layer: layer.register_message_forward_hook(doubled), False),
    "aggregation": (lambda layer: setattr(layer, "aggr_module", host.MaxAggregation()), False),
    "parametrised": (lambda layer: torch.nn.utils.parametrizations.weight_norm(layer), False),
    "float64": (lambda layer: layer.double(), False),
    "bfloat16": (lambda layer: layer.bfloat16(), False),
}


@each_layer
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer(name, change, any_size, calls):
    layers = fused_and_host(name, 4, 6, RELATIONS)
    for layer in layers:
        CHANGES[change][0](layer)
    assert_alike(layers, torch.randn(13, 4, dtype=layers[0].bias.dtype), *some_edges())
    assert bool(calls) == CHANGES[change][1]


def test_a_maximum_an_explainer_and_pyg_libs_mean_are_left_to_pyg(any_size, calls, monkeypatch):
    x, (edges, types) = torch.randn(13, 4), some_edges()
    assert_alike(fused_and_host("RGCNConv", 4, 6, RELATIONS, aggr="max"), x, edges, types)
    layers, mask = fused_and_host("RGCNConv", 4, 6, 1), torch.randn(65)
    for layer in layers:
        set_masks(layer, mask, edges)
    assert_alike(layers, x, edges, types * 0)
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    assert pyg.RGCNConv(4, 6, RELATIONS)._fused(x, edges, types) is None
    assert not calls


@each_layer
def test_edges_types_and_ids_changed_in_place(name, any_size, sorts):
    layers, ids, (edges, types) = fused_and_host(name, 13, 4, RELATIONS), torch.randperm(13), some_edges()
    for changed in (edges, types, ids):
        assert_alike(layers, ids, edges, types)
        count = len(sorts)
        assert_alike(layers, ids, edges.clone(), types.clone())
        assert len(sorts) == count > 0
        changed.data.copy_(changed.roll(1))
    assert_alike(layers, ids, edges, types)


def test_small_graphs_run_pygs_code_and_new_edges_are_sorted_only_where_that_pays(calls):
    assert_alike(fused_and_host("FastRGCNConv", 4, 4, RELATIONS), torch.randn(13, 4), *some_edges())
    assert not calls
    layers, fused = fused_and_host("FastRGCNConv", 8, 8, RELATIONS), []
    for edges in [some_edges(count=20_000)] + [some_edges(count=20_000)] * 3:
        calls.clear()
        assert_alike(layers, torch.randn(13, 8), *edges)
        fused.append(bool(calls))
    assert fused == [True, False, False, True]


@each_layer
@pytest.mark.parametrize("bias", [False, True])
def test_autocast(name, bias, any_size, calls):
    with torch.autocast("cpu", cache_enabled=False):
        assert_alike(fused_and_host(name, 4, 6, RELATIONS, bias=bias), torch.randn(13, 4), *some_edges(), 3e-2)
    assert bool(calls) == (bias or name == "RGCNConv")


@pytest.mark.parametrize("options", [{"num_bases": 2}, {"num_blocks": 2}], ids=str)
def test_second_derivatives_and_checkpointing(options, any_size, calls):
    layers, x, edges = fused_and_host("RGCNConv", 4, 4, RELATIONS, **options), torch.randn(13, 4), some_edges()
    x.requires_grad_()

    def second(layer):
        (first,) = torch.autograd.grad(layer(x, *edges).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), layer.weight)[0]

    assert_near(*map(second, layers))
    outputs = [checkpoint(layer, x, *edges, use_reentrant=False) for layer in layers]
    assert_near(*(torch.autograd.grad(out.sum(), x)[0] for out in outputs))
    assert calls


@pytest.mark.filterwarnings("ignore")
@each_layer
@pytest.mark.parametrize("tracer", ["trace", "script"])
def test_a_traced_layer_follows_other_edges(name, tracer, any_size):
    (ours, theirs), x, edges = fused_and_host(name, 4, 4, RELATIONS), torch.randn(13, 4), some_edges()
    ours(x, *edges)
    traced, edges = TRACERS[tracer](ours, (x, *edges)), some_edges()
    assert_near(traced(x, *edges), theirs(x, *edges))


@each_layer
@pytest.mark.parametrize(
    ("width", "edges", "types"),
    [
        (4, [[0], [13]], [0]),
        (4, [[-1], [0]], [0]),
        (4, [[0], [1]], [8]),
        (4, [[0], [1]], [0, 1, 2]),
        (5, [[0], [1]], [0]),
    ],
)
def test_bad_input_fares_as_in_pyg(name, width, edges, types, any_size, calls):
    outcomes, x = [], torch.randn(13, width)
    for layer in fused_and_host(name, 4, 4, RELATIONS):
        try:
            outcomes.append(layer(x, torch.tensor(edges), torch.tensor(types)).tolist())
        except (IndexError, ValueError, RuntimeError) as error:
            outcomes.append(repr(error))
    assert outcomes[0] == outcomes[1] and not calls


@each_layer
def test_a_layer_first_used_in_inference_mode_trains_and_is_saved(name, any_size, calls):
    layers, x, edges = fused_and_host(name, 4, 4, RELATIONS, num_blocks=2), torch.randn(13, 4), some_edges()
    with torch.inference_mode():
        layers[0](x, *edges)
    torch.save(layers[0], file := io.BytesIO())
    for ours in (layers[0], copy.deepcopy(layers[0]), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        calls.clear()
        assert_alike([ours, layers[1]], x, *edges)
        assert calls and isinstance(ours, pyg.RGCNConv) and isinstance(ours, getattr(host, name))


@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "TransE", "RotatE", "GCNConv", "RGCNConv", "FastRGCNConv"])
def test_the_classes_have_pygs_docstrings_and_arguments(name):
    ours, theirs = getattr(pyg, name), getattr(host, name)
    assert ours.__doc__.startswith(theirs.__doc__) and inspect.signature(ours) == inspect.signature(theirs)
