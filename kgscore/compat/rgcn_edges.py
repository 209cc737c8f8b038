"""R-GCN's sum over relations r: the mean or sum of the rows of a node's r-neighbours, times r's matrix.

PyG multiplies once for each node and relation, or once for each edge. The two forms here multiply once for each
(relation, node) pair that has an edge, or leave the products to `aggregate`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import aggregate
from ..graph import Graph

# Costs, as the floats that PyG passes over in the same time: a turn of `RGCNConv`'s loop over the relations, one
# relation's product here, and a sort's fixed part and its part for each edge. The job `rgcn_new_edges` times them.
_LOOP_WORK, _PRODUCT_WORK, _SORT_WORK, _SORT_WORK_PER_EDGE = 100_000, 20_000, 1_000_000, 200
_MOST_TYPED_COLUMNS = 6  # blocks with more output columns are faster as matrix products


def saved_work(layer: Any, is_fast: bool, ids: bool, num_edges: int, num_targets: int) -> int:
    """How much less work sorted edges take than PyG's code, which passes over a matrix for each edge if `is_fast`, or
    else over every edge and target for each relation."""
    width, relations = layer.out_channels, layer.num_relations
    per_edge = width * (layer.in_channels_l // (layer.num_blocks or 1) if is_fast and not ids else 1)
    loop = 0 if is_fast else relations * (_LOOP_WORK + num_edges + num_targets * width)
    return num_edges * per_edge + loop - _PRODUCT_WORK * min(relations, num_edges)


class Layout(NamedTuple):
    """All that the sorted edges depend on, beside the edges and their types."""

    num_sources: int
    num_targets: int
    num_relations: int
    device: torch.device
    mean: bool
    ids: bool  # the sources have no features, and each reads its row of a relation's matrix
    typed: bool  # whether to use `TypedEdges`, or else `PairedEdges`

    @staticmethod
    def of(layer: Any, ids: bool, edges: Tensor, sources: int, targets: int) -> "Layout":
        # `TypedEdges` passes over every node for each term, so it needs few terms and, for blocks, enough edges.
        few_bases = 3 * (layer.num_bases or layer.num_relations) < layer.num_relations
        small_blocks = layer.out_channels <= _MOST_TYPED_COLUMNS * (layer.num_blocks or 0)
        typed = few_bases if ids else small_blocks and edges.shape[1] > sources + targets
        return Layout(sources, targets, layer.num_relations, edges.device, layer.aggr == "mean", ids, typed)

    def sorting_work(self, num_edges: int) -> int:
        rows = self.num_sources * (self.num_relations if self.ids else 1)
        return _SORT_WORK + _SORT_WORK_PER_EDGE * num_edges + 10 * rows

    def sort(self, edges: Tensor, types: Tensor) -> "PairedEdges | TypedEdges":
        pairs, pair_of, counts = (types * self.num_targets + edges[1]).unique(return_inverse=True, return_counts=True)
        if self.typed:
            sizes = self.num_sources, self.num_targets
            graph = Graph(edges, sizes, norm="none", edge_type=types, num_relations=self.num_relations)
            return TypedEdges(graph, counts.float().reciprocal()[pair_of] if self.mean else None)
        sources, rows = edges[0], self.num_sources
        if self.ids:  # the relations' matrices are read as one table
            sources, rows = types * rows + sources, self.num_relations * rows
        to_pairs = Graph(torch.stack([sources, pair_of]), (rows, len(pairs)), norm="right" if self.mean else "none")
        ends = torch.stack([torch.arange(len(pairs), device=self.device), pairs % self.num_targets])
        to_targets = Graph(ends, (len(pairs), self.num_targets), norm="none")
        return PairedEdges(to_pairs, to_targets, (pairs // self.num_targets).bincount().tolist())


class PairedEdges(NamedTuple):
    """Edges lead to their (relation, target) pairs, which are ordered by relation, and the pairs to their targets."""

    to_pairs: Graph
    to_targets: Graph
    counts: list[int]  # of each relation's pairs, up to the last relation that has any

    def convolve(self, x: Tensor | None, weight: Tensor, comp: Tensor | None) -> Tensor:
        """`weight` and `comp` are the layer's parameters, and `x` is None for ids."""
        weight = weight if comp is None else torch.tensordot(comp, weight, 1)
        if x is None:
            return aggregate(self.to_targets, aggregate(self.to_pairs, weight.flatten(0, 1)))
        parts = zip(aggregate(self.to_pairs, x).split(self.counts), weight, strict=False)
        products = [_product(rows, matrix) for rows, matrix in parts if len(rows)]
        return aggregate(self.to_targets, torch.cat(products).flatten(1))


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """The rows times a matrix [in, out], or times the blocks [blocks, in, out] of a block-diagonal one."""
    if matrix.ndim == 2:
        return rows @ matrix
    return rows.unflatten(1, matrix.shape[:2]).transpose(0, 1).bmm(matrix).transpose(0, 1)


class TypedEdges(NamedTuple):
    """For products with few terms: each term is an elementwise message, and the terms are the items of a batch."""

    graph: Graph
    weights: Tensor | None  # for the mean, one over the number of edges in each edge's (relation, target) pair

    def convolve(self, x: Tensor | None, weight: Tensor, comp: Tensor | None) -> Tensor:
        """As in `PairedEdges`, for ids with bases or for features with blocks."""

        def total(rows: Tensor, relations: Tensor) -> Tensor:
            return aggregate(self.graph, rows, relations=relations, edge_weight=self.weights).sum(0)

        if x is None:  # a term for each basis
            assert comp is not None
            return total(weight, comp.T[..., None].expand(-1, -1, weight.shape[2]))
        # A call gives one output column of every block, with a term for each of a block's input columns.
        rows = x.unflatten(1, weight.shape[1:3]).permute(2, 0, 1).contiguous()
        return torch.stack([total(rows, column) for column in weight.permute(3, 2, 0, 1).contiguous()], 2).flatten(1)
