"""Cases for the CUDA kernels and branches that the op tests do not reach. every_kernel.py finds such kernels."""

import pytest
import torch

import kgscore
from kgscore.kernels.cuda.routes import taking

from ..marks import has_screen, on_cuda, only_if
from ..ops.test_relational import each_message, random_graph
from ..support import LOSSES, assert_matches_reference, differentiable_calls, random_operands

pytestmark = [on_cuda, pytest.mark.usefixtures("backend")]
on_tensor_cores = only_if(lambda backend: has_screen(backend))


def check_fused(op, shape, dtype, tile):
    with taking("fused", "split", tiles=(tile,), least_queries=1, least_width=1):
        call = differentiable_calls(*shape[:2])[op]
        assert_matches_reference(call, random_operands(*shape, dtype), floor=1e-2 / shape[0])


@on_tensor_cores
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("step", [32, 64])
@pytest.mark.parametrize("width", [16, 24, 48])  # a row ends in either half of a group of 32 columns
def test_each_16_bit_format_at_each_step(dtype, step, width):
    check_fused("cross_entropy", (19, 70, width), dtype, (4, step))


@on_tensor_cores
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        pytest.param(op, dtype, marks=[pytest.mark.edges] * (op == "bce_loss"))
        for op, dtype in zip(LOSSES, (torch.bfloat16, torch.float16, torch.float32), strict=True)
    ],
    ids=str,
)
def test_a_small_table_s_gradient_is_shared_among_blocks(op, dtype):
    # Seven steps of queries give the entity pass three slots of unequal length.
    check_fused(op, (195, 35, 5), dtype, (2, 32))


@each_message
def test_each_message_sums_whole_segments(message):
    graph = random_graph(2, 700, 2)[0]
    assert_matches_reference(
        lambda ops, x, r: ops.aggregate(graph, x, relations=r, message=message), [torch.randn(2, 6), torch.randn(2, 6)]
    )


@pytest.mark.edges
def test_a_batch_of_one_node_graphs_is_not_taken_for_aligned():
    graph = kgscore.Graph(torch.zeros(2, 3, dtype=torch.int64), 1)
    assert_matches_reference(lambda ops, x: ops.aggregate(graph, x), [torch.randn(3, 1, 6)])
