"""Inputs and error measures for the tensor-core routes, which the tests and `bench.gpu_routes` share."""

import torch
import torch.nn.functional as F

import kgscore
from kgscore.kernels.cuda.routes import taking

from ..support import random_operands, value_and_gradients

RESULTS = ("loss", "queries' gradient", "table's gradient")
HARDSHIPS = ("ordinary", "positive", "norms from 1e-6 to 1e6", "tiny gradients")


def hard_inputs(hardship, shape):
    """Queries, entities and each query's upstream gradient. The scores stay of order one, or below."""
    queries, entities, _ = random_operands(*shape)
    upstream = torch.rand(shape[0])
    if hardship == "positive":  # truncation errors all point one way
        queries, entities = queries.abs() * shape[2] ** -0.25, entities.abs() * shape[2] ** -0.25
    elif hardship.startswith("norms"):
        queries, entities = queries * 1e-6, entities * 10 ** (12 * torch.rand(shape[1], 1) - 6)
    elif hardship == "tiny gradients":
        upstream = upstream * 10 ** (-15 - 10 * torch.rand(shape[0]))
    return queries, entities, upstream


def row_error(actual, exact):
    """The root mean square of each row's relative error, so that small rows count as much as large ones."""
    actual, exact = (rows.double().reshape(len(rows), -1) for rows in (actual, exact))
    return ((actual - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300)).square().mean().sqrt().item()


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
    with taking("split"):
        results = [value_and_gradients(function, [queries, entities], upstream) for function in (ours, plain)]
    return [
        (row_error(mine, truth), row_error(theirs, truth)) for mine, theirs, truth in zip(*results, exact, strict=True)
    ]
