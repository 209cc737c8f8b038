"""The 1-N jobs. A step is the loss and both gradients."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kgscore

from ..harness.job import OURS, Call, Job, Setting, Unavailable, assert_same, compiled
from ..harness.limits import bare_product
from ..harness.memory import require_bytes
from ..harness.products import product_by

# The first four are FB15k-237's, WN18RR's and YAGO3-10's tables. The kernels were not tuned on the last two.
SHAPES = [
    (128, 14541, 200),
    (1024, 14541, 200),
    (512, 40943, 200),
    (256, 123182, 512),
    (77, 50021, 130),
    (2000, 2034, 96),
]
# The peers of L1 take seconds at these sizes already.
L1_SHAPES = [SHAPES[0], SHAPES[4], SHAPES[5]]
SMOOTHING = 0.1


class Inputs:
    def __init__(self, setting: Setting) -> None:
        (self.b, self.n, self.d), self.dtype, self.device = setting
        torch.manual_seed(0)
        with torch.device(self.device):
            self.queries, self.entities = (
                (torch.randn(rows, self.d) * self.d**-0.25).to(self.dtype) for rows in (self.b, self.n)
            )
            self.target = torch.randint(self.n, (self.b,))
            rows = torch.arange(self.b).repeat(4)
            ids = torch.cat([self.target, torch.randint(self.n, (3 * self.b,))])
        self.answers = kgscore.Answers.from_pairs(rows, ids, self.b)
        self.rows, self.ids = self.answers.pairs()

    @cached_property
    def labels(self) -> Tensor:
        """Dense and smoothed. The peers are not charged for making them."""
        return (self.answers.to_dense(self.n) * (1 - SMOOTHING) + SMOOTHING / self.n).to(self.dtype)

    def require_matrices(self, count: float) -> None:
        require_bytes(count * self.b * self.n * self.queries.element_size(), self.device)


Formula = Callable[[Inputs, Tensor, Tensor], Any]


def forward(formula: Formula, matrices: float = 0, wrap: Callable[..., Any] = lambda f: f) -> Callable[[Inputs], Call]:
    """A contender that holds about so many B x N matrices."""

    def contender(x: Inputs) -> Call:
        x.require_matrices(matrices)
        function = wrap(partial(formula, x))
        return lambda: (function(x.queries, x.entities),)

    return contender


def step(formula: Formula, matrices: float = 0, wrap: Callable[..., Any] = lambda f: f) -> Callable[[Inputs], Call]:
    def contender(x: Inputs) -> Call:
        x.require_matrices(matrices)
        function, leaves = wrap(partial(formula, x)), [t.detach().requires_grad_() for t in (x.queries, x.entities)]

        def call() -> tuple[Tensor, ...]:
            loss = function(*leaves)
            return loss.detach(), *torch.autograd.grad(loss, leaves)

        return call

    return contender


def product(x: Inputs) -> Call:
    return bare_product(x.queries, x.entities)


def dense_bce(scores: Formula) -> Formula:
    return lambda x, q, e: F.binary_cross_entropy_with_logits(scores(x, q, e), x.labels)


def sparse_bce(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    scores = (q @ e.T).float()
    positives = (q[x.rows] * e[x.ids]).sum()
    return ((F.softplus(scores) - SMOOTHING / x.n * scores).sum() - (1 - SMOOTHING) * positives) / (x.b * x.n)


def with_labels(contender: Callable[[Inputs], Call]) -> Callable[[Inputs], Call]:
    def prepared(x: Inputs) -> Call:
        call = contender(x)
        assert x.labels is not None  # made here, outside the compiled graph and the timing
        return call

    return prepared


def linear_cross_entropy(x: Inputs) -> Call:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable("not in this torch")
    options = torch.nn.LinearCrossEntropyOptions()
    return step(lambda x, q, e: F.linear_cross_entropy(q, e, x.target, options=options))(x)


def distances(p: int) -> Formula:
    return lambda x, q, e: -torch.cdist(q.float(), e.float(), p=p)


def broadcast_l1(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    return -(q[:, None] - e).abs().sum(-1)


def broadcast_modulus(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    """On rows in halves, which the compiler vectorises best. The tiny term keeps the root's gradient finite."""
    (q_re, q_im), (e_re, e_im) = q[:, None].chunk(2, -1), e.chunk(2, -1)
    return -((q_re - e_re).square() + (q_im - e_im).square() + 1e-30).sqrt().sum(-1)


