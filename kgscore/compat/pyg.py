"""Subclasses of PyTorch Geometric's embedding models and `GCNConv`, on kgscore's kernels.

Only what is shown to be stock is fused. All else runs PyG's own code, as docs/pyg.md describes.
"""

from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch_geometric import nn as host
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import Adj, OptTensor
from tqdm import tqdm

from .. import aggregate, models
from ..answer_index import AnswerIndex
from ..graph import Graph
from ..runtime.modes import without_autocast
from .edge_memory import EdgeMemory, Form
from .unmodified import agree, are_ids, is_dense, is_lookup, is_unmodified

_QUERIES_AT_ONCE = 4096
# With fewer edges times columns than this, PyG's gather and scatter finish before a kernel call has been checked.
_LEAST_WORK = 500_000
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NOT_SCORING = ("loss", "loader", "random_sample", "reset_parameters", "test", "evaluate")


class _Embeddings:
    # The names of the model's tables, whose columns stand side by side in a vector.
    _node_tables: tuple[str, ...] = ("node_emb",)
    _relation_tables: tuple[str, ...] = ("rel_emb",)

    def _decoder(self) -> models.Decoder | None:
        """None if there is no decoder for the model's options."""
        raise NotImplementedError

    def _entities(self: Any) -> Tensor:
        return self._table(self._node_tables, self.num_nodes)

    def _relations(self: Any) -> Tensor:
        return self._table(self._relation_tables, getattr(self.rel_emb, "num_embeddings", self.num_relations))

    def _table(self: Any, names: tuple[str, ...], rows: int) -> Tensor:
        """The vectors that `forward` would get for the ids below `rows`, with the parts side by side."""
        ids = torch.arange(rows, device=next(self.parameters()).device)
        modules = [getattr(self, name) for name in names]
        tables = [module.weight[:rows] if is_lookup(module) else module(ids) for module in modules]
        return torch.cat(tables, 1) if len(tables) > 1 else tables[0]

    def _is_unmodified(self: Any) -> bool:
        if not is_unmodified(self, DistMult, ComplEx, TransE, RotatE, apart_from=_NOT_SCORING):
            return False
        nodes, relations = (
            [getattr(self, name) for name in names] for names in (self._node_tables, self._relation_tables)
        )
        if not all(map(is_lookup, nodes + relations)):
            return False
        # PyG rounds 16-bit scores into ties that the kernels, which keep float32, would not see.
        dtype = {nodes[0].weight.dtype} & {torch.float32, torch.float64}
        return all(
            is_dense(module.weight, 2, dtype) and module.weight.shape == (rows, self.hidden_channels)
            for modules, rows in ((nodes, self.num_nodes), (relations, self.num_relations))
            for module in modules
        )

    @torch.no_grad()
    def test(
        self: Any,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        batch_size: int,
        k: int = 10,
        log: bool = True,
    ) -> tuple[float, float, float]:
        """PyG's own figures: unfiltered, for tails only, and with a mean rank that starts at 0."""
        decoder, columns = self._decoder(), (head_index, rel_type, tail_index)
        valid = all(map(are_ids, columns, (self.num_nodes, self.num_relations, self.num_nodes)))
        valid = valid and len(head_index) == len(rel_type) == len(tail_index) and batch_size > 0
        if decoder is None or not (valid and self._is_unmodified()):
            return super().test(*columns, batch_size, k, log)  # type: ignore[misc]
        entities, relations = self._entities(), self._relations()
        batches = tqdm(list(zip(*(ids.split(_QUERIES_AT_ONCE) for ids in columns), strict=True)), disable=not log)
        with without_autocast(entities.device):
            places = [_places(decoder, entities[h], relations[r], entities, t) for h, r, t in batches]
        metrics = models.Metrics.from_ranks(torch.cat(places))
        return metrics.mean_rank - 1, metrics.mrr, metrics.hits(k)

    @torch.no_grad()
    def evaluate(
        self: Any,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        *,
        known: AnswerIndex | None,
        **options: Any,
    ) -> models.Metrics:
        """The standard metrics of `kgscore.evaluate`: filtered by `known`, for heads and tails, with ranks from 1."""
        decoder, forward = self._decoder(), getattr(self.forward, "__func__", None)
        if decoder is None or forward not in (
            host.DistMult.forward,
            host.ComplEx.forward,
            host.TransE.forward,
            host.RotatE.forward,
        ):
            raise ValueError(
                "evaluate needs PyG's own forward and, for TransE, a p_norm of 1 or 2, "
                "or for RotatE a plain number as its margin"
            )
        entities, relations = self._entities(), self._relations()
        triples = torch.stack([head_index, rel_type, tail_index], 1)
        metrics = models.evaluate(decoder, entities, relations, triples, known=known, **options)
        # PyG has no such method to fall back on, so a customised model is held to its own scores instead.
        if not self._is_unmodified() and entities.element_size() >= 4:
            h, r, t = triples[:_QUERIES_AT_ONCE].long().to(entities.device).T
            if not agree(decoder.score_triples(entities[h], relations[r], entities[t]), self(h, r, t)):
                raise ValueError(
                    "evaluate needs scores that follow from the embeddings alone, but a hook, a patch or dropout "
                    "changes this model's"
                )
        return metrics


