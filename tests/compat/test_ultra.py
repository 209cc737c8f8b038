from pathlib import Path
from unittest.mock import patch

import numpy
import pytest
import torch

import kgscore
from kgscore.compat import ultra
from kgscore.compat.ultra import generalized_rspmm

from ..support import assert_near, value_and_gradients


def golden(name):
    with numpy.load(Path(__file__).with_name("rspmm_golden") / f"{name}.npz") as arrays:
        return {key: torch.tensor(arrays[key]) for key in arrays}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mul", ["mul", "add"])
@pytest.mark.parametrize("reduce", ["add", "min", "max"])
@pytest.mark.parametrize("case", ["random", "ties"])
def test_it_gives_the_original_s_results(backend, case, reduce, mul, dtype):
    saved = golden("rspmm")
    inputs = [saved[f"{case}.{name}"].to(dtype) for name in ("edge_weight", "relation", "input")]
    results = value_and_gradients(
        lambda *leaves: generalized_rspmm(saved["edge_index"], saved["edge_type"], *leaves, sum=reduce, mul=mul),
        inputs,
        saved[f"{case}.output_grad"],
    )
    for name, ours in zip(("output", "weight_grad", "relation_grad", "input_grad"), results, strict=True):
        theirs = saved[f"{case}.{reduce}_{mul}.{name}"].to(dtype)
        empty = theirs.abs() == torch.finfo(torch.float32).max
        theirs = torch.where(empty, theirs.sign() * torch.finfo(dtype).max, theirs)
        assert torch.equal(ours[empty], theirs[empty])
        assert torch.equal(ours, theirs) if case == "ties" else assert_near(ours[~empty], theirs[~empty]) is None


@pytest.mark.parametrize(("name", "message"), [("distmult", "mul"), ("transe", "add")])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_batch_in_its_own_layout_gives_the_original_layer_s_results(backend, name, message, reduce):
    saved = golden("rspmm_layer")
    graph = kgscore.Graph(saved["edge_index"].flip(0), 9, norm="none", edge_type=saved["edge_type"], num_relations=6)

    def layer(x, relations, boundary):
        total = kgscore.aggregate(graph, x, relations=relations, message=message) + boundary
        return total / (graph.degrees()[0][:, None] + 1) if reduce == "mean" else total

    inputs = [saved[key] for key in ("input", "relation", "boundary")]
    results = value_and_gradients(layer, inputs, saved[f"{reduce}.output_grad"])
    for key, ours in zip(("output", "input_grad", "relation_grad", "boundary_grad"), results, strict=True):
        assert_near(ours, saved[f"{name}.{reduce}.{key}"])


def test_it_sorts_again_only_when_the_edges_change():
    ultra.forget_graphs()
    first, second = ((torch.randint(5, (2, 20)), torch.randint(3, (20,))) for _ in range(2))
    weights, relations, x = torch.rand(20), torch.randn(3, 4), torch.randn(5, 4)

    def check(edges, types):
        expected = torch.zeros(5, 4).index_add(0, edges[0], weights[:, None] * relations[types] * x[edges[1]])
        assert_near(generalized_rspmm(edges, types, weights, relations, x), expected)

    with patch.object(ultra, "Graph", wraps=kgscore.Graph) as sort:
        for edges, types in (first, second, first, second):
            check(edges.clone(), types)
        assert sort.call_count == 2
        for changed in first:
            check(*first)
            changed.numpy()[..., 0] = (changed.numpy()[..., 0] + 1) % 3  # which torch's version counter misses
            check(*first)
        assert sort.call_count == 4


def test_a_graph_sorted_during_an_evaluation_can_be_trained_on():
    edges, types, rows = torch.randint(5, (2, 20)), torch.randint(5, (20,)), torch.randn(5, 4, requires_grad=True)
    with torch.inference_mode():
        generalized_rspmm(edges, types, torch.ones(20), rows, rows)
    generalized_rspmm(edges, types, torch.ones(20), rows, rows).sum().backward()
    assert rows.grad.any()


def test_a_graph_sorted_under_a_transform_is_not_kept():
    edges, types, rows = torch.randint(5, (2, 20)), torch.randint(5, (20,)), torch.randn(5, 2)
    hessian = torch.func.hessian(lambda x: generalized_rspmm(edges, types, torch.ones(20), rows, x).square().sum())
    ultra.forget_graphs()
    assert torch.equal(hessian(rows), hessian(rows)) and not ultra._CACHE.entries


def test_errors():
    edges, rows = torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 3)
    with pytest.raises(IndexError, match=r"edge_type holds the id 2, outside \[0, 2\)"):
        generalized_rspmm(edges, torch.tensor([2]), torch.ones(1), rows, rows)
    with pytest.raises(ValueError, match="sum must be one of"):
        generalized_rspmm(edges, edges[0], torch.ones(1), rows, rows, sum="mean")
