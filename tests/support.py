"""Inputs and comparisons that the tests share."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

import kgscore
from kgscore import Answers
from kgscore.kernels.cpu import CpuKernels
from kgscore.kernels.fallback import amx

# Each metric along the last axis, written without kgscore.
PLAIN_SCORES = {
    "dot": lambda q, e: (q * e).sum(-1),
    "l1": lambda q, e: -(q - e).abs().sum(-1),
    "l2": lambda q, e: -(q - e).square().sum(-1).sqrt(),
    "modulus": lambda q, e: -(q - e).unflatten(-1, (-1, 2)).square().sum(-1).sqrt().sum(-1),
}
METRICS = list(PLAIN_SCORES)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TIES = ["optimistic", "realistic", "pessimistic"]

# Each gives a tensor with the same values and other strides.
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "every_other_row": lambda x: x.repeat_interleave(2, 0)[::2],
    "left_half": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


def answers_of(*rows):
    pairs = torch.tensor([(row, i) for row, ids in enumerate(rows) for i in ids], dtype=torch.int64).view(-1, 2)
    return Answers.from_pairs(pairs[:, 0], pairs[:, 1], len(rows))


def random_answers(num_queries, num_entities):
    """About three answers a query; the first query has none and the last has half of all entities."""
    labels = torch.rand(num_queries, num_entities) < 3 / max(num_entities, 1)
    labels[-1:, ::2] = True
    labels[: num_queries > 1] = False
    return Answers.from_dense(labels)


def table_scoring(*scores):
    """One query, and entities to which it gives exactly these dot products."""
    return torch.ones(1, 1), torch.tensor(scores, dtype=torch.float32)[:, None]


def random_operands(num_queries, num_entities, width, dtype=torch.float32, metric="dot"):
    """Queries, entities and a bias whose scores are of order one under the dot product. A metric of pairs gets the next
    even width."""
    width += width % 2 * (metric == "modulus")
    scale = max(width, 1) ** -0.25
    shapes = [(num_queries, width), (num_entities, width), (num_entities,)]
    return [(scale * torch.randn(shape)).to(dtype) for shape in shapes]


def assert_near(actual, expected, tolerance=2e-5, floor=0.0):
    """Element by element: within the dtype's own rounding, plus float32 noise at the scale of the largest element."""
    assert actual.shape == expected.shape
    finite = expected[expected.isfinite()]
    scale = max(finite.abs().max().item() if finite.numel() else 0.0, floor)
    resolution = torch.finfo(actual.dtype)
    absolute = tolerance * scale + resolution.smallest_normal * resolution.eps
    torch.testing.assert_close(actual.double(), expected.double(), rtol=resolution.eps, atol=absolute, equal_nan=True)


def value_and_gradients(function, inputs, upstream=None):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    value = function(*leaves)
    upstream = torch.ones_like(value) if upstream is None else upstream.to(value.dtype)
    return value.detach(), *torch.autograd.grad(value, leaves, upstream, allow_unused=True, materialize_grads=True)


def product_rounding(queries, entities=None):
    """When both sides have a 16-bit dtype that the backend multiplies in, the scores' gradient is rounded to it."""
    rounds = entities is not None and queries.dtype == entities.dtype and multiplies_in(queries.dtype, queries.device)
    return torch.finfo(queries.dtype).eps if rounds else 0


def multiplies_in(dtype, device):
    name = kgscore.backend(device)
    if name.startswith("cuda"):
        return True
    return dtype == torch.bfloat16 and (
        amx.HAS_AMX or (name != "reference" and CpuKernels(name).has_bfloat16_products())
    )


def assert_matches_reference(call, inputs, tolerance=2e-5, floor=0.0):
    """`call(ops, *inputs)` and its gradients, under a random upstream gradient, against the float64 reference."""
    with torch.no_grad():
        plain = call(kgscore, *inputs)
    upstream = torch.randn(plain.shape).to(plain.dtype)
    actual = value_and_gradients(lambda *leaves: call(kgscore, *leaves), inputs, upstream)
    with workspace(1 << 32):
        precise = [tensor.double() for tensor in inputs]
        expected = value_and_gradients(lambda *leaves: call(kgscore.reference, *leaves), precise, upstream)
    assert [gradient.dtype for gradient in actual[1:]] == [tensor.dtype for tensor in inputs]
    tolerance = max(tolerance, product_rounding(*inputs[:2]))
    for ours, theirs in zip((plain, *actual), (expected[0], *expected), strict=True):
        assert_near(ours, theirs, tolerance, floor)


@contextmanager
def workspace(num_bytes):
    with patch.object(kgscore.runtime.workspace, "_limit", None):
        kgscore.set_workspace_limit(num_bytes)
        yield


@contextmanager
def drawing_on_the_cpu(device):
    """Random tensors land on the device, with the values that they would have on the CPU. A GPU's own generator would
    give a test inputs that it has never been run on."""

    def moved(draw):
        def wrapper(*arguments, requires_grad=False, **options):
            target = options.pop("device", None) or device
            return draw(*arguments, device="cpu", **options).to(target).requires_grad_(requires_grad)

        return wrapper

    with torch.device(device):
        torch.empty(0)  # on first use, torch lists the functions that follow a default device: it must list its own
    with patch.multiple(
        torch, **{name: moved(getattr(torch, name)) for name in ("rand", "randn", "randint", "randperm")}
    ):
        yield


@contextmanager
def matmul_flag(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def differentiable_calls(num_queries, num_entities, metric="dot", **loss_options):
    """name -> call(ops, queries, entities, bias=None), for each op that has gradients."""
    answers, target = random_answers(num_queries, num_entities), torch.randint(num_entities, (num_queries,))
    options, candidates = {"metric": metric, **loss_options}, torch.randint(num_entities, (num_queries, 11))
    return {
        "score": lambda ops, q, e, b=None: ops.score(q, e, bias=b, metric=metric),
        "score_candidates": lambda ops, q, e, b=None: ops.score_candidates(q, e, candidates, bias=b, metric=metric),
        "bce_loss": lambda ops, q, e, b=None: ops.bce_loss(q, e, answers, bias=b, **options),
        "cross_entropy": lambda ops, q, e, b=None: ops.cross_entropy(q, e, target, bias=b, **options),
        "soft_cross_entropy": lambda ops, q, e, b=None: ops.cross_entropy(q, e, answers, bias=b, **options),
    }


DIFFERENTIABLE = ["score", "score_candidates", "bce_loss", "cross_entropy", "soft_cross_entropy"]
LOSSES = DIFFERENTIABLE[2:]
