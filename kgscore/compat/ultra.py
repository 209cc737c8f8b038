"""A drop-in for the `generalized_rspmm` of ULTRA and NBFNet. docs/relational.md describes it."""

from typing import Literal

import torch
from torch import Tensor

from ..arguments.messages import aggregate_call
from ..graph import Graph
from ..ops.aggregate import aggregated
from ..runtime.checks import as_ids, check_choice, check_floats
from .graph_cache import GraphCache

# ULTRA goes back and forth between a graph of relations and one of entities.
_CACHE = GraphCache(size=2)


def forget_graphs() -> None:
    """Frees the graphs that `generalized_rspmm` has sorted."""
    _CACHE.entries = ()


def generalized_rspmm(
    edge_index: Tensor,
    edge_type: Tensor,
    edge_weight: Tensor,
    relation: Tensor,
    input: Tensor,
    sum: Literal["add", "min", "max"] = "add",
    mul: Literal["mul", "add"] = "mul",
) -> Tensor:
    """For each node of row 0 of `edge_index`, the `sum` of ``weight * mul(relation[type], input[node of row 1])``.

    As in the original, a node with no edge gets the lowest finite number under ``"max"`` and the highest under
    ``"min"``, and every tied edge gets the whole gradient.

    Args:
        edge_index: the nodes [2, E] that receive, and those that send.
        edge_type: each edge's row of `relation` [E].
        edge_weight: each edge's factor [E].
        relation: a vector for each edge type [R, D].
        input: a vector for each node [V, D].
        sum: how a node combines its messages.
        mul: how an edge joins its relation with its sender.

    Returns:
        A vector for each node [V, D].

    Examples:
        >>> edges, types, weights = torch.tensor([[0], [1]]), torch.tensor([0]), torch.ones(1)
        >>> generalized_rspmm(edges, types, weights, torch.tensor([[2.0]]), torch.tensor([[1.0], [3.0]])).tolist()
        [[6.0], [0.0]]
    """
    check_choice("sum", sum, ("add", "min", "max"))
    check_choice("mul", mul, ("mul", "add"))
    check_floats("relation", relation, ("R", "D"))
    check_floats("input", input, ("V", "D"))
    edges = as_ids("edge_index", edge_index, ("2", "E")), as_ids("edge_type", edge_type, ("E",))

    def build(index: Tensor, types: Tensor) -> Graph:
        return Graph(index.flip(0), len(input), norm="none", edge_type=types, num_relations=len(relation))

    key = len(input), len(relation), edges[0].device, edges[1].device
    graph = _CACHE.find(key, *edges) or _CACHE.add(build, key, *edges)
    call = aggregate_call(graph, input, edge_weight, relations=relation, message=mul)
    if sum != "add":
        limits = torch.finfo(call.dtype)
        call.reduce, call.empty, call.shares_ties = sum, limits.min if sum == "max" else limits.max, False
    return aggregated(graph, call)