def _places(decoder: models.Decoder, heads: Tensor, relations: Tensor, entities: Tensor, tails: Tensor) -> Tensor:
    """Each tail's place, from 1. PyG leaves ties and NaN to the order of `argsort`, so those queries are sorted too."""
    places, last = decoder.rank(heads, relations, entities, tails, ties="bounds")
    for rows in (places != last).nonzero()[:, 0].split(max(2**22 // len(entities), 1)):
        for row, scores in zip(rows, decoder(heads[rows], relations[rows], entities), strict=True):
            places[row] = (scores.argsort(descending=True) == tails[row]).byte().argmax() + 1
    return places


class DistMult(_Embeddings, host.DistMult):
    def _decoder(self) -> models.Decoder | None:
        return models.DistMult()


class ComplEx(_Embeddings, host.ComplEx):
    _node_tables, _relation_tables = ("node_emb", "node_emb_im"), ("rel_emb", "rel_emb_im")

    def _decoder(self) -> models.Decoder | None:
        return models.ComplEx("halves")


class TransE(_Embeddings, host.TransE):
    def _decoder(self) -> models.Decoder | None:
        return models.TransE(int(self.p_norm)) if self.p_norm in (1, 2) else None

    def _entities(self) -> Tensor:
        return torch.nn.functional.normalize(super()._entities(), p=self.p_norm, dim=-1)


class RotatE(_Embeddings, host.RotatE):
    _node_tables = ("node_emb", "node_emb_im")

    def _decoder(self) -> models.Decoder | None:
        return models.RotatE(2, self.margin, "halves") if isinstance(self.margin, (int, float)) else None


# Beside the layers and not in them, so that saving, copying or scripting a layer leaves its sorted graph behind.
_MEMORIES: WeakKeyDictionary["GCNConv", EdgeMemory] = WeakKeyDictionary()


def _renamed(function: Any, name: str) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    twin.__annotations__ = function.__annotations__
    return twin


class GCNConv(host.GCNConv):
    """Edges that come again are sorted once, and summed over by `kgscore.aggregate`."""

    # PyG generates `propagate` from this comment. It looks classes up by name, so it cannot find the base class's.
    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    # Explainers switch a layer to the `propagate` that its class had before PyG generated one. Inherited, that would
    # be the base class's generated one, which applies no edge mask.
    propagate = host.MessagePassing.propagate
    # TorchScript cannot compile super(), nor two methods of one name.
    _host_forward = _renamed(host.GCNConv.forward, "_host_forward")

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if not torch.jit.is_scripting():
            out = self._fused(x, edge_index, edge_weight)
            return super().forward(x, edge_index, edge_weight) if out is None else out
        return self._host_forward(x, edge_index, edge_weight)

    def _fused(self: Any, x: Any, edges: Any, weights: Any) -> Tensor | None:
        """The layer's output, or None, before any module has been called, if PyG is to compute it."""
        # PyG's own cache is the only record of what `cached=True` has frozen, so clearing it works as it does there.
        frozen = self.normalize and self._cached_edge_index is not None and isinstance(edges, Tensor)
        if frozen:
            edges, weights = self._cached_edge_index
        if not self._takes(x, edges, weights):
            return None
        if self.normalize and self.cached and not frozen and self._is_unmodified():
            frozen, (edges, weights) = True, self._normalised(x, edges, weights)
            self._cached_edge_index = edges, weights
        # With weights or 16-bit degrees, PyG's own normalisation decides on loops, gradients, NaN and rounding.
        raw = self.normalize and not frozen
        counted = raw and weights is None and x.dtype == torch.float32
        form = Form(x.shape[0], x.device, self.flow == "target_to_source", counted, raw and self.add_self_loops)

        memory = _MEMORIES.get(self) or _MEMORIES.setdefault(self, EdgeMemory())
        graph = memory.recall(edges, form)
        sort = graph is None and (frozen or memory.sort_pays(edges, form, self.out_channels))
        if not (
            (graph or sort or counted) and self._is_unmodified() and (graph or are_ids(edges, form.num_nodes, axes=2))
        ):
            return None
        if sort:  # without added loops, PyG's cache holds the caller's own tensor
            graph = memory.sort(edges, form, frozen and self.add_self_loops)
        if raw and not counted:
            edges, weights = self._normalised(x, edges, weights)
        return self._convolve(x, edges, weights, form, graph)

    def _convolve(self, x: Tensor, edges: Tensor, weights: OptTensor, form: Form, graph: Graph | None) -> Tensor:
        if graph is not None and self._widens(x, weights):
            return torch.nn.functional.linear(aggregate(graph, x, edge_weight=weights), self.lin.weight, self.bias)
        features, bias = self.lin(x), self.bias
        if not (is_dense(features, 2, _KERNEL_DTYPES) and features.shape[0] == form.num_nodes):  # a replaced `lin`
            edges, weights = self._normalised(x, edges, None) if form.counted else (edges, weights)
            out = self.propagate(edges, x=features, edge_weight=weights)
        elif graph is None:
            out = form.unsorted_sum(edges, features)
        else:
            # Under autocast `lin` narrows the features, and PyG's float32 normalisation widens them again.
            features = features.float() if form.counted else features
            if is_dense(bias, 1, _KERNEL_DTYPES) and bias.shape == features.shape[1:]:
                return aggregate(graph, features, edge_weight=weights, bias=bias)
            out = aggregate(graph, features, edge_weight=weights)
        return out if bias is None else out + bias

    def _takes(self, x: Any, edges: Any, weights: Any) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # before the sizes, which a tracer would record
            return False
        if not (type(edges) is Tensor and isinstance(x, Tensor) and edges.dim() == x.dim() == 2):
            return False
        if (edges.shape[1] + x.shape[0]) * self.out_channels < _LEAST_WORK or edges.shape[0] != 2:
            return False
        if not (is_dense(x, 2, _KERNEL_DTYPES) and is_dense(edges, 2, (torch.int64, torch.int32))):
            return False
        if weights is not None and not (is_dense(weights, 1, _KERNEL_DTYPES) and len(weights) == edges.shape[1]):
            return False
        # Under `torch.func` or `make_fx`, a graph would be built from tensors that mean nothing after the call.
        tensors = (x, edges[0]) if weights is None else (x, edges[0], weights)
        concrete = all(torch.func.debug_unwrap(tensor) is tensor and tensor.device == x.device for tensor in tensors)
        return concrete and get_proxy_mode() is None

    def _is_unmodified(self) -> bool:
        return (
            is_unmodified(self, GCNConv, apart_from=("reset_parameters",))
            and is_unmodified(self.aggr_module, host.SumAggregation)
            and self.flow in ("source_to_target", "target_to_source")
            and self.node_dim in (-2, 0)
            and not self.explain
        )

    def _widens(self, x: Tensor, weights: OptTensor) -> bool:
        """Whether `lin` is a bare product that widens the features, so that it is cheaper to sum over edges first."""
        if x.shape[1] >= self.out_channels or torch.is_autocast_enabled(x.device.type):
            return False
        if not (is_unmodified(self.lin, host.Linear) and self.lin.bias is None):
            return False
        vectors = all(vector is None or is_dense(vector, 1, [x.dtype]) for vector in (weights, self.bias))
        return vectors and is_dense(self.lin.weight, 2, [x.dtype])

    def _normalised(self, x: Tensor, edges: Tensor, weights: OptTensor) -> tuple[Tensor, Tensor]:
        return gcn_norm(edges, weights, len(x), self.improved, self.add_self_loops, self.flow, x.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 saved its sorted graph, and kept the edges that `cached=True` had frozen only in that form.
        state.pop("_sorted", None)
        graph, weights = state.pop("_cached", None) or (None, None)
        super().__setstate__(state)
        if graph is not None:
            edges = torch.stack([graph.sources, graph.targets]).long()
            edges, weights = gcn_norm(
                edges, weights, graph.num_nodes, add_self_loops=False, dtype=self.lin.weight.dtype
            )
            self._cached_edge_index = edges if self.flow == "source_to_target" else edges.flip(0), weights


class _Sorted(NamedTuple):
    """Only so that layers saved by version 0.1.0 can be read."""

    edge_index: Any
    graph: Any
    origins: Any
