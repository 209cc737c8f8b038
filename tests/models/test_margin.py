"""A margin that is a tensor gets the gradient that the same number gets as part of the bias."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kgscore
from kgscore import ComplEx, DistMult, LinkPredictor, RotatE, TransE
from kgscore.distributed import ShardedEntities

from ..distributed.processes import Processes
from ..support import answers_of

AMONG = torch.tensor([7, 2, 5])
CALLS = {
    "forward": (),
    "bce_loss": (answers_of([2], [], [5, 7]),),
    "cross_entropy": (AMONG,),
    "score_candidates": (torch.tensor([[7, 2], [2, 2], [5, 0]]),),
}


def with_margin(decoder, margin):
    decoder.margin = margin
    return decoder


def check_gradient(name, decoder, value, span=None):
    anchor, relation, entities = torch.randn(3, 4), torch.randn(3, decoder.relation_width(4)), torch.randn(9, 4)
    for bias, sparse in itertools.product([None, 0.25, torch.tensor(0.25), torch.randn(9)], [False, True]):
        options = {"among": AMONG} if sparse and name != "score_candidates" else {}
        margin, shift = (torch.tensor(value, requires_grad=True) for _ in range(2))
        method, total = getattr(with_margin(decoder, 0.0), name), shift.sum() + (0 if bias is None else bias)
        expected = method(anchor, relation, entities, *CALLS[name], bias=total, **options)
        table = entities[span or slice(None)].clone().requires_grad_()
        if getattr(bias, "ndim", 0):
            bias = bias[span or slice(None)].clone().requires_grad_()
        table, method = ShardedEntities(table) if span else table, getattr(with_margin(decoder, margin), name)
        actual = method(anchor, relation, table, *CALLS[name], bias=bias, sparse_grad=sparse, **options)
        for result in (actual, expected):
            result.square().sum().backward()
        torch.testing.assert_close((actual, margin.grad), (expected, shift.grad), atol=1e-4, rtol=1e-4)
        assert name == "cross_entropy" or margin.grad != 0


@pytest.mark.parametrize("value", [0.0, -1.5, [2.0]], ids=str)
@pytest.mark.parametrize("decoder", [TransE, RotatE, DistMult, ComplEx])
@pytest.mark.parametrize("name", CALLS)
def test_each_method_gives_a_tensor_margin_its_gradient(name, decoder, value):
    check_gradient(name, decoder(), value)


def check_shards():
    for cuts, name, backend in itertools.product([(0, 4, 9), (0, 0, 9)], CALLS, ["auto", "reference"]):
        with kgscore.use_backend(backend):
            check_gradient(name, TransE(), 0.0, slice(*cuts[dist.get_rank() :][:2]))


def test_a_sharded_table_gives_every_process_the_margins_whole_gradient():
    with Processes(2) as processes:
        assert processes.run(check_shards) == [None, None]


@pytest.mark.parametrize("count", [10, 50_000])
@pytest.mark.parametrize("decoder", [TransE, RotatE])
def test_a_parameter_as_margin_is_trained_and_copied_with_the_model(decoder, count):
    model = copy.deepcopy(LinkPredictor(decoder(margin=nn.Parameter(torch.zeros(1))), 9, 3, 4))
    ids = torch.zeros(count, dtype=torch.int64)
    model.score_triples(ids, ids, ids).sum().backward()
    assert dict(model.named_parameters())["decoder.margin"].grad == count
    assert model.evaluate(torch.tensor([[0, 1, 2]]), known=None).ranks.shape == (2,)


def test_a_16_bit_margin_does_not_round_the_bias():
    x = torch.zeros(1, 2)
    assert TransE(margin=torch.tensor(256.0).bfloat16())(x, x, x, bias=0.5).item() == 256.5


def test_a_subclass_keeps_the_margin_of_its_class():
    x = torch.zeros(1, 2)
    assert type("Shifted", (DistMult,), {"margin": 3.0})()(x, x, x).item() == 3


def test_a_vector_is_no_margin():
    with pytest.raises(ValueError, match="margin must be one number"):
        TransE(margin=torch.ones(2))(*torch.ones(3, 2, 2))


@pytest.mark.tracing
def test_a_compiled_model_gives_the_margin_its_gradient():
    model = LinkPredictor(RotatE(margin=nn.Parameter(torch.tensor(0.0))), 9, 3, 4)

    def loss(ids):
        scores = model(ids, ids, among=AMONG, bias=torch.arange(9.0))
        return scores.square().sum() + model.score_triples(ids, ids, ids).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    gradients = (torch.autograd.grad(run(torch.arange(3)), list(model.parameters())) for run in (compiled, loss))
    torch.testing.assert_close(*gradients)
