"""`Decoder.query_ids` and `n3`, against plain indexing in float64."""

from unittest.mock import patch

import pytest
import torch

import kgscore
from kgscore import ComplEx, DistMult, RotatE, TransE

from ..allocations import NewTensors
from ..support import DTYPES, LAYOUTS, assert_near, threads, value_and_gradients

pytestmark = pytest.mark.usefixtures("backend")
DECODERS = [
    DistMult(),
    TransE(),
    ComplEx(),
    ComplEx("halves"),
    RotatE(),
    RotatE(1, 0, "halves"),
    RotatE(2, 0, "halves"),
]
COMPLEX = [None, "interleaved", "halves"]


def query_case(decoder, count, width, dtype=torch.float32, side="tail", sparse=False):
    tables = [torch.randn(11, width).to(dtype), (3 * torch.randn(4, decoder.relation_width(width))).to(dtype)]
    anchors, kinds = torch.randint(11, (count,)), torch.randint(4, (count,))
    return (
        lambda e, r: decoder.query_ids(e, r, anchors, kinds, side, sparse_grad=sparse),
        lambda e, r: decoder.query(e[anchors], r[kinds], side),
        tables,
    )


def n3_case(layout, count, width, dtype=torch.float32, sparse=False):
    ids = torch.randint(11, (count, 1))

    def plain(table):
        rows = table[ids]
        return (rows.abs() if layout is None else torch.hypot(*ComplEx(layout).parts(rows))).pow(3).sum()

    return (
        lambda table: kgscore.n3(table, ids, complex=layout, sparse_grad=sparse),
        plain,
        [torch.randn(11, width).to(dtype)],
    )


def assert_agree(fused, plain, tables, sparse=False):
    upstream = torch.randn(plain(*tables).shape).to(tables[0].dtype)
    value, *gradients = value_and_gradients(fused, tables, upstream)
    assert [(x.is_sparse, x.dtype) for x in gradients] == [(sparse, x.dtype) for x in tables]
    # A sparse gradient's repeats are each rounded to the table's dtype, and only then added.
    tolerance = max(2e-5, torch.finfo(tables[0].dtype).eps * sparse)
    sums = [x.float().to_dense().to(x.dtype) for x in gradients]
    for ours, theirs in zip(
        (value, *sums), value_and_gradients(plain, [x.double() for x in tables], upstream), strict=True
    ):
        assert_near(ours, theirs, tolerance)


@pytest.mark.edges
@pytest.mark.parametrize(("count", "width"), [(0, 4), (1, 2), (5, 34), (70, 150)])
@pytest.mark.parametrize("side", ["tail", "head"])
@pytest.mark.parametrize("decoder", DECODERS, ids=str)
def test_queries_equal_those_of_gathered_rows(decoder, side, count, width):
    sparse = count == 5
    fused, plain, tables = query_case(decoder, count, width, side=side, sparse=sparse)
    assert_agree(fused, plain, tables, sparse)
    with patch.object(type(decoder), "query", None):  # the kernel or its formula ran, and not the decoder's torch ops
        fused(*tables)


@pytest.mark.edges
@pytest.mark.parametrize(("count", "width"), [(0, 4), (1, 2), (5, 34), (70, 150)])
@pytest.mark.parametrize("layout", COMPLEX)
def test_n3_equals_the_cubed_moduli_of_gathered_rows(layout, count, width):
    assert_agree(*n3_case(layout, count, width + (layout is None), sparse=count == 5), sparse=count == 5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("dtype", "strides"), [*zip([*DTYPES, *DTYPES[:2]], LAYOUTS, strict=True)], ids=str)
def test_any_dtype_and_strides(dtype, strides, sparse):
    cases = [query_case(decoder, 30, 22, dtype, "head", sparse) for decoder in DECODERS]
    for fused, plain, tables in cases + [n3_case(layout, 30, 22, dtype, sparse) for layout in COMPLEX]:
        assert_agree(fused, plain, [LAYOUTS[strides](table) for table in tables], sparse)


def test_a_phase_of_any_size_turns_as_in_float64(native):
    phases = torch.cat([torch.linspace(-7, 7, 500), 10 ** torch.linspace(-8, 7, 500)])[None]
    ones, first = torch.tensor([1.0, 0.0]).repeat(1, 1000), torch.zeros(1, dtype=torch.int64)
    assert_near(RotatE().query_ids(ones, phases, first, first), RotatE().query(ones.double(), phases.double()), 2e-7)


