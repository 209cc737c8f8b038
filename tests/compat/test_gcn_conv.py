"""PyG's `GCNConv`, against the real package."""

import copy
import io
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as host
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from kgscore.compat import pyg

from ..support import assert_near
from .test_pyg import doubled, fused_and_host, seeded


@pytest.fixture(autouse=True)
def _fuse_at_any_size(monkeypatch):
    monkeypatch.setattr(pyg, "_MIN_WORK", 0)


def some_edges():
    """On 13 nodes: repeated edges, a repeated loop, a node that only sends and one with no edge."""
    return torch.cat([torch.randint(1, 12, (2, 40)), torch.tensor([[3, 3, 0], [3, 3, 5]])], 1)


def assert_alike(layers, x, edges, weights=None):
    """The outputs and all gradients."""
    results = []
    for layer in layers:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weights) if tensor is not None]
        out = layer(leaves[0], edges, *leaves[1:])
        gradients = torch.autograd.grad(out.sin().sum(), [*leaves, *layer.parameters()], materialize_grads=True)
        results.append((out, *gradients))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected)


OPTIONS = [
    {},
    {"improved": True},
    {"add_self_loops": False},
    {"normalize": False},
    {"bias": False},
    {"flow": "target_to_source"},
    {"aggr": "mean"},
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("widths", [(6, 4), (4, 6)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_values_and_gradients_on_sorted_and_on_new_edges(options, widths, weighted, calls):
    layers, x, weights = fused_and_host("GCNConv", *widths, **options), torch.randn(13, widths[0]), torch.rand(43)
    assert_alike(layers, x, some_edges(), weights if weighted else None)
    assert calls == (set() if "aggr" in options else {"aggregate"})
    calls.clear()
    assert_alike(layers, x, some_edges(), weights if weighted else None)
    assert not calls


def test_edges_are_sorted_only_where_that_pays(sorts, monkeypatch):
    layers, x, first, second = fused_and_host("GCNConv", 4, 4), torch.randn(13, 4), some_edges(), some_edges()
    counts = []
    for edges in (first, first.clone(), some_edges(), some_edges(), second, first, second, second, second, second):
        assert_alike(layers, x, edges)
        counts.append(len(sorts))
    assert counts == [1] * 8 + [2, 2]
    monkeypatch.setattr(pyg, "_WIDE", 4)
    monkeypatch.setattr(pyg, "_MANY_EDGES", 40)
    assert_alike(layers, x, some_edges())
    assert len(sorts) == 3


@pytest.mark.parametrize("options", [{}, {"cached": True}, {"cached": True, "add_self_loops": False}], ids=str)
def test_edges_changed_in_place(options, calls):
    layers, x, edges = fused_and_host("GCNConv", 4, 4, **options), torch.randn(13, 4), some_edges()
    assert_alike(layers, x, edges)
    edges.data[0] = edges[0].flip(0)
    assert_alike(layers, x, edges)
    assert calls


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"_cached_edge_index": None},
        {"flow": "target_to_source"},
        {"normalize": False},
        {"add_self_loops": False},
        {"cached": True},
        {"cached": False},
    ],
    ids=str,
)
def test_options_changed_after_a_call(change, cached, calls):
    layers, x, edges = fused_and_host("GCNConv", 4, 4, cached=cached), torch.randn(13, 4), some_edges()
    assert_alike(layers, x, edges)
    for layer in layers:
        vars(layer).update(change)
    calls.clear()
    for later_edges in [some_edges() if "_cached_edge_index" in change else edges] * 3 + [some_edges()]:
        assert_alike(layers, x, later_edges)
    assert calls


def halve_gradient(module, grad_input, grad_output):
    return (grad_input[0] / 2,)


