"""Subclasses of PyTorch Geometric's embedding models and graph convolutions, on kgscore's kernels.

Only what is shown to be unmodified is fused. All else runs PyG's code, as docs/pyg.md describes.
"""

import sys
from collections import namedtuple
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch_geometric import backend, typing
from torch_geometric import nn as host
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import Adj, OptTensor
from tqdm import tqdm
from typing_extensions import Unpack

from .. import aggregate, models
from ..answer_index import AnswerIndex
from ..graph import Graph
from ..models.evaluation import EvaluateOptions
from ..runtime.modes import without_autocast
from .graph_cache import cache_of
from .pyg_edges import GCNOptions, RGCNOptions, saved_work
from .unmodified import agree, are_ids, is_dense, is_lookup, is_unmodified

_QUERIES_AT_ONCE = 4096
# With fewer edges times columns than this, PyG's gather and scatter finish before a kernel call has been checked.
_MIN_WORK = 500_000
# From these sizes on, `GCNConv` gains by sorting edges even for one call. Torch sorts fewer edges by comparison, four
# times slower. The bench job `gcn_conv_new_edges` times both sides of these limits.
_WIDE, _MANY_EDGES = 64, 2**15
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NOT_SCORING = ("loss", "loader", "random_sample", "reset_parameters", "test", "evaluate")
_HOST_FORWARDS = [kind.forward for kind in (host.DistMult, host.ComplEx, host.TransE, host.RotatE)]


class _Embeddings:
    """What the four embedding models add to PyG's. `_decoder` gives None if no decoder has the model's options."""

    # The names of the model's tables, whose columns stand side by side in a vector.
    _node_tables: tuple[str, ...] = ("node_emb",)
    _relation_tables: tuple[str, ...] = ("rel_emb",)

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
        sizes = (self._node_tables, self.num_nodes), (self._relation_tables, self.num_relations)
        tables = [(getattr(self, name), (rows, self.hidden_channels)) for names, rows in sizes for name in names]
        if not all(is_lookup(table) and table.weight.shape == shape for table, shape in tables):
            return False
        # PyG rounds 16-bit scores into ties that the kernels, which keep float32, would not see.
        dtypes = {self.node_emb.weight.dtype} & {torch.float32, torch.float64}
        return all(is_dense(table.weight, 2, dtypes) for table, _ in tables)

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
        """PyG's mean rank, mean reciprocal rank and share of hits at `k`, for the triples' three columns [T].

        They are unfiltered, for tails only, and the mean rank starts at 0. The fused path ignores `batch_size`.
        """
        decoder, columns = self._decoder(), (head_index, rel_type, tail_index)
        valid = all(map(are_ids, columns, (self.num_nodes, self.num_relations, self.num_nodes)))
        valid = valid and len(head_index) == len(rel_type) == len(tail_index) and batch_size > 0
        if decoder is None or not (valid and self._is_unmodified()):
            return super().test(*columns, batch_size, k, log)  # type: ignore[misc]
        entities, relations = self._entities(), self._relations()
        batches = tqdm(list(zip(*(ids.split(_QUERIES_AT_ONCE) for ids in columns), strict=True)), disable=not log)
        with without_autocast(entities.device):
            ranks = [_ranks(decoder, entities[h], relations[r], entities, t) for h, r, t in batches]
        metrics = models.Metrics.from_ranks(torch.cat(ranks))
        return metrics.mean_rank - 1, metrics.mrr, metrics.hits(k)

    @torch.no_grad()
    def evaluate(
        self: Any,
        head_index: Tensor,
        rel_type: Tensor,
        tail_index: Tensor,
        *,
        known: AnswerIndex | None,
        **options: Unpack[EvaluateOptions],
    ) -> models.Metrics:
        """The standard metrics of the triples' three columns [T]: filtered, for heads and tails, with ranks from 1.

        `known` is an index of all true triples, or None for unfiltered ranks. The options are `kgscore.evaluate`'s.

        Examples:
            >>> triples = torch.tensor([[0, 0, 1], [1, 0, 2]])
            >>> DistMult(3, 1, 8).evaluate(*triples.T, known=AnswerIndex(triples)).hits(3)
            1.0
        """
        decoder = self._decoder()
        if decoder is None or getattr(self.forward, "__func__", None) not in _HOST_FORWARDS:
            needs = "PyG's own forward and, for TransE, a p_norm of 1 or 2, or for RotatE a plain number as its margin"
            raise ValueError(f"evaluate needs {needs}")
        entities, relations = self._entities(), self._relations()
        triples = torch.stack([head_index, rel_type, tail_index], 1)
        metrics = models.evaluate(decoder, entities, relations, triples, known=known, **options)
        # PyG has no such method to fall back on, so a customised model is checked against its `forward` instead.
        if not self._is_unmodified() and entities.element_size() >= 4:
            h, r, t = triples[:_QUERIES_AT_ONCE].long().to(entities.device).T
            if not agree(decoder.score_triples(entities[h], relations[r], entities[t]), self(h, r, t)):
                cause = "a hook, a patch or dropout changes this model's"
                raise ValueError(f"evaluate needs scores that follow from the embeddings alone, but {cause}")
        return metrics


