"""Graph convolutional encoders. `propagate` computes a layer for the modules here and in compat/graph4nlp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor, nn

from ..arguments.messages import check_graph
from ..graph import Graph
from ..ops.aggregate import aggregate
from ..runtime.checks import check_choice

Direction = Literal["given", "separate", "fused"]
Function = Callable[[Tensor], Tensor]
Nonlinearity = Literal["relu"] | Function | None
Features = Tensor | Sequence[Tensor]


@dataclass
class Convolution:
    """``bias + aggregate(x) @ weight`` along one direction of a graph."""

    graph: Graph
    edge_weight: Tensor | None
    weight: Tensor | None  # [in, out]
    bias: Tensor | None

    def __call__(self, x: Tensor, activation: Nonlinearity = None) -> Tensor:
        graph, edge_weight, weight, bias = self.graph, self.edge_weight, self.weight, self.bias
        # Aggregation costs in proportion to the width, so it runs on the narrower side of the product.
        if weight is not None and weight.shape[0] < weight.shape[1]:
            gathered = aggregate(graph, x, edge_weight=edge_weight)
            if not torch.is_autocast_enabled(x.device.type):
                gathered = gathered.to(weight.dtype)
            return activate(activation, nn.functional.linear(gathered, weight.T, bias))
        x = x if weight is None else x @ weight
        if activation == "relu":
            return aggregate(graph, x, edge_weight=edge_weight, bias=bias, activation="relu")
        return activate(activation, aggregate(graph, x, edge_weight=edge_weight, bias=bias))


def activate(activation: Nonlinearity, x: Tensor) -> Tensor:
    return x if activation is None else x.relu() if isinstance(activation, str) else activation(x)


def propagate(
    x: Features,
    convolutions: Sequence[Convolution],
    residuals: Sequence[Function | None],
    gate: Function | None,
    dropout: Function,
    activation: Nonlinearity,
) -> Tensor | list[Tensor]:
    """One layer, with a convolution for each direction of the edges. Without a `gate` the directions stay separate,
    and two of them give a pair of outputs. With a `gate` they are mixed into one."""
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
    """One graph convolution: `activation(conv(dropout(x)) + res(x))`, with `conv(x) = aggregate(x) @ weight + bias`.

    | `direction` | The layer, with φ the activation |
    |---|---|
    | `"given"` | φ(conv(x) + res(x)), along the edges as given |
    | `"separate"` | Two such streams, the second along the reversed edges |
    | `"fused"` | φ(g∘f + (1-g)∘b + res(x)), with the gate g = sigmoid(Linear(f, b, f∘b, f-b)) |

    Under `"fused"`, f = φ(conv(x)), and b is likewise along the reversed edges.

    Args:
        in_features: the width of the input.
        out_features: the width of the output.
        direction: which way messages travel, as in the table.
        bias: whether each convolution has a bias.
        activation: None, `"relu"` (fused into the aggregation where possible) or any function.
        dropout: the probability of dropping an element of the convolution's input.
        residual: adds the input, through a linear map if the widths differ.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        direction: Direction = "given",
        bias: bool = True,
        activation: Nonlinearity = None,
        dropout: float = 0.0,
        residual: bool = False,
    ) -> None:
        super().__init__()
        check_choice("direction", direction, get_args(Direction))
        if not callable(activation):
            check_choice("activation", activation, (None, "relu"))
        self.in_features, self.out_features, self.direction = in_features, out_features, direction
        self.activation, self.dropout = activation, nn.Dropout(dropout)
        # In each list, entry 0 is for the edges as given, and entry 1 for the reversed edges.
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
        """Applies the layer. Call the module itself for this.

        Args:
            x: the nodes' features [V, in_features]. With `direction="separate"` it may be a pair, one for each stream.
            graph: the edges and their normalisation.
            edge_weight: [E], in the order of the graph's `edge_index`.
            reverse_edge_weight: [E] in the same order, for the reversed edges. By default they take `edge_weight`.

        Returns:
            The features [V, out_features], or a pair of them with `direction="separate"`.
        """
        check_graph(graph, square=True)
        for stream in [x] if isinstance(x, Tensor) else x:
            if stream.shape[-1] != self.in_features:
                raise ValueError(f"x has width {stream.shape[-1]} but the layer takes width {self.in_features}")
        weights, biases = self.weights, [None, None] if self.biases is None else self.biases
        convolutions = [Convolution(graph, edge_weight, weights[0], biases[0])]
        if self.direction != "given":
            backwards = edge_weight if reverse_edge_weight is None else reverse_edge_weight
            convolutions.append(Convolution(graph.reversed(), backwards, weights[1], biases[1]))
        residuals: Sequence[Function | None] = list(self.residuals) or [None] * len(convolutions)
        return propagate(x, convolutions, residuals, self.gate, self.dropout, self.activation)

    if TYPE_CHECKING:  # torch declares that a module takes any arguments
        __call__ = forward

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, direction={self.direction!r}, activation={self.activation!r}"


class GCN(nn.Module):
    """A graph convolutional network: a stack of [`GCNLayer`][kgscore.GCNLayer].

    Args:
        widths: the input's width, followed by each layer's output width.
        direction: as in `GCNLayer`. With `"separate"` the two streams are concatenated at the end.
        bias: whether each convolution has a bias.
        activation: None, `"relu"` or any function. It follows every layer but the last.
        final_activation: follows the last layer.
        dropout: the probability of dropping an element of each convolution's input.
        residual: adds each layer's input to its output.

    Attributes:
        out_features (int): the output's width: the last of `widths`, or twice that with `direction="separate"`.

    Examples:
        >>> graph = kgscore.Graph(torch.tensor([[0, 1], [1, 2]]), num_nodes=3, self_loops=True)
        >>> kgscore.GCN([8, 16, 4], direction="separate")(torch.randn(3, 8), graph).shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        direction: Direction = "given",
        bias: bool = True,
        activation: Nonlinearity = "relu",
        final_activation: Nonlinearity = None,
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
        """Applies the layers in turn. Call the module itself for this.

        Args:
            x: the nodes' features [V, widths[0]].
            graph: the edges and their normalisation.
            edge_weight: [E], in the order of the graph's `edge_index`. It acts in every layer.
            reverse_edge_weight: [E] in the same order, for the reversed edges. By default they take `edge_weight`.

        Returns:
            The features [V, out_features].
        """
        for layer in self.layers:
            x = layer(x, graph, edge_weight, reverse_edge_weight)
        return x if isinstance(x, Tensor) else torch.cat(x, -1)

    if TYPE_CHECKING:
        __call__ = forward