# Each with whether the sum over edges stays fused.
CHANGES = {
    "lin_with_bias": (lambda conv: setattr(conv, "lin", seeded(lambda: host.Linear(4, 6))), True),
    "lin_of_layers": (lambda conv: setattr(conv, "lin", nn.Sequential(conv.lin, nn.Tanh())), True),
    "lin_with_batch_axis": (lambda conv: conv.lin.register_forward_hook(lambda *call: call[2][None]), False),
    "lin_forward": (lambda conv: setattr(conv.lin, "forward", lambda x: x.sin() @ conv.lin.weight.T), True),
    "lin_hook": (lambda conv: conv.lin.register_forward_hook(doubled), True),
    "lin_backward_hook": (lambda conv: conv.lin.register_full_backward_hook(halve_gradient), True),
    "lin_parametrised": (lambda conv: nn.utils.parametrizations.weight_norm(conv.lin), True),
    "scalar_bias": (lambda conv: setattr(conv, "bias", nn.Parameter(torch.tensor(2.0))), True),
    "propagate": (lambda conv: setattr(conv, "propagate", lambda edges, x, edge_weight: x.cos()), False),
    "message": (lambda conv: setattr(conv, "message", lambda x_j, edge_weight: x_j.tanh()), False),
    "message_hook": (lambda conv: conv.register_message_forward_hook(doubled), False),
    "aggregation": (lambda conv: setattr(conv, "aggr_module", host.MaxAggregation()), False),
    "aggregation_hook": (lambda conv: conv.aggr_module.register_forward_hook(doubled), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_layer(name, calls):
    (change, is_fused), layers = CHANGES[name], fused_and_host("GCNConv", 4, 6)
    for layer in layers:
        change(layer)
    assert_alike(layers, torch.randn(13, 4), some_edges())
    assert bool(calls) == is_fused


def test_a_subclass_with_its_own_propagate():
    def subclass(base):
        class Negated(base):
            def propagate(self, *arguments, **options):
                return -super().propagate(*arguments, **options)

        return seeded(lambda: Negated(4, 6))

    host.GCNConv(4, 6), pyg.GCNConv(4, 6)
    assert_alike([subclass(pyg.GCNConv), subclass(host.GCNConv)], torch.randn(13, 4), some_edges())


def test_a_hook_on_every_module(cleanup):
    cleanup(nn.modules.module.register_module_forward_hook(doubled))
    assert_alike(fused_and_host("GCNConv", 4, 6), torch.randn(13, 4), some_edges())


def test_edge_masks_act_when_a_pyg_layer_was_built_first(calls):
    host.GCNConv(4, 4)
    # PyG prepares a class when it builds its first layer, which earlier tests have done. So the class is made anew.
    spec = find_spec(pyg.__name__)
    spec.loader.exec_module(fresh := module_from_spec(spec))
    fresh._MIN_WORK, x, edges, mask = 0, torch.randn(13, 4), some_edges(), torch.randn(43)
    layers = [seeded(lambda package=package: package.GCNConv(4, 4)) for package in (fresh, host)]
    for layer in layers:
        set_masks(layer, mask, edges)
    assert_alike(layers, x, edges)
    assert not calls
    for layer in layers:
        clear_masks(layer)
    assert_alike(layers, x, edges)
    assert calls


TRACERS = {
    "trace": torch.jit.trace,
    "script": lambda layer, inputs: torch.jit.script(layer),
    "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_layer_follows_other_edges(tracer):
    (ours, theirs), x, edges = fused_and_host("GCNConv", 4, 4, add_self_loops=False), torch.randn(13, 4), some_edges()
    ours(x, edges)
    traced, edges = TRACERS[tracer](ours, (x, edges)), some_edges()
    assert_near(traced(x, edges), theirs(x, edges))


def test_function_transforms():
    layers, x, edges = fused_and_host("GCNConv", 4, 4, add_self_loops=False), torch.randn(13, 4), some_edges()
    for transform in (
        lambda layer: torch.func.grad(lambda x: layer(x, edges).sin().sum())(x),
        lambda layer: torch.vmap(lambda weights: layer(x, edges, weights))(x.flatten()[:43].abs().expand(2, -1)),
    ):
        assert_near(*map(transform, layers))
    assert_alike(layers, x, edges)


def test_checkpointing_on_edges_that_change():
    layers, x = fused_and_host("GCNConv", 4, 4), torch.randn(13, 4, requires_grad=True)
    for edges in [some_edges()] + [some_edges()] * 3:
        outputs = [checkpoint(layer, x, edges, use_reentrant=False) for layer in layers]
        layers[0](x, edges)
        assert_near(*(torch.autograd.grad(out.sum(), x)[0] for out in outputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bias": False, "normalize": False}], ids=str)
@pytest.mark.parametrize("widths", [(6, 4), (4, 6)])
def test_autocast(widths, options, dtype, calls):
    layers, x = fused_and_host("GCNConv", *widths, **options), torch.randn(13, widths[0], dtype=dtype)
    for edges in (some_edges(), some_edges()):
        with torch.autocast("cpu"):
            actual, expected = (layer(x, edges) for layer in layers)
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, 2e-2)
    assert calls


def test_float64_keeps_its_precision():
    layers, x, edges = fused_and_host("GCNConv", 4, 4), torch.randn(13, 4, dtype=torch.float64), some_edges()
    assert_near(*(layer.double()(x, edges) for layer in layers), 1e-14)


def test_the_sorted_graph_is_neither_saved_nor_copied(sorts):
    layer, x, edges, sizes = pyg.GCNConv(4, 4), torch.randn(13, 4), some_edges(), []
    for _ in range(2):
        torch.save(layer, file := io.BytesIO())
        sizes.append(file.tell())
        out = layer(x, edges)
    assert sizes[0] == sizes[1]
    assert torch.equal(copy.deepcopy(layer)(x, edges), out)
    assert len(sorts) == 2


def test_a_graph_sorted_in_inference_mode_can_be_trained_on(sorts):
    layers, x, edges = fused_and_host("GCNConv", 4, 4), torch.randn(13, 4), some_edges()
    with torch.inference_mode():
        layers[0](x, edges)
    assert_alike(layers, x, edges)
    assert len(sorts) == 1


def test_a_negative_degree_gives_pygs_nan(calls):
    layers, x, edges = fused_and_host("GCNConv", 4, 4), torch.randn(13, 4), some_edges()
    actual, expected = (layer(x, edges, torch.where(edges[0] == 0, -99.0, 1.0)) for layer in layers)
    assert calls and expected.isnan().any()
    assert_near(actual, expected)


@pytest.mark.parametrize("edges", [[[0], [13]], [[-1], [0]], [[0], [1], [2]]])
def test_bad_edges_raise_what_pyg_does(edges):
    errors = []
    for layer in fused_and_host("GCNConv", 4, 4, normalize=False):
        with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
            layer(torch.randn(13, 4), torch.tensor(edges))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_lazy_width_batches_a_sparse_adjacency_and_odd_weights():
    ours, theirs = pyg.GCNConv(-1, 3, normalize=False), host.GCNConv(5, 3, normalize=False)
    x, edges = torch.randn(2, 13, 5), some_edges()
    first = ours(x[0], edges)
    theirs.load_state_dict(ours.state_dict())
    assert_near(first, theirs(x[0], edges))
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(43), (13, 13), check_invariants=True).coalesce()
    odd_weights = [(x[0], edges, weights) for weights in (torch.rand(43, 1), torch.rand(1), torch.arange(43))]
    for inputs in ((x, edges), (x[0], adjacency), (x[0], edges.int()), *odd_weights):
        assert_near(ours(*inputs), theirs(*inputs))
