"""The tensor-core routes, on a GPU or on the emulator."""

from unittest.mock import patch

import pytest
import torch

import kgscore
from kgscore.kernels.cuda import card, losses, products
from kgscore.kernels.cuda.routes import ROUTES, taking
from kgscore.tuning import HARDSHIPS, hard_inputs, row_error

from ..marks import has_screen, only_if
from ..support import (
    LAYOUTS,
    LOSSES,
    assert_matches_reference,
    assert_near,
    differentiable_calls,
    matmul_flag,
    random_operands,
    value_and_gradients,
    workspace,
)
from .tensor_cores import split_errors

# The routes need the same tensor cores as the screen.
pytestmark = only_if(lambda backend: backend.startswith("cuda") and has_screen(backend))
DTYPES = [torch.bfloat16, torch.float16, torch.float32]  # the last takes the split format


@pytest.fixture(autouse=True)
def _on_every_route(backend):
    with taking(*ROUTES, least_queries=1, least_width=1):
        yield


@pytest.fixture
def fused_calls():
    with patch.object(losses, "fused_loss", wraps=losses.fused_loss) as spy:
        yield spy


def on_a_card_with(**facts):
    return patch.object(losses, "card", lambda device: card.card(device)._replace(**facts))


def check(op, shape, dtype, **options):
    call = differentiable_calls(*shape[:2], **options)[op]
    assert_matches_reference(call, random_operands(*shape, dtype), floor=1e-2 / shape[0])


@pytest.mark.edges
@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [
        ("bce_loss", torch.bfloat16, (67, 131, 9)),
        ("cross_entropy", torch.float16, (19, 67, 40)),
        ("soft_cross_entropy", torch.float32, (35, 37, 5)),
        ("cross_entropy", torch.float32, (3, 35, 259)),
    ],
    ids=str,
)
def test_just_past_the_tensor_core_tiles(op, dtype, shape):
    check(op, shape, dtype)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"reduction": "none"}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", LOSSES)
def test_every_kind_of_loss_is_fused(op, dtype, options, fused_calls):
    check(op, (21, 150, 12), dtype, **options)
    assert fused_calls.call_count >= 2


@pytest.mark.parametrize("tile", [(8, 64), (8, 32), (4, 64), (4, 32), (2, 32)], ids=str)
@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])
def test_every_tile(op, tile, fused_calls):
    with taking("fused", tiles=(tile,)):
        check(op, (131, 135, 8), torch.bfloat16)
    assert fused_calls.call_args.args[-1][1:] == tile


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 33, 200, 256])
def test_every_width_up_to_the_widest(width, dtype, fused_calls):
    check("cross_entropy", (9, 40, width), dtype)
    # Wide rows in two parts need the shared memory of a data-centre card.
    needs_more = dtype == torch.float32 and width >= 200
    assert fused_calls.called or (needs_more and card.shared_bytes(torch.ones(1).get_device()) < 160 * 1024)


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.bfloat16, True), (torch.float32, False)], ids=str)
def test_a_card_with_little_shared_memory_takes_a_smaller_tile_or_another_route(dtype, is_fused, fused_calls):
    with patch.object(losses, "shared_bytes", lambda device: 99 * 1024):
        check("cross_entropy", (9, 40, 256), dtype)
    assert fused_calls.called == is_fused


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_16_bit_table_of_any_layout(layout):
    call, (queries, entities, bias) = (
        differentiable_calls(9, 70)["bce_loss"],
        random_operands(9, 70, 16, torch.bfloat16),
    )
    assert_matches_reference(call, [LAYOUTS[layout](queries), LAYOUTS[layout](entities), bias])


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize("width", [8, 264])
def test_a_table_beyond_the_workspace_goes_in_chunks(op, width):
    with workspace(10_000 if width == 8 else 200_000):
        check(op, (6, 700 if width == 8 else 150, width), torch.float32)


def test_a_slot_takes_many_steps_and_its_peak_keeps_rising():
    (queries, entities, _), target = random_operands(7, 500, 8), torch.randint(500, (7,))
    with on_a_card_with(multiprocessors=2):
        assert_matches_reference(
            lambda ops, q, e, b: ops.cross_entropy(q, e, target, bias=b),
            [queries, entities, torch.linspace(0, 60, 500)],
        )


