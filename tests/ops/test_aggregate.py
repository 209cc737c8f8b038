import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kgscore
from kgscore import Graph, aggregate

from ..marks import only_if
from ..support import DTYPES, LAYOUTS, assert_matches_reference, assert_near, threads, value_and_gradients, workspace

pytestmark = pytest.mark.usefixtures("backend")
NORMS = ["both", "right", "none", "weighted"]


def edges_of(*pairs):
    return torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T


def star(leaves):
    """Edges both ways between node 1 and every other."""
    others = torch.arange(leaves) + (torch.arange(leaves) > 0)
    inward = torch.stack([others, torch.ones_like(others)])
    return torch.cat([inward, inward.flip(0)], 1)


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_equals_a_dense_matrix_product(norm, self_loops):
    # Node 0 is isolated, 1 only sends, 2 only receives, 3 has a loop, and 4 -> 5 is there twice.
    edges = edges_of((4, 5), (1, 3), (3, 3), (5, 4), (3, 2), (4, 5), (1, 2), (4, 3))
    x, weights = torch.randn(6, 3), torch.rand(8) + 0.1
    counts, matrix = (torch.zeros(6, 6).index_put((edges[1], edges[0]), v, True) for v in (torch.ones(8), weights))
    if self_loops:
        added = torch.diag((counts.diag() == 0).float())
        counts, matrix = counts + added, matrix + added
    received, sent = counts.sum(1, keepdim=True).clamp(min=1), counts.sum(0).clamp(min=1)
    scales = matrix.sum(1).rsqrt().nan_to_num(posinf=0)
    factors = {"both": (received * sent).rsqrt(), "right": 1 / received, "none": 1, "weighted": scales.outer(scales)}
    graph = Graph(edges, 6, norm=norm, self_loops=self_loops)
    assert_near(aggregate(graph, x, edge_weight=weights), factors[norm] * matrix @ x)
    assert_near(aggregate(graph, x), aggregate(graph, x, edge_weight=torch.ones(8)))
    flipped = Graph(edges.flip(0), 6, norm=norm, self_loops=self_loops)
    assert_near(aggregate(graph.reversed(), x), aggregate(flipped, x))


@pytest.mark.parametrize(
    ("pairs", "expected"), [([(0, 1), (1, 0), (0, 0)], [2, 2]), ([(0, 1)], [1, 2.207107]), ([], [1, 3])]
)
def test_the_weighted_rule_by_hand(pairs, expected):
    graph = Graph(edges_of(*pairs), 2, norm="weighted", self_loops=True)
    assert aggregate(graph, torch.tensor([[1.0], [3.0]])).flatten().tolist() == pytest.approx(expected)


@given(
    nodes=st.integers(1, 60),
    num_edges=st.sampled_from([0, 1, 30, 300, 2600]),
    width=st.one_of(st.integers(1, 40), st.sampled_from([64, 100, 200, 230])),
    norm=st.sampled_from(NORMS),
    self_loops=st.booleans(),
    weighted=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    seed=st.integers(0, 2**31),
)
def test_values_and_gradients(nodes, num_edges, width, norm, self_loops, weighted, dtype, layout, seed):
    torch.manual_seed(seed)
    edges = (torch.rand(2, num_edges) ** 6 * nodes).long()  # skewed, so that node 0 is a hub
    graph = Graph(edges, nodes, norm=norm, self_loops=self_loops)
    inputs = [torch.randn(nodes, width).to(dtype), torch.randn(width).to(dtype), torch.rand(num_edges) + 0.1]

    def call(ops, x, bias, weights=None):
        return ops.aggregate(graph, x, edge_weight=weights, bias=bias)

    assert_matches_reference(call, [LAYOUTS[layout](tensor) for tensor in inputs[: 2 + weighted]], floor=1)


@pytest.mark.edges
@pytest.mark.parametrize("width", [3, 19])
def test_relu_keeps_nan_and_blocks_gradients(width):
    graph, x = Graph(torch.randint(20, (2, 60)), 20, self_loops=True), torch.randn(20, width)
    assert_matches_reference(
        lambda ops, x, w, b: ops.aggregate(graph, x, edge_weight=w, bias=b, activation="relu"),
        [x, torch.rand(60), torch.randn(width)],
    )
    x[0, 0] = torch.nan
    assert aggregate(graph, x, activation="relu")[0, 0].isnan()


