"""How the PyG layers sort their edges and sum over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import aggregate
from ..graph import Graph, inverse_root

# R-GCN's costs, as the floats that PyG passes over in the same time: a turn of `RGCNConv`'s loop over the relations,
# one relation's product here, and a sort's fixed part and its part for each edge. See the bench job `rgcn_new_edges`.
_LOOP_WORK, _PRODUCT_WORK, _SORT_WORK, _SORT_WORK_PER_EDGE = 100_000, 20_000, 1_000_000, 200
_MOST_TYPED_COLUMNS = 6  # blocks with more output columns are faster as matrix products


class GCNOptions(NamedTuple):
    """All that `GCNConv`'s sorted graph depends on, beside its edges."""

    num_nodes: int
    device: torch.device
    flipped: bool  # row 0 holds the targets
    counted: bool  # the graph normalises by counting edges; otherwise any normalisation is in the weights
    looped: bool  # the self-loops give way to one for each node, which come last, as in PyG

    def graph(self, edges: Tensor) -> Graph:
        """The edges [2, E], sorted."""
        edges = self._between_nodes(edges)
        if self.looped:
            edges = torch.cat([edges, torch.arange(self.num_nodes, device=self.device).expand(2, -1)], 1)
        return Graph(edges, self.num_nodes, norm="weighted" if self.counted else "none")

    def unsorted_sum(self, edges: Tensor, x: Tensor) -> Tensor:
        """`aggregate` on a counted graph, with no sort. It scales the nodes, where PyG scales each edge's message."""
        sources, targets = self._between_nodes(edges).long()
        scales = inverse_root(targets.bincount(minlength=self.num_nodes).float() + self.looped)[:, None]
        x = x * scales
        messages = x.index_select(0, sources)
        sums = x.clone() if self.looped else torch.zeros_like(x)
        return sums.scatter_add_(0, targets[:, None].expand_as(messages), messages).mul_(scales)

    def _between_nodes(self, edges: Tensor) -> Tensor:
        """As (source, target), and without the self-loops that are to be replaced."""
        if self.looped and not (kept := edges[0] != edges[1]).all():
            edges = edges.gather(1, kept.nonzero().T.expand(2, -1))
        return edges.flip(0) if self.flipped else edges


def saved_work(layer: Any, is_fast: bool, ids: bool, num_edges: int, num_targets: int) -> int:
    """How much less work R-GCN takes on sorted edges than in PyG, which passes over a matrix for each edge if
    `is_fast`, or else over every edge and target for each relation."""
    width, relations = layer.out_channels, layer.num_relations
    per_edge = width * (layer.in_channels_l // (layer.num_blocks or 1) if is_fast and not ids else 1)
    loop = 0 if is_fast else relations * (_LOOP_WORK + num_edges + num_targets * width)
    return num_edges * per_edge + loop - _PRODUCT_WORK * min(relations, num_edges)


class RGCNOptions(NamedTuple):
    """All that R-GCN's sorted edges depend on, beside the edges and their types.

    `by_pairs` and `by_types` sort the edges. Each returns a function of the features, or None for ids, and the layer's
    `weight` and `comp`. It sums, over the relations r, the mean or sum of a node's r-neighbours times r's matrix.
    """

    sizes: tuple[int, int]  # the numbers of sources and of targets
    num_relations: int
    device: torch.device
    mean: bool
    ids: bool  # the sources have no features, and each reads its row of a relation's matrix

    def sorter(self, layer: Any, num_edges: int) -> Callable[[Tensor, Tensor], Callable[..., Tensor]]:
        """`by_types` passes over every node for each term, so it needs few terms and, for blocks, enough edges."""
        few_bases = 3 * (layer.num_bases or self.num_relations) < self.num_relations
        small_blocks = layer.out_channels <= _MOST_TYPED_COLUMNS * (layer.num_blocks or 0)
        typed = few_bases if self.ids else small_blocks and num_edges > sum(self.sizes)
        return self.by_types if typed else self.by_pairs

    def sorting_work(self, num_edges: int) -> int:
        rows = self.sizes[0] * (self.num_relations if self.ids else 1)
        return _SORT_WORK + _SORT_WORK_PER_EDGE * num_edges + 10 * rows

    def by_pairs(self, edges: Tensor, types: Tensor) -> Callable[..., Tensor]:
        """Edges lead to the (relation, target) pairs that exist, each of which is multiplied once and sent on."""
        (rows, targets), sources = self.sizes, edges[0]
        pairs, pair_of = (types * targets + edges[1]).unique(return_inverse=True)
        if self.ids:  # the relations' matrices are read as one table
            sources, rows = types * rows + sources, self.num_relations * rows
        to_pairs = Graph(torch.stack([sources, pair_of]), (rows, len(pairs)), norm="right" if self.mean else "none")
        ends = torch.stack([torch.arange(len(pairs), device=self.device), pairs % targets])
        to_targets, counts = Graph(ends, (len(pairs), targets), norm="none"), (pairs // targets).bincount().tolist()

        def convolve(x: Tensor | None, weight: Tensor, comp: Tensor | None) -> Tensor:
            weight = weight if comp is None else torch.tensordot(comp, weight, 1)
            if x is None:
                return aggregate(to_targets, aggregate(to_pairs, weight.flatten(0, 1)))
            parts = zip(aggregate(to_pairs, x).split(counts), weight, strict=False)  # the last relations may have none
            return aggregate(to_targets, torch.cat([_product(*part) for part in parts if len(part[0])]).flatten(1))

        return convolve

    def by_types(self, edges: Tensor, types: Tensor) -> Callable[..., Tensor]:
        """For products with few terms, each of which is an elementwise message."""
        graph = Graph(edges, self.sizes, norm="none", edge_type=types, num_relations=self.num_relations)
        if self.mean:
            _, pair_of, counts = (types * self.sizes[1] + edges[1]).unique(return_inverse=True, return_counts=True)
            graph._set_factors(counts.float().reciprocal()[pair_of])

        def convolve(x: Tensor | None, weight: Tensor, comp: Tensor) -> Tensor:
            if x is None:  # a term for each basis, as the items of a batch
                return aggregate(graph, weight, relations=comp.T[..., None].expand(-1, -1, weight.shape[2])).sum(0)
            # A call gives the terms of one output column of every block. They lie in the order (input column, block).
            rows, columns = x.unflatten(1, weight.shape[1:3]).mT.flatten(1), weight.permute(3, 0, 2, 1).flatten(2)
            terms = (aggregate(graph, rows, relations=column).unflatten(1, (weight.shape[2], -1)) for column in columns)
            return torch.stack([column.sum(1) for column in terms], 2).flatten(1)

        return convolve


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """The rows times a matrix [in, out], or times the blocks [blocks, in, out] of a block-diagonal one."""
    if matrix.ndim == 2:
        return rows @ matrix
    return rows.unflatten(1, matrix.shape[:2]).transpose(0, 1).bmm(matrix).transpose(0, 1)
