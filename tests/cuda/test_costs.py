"""The CUDA path wastes no launch and no product. These run on the host build, and count without timing."""

import math
import runpy
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

import kgscore
from bench import cuda_costs
from kgscore.kernels.cuda import backward, chunks, losses, products
from kgscore.kernels.cuda.card import Card
from kgscore.kernels.cuda.routes import taking

from ..marks import only_if
from ..support import LOSSES, assert_matches_reference, differentiable_calls, random_operands, workspace

pytestmark = only_if(lambda: "cuda-host" in kgscore.available_backends())
SMALL, LARGE = (cuda_costs.SHAPES[size][0] for size in ("small", "large"))
each_loss = pytest.mark.parametrize("op", ["bce_loss", "cross_entropy"])


@pytest.fixture(autouse=True)
def _plain_path():
    with taking():
        yield


def cost(op, shape, dtype=torch.float32, metric="dot"):
    """The launches, and the products in units of B * N * d."""
    counted = cuda_costs.count(cuda_costs.calls(op, metric, dtype, shape)[0])
    return counted.launches, counted.multiply_adds / math.prod(shape)


@each_loss
@pytest.mark.parametrize(
    ("dtype", "metric", "products"),
    [
        *((dtype, "dot", 3) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
        (torch.float32, "l2", 2),
        (torch.float32, "l1", 0),
    ],
)
def test_a_small_step_takes_at_most_ten_launches(op, dtype, metric, products):
    launches, counted = cost(op, SMALL, dtype, metric)
    assert launches <= 10 and counted == products


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_step_takes_a_few_launches_and_no_product_of_torch_s(op, dtype):
    # A 16-bit table's gradient waits for the loss's scale in float32, for which a large card's workspace has room.
    with taking("fused", "split"), workspace(4 * 10**9 if dtype == torch.bfloat16 else 256_000_000):
        (small, products_of_small), (large, products_of_large) = cost(op, SMALL, dtype), cost(op, LARGE, dtype)
    assert (
        small <= 9 and large <= (9 if dtype == torch.bfloat16 else 32) and products_of_small == products_of_large == 0
    )


@each_loss
def test_a_large_bfloat16_step_takes_at_most_eighty_launches(op):
    with workspace(4 * 10**9):
        assert cost(op, LARGE, torch.bfloat16)[0] <= 80


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 256_000_000), (torch.bfloat16, 4 * 10**9)])
def test_bce_takes_three_products_on_a_large_table(dtype, limit):
    with workspace(limit):
        assert cost("bce_loss", LARGE, dtype)[1] == 3


@pytest.mark.parametrize("card_bytes", [24e9, 80e9])
def test_cross_entropy_takes_three_products_at_a_million_entities_in_a_card_s_workspace(card_bytes, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": int(card_bytes)})
    )
    with workspace(kgscore.workspace_limit("cuda")):
        assert cost("cross_entropy", LARGE)[1] == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=str)
def test_plain_scores_are_one_product(shape, dtype):
    assert cost("score", shape, dtype) == (1, 1)


@pytest.fixture
def flags():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision, matmul.allow_fp16_accumulation
    yield matmul
    matmul.fp32_precision, matmul.allow_fp16_accumulation = before


@pytest.fixture
def multiplied(monkeypatch):
    """The dtype and the three sizes of each product that is run."""
    seen, multiply = [], products.multiply

    def record(out, a, b, *rest):
        seen.append((a.dtype, *a.shape, b.shape[1]))
        multiply(out, a, b, *rest)

    for module in (chunks, backward):
        monkeypatch.setattr(module, "multiply", record)
    return seen


