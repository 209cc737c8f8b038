"""`aggregate` with relations, extremes, batches and masks."""

import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kgscore
from kgscore import Graph, aggregate

from ..marks import only_if
from ..support import DTYPES, LAYOUTS, assert_matches_reference, assert_near, threads, value_and_gradients, workspace

pytestmark = pytest.mark.usefixtures("backend")
NORMS, REDUCTIONS = ["both", "right", "none", "weighted"], ["sum", "max", "min"]
PLAIN_MESSAGES = {
    "mul": torch.mul,
    "add": torch.add,
    "complex": lambda x, r: torch.view_as_real(as_complex(x) * as_complex(r)).flatten(-2),
}
each_message = pytest.mark.parametrize("message", PLAIN_MESSAGES)
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def as_complex(rows):
    return torch.complex(rows[..., ::2], rows[..., 1::2])


def random_graph(nodes, num_edges, num_relations, norm="none"):
    edges, types = torch.randint(nodes, (2, num_edges)), torch.randint(num_relations, (num_edges,))
    return Graph(edges, nodes, norm=norm, edge_type=types, num_relations=num_relations), edges, types


def node_by_node(edges, types, nodes, message, reduce):
    def formula(x, relations, weights):
        sent = weights[:, None] * PLAIN_MESSAGES[message](x[..., edges[0], :], relations[..., types, :])
        groups = (sent[..., edges[1] == node, :] for node in range(nodes))
        combine = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[reduce]
        return torch.stack([(combine if group.shape[-2] else torch.sum)(group, -2) for group in groups], -2)

    return formula


@each_message
@each_reduction
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((3,), (3,)), ((3,), ()), ((), (3,))], ids=str)
def test_equals_the_plain_formula(message, reduce, tied, batches):
    graph, edges, types = random_graph(12, 25, 4)
    draw = (lambda *shape: torch.randint(-1, 2, shape).float()) if tied else torch.randn
    inputs = [draw(*batches[0], 12, 10), draw(*batches[1], 4, 10), draw(25)]
    plain = node_by_node(edges, types, 12, message, reduce)
    upstream = torch.randn(plain(*inputs).shape)
    ours = value_and_gradients(
        lambda x, r, w: aggregate(graph, x, relations=r, edge_weight=w, message=message, reduce=reduce),
        inputs,
        upstream,
    )
    for mine, theirs in zip(ours, value_and_gradients(plain, [x.double() for x in inputs], upstream), strict=True):
        assert_near(mine, theirs)


@given(
    nodes=st.integers(1, 30),
    num_edges=st.sampled_from([0, 1, 30, 300, 2600]),
    num_relations=st.sampled_from([1, 5]),
    pairs=st.one_of(st.integers(1, 20), st.sampled_from([32, 50, 131])),
    batch=st.sampled_from([(), (1,), (2,)]),
    message=st.sampled_from([None, *PLAIN_MESSAGES]),
    reduce=st.sampled_from(REDUCTIONS),
    norm=st.sampled_from(NORMS),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    layout=st.sampled_from(["contiguous", "every_other_row", "left_half", "offset"]),
    masks=st.booleans(),
)
def test_any_call(nodes, num_edges, num_relations, pairs, batch, message, reduce, norm, dtypes, layout, masks):
    torch.manual_seed(nodes + pairs)
    # Thousands of edges bring two so close that float32 and float64 choose differently.
    num_edges, width = num_edges if reduce == "sum" else min(num_edges, 300), 2 * pairs - (message != "complex")
    graph = random_graph(nodes, num_edges, num_relations, norm)[0]
    mask = torch.rand(num_edges) < 0.6 if masks else None
    x, relations = (
        LAYOUTS[layout](torch.randn(*batch, rows, width).to(dtype))
        for rows, dtype in zip((nodes, num_relations), dtypes, strict=True)
    )

    def call(ops, weights, bias, x, relations):
        options = {"relations": relations, "message": message} if message else {}
        return ops.aggregate(graph, x, edge_weight=weights, bias=bias, reduce=reduce, edge_mask=mask, **options)

    assert_matches_reference(call, [torch.rand(num_edges) + 0.5, torch.randn(width), x, relations], floor=1.0)


