"""Subclasses of PyTorch Geometric's embedding models and `GCNConv`, on kgscore's kernels.

Whatever has no fused path runs PyG's own code; docs/pyg.md lists it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import nn as host
from torch_geometric.typing import OptTensor
from tqdm import tqdm

from .. import models
from ..answer_index import AnswerIndex
from ..graph import Graph
from ..models.gcn import Convolution
from ..runtime.checks import ids_in_range

_QUERIES_AT_ONCE = 4096
# With fewer edges times columns than this, PyG's gather and scatter finish before a graph could be sorted.
_LEAST_WORK = 500_000
_HOOKS = ("_propagate", "_message", "_aggregate")


class _Embeddings:
    def _parts(self) -> tuple[models.Decoder | None, Tensor, Tensor]:
        """The decoder, or None if there is none for the options, and the entity and relation tables that it takes."""
        raise NotImplementedError

    def _has_stock_scores(self) -> bool:
        return type(self).forward in (host.DistMult.forward, host.ComplEx.forward, host.TransE.forward)  # type: ignore[attr-defined]

    @torch.no_grad()
    def test(
        self, head_index: Tensor, rel_type: Tensor, tail_index: Tensor, batch_size: int, k: int = 10, log: bool = True
    ) -> tuple[float, float, float]:
        """PyG's own figures: unfiltered, for tails only, and with a mean rank that starts at 0."""
        decoder, entities, relations = self._parts()
        if decoder is None or not self._has_stock_scores():
            return super().test(head_index, rel_type, tail_index, batch_size, k, log)  # type: ignore[misc]
        heads, kinds = (
            ids_in_range("head_index", head_index, len(entities)),
            ids_in_range("rel_type", rel_type, len(relations)),
        )
        batches = list(zip(*(ids.split(_QUERIES_AT_ONCE) for ids in (heads, kinds, tail_index)), strict=True))
        places = [
            _places(decoder, entities[h], relations[r], entities, t) for h, r, t in tqdm(batches, disable=not log)
        ]
        metrics = models.Metrics.from_ranks(torch.cat(places))
        return metrics.mean_rank - 1, metrics.mrr, metrics.hits(k)

    def evaluate(
        self, head_index: Tensor, rel_type: Tensor, tail_index: Tensor, *, known: AnswerIndex | None, **options: Any
    ) -> models.Metrics:
        """The standard metrics of `kgscore.evaluate`: filtered by `known`, for heads and tails, with ranks from 1."""
        with torch.no_grad():
            decoder, entities, relations = self._parts()
        if decoder is None or not self._has_stock_scores():
            raise ValueError("evaluate needs PyG's own forward and, for TransE, a p_norm of 1 or 2")
        triples = torch.stack([head_index, rel_type, tail_index], 1)
        return models.evaluate(decoder, entities, relations, triples, known=known, **options)


