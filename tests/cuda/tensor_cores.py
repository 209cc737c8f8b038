"""Measures the error of float32 products that are split into float16 ones."""

import torch
import torch.nn.functional as F

import kgscore
from kgscore.kernels.cuda.routes import taking
from kgscore.tuning import hard_inputs, row_error

from ..support import value_and_gradients


def split_errors(op, hardship, shape):
    """For the result and both gradients: the error against float64 of the split route, and of plain float32 PyTorch."""
    queries, entities, upstream = hard_inputs(hardship, shape)
    target = torch.randint(shape[1], shape[:1])
    answers = kgscore.Answers.from_pairs(torch.arange(shape[0]).to(target), target, shape[0])
    ours, plain = {
        "score": (kgscore.score, F.linear),
        "bce_loss": (
            lambda q, e: kgscore.bce_loss(q, e, answers, reduction="none"),
            lambda q, e: F.softplus(q @ e.T).sum(1) - (q * e[target]).sum(1),
        ),
        "cross_entropy": (
            lambda q, e: kgscore.cross_entropy(q, e, target, reduction="none"),
            lambda q, e: F.cross_entropy(q @ e.T, target, reduction="none"),
        ),
    }[op]
    if op == "score":
        upstream = upstream[:, None] * torch.rand(shape[:2])
    exact = value_and_gradients(plain, [queries.double(), entities.double()], upstream)
    with taking("split", "split_product"):
        results = [value_and_gradients(function, [queries, entities], upstream) for function in (ours, plain)]
    return [
        (row_error(mine, truth), row_error(theirs, truth)) for mine, theirs, truth in zip(*results, exact, strict=True)
    ]
