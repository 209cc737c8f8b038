"""The ranking jobs: on random embeddings, on trained ones, and one query at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kgscore
from kgscore.runtime.screening import screening

from ..harness import trained
from ..harness.job import OURS, UNSCREENED, Call, Job, Setting, Shape, Unavailable, compiled, optional
from ..harness.limits import fastest_read
from .one_to_n import (
    COMPILED_SCORES,
    EAGER_SCORES,
    PRODUCTS,
    SHAPES,
    Formula,
    Inputs,
    forward,
    on_other_products,
    product,
)

K = 10
Contender = Callable[[Inputs], Call]


def filtered_rank(scores_of: Formula) -> Formula:
    def formula(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
        scores = scores_of(x, q, e)
        own = scores.gather(1, x.target[:, None])
        scores[x.rows, x.ids] = -torch.inf
        return 1 + ((scores > own).sum(1) + (scores >= own).sum(1)) / 2

    return formula


def best_scores(scores_of: Formula) -> Formula:
    return lambda x, q, e: scores_of(x, q, e).topk(min(K, x.n)).values


def faiss_topk(metric: str, queries_of: Callable[[Any], Tensor] = lambda x: x.queries) -> Contender:
    def contender(x: Inputs) -> Call:
        faiss = optional("faiss")
        if x.device != "cpu" or x.dtype != torch.float32:
            raise Unavailable("CPU float32 only")
        faiss.omp_set_num_threads(torch.get_num_threads())
        kinds = {"dot": faiss.METRIC_INNER_PRODUCT, "l1": faiss.METRIC_L1, "l2": faiss.METRIC_L2}
        index = faiss.IndexFlat(x.d, kinds[metric])
        index.add(x.entities.numpy())

        def call() -> tuple[Tensor]:
            values = torch.from_numpy(index.search(queries_of(x).numpy(), min(K, x.n))[0])
            return (values if metric == "dot" else -values if metric == "l1" else -values.sqrt(),)

        return call

    return contender


def with_and_without_screen(formula: Formula) -> dict[str, Contender]:
    def unscreened(x: Inputs, q: Tensor, e: Tensor) -> Tensor:
        with screening("never"):
            return formula(x, q, e)

    return {UNSCREENED: forward(unscreened), OURS: forward(formula)}


def rank_contenders(metric: str) -> dict[str, Contender]:
    return {
        "eager": forward(filtered_rank(EAGER_SCORES[metric]), 4),
        "compiled": forward(filtered_rank(COMPILED_SCORES[metric]), 4, compiled),
        **(on_other_products(forward, filtered_rank, 4, compiled) if metric == "dot" else {}),
        **with_and_without_screen(lambda x, q, e: kgscore.rank(q, e, x.target, exclude=x.answers, metric=metric)),
    }


def topk_contenders(metric: str) -> dict[str, Contender]:
    return {
        "eager": forward(best_scores(EAGER_SCORES[metric]), 1),
        "FAISS": faiss_topk(metric),
        **(on_other_products(forward, best_scores, 1) if metric == "dot" else {}),
        **with_and_without_screen(lambda x, q, e: kgscore.topk(q, e, min(K, x.n), metric=metric)[0]),
    }


class TrainedInputs(Inputs):
    def __init__(self, setting: Setting) -> None:
        (name, count), self.dtype, self.device = setting
        queries, entities, target, answers = trained.test_queries(name, count, self.device)
        self.queries, self.entities = (rows.to(self.device, self.dtype) for rows in (queries, entities))
        self.target, self.answers = target.to(self.device), answers.to(self.device)
        (self.b, self.d), self.n = queries.shape, len(entities)
        self.rows, self.ids = self.answers.pairs()


def trained_job(name: str, metric: str, contenders: Callable[[str], dict[str, Contender]]) -> Job:
    models = [model for model, (_, recipe) in trained.MODELS.items() if recipe.decoder().metric == metric]
    shapes: list[Shape] = [(model, count) for model in models for count in (128, 1024)]
    return Job(name, "model,B", shapes, TrainedInputs, contenders(metric), product, PRODUCTS[metric])


def prepared_topk(x: Inputs) -> Call:
    table = kgscore.prepare(x.entities)
    return lambda: (kgscore.topk(x.queries, table, min(K, x.n))[0],)


def serving_job(name: str, ours: Contender) -> Job:
    contenders = {peer: topk_contenders("dot")[peer] for peer in ("eager", "FAISS", "OpenBLAS")} | {OURS: ours}
    shapes = [(1, 14541, 200), (1, 1_000_000, 200), (1, 5_000_000, 77)]
    return Job(name, "B,N,d", shapes, Inputs, contenders, lambda x: fastest_read(x.entities))


JOBS = [
    Job("rank", "B,N,d", SHAPES, Inputs, rank_contenders("dot"), product),
    Job("topk", "B,N,d", SHAPES, Inputs, topk_contenders("dot"), product),
    trained_job("trained_rank", "dot", rank_contenders),
    trained_job("trained_topk", "dot", topk_contenders),
    trained_job("trained_l2_rank", "l2", rank_contenders),
    trained_job("trained_l1_rank", "l1", rank_contenders),
    serving_job("single_topk", topk_contenders("dot")[OURS]),
    serving_job("prepared_topk", prepared_topk),
]
