"""The route that gives large bfloat16 products to torch on a processor with AMX. These tests force it."""

from unittest.mock import patch

import pytest
import torch

import kgscore
from kgscore.kernels.fallback import amx

from ..marks import on_cpu
from ..support import assert_near, differentiable_calls, random_operands, value_and_gradients, workspace
from .test_autocast import FOLLOWING, under_autocast

pytestmark = [pytest.mark.usefixtures("one_per_device"), on_cpu]
SHAPE = amx.LEAST_QUERIES, amx.LEAST_ENTITIES, amx.LEAST_WIDTH


@pytest.fixture(autouse=True)
def products():
    """The route's calls for scores."""
    with patch.object(amx, "HAS_AMX", True), patch.object(amx, "multiply", wraps=amx.multiply) as multiply:
        yield multiply


@pytest.mark.parametrize("limit", [None, 100_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", FOLLOWING)
def test_it_gives_the_results_of_rounded_inputs(op, dtype, limit, products):
    call, inputs = differentiable_calls(70, 90, label_smoothing=0.1)[op], random_operands(70, 90, 24, dtype)
    inputs[0] *= 8
    inputs[2][5] = -torch.inf
    with patch.multiple(amx, LEAST_ENTITIES=1, LEAST_WIDTH=1), workspace(limit):
        actual = value_and_gradients(under_autocast(lambda *leaves: call(kgscore, *leaves)), inputs)
    rounded = [inputs[0].bfloat16().double(), inputs[1].bfloat16().double(), inputs[2].double()]
    expected = value_and_gradients(lambda *leaves: call(kgscore, *leaves), rounded)
    assert products.called
    assert_near(actual[0], expected[0], 2**-8 if op == "score" else 2e-5)
    for ours, exact in zip(actual[1:], expected[1:], strict=True):
        assert_near(ours, exact, 2**-7)


def test_only_large_bfloat16_scores_and_losses_take_it(products):
    (queries, entities, _), target = random_operands(*SHAPE, torch.bfloat16), torch.zeros(SHAPE[0]).long()
    kgscore.cross_entropy(queries.float(), entities.float(), target)
    kgscore.cross_entropy(queries[1:], entities, target[1:])
    kgscore.cross_entropy(queries, entities[1:], target)
    kgscore.cross_entropy(queries[:, 1:], entities[:, 1:], target)
    kgscore.cross_entropy(queries, entities, target, metric="l2")
    kgscore.rank(queries, entities, target)
    assert not products.called
    kgscore.cross_entropy(queries, entities, target)
    assert products.called
