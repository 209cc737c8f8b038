"""On first use of a card, runs one tiny case of each family of CUDA kernels against float64 on the CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import METRICS, QueryCall
from ..graph import Graph
from ..kernels import cuda
from ..kernels.buffers import RowUpdate, product_error
from ..runtime import backends, cards
from .aggregate import aggregate
from .lookups import QUERY, n3
from .losses import bce_loss, cross_entropy
from .ranking import rank, topk
from .score import score
from .score_candidates import score_candidates

# Enough queries and columns for the tensor-core routes, if they are on.
_QUERIES, _ENTITIES, _WIDTH = 6, 19, 64


def _cases(device: torch.device) -> dict[str, Callable[..., Any]]:
    """Functions of the queries, the table and the bias, which are float32 unless the name says otherwise."""

    def ids(count: int, step: int, limit: int) -> Tensor:
        return (torch.arange(count) * step % limit).to(device)

    target, candidates = ids(_QUERIES, 7, _ENTITIES), ids(3 * _QUERIES, 5, _ENTITIES).view(_QUERIES, 3)
    answers = Answers.from_pairs(torch.arange(12) // 2, torch.arange(12) * 3 % _ENTITIES, _QUERIES).to(device)
    edges = torch.stack([torch.arange(40) * 3 % _ENTITIES, torch.arange(40) % 11])
    graph = Graph(edges, _ENTITIES, norm="none", edge_type=torch.arange(40) % _QUERIES).to(device)

    def softmax(metric: Any, q: Tensor, e: Tensor, b: Tensor) -> Tensor:
        return cross_entropy(q, e, target, metric=metric, bias=b, label_smoothing=0.125)

    def rotated(q: Tensor, e: Tensor, b: Tensor) -> Tensor:
        options = False, "complex", True, "halves", "phases", "plain"
        return QUERY(QueryCall(e, q[:, ::2], target, target % _QUERIES, *options, dtype=e.dtype))

    def updated(q: Tensor, e: Tensor, b: Tensor) -> Tensor:
        table, squares, rows = e.detach().clone(), torch.ones_like(e), target % 4
        if e.dtype == torch.float64:
            gradient = torch.zeros_like(table).index_add(0, rows, q.detach())
            return table - gradient / (squares + gradient.square()).sqrt()
        cuda.update_rows(table, rows, q.detach(), RowUpdate("adagrad", squares, None, 1.0, 1.0, 0.0))
        return table

    def joined(q: Tensor, e: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([target, candidates.flatten()])
        if e.dtype == torch.float64:
            firsts = (both[:, None] == both).int().argmax(1)
            return firsts[:_QUERIES], b.detach()[both].exp() * (firsts == torch.arange(len(both)))
        _, places, bias = cuda.join_candidates(target, candidates.flatten(), b.detach())
        return places, bias.exp()

    return {
        "score": lambda q, e, b: score(q, e, bias=b, activation="sigmoid"),
        "bce_loss": lambda q, e, b: bce_loss(q, e, answers, bias=b),
        **{f"cross_entropy with the metric {metric!r}": partial(softmax, metric) for metric in METRICS},
        "cross_entropy in float16": partial(softmax, "dot"),
        "rank": lambda q, e, b: rank(q, e, target, exclude=answers, bias=b),
        "topk": lambda q, e, b: topk(q, e, 3, exclude=answers, bias=b),
        "topk of one query": lambda q, e, b: topk(q[:1], e, 3, metric="l1"),
        "score_candidates": lambda q, e, b: score_candidates(q, e, candidates),
        "aggregate with relations": lambda q, e, b: aggregate(graph, e, relations=q),
        "aggregate with a maximum": lambda q, e, b: aggregate(graph, e, reduce="max"),
        "query_ids": rotated,
        "n3": lambda q, e, b: n3(e, candidates, complex="interleaved"),
        "the optimiser's step": updated,
        "SharedNegatives": joined,
    }


def results_of(op: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """The op's outputs, and then the gradients of their sum, if it has any."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = op(*inputs)
    results = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if results[0].requires_grad:
        results += torch.autograd.grad(outputs, inputs, torch.ones_like(outputs), materialize_grads=True)
    return [result.detach() for result in results]


def _first_problem(device: torch.device) -> str:
    backends.thread_choice.backend, generator = backends.UNCHECKED, torch.Generator().manual_seed(0)
    # Sixteenths are exact in every dtype, and so are their dot products, which makes the rankings exact too.
    shapes = (_QUERIES, _WIDTH), (_ENTITIES, _WIDTH), (_ENTITIES,)
    inputs = [torch.randint(-8, 9, shape, generator=generator).double() / 16 for shape in shapes]
    for (name, op), on_cpu in zip(_cases(device).items(), _cases(torch.device("cpu")).values(), strict=True):
        expected, dtype = results_of(on_cpu, inputs), torch.float16 if "float16" in name else torch.float32
        try:
            actual = [result.cpu().double() for result in results_of(op, [x.to(device, dtype) for x in inputs])]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"the CUDA kernels cannot run: {error}"
        tolerance = max(1e-4, product_error(device), 8 * torch.finfo(dtype).eps)
        for ours, precise in zip(actual, expected, strict=True):
            if not (ours - precise).abs().max() <= tolerance * precise.abs().max():
                return f"{name} failed kgscore's self-check; please report this, with the output of `kgscore info`"
    return ""


def _in_isolation(device: torch.device) -> str:
    """A new thread has none of the caller's autocast, inference mode, default device, modes or checkpointing hooks. It
    runs its own backward passes, because the caller may be the thread that autograd would give them to."""
    with ThreadPoolExecutor(1, initializer=torch.autograd.set_multithreading_enabled, initargs=(False,)) as pool:
        return pool.submit(_first_problem, device).result()


cards.self_check = _in_isolation