@pytest.mark.parametrize("limit", [40_000, 256_000_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", LOSSES)
def test_tensor_cores_get_whole_multiples_of_eight_entities(op, dtype, limit, multiplied, flags):
    flags.fp32_precision = "tf32"
    with workspace(limit):
        assert_matches_reference(
            differentiable_calls(16, 1205, label_smoothing=0.1)[op], random_operands(16, 1205, 8, dtype)
        )
    assert {size % 8 for _, *sizes in multiplied for size in sizes if size != 5} == {0}
    assert {kind for kind, *_ in multiplied} == {dtype}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["score", *LOSSES])
def test_products_that_torch_would_refuse_run_in_float32(op, dtype, multiplied, flags, monkeypatch):
    if dtype == torch.bfloat16:
        monkeypatch.setattr(products, "card", lambda device: Card("T4", (7, 5), 40, 16 * 10**9))
    else:
        flags.allow_fp16_accumulation = True
    assert_matches_reference(differentiable_calls(9, 70)[op], random_operands(9, 70, 8, dtype))
    assert {kind for kind, *_ in multiplied} == {torch.float32}


def test_plain_scores_are_not_summed_in_float16(multiplied, flags):
    flags.allow_fp16_accumulation = True
    kgscore.score(*random_operands(9, 40, 8, torch.float16)[:2])
    assert {kind for kind, *_ in multiplied} == {torch.float32}


def test_a_distance_s_partial_sums_shrink_with_the_workspace(monkeypatch):
    sizes, reduce_partials, limit = [], backward.reduce_partials, 1_000_000
    monkeypatch.setattr(
        backward,
        "reduce_partials",
        lambda jobs, *rest: (sizes.extend(job.parts.nbytes for job in jobs), reduce_partials(jobs, *rest)),
    )
    with workspace(limit):
        assert_matches_reference(differentiable_calls(32, 2000, "l1")["bce_loss"], random_operands(32, 2000, 64)[:2])
    assert 0 < max(sizes) <= 0.04 * limit


@pytest.mark.parametrize("multiprocessors", [20, 108])
def test_grids_follow_the_card_s_multiprocessors(multiprocessors, monkeypatch):
    launched = {}

    def record(op, like, *arguments):
        names = [argument.name for argument in op.default._schema.arguments[2:]]
        named = dict(zip(names, arguments, strict=True))
        if not named.get("transposed"):
            launched.setdefault(op.__name__, named)

    kgscore.backend()  # runs the self-check, which skipped launches would fail
    for module in (backward, losses, products):
        monkeypatch.setattr(module, "card", lambda device: Card("", (8, 0), multiprocessors, 0))
        monkeypatch.setattr(module, "launch", record)
        monkeypatch.setattr(module, "reduce_partials", lambda *_: None)
    for route, op in [("split", "bce_loss"), ("split_product", "cross_entropy")]:
        with taking(route):
            cuda_costs.calls(op, "dot", torch.float32, (5, 200_000, 64))[0]()
    with patch.object(chunks, "launch", record):
        cuda_costs.calls("bce_loss", "l1", torch.float32, (5, 200_000, 4))[0]()
    assert launched["fused_loss"]["blocks"] == multiprocessors
    assert launched["cross_entropy"]["slots"] == round(multiprocessors / 5)
    assert len(launched["distance_backward"]["d_queries"]) == 6 * multiprocessors
    assert launched["split_product"]["count"] == multiprocessors


def test_one_query_s_gradient_is_never_added_to_by_a_widening_product(monkeypatch):
    """Torch takes a single row that is added to for a bias, which it refuses there under TunableOp."""
    monkeypatch.setattr(products, "widening_product", spy := Mock(wraps=products.widening_product))
    assert_matches_reference(differentiable_calls(1, 45)["bce_loss"], random_operands(1, 45, 8, torch.bfloat16))
    assert {beta for (out, _, _, beta, _), _ in spy.call_args_list if len(out) == 1} == {0}


def test_a_sampled_step_takes_at_most_thirty_launches_and_never_waits():
    step = runpy.run_path(str(Path(__file__).parents[2] / "examples/sampled_training.py"))["step"]
    model = kgscore.LinkPredictor(kgscore.ComplEx("halves"), 2000, 5, 16, reciprocal=True)
    negatives = kgscore.SharedNegatives(torch.full((2000,), 1 / 2000), 50, 32)
    arguments = model, negatives, kgscore.optim.Adagrad(model.parameters(), lr=0.1), torch.randint(5, (32, 3)), 0.1
    step(*arguments)
    launches, names = cuda_costs.launches_of(lambda: step(*arguments))
    assert 20 < launches <= 30
    # Only Adagrad's two counts of steps are read, and they stay on the host.
    assert names.count("_local_scalar_dense") == 2
    assert not any(word in name for name in names for word in ("unique", "nonzero", "coalesce", "masked_select"))


@pytest.mark.parametrize(("op", "metric", "dtype"), cuda_costs.CASES, ids=str)
def test_every_documented_case_can_be_counted(op, metric, dtype):
    counted = cuda_costs.count(cuda_costs.calls(op, metric, dtype, SMALL)[0])
    assert 1 <= counted.launches <= 21 and counted.bytes > 4 * SMALL[1] * SMALL[2] / 2