@pytest.mark.edges
@each_reduction
def test_a_hub_and_a_relation_with_half_the_edges(reduce):
    edges, types = torch.randint(40, (2, 4500)), torch.randint(4, (4500,))
    edges[1, :2300], edges[0, 2200:], types[::2] = 3, 5, 2
    graph = Graph(edges, 40, norm="none", edge_type=types)
    # Small integers keep every product exact, so that ties are the same in float64.
    inputs = [torch.randint(-9, 10, shape).float() for shape in ((2, 40, 5), (2, 4, 5), (4500,))]

    def call(ops, x, r, w):
        return ops.aggregate(graph, x, relations=r, edge_weight=w, reduce=reduce)

    with workspace(4096 if kgscore.backend(edges.device) != "reference" else 1 << 20):
        assert_matches_reference(call, inputs)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(value_and_gradients(lambda *leaves: call(kgscore, *leaves), [x / 7 for x in inputs]))
    assert all(map(torch.equal, *results))


@only_if(lambda backend: not backend.startswith("cuda"))
@pytest.mark.parametrize(
    ("message", "reduce", "width", "dtype"),
    [
        (None, "sum", 259, torch.float32),
        (None, "sum", 515, torch.bfloat16),
        ("mul", "sum", 288, torch.float32),
        ("complex", "sum", 258, torch.float32),
        ("add", "max", 268, torch.float32),
    ],
)
def test_packed_slabs_give_the_bits_of_rows_read_in_place(native, message, reduce, width, dtype):
    """The sizes are just over the CPU's limits for packing, which needs workspace and two slabs for each thread."""
    edges, types = (torch.rand(2, 14_000) ** 6 * 1100).long(), torch.randint(5, (14_000,))
    graph = Graph(edges, 1100, edge_type=types).masked(torch.rand(14_000) < 0.9)
    inputs = [torch.randn(shape).to(dtype) for shape in ((2, 1100, width), (5, width), (width,))]

    def call(x, relations, bias):
        options = {"relations": relations, "message": message} if message else {}
        return aggregate(graph, x, bias=bias, activation="relu", reduce=reduce, **options)

    with threads(2):
        packed = value_and_gradients(call, inputs, inputs[0])
        with workspace(4096):
            assert all(map(torch.equal, packed, value_and_gradients(call, inputs, inputs[0])))
    with kgscore.use_backend("reference"):
        assert_near(packed[0], call(*inputs))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_node_with_a_great_many_edges(native, reduce):
    edges = torch.stack([torch.randint(50, (540_000,)), (torch.arange(540_000) > 1000).long()])
    graph, x = Graph(edges, 50, norm="right"), torch.randn(50, 1)
    assert_near(
        aggregate(graph, x + 3, reduce=reduce), kgscore.reference.aggregate(graph, x.double() + 3, reduce=reduce)
    )


