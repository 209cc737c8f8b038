"""A drop-in for the `generalized_rspmm` of ULTRA and NBFNet. docs/relational.md describes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments.messages import aggregate_call
from ..graph import Graph
from ..ops.aggregate import aggregated
from ..runtime.checks import as_ids, check_choice, check_floats
from ..runtime.modes import can_be_kept

# ULTRA goes back and forth between a graph of relations and one of entities.
_GRAPHS_KEPT = 2


class _Sorted(NamedTuple):
    edge_index: Tensor  # copies, so that a change in place is seen
    edge_type: Tensor
    graph: Graph


_recent: tuple[_Sorted, ...] = ()  # the latest first; read and replaced whole, because threads share it


def forget_graphs() -> None:
    """Frees the graphs that `generalized_rspmm` has sorted."""
    global _recent
    _recent = ()


def _graph_of(edge_index: Tensor, edge_type: Tensor, num_nodes: int, num_relations: int) -> Graph:
    global _recent
    recent = _recent

    def is_same(old: _Sorted) -> bool:
        alike = (old.graph.num_nodes, old.graph.num_relations) == (num_nodes, num_relations)
        alike = alike and old.edge_index.device == edge_index.device == edge_type.device
        return alike and torch.equal(old.edge_index, edge_index) and torch.equal(old.edge_type, edge_type)

    found = next(filter(is_same, recent), None)
    if found is None:
        graph = Graph(edge_index.flip(0), num_nodes, norm="none", edge_type=edge_type, num_relations=num_relations)
        found = _Sorted(edge_index.clone(), edge_type.clone(), graph)
    if can_be_kept(found.graph.sources):
        _recent = (found, *(old for old in recent if old is not found))[:_GRAPHS_KEPT]
    return found.graph


def generalized_rspmm(
    edge_index: Tensor,
    edge_type: Tensor,
    edge_weight: Tensor,
    relation: Tensor,
    input: Tensor,
    sum: str = "add",
    mul: str = "mul",
) -> Tensor:
    """For each node of row 0 of `edge_index`, the `sum` of ``weight * mul(relation[type], input[node of row 1])``.

    As in the original, a node with no edge gets the lowest finite number under ``"max"`` and the highest under
    ``"min"``, and every tied edge gets the whole gradient.
    """
    check_choice("sum", sum, ("add", "min", "max"))
    check_choice("mul", mul, ("mul", "add"))
    check_floats("relation", relation, ("R", "D"))
    check_floats("input", input, ("V", "D"))
    edges = as_ids("edge_index", edge_index, ("2", "E")), as_ids("edge_type", edge_type, ("E",))
    graph = _graph_of(*edges, len(input), len(relation))
    call = aggregate_call(graph, input, edge_weight, relations=relation, message=mul)
    if sum != "add":
        limits = torch.finfo(call.dtype)
        call.reduce, call.empty, call.shares_ties = sum, limits.min if sum == "max" else limits.max, False
    return aggregated(graph, call)