def _places(decoder: models.Decoder, heads: Tensor, relations: Tensor, entities: Tensor, tails: Tensor) -> Tensor:
    """Each tail's place, from 1. PyG leaves ties and NaN to the order of `argsort`, so those queries are sorted too."""
    places, last = decoder.rank(heads, relations, entities, tails, ties="bounds")
    for rows in (places != last).nonzero()[:, 0].split(max(2**22 // len(entities), 1)):
        for row, scores in zip(rows, decoder(heads[rows], relations[rows], entities), strict=True):
            places[row] = (scores.argsort(descending=True) == tails[row]).byte().argmax() + 1
    return places


class DistMult(_Embeddings, host.DistMult):
    def _parts(self) -> tuple[models.Decoder | None, Tensor, Tensor]:
        return models.DistMult(), self.node_emb.weight, self.rel_emb.weight


class ComplEx(_Embeddings, host.ComplEx):
    def _parts(self) -> tuple[models.Decoder | None, Tensor, Tensor]:
        decoder = models.ComplEx("halves")
        entities = decoder.as_real((self.node_emb.weight, self.node_emb_im.weight))
        return decoder, entities, decoder.as_real((self.rel_emb.weight, self.rel_emb_im.weight))


class TransE(_Embeddings, host.TransE):
    def _parts(self) -> tuple[models.Decoder | None, Tensor, Tensor]:
        decoder = models.TransE(int(self.p_norm)) if self.p_norm in (1, 2) else None
        return decoder, torch.nn.functional.normalize(self.node_emb.weight, p=self.p_norm, dim=-1), self.rel_emb.weight


class _Sorted(NamedTuple):
    edge_index: Tensor  # a copy of what `graph` was built from
    graph: Graph
    # With self-loops, the user's edge that gives each of the graph's its weight; E stands for a new loop.
    origins: Tensor | None


class GCNConv(host.GCNConv):
    """The edges are sorted once, and again only when they differ from the last call's."""

    # PyG generates `propagate` from this comment. It looks classes up by name, so it cannot find the base class's.
    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    _sorted: _Sorted | None = None
    _cached: tuple[Graph, Tensor | None] | None = None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._sorted = self._cached = None

    def forward(self, x: Tensor, edge_index: Any, edge_weight: OptTensor = None) -> Tensor:
        if self._cached is not None and self._takes_features(x):
            graph, weights = self._cached
        elif self._takes_features(x) and self._takes_edges(x, edge_index, edge_weight):
            graph, weights = self._prepare(edge_index, edge_weight, len(x))
            if self.cached and self.normalize:
                self._cached = graph, weights
        else:
            return super().forward(x, edge_index, edge_weight)
        # Lazy widths, pruning and spectral norm act through hooks, and a replaced `lin` may compute anything.
        if type(self.lin) is not host.Linear or self.lin._forward_pre_hooks or self.lin._forward_hooks:
            return Convolution(graph, weights, None, self.bias)(self.lin(x))
        return Convolution(graph, weights, self.lin.weight.T, self.bias)(x)

    def _takes_features(self, x: Any) -> bool:
        stock = all(
            getattr(type(self), name) is getattr(host.GCNConv, name) for name in ("message", "aggregate", "update")
        )
        hooked = any(value for name, value in vars(self).items() if name.startswith(_HOOKS) and name.endswith("_hooks"))
        dense = isinstance(x, Tensor) and x.dim() == 2 and x.layout == torch.strided
        return (
            stock
            and dense
            and self.aggr in ("add", "sum")
            and not (hooked or self.explain or torch.compiler.is_compiling())
        )

    def _takes_edges(self, x: Tensor, edge_index: Any, edge_weight: OptTensor) -> bool:
        if edge_weight is not None and (edge_weight.dim() != 1 or edge_weight.dtype != x.dtype):
            return False
        listed = type(edge_index) is Tensor and edge_index.layout == torch.strided and self._cached_edge_index is None
        return listed and (edge_index.shape[-1] + len(x)) * self.out_channels >= _LEAST_WORK

    def _prepare(self, edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int) -> tuple[Graph, Tensor | None]:
        last = self._sorted
        same_size = last is not None and (last.graph.num_nodes, last.graph.device) == (num_nodes, edge_index.device)
        if last is None or not same_size or not torch.equal(last.edge_index, edge_index):
            with torch.inference_mode(False):
                last = self._sorted = self._sort(edge_index.clone(), num_nodes)
        if edge_weight is None or last.origins is None:
            return last.graph, edge_weight
        padded = torch.nn.functional.pad(edge_weight, (0, 1), value=2.0 if self.improved else 1.0)
        return last.graph, padded.index_select(0, last.origins)

    def _sort(self, edge_index: Tensor, num_nodes: int) -> _Sorted:
        edges, origins = edge_index if self.flow == "source_to_target" else edge_index.flip(0), None
        if self.normalize and self.add_self_loops:
            # PyG leaves each node exactly one loop, with the weight of the last one given.
            is_loop, nodes = edges[0] == edges[1], torch.arange(num_nodes, device=edges.device)
            others, loops = (~is_loop).nonzero()[:, 0], is_loop.nonzero()[:, 0]
            owners = ids_in_range("edge_index", edges[0, loops].long(), num_nodes)
            kept = torch.full_like(nodes, edges.shape[1]).scatter_reduce(0, owners, loops, "amax", include_self=False)
            edges, origins = torch.cat([edges[:, others], nodes.expand(2, -1)], 1), torch.cat([others, kept])
        return _Sorted(edge_index, Graph(edges, num_nodes, norm="weighted" if self.normalize else "none"), origins)