@pytest.mark.parametrize("layout", COMPLEX)
def test_n3_has_a_gradient_of_0_at_0(layout):
    _, gradient = value_and_gradients(n3_case(layout, 9, 6)[0], [torch.zeros(11, 6)])
    assert not gradient.any()


def test_other_derivatives():
    def derivatives(function, tables):
        tables = [table.clone().requires_grad_() for table in tables]
        first = torch.autograd.grad(function(*tables).sin().sum(), tables, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tables)
        out = function(*tables)
        batched = torch.autograd.grad(out, tables, torch.stack([out, out.cos()]).detach(), is_grads_batched=True)
        return *second, *batched, torch.func.jvp(function, tuple(tables), tuple(tables))[1]

    for fused, plain, tables in (query_case(RotatE(2, 0, "halves"), 7, 6, side="head"), n3_case("halves", 3, 4)):
        small = [table / 4 for table in tables]
        for ours, theirs in zip(
            derivatives(fused, small), derivatives(plain, [x.double() for x in small]), strict=True
        ):
            assert_near(ours.detach(), theirs.detach())


@pytest.mark.tracing
@pytest.mark.parametrize("sparse", [False, True])
def test_a_compiled_graph_gives_eager_s_results(one_per_device, sparse):
    torch._dynamo.reset()
    for fused, plain, tables in (query_case(ComplEx(), 7, 6, sparse=sparse), n3_case("halves", 7, 6, sparse=sparse)):
        assert_agree(torch.compile(fused, fullgraph=True, backend="aot_eager"), plain, tables, sparse)


def test_sparse_gradients_make_nothing_as_long_as_the_table():
    entities, relations, ids = torch.randn(5000, 4, requires_grad=True), torch.randn(5000, 4), torch.arange(9)
    with NewTensors() as made:
        queries = ComplEx().query_ids(entities, relations, ids, ids, sparse_grad=True)
        (queries.sum() + kgscore.n3(entities, ids, sparse_grad=True)).backward()
    assert 0 < max(made.sizes) < 100


def test_the_bits_do_not_depend_on_the_threads(native):
    for fused, _, tables in (query_case(ComplEx(), 900, 40, sparse=True), n3_case("halves", 900, 40, sparse=True)):
        with threads(1):
            expected = value_and_gradients(fused, tables)
        with threads(3):
            torch.testing.assert_close(value_and_gradients(fused, tables), expected, rtol=0, atol=0)


def test_a_changed_decoder_runs_its_own_query_map():
    class Doubled(DistMult):
        def tail_query(self, head, relation):
            return 2 * head * relation

    patched = DistMult()
    patched.tail_query = Doubled().tail_query
    for decoder in (Doubled(), patched):
        assert_agree(*query_case(decoder, 5, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: kgscore.n3(x, i + 9), IndexError, r"ids holds the id 10, outside \[0, 5\)"),
        (lambda x, i: kgscore.n3(x, i, complex="halves"), ValueError, "width must be even, got 3"),
        (lambda x, i: kgscore.n3(x, i, complex=True), ValueError, "complex must be one of"),
        (lambda x, i: kgscore.n3(2 * x, i, sparse_grad=True), ValueError, "needs table to be a leaf"),
        (lambda x, i: DistMult().query_ids(x, x, i - 1, i), IndexError, "anchors holds the id -1"),
        (lambda x, i: DistMult().query_ids(x, x[:1], i, i), IndexError, "relation_ids holds the id 1"),
        (lambda x, i: DistMult().query_ids(x, x, i, i[:1]), ValueError, "relation_ids need the anchors' shape"),
        (lambda x, i: DistMult().query_ids(x, x[:, :2], i, i), ValueError, "must have one width"),
        (lambda x, i: ComplEx().query_ids(x, x, i, i), ValueError, "needs an even width"),
        (lambda x, i: DistMult().query_ids(x, x, i, i, "left"), ValueError, "side must be one of"),
    ],
)
def test_a_bad_argument_is_named(id_errors, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(5, 3, requires_grad=True), torch.tensor([0, 1]))
