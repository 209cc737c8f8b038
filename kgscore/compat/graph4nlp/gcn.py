"""graph4nlp's `GCN`: its parameter names and its edge-weight rules, on kgscore's layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...graph import Graph
from ...models.gcn import Convolution, Features, Function, activate, propagate
from ...runtime.checks import check_choice
from ..graph_cache import cache_of

# What follows "weight" and "bias", and "res_fc", in each option's state keys.
_SUFFIXES = {"undirected": ([""], [""]), "bi_sep": (["_fw", "_bw"], ["_fw", "_bw"]), "bi_fuse": (["_fw", "_bw"], [""])}


class _Convolution(Convolution):
    def __call__(self, x: Tensor, activation: Any = None) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type) or (self.graph.norm == "none" and self.bias is None):
            return super().__call__(x, activation)
        # Autocast narrows the product, and the original's float32 degrees and bias then widen it again.
        out = super().__call__(x)
        return activate(activation, out.to(torch.promote_types(out.dtype, torch.float32)))


class _Conv(nn.Module):
    """One layer's weights, under the original's names."""

    def __init__(
        self,
        widths: tuple[int, int],
        option: str,
        dropout: float,
        weight: bool,
        bias: bool,
        activation: Any,
        residual: bool,
    ) -> None:
        super().__init__()
        self.widths, self.option = widths, option
        self._feat_drop, self._activation = nn.Dropout(dropout), activation
        directions, streams = _SUFFIXES[option]
        for suffix in directions:
            self.register_parameter(f"weight{suffix}", nn.Parameter(torch.empty(widths)) if weight else None)
        for suffix in directions:  # after the weights, because a saved optimiser goes by the parameters' order
            self.register_parameter(f"bias{suffix}", nn.Parameter(torch.empty(widths[1])) if bias else None)
        if option != "bi_sep":
            self.reset_parameters()
        self.fuse_linear = nn.Linear(4 * widths[1], widths[1]) if option == "bi_fuse" else None
        for suffix in streams:
            projection = nn.Linear(*widths) if residual and widths[0] != widths[1] else None
            self.add_module(f"res_fc{suffix}", projection or (nn.Identity() if residual else None))
        if option == "bi_sep":
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """The original's draws in its order, so that a seed gives its weights.

        Under "bi_sep" it draws after building the linear layers, and otherwise before.
        """
        for name, parameter in self.named_parameters(recurse=False):
            (nn.init.xavier_uniform_ if name.startswith("weight") else nn.init.zeros_)(parameter)
        for name in ("res_fc_fw", "res_fc_bw"):
            if isinstance(projection := getattr(self, name, None), nn.Linear):
                nn.init.xavier_normal_(projection.weight)

    def forward(self, graph: Graph, x: Features, edge_weights: Sequence[Tensor | None]) -> Features:
        directions, streams = _SUFFIXES[self.option]
        if self.option == "bi_sep" and self.widths[0] <= self.widths[1]:
            edge_weights = [edge_weights[0]] * 2  # the original's mistake, which its checkpoints were trained under
        convolutions = []
        for i, suffix in enumerate(directions):
            weight, bias = getattr(self, f"weight{suffix}"), getattr(self, f"bias{suffix}")
            convolutions.append(_Convolution(graph.reversed() if i else graph, edge_weights[i], weight, bias))
        residuals = [getattr(self, f"res_fc{suffix}") for suffix in streams]
        return propagate(x, convolutions, residuals, self.fuse_linear, self._feat_drop, self._activation)


class _Layer(nn.Module):
    """Stands where the original's `GCNLayer` does, in the state keys and for hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, graph: Graph, x: Features, edge_weights: Sequence[Tensor | None]) -> Features:
        return self.model(graph, x, edge_weights)


