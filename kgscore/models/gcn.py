"""Graph convolutional encoders. The functions hold the mathematics; the modules, here and in compat/, hold weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..arguments.messages import check_graph
from ..graph import Graph
from ..ops.aggregate import aggregate
from ..runtime.checks import check_choice

DIRECTIONS = ("given", "separate", "fused")

Function = Callable[[Tensor], Tensor]
Activation = str | Function | None
Features = Tensor | Sequence[Tensor]


@dataclass
class Convolution:
    """``bias + aggregate(x) @ weight`` along one direction of a graph."""

    graph: Graph
    edge_weight: Tensor | None
    weight: Tensor | None  # [in, out]
    bias: Tensor | None

    def __call__(self, x: Tensor, activation: Activation = None) -> Tensor:
        graph, edge_weight, weight, bias = self.graph, self.edge_weight, self.weight, self.bias
        # Aggregation costs in proportion to the width, so it runs on the narrower side of the product.
        if weight is not None and weight.shape[0] < weight.shape[1]:
            gathered = aggregate(graph, x, edge_weight=edge_weight)
            if not torch.is_autocast_enabled(x.device.type):
                gathered = gathered.to(weight.dtype)
            return activate(activation, nn.functional.linear(gathered, weight.T, bias))
        fused = "relu" if activation == "relu" else None
        out = aggregate(
            graph, x if weight is None else x @ weight, edge_weight=edge_weight, bias=bias, activation=fused
        )
        return out if fused else activate(activation, out)


def activate(activation: Activation, x: Tensor) -> Tensor:
    return x if activation is None else x.relu() if isinstance(activation, str) else activation(x)


def propagate(
    x: Features,
    convolutions: Sequence[Convolution],
    residuals: Sequence[Function | None],
    gate: Function | None,
    dropout: Function,
    activation: Activation,
) -> Tensor | list[Tensor]:
    """One layer: a single stream, two separate ones (which come and go as a pair), or two that a gate fuses."""
    if gate is None:
        inputs = [x] * len(convolutions) if isinstance(x, Tensor) else x
        outputs = [
            convolve(dropout(stream), activation)
            if residual is None
            else activate(activation, convolve(dropout(stream)) + residual(stream))
            for stream, convolve, residual in zip(inputs, convolutions, residuals, strict=True)
        ]
        return outputs if len(outputs) > 1 else outputs[0]
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be one tensor when the directions are fused, got {type(x).__name__}")
    dropped = dropout(x)
    along, against = (convolve(dropped, activation) for convolve in convolutions)
    difference = along - against
    mixed = against + gate(torch.cat([along, against, along * against, difference], -1)).sigmoid() * difference
    return activate(activation, mixed if residuals[0] is None else mixed + residuals[0](x))


class GCNLayer(nn.Module):
    """``activation(convolution(dropout(x)) + residual(x))``.

    Args:
        direction: ``"given"`` follows the edges as they are. ``"separate"`` adds a second stream along the reversed
            edges; the layer then takes a tensor or a pair, and returns a pair. ``"fused"`` mixes the two directions
            with a learnt gate.
        activation: None, ``"relu"`` (fused into the aggregation where possible) or any function.
        residual: adds the input, through a linear map if the widths differ.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        direction: str = "given",
        bias: bool = True,
        activation: Activation = None,
        dropout: float = 0.0,
        residual: bool = False,
    ) -> None:
        super().__init__()
        check_choice("direction", direction, DIRECTIONS)
        if not callable(activation):
            check_choice("activation", activation, (None, "relu"))
        self.in_features, self.out_features, self.direction = in_features, out_features, direction
        self.activation, self.dropout = activation, nn.Dropout(dropout)
        # The first of each list serves the edges as given, and the second the reversed ones.
        directions = range(1 if direction == "given" else 2)
        self.weights = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(in_features, out_features)) for _ in directions
        )
        self.biases = nn.ParameterList(torch.zeros(out_features) for _ in directions) if bias else None
        self.gate = nn.Linear(4 * out_features, out_features) if direction == "fused" else None
        self.residuals = nn.ModuleList(
            nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features)
            for _ in range(residual * (2 if direction == "separate" else 1))
        )

    def forward(
        self, x: Features, graph: Graph, edge_weight: Tensor | None = None, reverse_edge_weight: Tensor | None = None
    ) -> Tensor | list[Tensor]:
        """The reversed edges take `reverse_edge_weight`, in the same order, or else `edge_weight`."""
        check_graph(graph)
        for stream in [x] if isinstance(x, Tensor) else x:
            if stream.shape[-1] != self.in_features:
                raise ValueError(f"x has width {stream.shape[-1]} but the layer takes width {self.in_features}")
        directions = [(graph, edge_weight)]
        if self.direction != "given":
            directions.append((graph.reversed(), edge_weight if reverse_edge_weight is None else reverse_edge_weight))
        convolutions = [
            Convolution(*direction, self.weights[i], None if self.biases is None else self.biases[i])
            for i, direction in enumerate(directions)
        ]
        residuals: Sequence[Function | None] = list(self.residuals) or [None] * len(directions)
        return propagate(x, convolutions, residuals, self.gate, self.dropout, self.activation)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, direction={self.direction!r}, activation={self.activation!r}"


class GCN(nn.Module):
    """A `GCNLayer` between each two `widths`. `activation` follows all but the last, which has `final_activation`.

    With ``direction="separate"`` the two streams are joined at the end, so `out_features` is twice the last width.
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        direction: str = "given",
        bias: bool = True,
        activation: Activation = "relu",
        final_activation: Activation = None,
        dropout: float = 0.0,
        residual: bool = False,
    ) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ValueError(f"widths must hold at least the input's and the output's, got {list(widths)}")
        activations = [activation] * (len(widths) - 2) + [final_activation]
        self.layers = nn.ModuleList(
            GCNLayer(*pair, direction=direction, bias=bias, activation=after, dropout=dropout, residual=residual)
            for pair, after in zip(pairwise(widths), activations, strict=True)
        )
        self.out_features = widths[-1] * (2 if direction == "separate" else 1)

    def forward(
        self, x: Tensor, graph: Graph, edge_weight: Tensor | None = None, reverse_edge_weight: Tensor | None = None
    ) -> Tensor:
        for layer in self.layers:
            x = layer(x, graph, edge_weight, reverse_edge_weight)
        return x if isinstance(x, Tensor) else torch.cat(x, -1)