def _ranks(decoder: models.Decoder, heads: Tensor, relations: Tensor, entities: Tensor, tails: Tensor) -> Tensor:
    """Each tail's rank, from 1. PyG leaves ties and NaN to the order of `argsort`, so those queries are sorted too."""
    ranks, pessimistic = decoder.rank(heads, relations, entities, tails, ties="bounds")
    for rows in (ranks != pessimistic).nonzero()[:, 0].split(max(2**22 // len(entities), 1)):
        for row, scores in zip(rows, decoder(heads[rows], relations[rows], entities), strict=True):
            ranks[row] = (scores.argsort(descending=True) == tails[row]).byte().argmax() + 1
    return ranks


class DistMult(_Embeddings, host.DistMult):
    """PyG's DistMult, with its arguments and state, a fused `test` and the added `evaluate`."""

    def _decoder(self) -> models.Decoder | None:
        return models.DistMult()


class ComplEx(_Embeddings, host.ComplEx):
    """PyG's ComplEx, with its arguments and state, a fused `test` and the added `evaluate`."""

    _node_tables, _relation_tables = ("node_emb", "node_emb_im"), ("rel_emb", "rel_emb_im")

    def _decoder(self) -> models.Decoder | None:
        return models.ComplEx("halves")


class TransE(_Embeddings, host.TransE):
    """PyG's TransE, with its arguments and state, a fused `test` and the added `evaluate`."""

    def _decoder(self) -> models.Decoder | None:
        return models.TransE(1 if self.p_norm == 1 else 2) if self.p_norm in (1, 2) else None

    def _entities(self) -> Tensor:
        return torch.nn.functional.normalize(super()._entities(), p=self.p_norm, dim=-1)


class RotatE(_Embeddings, host.RotatE):
    """PyG's RotatE, with its arguments and state, a fused `test` and the added `evaluate`."""

    _node_tables = ("node_emb", "node_emb_im")

    def _decoder(self) -> models.Decoder | None:
        return models.RotatE(2, self.margin, "halves") if isinstance(self.margin, (int, float)) else None


def _renamed(function: Any, name: str) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


def _are_edges(edges: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # before the sizes, which a tracer would record
        return False
    return is_dense(edges, 2, (torch.int64, torch.int32)) and edges.shape[0] == 2


def _are_concrete(first: Tensor, *others: OptTensor) -> bool:
    """Under `torch.func` or `make_fx`, a graph would be built from tensors that mean nothing after the call."""
    tensors = [first, *(tensor for tensor in others if tensor is not None)]
    concrete = all(torch.func.debug_unwrap(tensor) is tensor and tensor.device == first.device for tensor in tensors)
    return concrete and get_proxy_mode() is None


class GCNConv(host.GCNConv):
    """PyG's layer, with its arguments and state. Edges that come again are sorted once for `kgscore.aggregate`.

    Examples:
        >>> GCNConv(4, 2)(torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 2])
    """

    # PyG generates `propagate` from this comment. It looks classes up by name, so it cannot find the base class's.
    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    # Explainers switch a layer to the `propagate` that its class had before PyG generated one. Inherited, that would
    # be the base class's generated one, which applies no edge mask.
    propagate = host.MessagePassing.propagate
    # TorchScript cannot compile super(), nor two methods of one name.
    _host_forward = _renamed(host.GCNConv.forward, "_host_forward")

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        """The features [V, out_channels], from `x` [V, in_channels], any adjacency that PyG takes, and weights [E]."""
        if not torch.jit.is_scripting():
            out = self._fused(x, edge_index, edge_weight)
            return super().forward(x, edge_index, edge_weight) if out is None else out
        return self._host_forward(x, edge_index, edge_weight)

    def _fused(self: Any, x: Any, edges: Any, weights: Any) -> Tensor | None:
        """The layer's output, or None, before any module has been called, if PyG is to compute it."""
        # PyG's cache is the only record of what `cached=True` has frozen, so clearing it works as it does there.
        frozen = self.normalize and self._cached_edge_index is not None and isinstance(edges, Tensor)
        if frozen:
            edges, weights = self._cached_edge_index
        if not (_are_edges(edges) and is_dense(x, 2, _KERNEL_DTYPES)):
            return None
        fits = weights is None or (is_dense(weights, 1, _KERNEL_DTYPES) and len(weights) == edges.shape[1])
        is_large = (edges.shape[1] + x.shape[0]) * self.out_channels >= _MIN_WORK
        if not (is_large and fits and _are_concrete(x, edges[0], weights)):
            return None
        if self.normalize and self.cached and not frozen and self._is_unmodified():
            frozen, (edges, weights) = True, self._normalised(x, edges, weights)
            self._cached_edge_index = edges, weights
        # With weights or 16-bit degrees, PyG's normalisation decides on loops, gradients, NaN and rounding.
        raw = self.normalize and not frozen
        counted = raw and weights is None and x.dtype == torch.float32
        options = GCNOptions(len(x), x.device, self.flow == "target_to_source", counted, raw and self.add_self_loops)

        cache = cache_of(self)
        graph = cache.find(options, edges)
        pays_at_once = self.out_channels >= _WIDE and edges.shape[1] >= _MANY_EDGES
        sort = graph is None and (frozen or pays_at_once or cache.expects_again(options, edges))
        if not ((graph or sort or counted) and self._is_unmodified() and (graph or are_ids(edges, len(x), axes=2))):
            return None
        if sort:  # without added loops, PyG's cache holds the caller's tensor
            graph = cache.add(options.graph, options, edges, frozen=frozen and self.add_self_loops)
        if raw and not counted:
            edges, weights = self._normalised(x, edges, weights)
        return self._convolve(x, edges, weights, options, graph)

    def _convolve(self, x: Tensor, edges: Tensor, weights: OptTensor, options: GCNOptions, graph: Graph | None) -> Any:
        if graph is not None and self._widens(x, weights):
            return torch.nn.functional.linear(aggregate(graph, x, edge_weight=weights), self.lin.weight, self.bias)
        features, bias = self.lin(x), self.bias
        if not (is_dense(features, 2, _KERNEL_DTYPES) and len(features) == len(x)):  # a replaced `lin`
            edges, weights = self._normalised(x, edges, None) if options.counted else (edges, weights)
            out = self.propagate(edges, x=features, edge_weight=weights)
        elif graph is None:
            out = options.unsorted_sum(edges, features)
        else:
            # Under autocast `lin` narrows the features, and PyG's float32 normalisation widens them again.
            features = features.float() if options.counted else features
            if is_dense(bias, 1, _KERNEL_DTYPES) and bias.shape == features.shape[1:]:
                return aggregate(graph, features, edge_weight=weights, bias=bias)
            out = aggregate(graph, features, edge_weight=weights)
        return out if bias is None else out + bias

    def _is_unmodified(self) -> bool:
        plain = self.flow in ("source_to_target", "target_to_source") and self.node_dim in (-2, 0) and not self.explain
        sums = plain and is_unmodified(self.aggr_module, host.SumAggregation)
        return sums and is_unmodified(self, GCNConv, apart_from=("reset_parameters",))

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
            edges, dtype = torch.stack([graph.sources, graph.targets]).long(), self.lin.weight.dtype
            edges, weights = gcn_norm(edges, weights, graph.num_nodes, add_self_loops=False, dtype=dtype)
            self._cached_edge_index = edges if self.flow == "source_to_target" else edges.flip(0), weights


class RGCNConv(host.RGCNConv):
    """PyG's layer, with its arguments and state, on edges that are sorted once for `kgscore.aggregate`.

    Examples:
        >>> RGCNConv(4, 2, num_relations=3)(torch.ones(3, 4), torch.tensor([[0], [1]]), torch.tensor([2])).shape
        torch.Size([3, 2])
    """

    # As in `GCNConv`.
    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)
    propagate = host.MessagePassing.propagate
    _host_forward = _renamed(host.RGCNConv.forward, "_host_forward")

    def forward(self, x: OptTensor | tuple[OptTensor, Tensor], edge_index: Adj, edge_type: OptTensor = None) -> Tensor:
        if not torch.jit.is_scripting():
            out = self._fused(x, edge_index, edge_type)
            return super().forward(x, edge_index, edge_type) if out is None else out
        return self._host_forward(x, edge_index, edge_type)

    def _fused(self: Any, x: Any, edges: Any, types: Any) -> Tensor | None:
        """The layer's output, or None if PyG is to compute it. The ends have features, ids, or None for every id."""
        sources, targets = (x[0], x[1]) if isinstance(x, tuple) else (x, x)
        ids, is_fast = not is_dense(sources, 2, [torch.float32]), isinstance(self, FastRGCNConv)
        kind = (1, [torch.int64]) if ids else (2, [torch.float32])
        if not (_are_edges(edges) and all(is_dense(end, *kind) or (ids and end is None) for end in (sources, targets))):
            return None
        num_sources, num_targets = (self.in_channels_l if end is None else end.shape[0] for end in (sources, targets))
        rows, relations = self.in_channels_l if ids else num_sources, self.num_relations
        gain = saved_work(self, is_fast, ids, edges.shape[1], num_targets) - _MIN_WORK
        if gain < 0 or not (self._is_plain(ids) and (ids or sources.shape[1] == self.in_channels_l)):
            return None
        fits = is_dense(types, 1, [torch.int64]) and len(types) == edges.shape[1]
        if not (fits and _are_concrete(edges[0], types, sources, targets, self.weight)):
            return None
        if ids and sources is not None:
            if not (are_ids(edges[0], num_sources) and (is_fast or are_ids(sources, rows))):
                return None
            # `FastRGCNConv` reads a source's row by its position, whatever its id.
            edges = edges if is_fast else torch.stack([sources[edges[0]], edges[1]])

        options = RGCNOptions((rows, num_targets), relations, edges.device, self.aggr == "mean", ids)
        cache, sorter = cache_of(self), options.sorter(self, len(types))
        if (convolve := cache.find(key := (options, sorter.__name__), edges, types)) is None:
            sort = gain > options.sorting_work(len(types)) or cache.expects_again(key, edges)
            if not (sort and all(map(are_ids, (*edges, types), (rows, num_targets, relations)))):
                return None
            convolve = cache.add(sorter, key, edges, types)
        vars(self).setdefault("_use_segment_matmul_heuristic_output", False)  # PyG's call sets it, for TorchScript
        with without_autocast(edges.device):
            out = convolve(None if ids else sources, self.weight, self.comp)
            if (root := self.root) is not None:
                out = out + root[slice(rows) if targets is None else targets] if ids else out.addmm_(targets, root)
        return out if self.bias is None else out.add_(self.bias)

    def _is_plain(self: Any, ids: bool) -> bool:
        """Whether PyG would compute R-GCN's formula, and return it in float32."""
        is_fast, mean = isinstance(self, FastRGCNConv), self.aggr == "mean"
        reducer = host.MeanAggregation if mean else host.SumAggregation
        if not (self.aggr in ("mean", "add", "sum") and is_unmodified(self.aggr_module, reducer)) or self.explain:
            return False
        # With pyg-lib, `RGCNConv` may take one mean over all relations, which is another result.
        segments = mean and typing.WITH_SEGMM and backend.use_segment_matmul is not False
        if (segments and not (is_fast or ids or self.num_blocks or self.num_bases)) or (ids and self.num_blocks):
            return False
        # Under autocast, `FastRGCNConv` gives 16 bits unless its bias widens them.
        if is_fast and self.bias is None and torch.is_autocast_enabled(self.weight.device.type):
            return False
        floats = all(is_dense(tensor, tensor.ndim, [torch.float32]) for tensor in self.parameters())
        plain = floats and torch.get_default_dtype() is torch.float32 and self.flow == "source_to_target"
        return plain and is_unmodified(self, FastRGCNConv, RGCNConv, apart_from=("reset_parameters",))


class FastRGCNConv(RGCNConv, host.FastRGCNConv):
    """PyG's layer. It fuses as `RGCNConv` does, and runs its own PyG class where that is not possible or faster."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)
    propagate = host.MessagePassing.propagate
    _host_forward = _renamed(host.FastRGCNConv.forward, "_host_forward")


for _kind in (DistMult, ComplEx, TransE, RotatE, GCNConv, RGCNConv, FastRGCNConv):
    _kind.__doc__ = f"{getattr(host, _kind.__name__).__doc__}\n\n    In kgscore: {_kind.__doc__}"

# PyKEEN lists every subclass of MessagePassing by its name, and cannot be imported if two share one. It skips those of
# a private module, so the layers claim to be in one, which is a second name for this module.
sys.modules[_private := f"{__name__}._layers"] = sys.modules[__name__]
GCNConv.__module__ = RGCNConv.__module__ = FastRGCNConv.__module__ = _private

# Layers that version 0.1.0 saved name this class.
_Sorted = namedtuple("_Sorted", ["edge_index", "graph", "origins"])