class GCN(nn.Module):
    """graph4nlp's graph convolutional encoder.

    Args:
        hidden_size: the width between layers, or a list of ``num_layers - 1`` widths.
        output_size: the width of the last layer. Under ``"bi_sep"`` the output is twice as wide.
        direction_option: whether edges are followed as given, in two separate streams, or both ways through a gate.
        feat_drop: the dropout on each layer's input.
        gcn_norm: the factor on each edge, as in `kgscore.Graph`.
        weight: whether the layers have weight matrices.
        bias: whether the layers have biases.
        activation: a function for each layer's output.
        allow_zero_in_degree: ignored, since a node may always lack edges.
        use_edge_weight: whether to read ``edge_features["edge_weight"]`` and ``"reverse_edge_weight"``.
        residual: whether a layer adds its input, projected if the widths differ.
    """

    def __init__(
        self,
        num_layers: int,
        input_size: int,
        hidden_size: int | Sequence[int] | None,
        output_size: int,
        direction_option: Literal["undirected", "bi_sep", "bi_fuse"] = "bi_sep",
        feat_drop: float = 0.0,
        gcn_norm: Literal["both", "right", "none"] = "both",
        weight: bool = True,
        bias: bool = True,
        activation: Function | None = None,
        allow_zero_in_degree: bool = False,
        use_edge_weight: bool = False,
        residual: bool = True,
    ) -> None:
        super().__init__()
        check_choice("direction_option", direction_option, _SUFFIXES)
        check_choice("gcn_norm", gcn_norm, ("both", "right", "none"))
        hidden = [hidden_size] * (num_layers - 1) if isinstance(hidden_size, int) else list(hidden_size or [])
        if num_layers < 1 or len(hidden) < num_layers - 1:
            raise ValueError(f"num_layers must be from 1 to one more than the hidden sizes {hidden}, got {num_layers}")
        self.num_layers, self.direction_option = num_layers, direction_option
        self.gcn_norm, self.use_edge_weight = gcn_norm, use_edge_weight
        self.gcn_layers = nn.ModuleList(
            _Layer(_Conv(widths, direction_option, feat_drop, weight, bias, activation, residual))
            for widths in pairwise([input_size, *hidden[: num_layers - 1], output_size])
        )

    def forward(self, graph: Any) -> Any:
        """Encodes a `GraphData`'s node feature "node_feat" [V, input_size], and returns the graph with "node_emb"."""
        x = graph.node_features["node_feat"]
        sorted_graph = self._sorted(graph, x.device)
        edge_weights: list[Tensor | None] = [None, None]
        if self.use_edge_weight:
            names = ["edge_weight"] if self.direction_option == "undirected" else ["edge_weight", "reverse_edge_weight"]
            edge_weights = [graph.edge_features[name].reshape(-1) for name in names]
        for i, layer in enumerate(self.gcn_layers):
            # The original gives its last layer no edge weights.
            x = layer(sorted_graph, x, edge_weights if i + 1 < self.num_layers else [None, None])
        graph.node_features["node_emb"] = x if isinstance(x, Tensor) else torch.cat(x, -1)
        return graph

    def _sorted(self, graph: Any, device: torch.device) -> Graph:
        """The last `Graph` again if the edges are equal. They are compared by value, so no change is missed."""
        edges, num_nodes = list(map(tuple, graph.get_all_edges())), graph.get_node_num()

        def build() -> Graph:
            edge_index = torch.tensor(edges, dtype=torch.int64, device=device).view(-1, 2).T
            return Graph(edge_index, num_nodes, norm=self.gcn_norm)

        cache, key = cache_of(self), (num_nodes, device, self.gcn_norm, edges)
        return cache.find(key) or cache.add(build, key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 saved its last graph, and held each layer in a `ModuleDict`.
        super().__setstate__({name: value for name, value in state.items() if name not in ("_edges", "_graph")})
        for i, layer in enumerate(self.gcn_layers):
            if isinstance(layer, nn.ModuleDict):
                self.gcn_layers[i] = _Layer(layer["model"])