@pytest.mark.parametrize("width", [16, 201, 208])
@only_if(lambda backend: backend != "cuda-host")
def test_an_output_larger_than_the_cache(native, width):
    nodes = 2_200_000 // width
    x, sources = torch.randn(nodes, width), torch.randperm(nodes)
    assert torch.equal(aggregate(Graph(torch.stack([sources, torch.arange(nodes)]), nodes), x), x[sources])


def test_a_hub_repeats_bit_for_bit():
    graph = Graph(star(10_000), 10_001, norm="weighted")
    inputs, upstream = [torch.randn(10_001, 9), torch.rand(20_000)], torch.randn(10_001, 9)

    def run():
        return value_and_gradients(lambda x, w: aggregate(graph, x, edge_weight=w), inputs, upstream)

    first = run()
    for _ in range(2 if kgscore.backend() == "cuda-host" else 19):
        assert all(map(torch.equal, run(), first))


@only_if(lambda backend: not backend.startswith("cuda"))
@pytest.mark.parametrize("width", [96, 264, 272, 261])
def test_an_output_too_large_for_the_cache(native, width):
    """The CPU writes it with non-temporal stores, in rows of one slab or several, unless they are not aligned."""
    x = torch.randn(2**21 // width + 1, width)
    sources = torch.randperm(len(x))
    graph = Graph(torch.stack([sources, torch.arange(len(x))]), len(x))
    assert torch.equal(aggregate(graph, x, bias=x[0]), x[sources] + x[0])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_values_add_up_in_float32(dtype):
    out = aggregate(Graph(star(4096), 4097, norm="none"), torch.ones(4097, 9, dtype=dtype))
    assert out.dtype == dtype
    assert (out[1] == 4096).all()


@pytest.mark.slow
def test_the_mean_of_a_million_neighbours_on_any_number_of_threads(native):
    graph, x = Graph(star(1_000_000), 1_000_001, norm="right"), torch.full((1_000_001, 8), 0.1)
    out = aggregate(graph, x)
    assert_near(out, x, 3e-5)
    with threads(1):
        assert torch.equal(aggregate(graph, x), out)


@pytest.mark.edges
def test_a_small_workspace_changes_only_the_rounding():
    graph = Graph(star(3000), 3001)
    with workspace(4096):
        assert_matches_reference(lambda ops, x: ops.aggregate(graph, x), [torch.randn(3001, 50)])


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_nothing_to_aggregate(shape):
    assert_matches_reference(lambda ops, x: ops.aggregate(Graph(edges_of(), shape[0]), x), [torch.ones(shape)])


def test_a_graph_made_in_inference_mode_trains_and_owns_its_edges():
    edges = edges_of((0, 1)).int()
    with torch.inference_mode():
        graph = Graph(edges, 2, norm="right")
        graph.reversed()
    edges.zero_()
    x = torch.ones(2, 1, requires_grad=True)
    (aggregate(graph, x) + 2 * aggregate(graph.reversed(), x)).sum().backward()
    assert x.grad.flatten().tolist() == [1, 2]
    assert graph.to("meta").device.type == "meta"


@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_endpoint(bad):
    with pytest.raises(IndexError, match=rf"edge_index holds the id {bad}, outside \[0, 3\)"):
        Graph(edges_of((0, bad)), 3)


def test_a_negative_degree(id_errors):
    with pytest.raises(ValueError, match=r"negative degree.*node 1 has -2"):
        aggregate(Graph(edges_of((0, 1)), 2, norm="weighted"), torch.ones(2, 1), edge_weight=torch.tensor([-2.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph, x: Graph(torch.zeros(5, 2, dtype=torch.int64), 3), r"shape \[2, E\]"),
        (lambda graph, x: Graph(edges_of(), 2**31), "at most 2147483647"),
        (lambda graph, x: Graph(edges_of(), 2, norm="left"), "norm must be one of"),
        (lambda graph, x: aggregate(graph, x[:1]), r"x must have one entry per node \(2\), got 1"),
        (lambda graph, x: aggregate(graph, x, edge_weight=x[0]), r"one entry per edge \(1\), got 3"),
        (lambda graph, x: aggregate(graph, x, bias=x[:, 0]), r"one entry per column \(3\), got 2"),
        (lambda graph, x: aggregate(graph.to("meta"), x), "x must be on the device of the graph"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Graph(edges_of((0, 1)), 2, self_loops=True), torch.ones(2, 3))
