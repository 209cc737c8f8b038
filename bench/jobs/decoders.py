"""Each op of each decoder, query map included, for `--op` and `--decoder`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kgscore

from ..harness.job import OURS, Job, Setting, Unavailable, assert_same, compiled
from . import one_to_n
from .one_to_n import (
    COMPILED_SCORES,
    EAGER_SCORES,
    PRODUCTS,
    SMOOTHING,
    Formula,
    forward,
    on_other_products,
    step,
    with_labels,
)
from .ranking import K, best_scores, faiss_topk, filtered_rank

DECODERS = {
    "distmult": kgscore.DistMult(),
    "complex": kgscore.ComplEx("halves"),
    "transe-l1": kgscore.TransE(p=1),
    "transe-l2": kgscore.TransE(p=2),
}
OPS = ("score", "bce_loss", "cross_entropy", "rank", "topk")


class Inputs(one_to_n.Inputs):
    """`queries` are the anchors."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.relations = torch.randn_like(self.queries)


def decoder_job(name: str, op: str) -> Job:
    decoder, is_loss = DECODERS[name], op in ("bce_loss", "cross_entropy")

    def bce(scores_of: Formula) -> Formula:
        def formula(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
            scores = scores_of(x, q, e)
            return F.binary_cross_entropy_with_logits(scores, x.labels.to(scores.dtype))

        return formula

    # How the peers reduce the scores, the B x N matrices that they hold, and the same through the decoder.
    reduce, matrices, ours = {
        "score": (lambda scores_of: scores_of, 2, lambda x, *v: decoder(*v)),
        "bce_loss": (bce, 8, lambda x, *v: decoder.bce_loss(*v, x.answers, label_smoothing=SMOOTHING)),
        "cross_entropy": (one_to_n.softmax_loss, 6, lambda x, *v: decoder.cross_entropy(*v, x.target)),
        "rank": (filtered_rank, 4, lambda x, *v: decoder.rank(*v, x.target, exclude=x.answers)),
        "topk": (best_scores, 2, lambda x, *v: decoder.topk(*v, min(K, x.n))[0]),
    }[op]
    kind = step if is_loss else forward

    def peer(scores_of: Formula, *wrap: Any) -> Any:
        def contender(x: Inputs) -> Any:
            # L1's backward pass holds B x N x d under the compiler, and on CUDA.
            broadcasts = is_loss and decoder.metric == "l1" and (wrap or x.device == "cuda")
            return kind(on_queries(scores_of), matrices + (x.d if broadcasts else 0), *wrap)(x)

        return with_labels(contender) if op == "bce_loss" else contender

    def inputs(setting: Setting) -> Inputs:
        if name == "complex" and setting.shape[2] % 2:
            raise Unavailable("d counts reals, so it must be even")
        return Inputs(setting)

    def on_queries(scores_of: Formula) -> Formula:
        return reduce(lambda x, q, e: scores_of(x, decoder.query(q, x.relations), e))

    libraries = on_other_products(kind, on_queries, matrices, compiled) if decoder.metric == "dot" else {}
    contenders = {
        "eager": peer(EAGER_SCORES[decoder.metric]),
        "compiled": peer(COMPILED_SCORES[decoder.metric], compiled),
        **{name: with_labels(peer) if op == "bce_loss" else peer for name, peer in libraries.items()},
        **(
            {"FAISS": faiss_topk(decoder.metric, lambda x: decoder.query(x.queries, x.relations))}
            if op == "topk"
            else {}
        ),
        OURS: kind(lambda x, q, e: ours(x, q, x.relations, e), op == "score"),
    }
    products, check = PRODUCTS[decoder.metric], assert_same
    if is_loss:
        products, check = 3 * products, one_to_n.same_loss_and_gradients
    return Job(f"{name} {op}", "B,N,d", one_to_n.SHAPES[:1], inputs, contenders, one_to_n.product, products, check)