@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])
def test_a_long_sum_is_cut_even_where_the_table_is_read_in_place(op):
    call, (queries, entities, bias) = differentiable_calls(5, 4000)[op], random_operands(5, 4000, 8, torch.float16)
    with on_a_card_with(multiprocessors=1), patch.object(losses, "_MOST_TENSOR_TERMS", 100):
        assert_matches_reference(call, [queries, entities, bias])
        # Every weight is 1/2, so only the sum can be inexact.
        labels = kgscore.Answers.from_pairs(*torch.zeros(2, 0, dtype=torch.int64), 5)
        with torch.autocast(queries.device.type, torch.float16):
            rows = entities.abs() + 1
            ours = value_and_gradients(
                lambda q: kgscore.bce_loss(q, rows, labels, reduction="sum"), [torch.zeros(5, 8)]
            )
    assert_near(ours[1], rows.double().sum(0).expand(5, 8) / 2, 2e-6)


def test_both_passes_get_the_same_huge_scores():
    queries, entities = (1e5 * rows for rows in random_operands(64, 64, 64)[:2])
    target = torch.randint(64, (64,))
    assert_matches_reference(lambda ops, q, e: ops.cross_entropy(q, e, target), [queries, entities])


def test_a_long_split_product_is_shared_among_blocks():
    with patch.object(products, "reduce_partials", wraps=products.reduce_partials) as spy:
        assert_matches_reference(lambda ops, q, e: ops.score(q, e), random_operands(5, 800, 8)[:2])
    assert spy.called


def test_a_confident_answer_keeps_its_small_gradient():
    entities = torch.eye(16).repeat(3, 1)[:40].bfloat16() * (1 + torch.arange(40) // 16 * -0.5)[:, None].bfloat16()
    queries, target = 15 * entities[:8], torch.arange(8)
    exact, ours = (
        value_and_gradients(lambda q, e: kgscore.cross_entropy(q, e, target), [queries.to(dtype), entities.to(dtype)])
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert exact[1].abs().max() < 1e-4 and row_error(ours[1], exact[1]) < 1e-2


@pytest.mark.parametrize("hardship", HARDSHIPS)
@pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])
def test_tf32_callers_get_eleven_bits_at_any_scale(op, hardship, fused_calls):
    *inputs, upstream = hard_inputs(hardship, (20, 90, 24))
    call = differentiable_calls(20, 90, reduction="none")[op]
    exact = value_and_gradients(lambda q, e: call(kgscore, q, e), [rows.double() for rows in inputs], upstream)
    with matmul_flag("fp32_precision", "tf32"):
        ours = value_and_gradients(lambda q, e: call(kgscore, q, e), inputs, upstream)
    assert fused_calls.call_args.args[-1][0] == losses._FORMATS["float16"]
    assert max(map(row_error, ours, exact)) < 2**-10


@pytest.mark.parametrize("hardship", HARDSHIPS)
@pytest.mark.parametrize(
    ("op", "width"), [("score", 64), ("bce_loss", 64), ("cross_entropy", 64), ("cross_entropy", 264)]
)
def test_split_products_stay_within_twice_the_error_of_float32(op, width, hardship):
    # An answer's large term makes the emulator's coarse truncation cut 15 small ones, which here all have one sign.
    # `kgscore tune` holds a real card to twice in this case too.
    most = 4 if (op, hardship) == ("cross_entropy", "positive") else 2
    # One query's term dominates such a gradient of the table. Float32 rounds it once, and the split holds 22 bits.
    least = 2**-23 if (op, hardship) == ("score", "tiny gradients") else 2**-24
    for ours, plain in split_errors(op, hardship, (32, 96, width)):
        assert ours <= most * max(plain, least)


def test_split_products_keep_infinities():
    queries, entities, _ = random_operands(6, 40, 8)
    entities[3, 2], entities[35, 0] = torch.inf, torch.nan
    assert_near(kgscore.score(queries, entities), kgscore.reference.score(queries.double(), entities.double()))
    queries[:, 2] = -1
    target = torch.zeros(6, dtype=torch.int64)
    losses = [kgscore.cross_entropy(queries.to(x), entities[:30].to(x), target) for x in (torch.float32, torch.float64)]
    assert losses[0].isfinite() and losses[0].item() == pytest.approx(losses[1].item(), rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bits_repeat(dtype):
    call, inputs = differentiable_calls(20, 300)["cross_entropy"], random_operands(20, 300, 8, dtype)
    first, second = (value_and_gradients(lambda *leaves: call(kgscore, *leaves), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_screen_follows_its_route():
    """tests/ops/test_screen.py tests the screen itself."""
    assert kgscore.prepare(torch.ones(1, 2)).codes
    with taking("fused", "split"):
        assert not kgscore.prepare(torch.ones(1, 2)).codes