@each_reduction
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("form", ["typed", "plain", "self_loops"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_masked_edge_does_not_exist(form, norm, reduce, weighted):
    (_, edges, types), mask = random_graph(7, 60, 3), torch.rand(60) < 0.5
    mask[(edges == 2).any(0)] = False
    inputs = [torch.randn(7, 4), torch.randn(3, 4), torch.rand(60) + 0.5]
    if form != "self_loops":
        inputs[0][2] = torch.nan

    def call(chosen, edge_mask, x, relations, weights):
        typed = {"edge_type": types[chosen], "num_relations": 3} if form == "typed" else {}
        graph = Graph(edges[:, chosen], 7, norm=norm, self_loops=form == "self_loops", **typed).reversed()
        options = {"relations": relations if typed else None, "edge_weight": weights[chosen] if weighted else None}
        return aggregate(graph, x, reduce=reduce, edge_mask=edge_mask, **options)

    masked = value_and_gradients(lambda *leaves: call(slice(None), mask, *leaves), inputs)
    for ours, theirs in zip(
        masked, value_and_gradients(lambda *leaves: call(mask, None, *leaves), inputs), strict=True
    ):
        assert_near(ours, theirs, floor=1.0)


@each_reduction
@pytest.mark.parametrize("norm", NORMS[:3])
@pytest.mark.parametrize("sizes", [(5, 9), (9, 5), (0, 4), (4, 0)], ids=str)
def test_a_rectangular_graph_is_a_square_one_with_the_spare_nodes_cut_off(sizes, norm, reduce):
    count = 30 if all(sizes) else 0
    edges, types = torch.stack([torch.randint(max(size, 1), (count,)) for size in sizes]), torch.randint(3, (count,))
    graphs = [Graph(edges, nodes, norm=norm, edge_type=types, num_relations=3) for nodes in (sizes, 9)]
    mask = torch.rand(count) < 0.8
    for forms, (sources, targets) in (
        (graphs, sizes),
        ([form.reversed().masked(mask) for form in graphs], sizes[::-1]),
    ):
        inputs = [torch.randn(2, sources, 9), torch.randn(3, 9), torch.rand(count), torch.randn(9)]

        def call(graph, x, relations, weights, bias):
            x = torch.nn.functional.pad(x, (0, 0, 0, graph.num_sources - x.shape[1]))
            return aggregate(graph, x, relations=relations, edge_weight=weights, bias=bias, reduce=reduce)

        ours = value_and_gradients(partial(call, forms[0]), inputs)
        square = value_and_gradients(lambda *leaves, g=forms[1], rows=targets: call(g, *leaves)[:, :rows], inputs)
        assert ours[0].shape == (2, targets, 9) and [len(part) for part in forms[0].degrees()] == [targets, sources]
        torch.testing.assert_close(ours, square)


def test_masks_add_up_and_nothing_is_sorted_again():
    (graph, _, _), first, second = random_graph(7, 60, 3, "right"), torch.rand(60) < 0.7, torch.rand(60) < 0.7
    inputs = [torch.randn(7, 4), torch.randn(3, 4)]
    with patch.object(torch.Tensor, "argsort", None), patch.object(torch.Tensor, "sort", None):
        twice = value_and_gradients(
            lambda x, r: aggregate(graph.masked(first).reversed(), x, relations=r, edge_mask=second), inputs
        )
    once = value_and_gradients(
        lambda x, r: aggregate(graph.reversed(), x, relations=r, edge_mask=first & second), inputs
    )
    assert all(map(torch.equal, twice, once))


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_extreme_keeps_nan_and_infinity_and_no_edge_gives_zero(reduce):
    x, sign = (
        torch.tensor([[1.0, -torch.inf, 5], [torch.nan, -torch.inf, torch.inf], [0, 0, 0]]),
        1 if reduce == "max" else -1,
    )
    for pairs in ([[0, 1], [2, 2]], [[1, 0], [2, 2]]):
        out = sign * aggregate(Graph(torch.tensor(pairs), 3, norm="none"), sign * x, reduce=reduce)
        assert_near(out, torch.tensor([[0, 0, 0], [0, 0, 0], [torch.nan, -torch.inf, torch.inf]]))


@each_reduction
def test_other_derivatives_are_those_of_the_plain_formula(reduce):
    graph, edges, types = random_graph(6, 20, 3)
    x, relations, plain = torch.randn(6, 4), torch.randn(3, 4), node_by_node(edges, types, 6, "complex", reduce)

    def derivatives(function):
        leaves = [x.clone().requires_grad_(), relations.clone().requires_grad_()]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(part.square().sum() for part in first), leaves)
        tangent = torch.func.jvp(function, (x, relations), (x.flip(0), relations.flip(0)))[1]
        return *second, tangent, torch.func.vmap(function, (0, None))(torch.stack([x, -x]), relations)

    ours = derivatives(lambda x, r: aggregate(graph, x, relations=r, message="complex", reduce=reduce))
    for mine, theirs in zip(ours, derivatives(lambda x, r: plain(x, r, torch.ones(20))), strict=True):
        assert_near(mine, theirs)


def test_empty_batches_widths_and_relations():
    graph = random_graph(5, 9, 2)[0]
    for shape in ((0, 5, 4), (5, 0)):
        inputs = [torch.randn(shape), torch.randn(2, shape[-1]), torch.ones(9)]
        results = value_and_gradients(lambda x, r, w: aggregate(graph, x, relations=r, edge_weight=w), inputs)
        assert results[0].shape == shape and not any(result.any() for result in results)
    none = torch.zeros(2, 0, dtype=torch.int64)
    assert not aggregate(Graph(none, 3, edge_type=none[0]), torch.ones(3, 2), relations=torch.ones(0, 2)).any()


def test_a_typed_graph_can_be_saved_and_moved():
    graph, x, relations = (
        random_graph(5, 9, 2, "both")[0].masked(torch.rand(9) < 0.7),
        torch.randn(5, 3),
        torch.randn(2, 3),
    )
    copy = pickle.loads(pickle.dumps(graph.to("cpu"))).to(x.device)
    assert torch.equal(aggregate(copy, x, relations=relations), aggregate(graph, x, relations=relations))


def test_errors():
    (graph, edges, types), x, relations = random_graph(5, 9, 3), torch.ones(5, 3), torch.ones(3, 3)
    for error, message, call in (
        (
            IndexError,
            r"edge_type holds the id 3, outside \[0, 3\)",
            lambda: Graph(edges, 5, edge_type=types * 0 + 3, num_relations=3),
        ),
        (IndexError, "edge_type holds the id -1", lambda: Graph(edges, 5, edge_type=types * 0 - 1)),
        (ValueError, "at most 67108864 relations", lambda: Graph(edges, 5, edge_type=types + 2**40)),
        (ValueError, r"one entry per edge \(9\)", lambda: Graph(edges, 5, edge_type=types[1:])),
        (IndexError, r"holds the id 3, outside \[0, 2\)", lambda: Graph(torch.tensor([[3], [3]]), (5, 2))),
        (ValueError, "as many sources as targets", lambda: Graph(edges, (5, 6), self_loops=True)),
        (ValueError, "as many sources as targets", lambda: Graph(edges, (5, 6), norm="weighted")),
        (ValueError, "as many sources as targets", lambda: Graph(edges, (5, 6)).num_nodes),
        (TypeError, "num_nodes must be an integer", lambda: Graph(edges, (5, 6, 7))),
        (ValueError, "have no type", lambda: Graph(edges, 5, edge_type=types, self_loops=True)),
        (ValueError, "without edge_type", lambda: Graph(edges, 5, num_relations=3)),
        (ValueError, "a graph with edge types", lambda: aggregate(Graph(edges, 5), x, relations=relations)),
        (ValueError, r"num_relations \(3\), got 2", lambda: aggregate(graph, x, relations=relations[1:])),
        (ValueError, "relations have width 2", lambda: aggregate(graph, x, relations=relations[:, 1:])),
        (ValueError, "must be even", lambda: aggregate(graph, x, relations=relations, message="complex")),
        (ValueError, "needs relations", lambda: aggregate(graph, x, message="add")),
        (ValueError, "x's batch", lambda: aggregate(graph, x[None], relations=relations.expand(2, 3, 3))),
        (ValueError, "reduce must be one of", lambda: aggregate(graph, x, reduce="mean")),
        (TypeError, "edge_mask must be boolean", lambda: aggregate(graph, x, edge_mask=torch.ones(9))),
        (ValueError, "edge_mask must have one entry per edge", lambda: aggregate(graph, x, edge_mask=x[0] > 0)),
    ):
        with pytest.raises(error, match=message):
            call()


@each_reduction
def test_16_bit_rows_that_overlap_in_memory(reduce):
    graph, (x, relations) = random_graph(3, 9, 3)[0], torch.randn(2, 10).bfloat16().unfold(1, 8, 1)

    def results(*tensors):
        return value_and_gradients(lambda x, r: aggregate(graph, x, relations=r, reduce=reduce), tensors, tensors[0])

    assert all(map(torch.equal, results(x, relations), results(x.contiguous(), relations.contiguous())))


def test_a_graph_masked_in_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        graph = Graph(torch.tensor([[0, 1], [0, 0]]), 2, self_loops=True).masked(torch.tensor([False, True]))
    inputs = [torch.ones(2, 1), torch.ones(2)]
    assert value_and_gradients(lambda x, w: aggregate(graph, x, edge_weight=w), inputs)[2].tolist() == pytest.approx(
        [0, 0.5]
    )


def test_a_sum_lets_x_change_in_place_and_can_be_traced(native):
    graph, x, relations = random_graph(5, 9, 2)[0], torch.randn(2, 5, 3), torch.randn(2, 3)

    def layer(x):
        return x + aggregate(graph, x, relations=relations)

    def in_place(x):
        x = x * 1
        return x.add_(aggregate(graph, x, relations=relations))

    assert all(map(torch.equal, value_and_gradients(in_place, [x]), value_and_gradients(layer, [x])))
    assert torch.equal(torch.jit.trace(layer, -x, check_trace=False)(x), layer(x))