def in_halves(contender: Callable[[Inputs], Call]) -> Callable[[Inputs], Call]:
    """Gives a peer the same complex numbers in its own layout, and does not charge it for that."""

    def rearranged(x: Inputs) -> Call:
        x = copy.copy(x)
        x.queries, x.entities = (torch.cat([rows[:, ::2], rows[:, 1::2]], 1) for rows in (x.queries, x.entities))
        return contender(x)

    return rearranged


def same_in_any_layout(actual: Any, expected: Any, dtype: torch.dtype) -> None:
    sorted_rows = ([part.sort().values for part in result] for result in (actual, expected))
    same_loss_and_gradients(*sorted_rows, dtype)


def dot(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    return q @ e.T


# By metric: the scores as eager PyTorch computes them best, and as its compiler does.
EAGER_SCORES = {"dot": dot, "l1": distances(1), "l2": distances(2)}
COMPILED_SCORES = {**EAGER_SCORES, "l1": broadcast_l1}
# L1 takes at least two instructions where a product takes one, and its two gradients four more. The modulus takes six
# for two reals, if its root counts as one.
PRODUCTS = {"dot": 1, "l1": 2, "l2": 1, "modulus": 3}


def sigmoid(scores: Formula) -> Formula:
    return lambda x, q, e: scores(x, q, e).sigmoid_()


def softmax_loss(scores: Formula) -> Formula:
    return lambda x, q, e: F.cross_entropy(scores(x, q, e), x.target)


def broadcasting(kind: Callable[..., Any], formula: Formula, copies: float, *wrap: Any) -> Callable[[Inputs], Call]:
    """A contender that holds about so many B x N x d tensors."""
    return lambda x: kind(formula, 4 + copies * x.d, *wrap)(x)


def cdist_l1_step(x: Inputs) -> Call:
    return broadcasting(step, softmax_loss(distances(1)), x.device == "cuda")(x)  # there, in its backward pass


def same_loss_and_gradients(actual: Any, expected: Any, dtype: torch.dtype) -> None:
    # A 16-bit peer's gradients underflow or drift, so only its loss can be held against ours.
    assert_same(*((actual, expected) if dtype == torch.float32 else (actual[:1], expected[:1])), dtype)


def job(name: str, products: float, contenders: dict[str, Callable[[Inputs], Call]]) -> Job:
    check = same_loss_and_gradients if name.endswith("step") else assert_same
    check = same_in_any_layout if name == "modulus_step" else check
    return Job(
        name,
        "B,N,d",
        L1_SHAPES if name.startswith(("l1", "modulus")) else SHAPES,
        Inputs,
        contenders,
        product,
        products,
        check,
    )


def scores_job(name: str, products: float, peers: dict[str, Callable[[Inputs], Call]], **options: Any) -> Job:
    return job(name, products, {**peers, OURS: forward(lambda x, q, e: kgscore.score(q, e, **options), 1)})


def softmax_job(name: str, products: float, metric: str, peers: dict[str, Callable[[Inputs], Call]]) -> Job:
    ours = step(lambda x, q, e: kgscore.cross_entropy(q, e, x.target, metric=metric))
    return job(name, products, {**peers, OURS: ours})


def eager_and_compiled(kind: Callable[..., Any], formula: Formula, matrices: float) -> dict[str, Callable[..., Call]]:
    return {"eager": kind(formula, matrices), "compiled": kind(formula, matrices, compiled)}


def on_other_products(
    kind: Callable[..., Any], reduce: Callable[[Formula], Formula], matrices: float, *wrap: Any
) -> dict[str, Callable[[Inputs], Call]]:
    """Peers that take their dot products from another library. `reduce` makes the job's formula from the scores'."""

    def peer(library: str, *wrap: Any) -> Callable[[Inputs], Call]:
        def contender(x: Inputs) -> Call:
            multiply = product_by(library, x.entities)
            return kind(reduce(lambda x, q, e: multiply(q, e)), matrices, *wrap)(x)

        return contender

    # OpenBLAS has threads of its own, which contend with torch's, so a compiler would gain it little.
    return {"oneDNN": peer("oneDNN", *wrap), "OpenBLAS": peer("OpenBLAS")}


class Sequences(Inputs):
    """Sequences of 50 positions, as a recommender has. They are padded on the left, so that half of all are ignored."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        positions = torch.arange(50, device=self.device)
        padding = torch.linspace(0, 50, self.b // 50, device=self.device)[:, None]
        self.queries, self.target = self.queries.view(-1, 50, self.d), self.target.view(-1, 50)
        self.target = self.target.masked_fill(positions < padding.round(), -100)


def padded_loss(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    return F.cross_entropy(q.flatten(0, 1) @ e.T, x.target.flatten())


def unpadded_loss(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
    """With the padding dropped by hand, which a compiled graph cannot do with static shapes."""
    counts = x.target != -100
    return F.cross_entropy(q[counts] @ e.T, x.target[counts])


def sequence_job(name: str, peers: dict[str, Callable[[Inputs], Call]]) -> Job:
    # The items of MovieLens-1M, Amazon Beauty and MovieLens-20M, and a shape that is none of those.
    shapes = [(6400, 3416, 64), (3200, 12101, 64), (1600, 26744, 256), (1250, 50021, 130)]
    ours = step(lambda x, q, e: kgscore.cross_entropy(q, e, x.target))
    return Job(name, "B,N,d", shapes, Sequences, {**peers, OURS: ours}, check=same_loss_and_gradients)


JOBS = [
    sequence_job("sequence_step", eager_and_compiled(step, padded_loss, 4)),
    sequence_job("unpadded_sequence_step", {"eager": step(unpadded_loss, 2)}),
    scores_job("dot_scores", 1, {"eager": forward(dot, 1), **on_other_products(forward, lambda scores: scores, 1)}),
    scores_job(
        "sigmoid_scores",
        1,
        {"eager": forward(sigmoid(dot), 1)} | on_other_products(forward, sigmoid, 1),
        activation="sigmoid",
    ),
    scores_job("l2_scores", 1, {"eager": forward(distances(2), 3)}, metric="l2"),
    scores_job(
        "l1_scores",
        PRODUCTS["l1"],
        {"eager": forward(distances(1), 2), "compiled": forward(broadcast_l1, 1, compiled)},
        metric="l1",
    ),
    job(
        "bce_step",
        3,
        {
            "eager": with_labels(step(dense_bce(dot), 6)),
            "compiled": with_labels(step(dense_bce(dot), 4, compiled)),
            "compiled sparse": step(sparse_bce, 3, compiled),
            **{name: with_labels(peer) for name, peer in on_other_products(step, dense_bce, 6, compiled).items()},
            OURS: step(lambda x, q, e: kgscore.bce_loss(q, e, x.answers, label_smoothing=SMOOTHING)),
        },
    ),
    softmax_job(
        "cross_entropy_step",
        3,
        "dot",
        {
            **eager_and_compiled(step, softmax_loss(dot), 4),
            "linear_cross_entropy": linear_cross_entropy,
            **on_other_products(step, softmax_loss, 4, compiled),
        },
    ),
    softmax_job("l2_step", 3, "l2", {"eager": step(softmax_loss(distances(2)), 8)}),
    softmax_job(
        "l1_step",
        3 * PRODUCTS["l1"],
        "l1",
        {"eager": cdist_l1_step, "compiled": broadcasting(step, softmax_loss(broadcast_l1), 1, compiled)},
    ),
    scores_job(
        "modulus_scores",
        PRODUCTS["modulus"],
        {"compiled": in_halves(forward(broadcast_modulus, 1, compiled))},
        metric="modulus",
    ),
    softmax_job(
        "modulus_step",
        3 * PRODUCTS["modulus"],
        "modulus",
        {"compiled": in_halves(broadcasting(step, softmax_loss(broadcast_modulus), 2, compiled))},
    ),
]
