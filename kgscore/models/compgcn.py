"""CompGCN (Vashishth et al. 2020): a graph convolution whose messages join an entity with a relation.

The paper multiplies each edge's message by a weight matrix. That is linear, and so are the Fourier transforms of its
correlation, so here both are applied once to each node.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor, nn

from ..arguments.messages import check_graph
from ..graph import Graph
from ..ops.aggregate import aggregate
from ..options import Message
from ..runtime.checks import check_choice, check_count, check_floats
from .gcn import Nonlinearity, activate

Composition = Literal["mult", "sub", "corr"]


def _spectrum(rows: Tensor) -> Tensor:
    return torch.fft.rfft(rows.to(torch.promote_types(rows.dtype, torch.float32)))  # the CPU has no 16-bit transform


def _as_pairs(numbers: Tensor) -> Tensor:
    return torch.view_as_real(numbers.resolve_conj()).flatten(-2)


class CompGCNLayer(nn.Module):
    """The mean of three terms: a node's self-loop, its incoming edges, and the inverses of its outgoing edges."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        composition: Composition,
        bias: bool,
        batch_norm: bool,
        activation: Nonlinearity,
        dropout: float,
        residual: bool,
    ) -> None:
        super().__init__()
        self.in_features, self.composition = in_features, composition
        self.activation, self.residual = activation, residual
        # For the loop, the edges as given and their inverses.
        self.weights = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(in_features, out_features)) for _ in range(3)
        )
        self.loop = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, in_features)))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None
        self.relation_map = nn.Linear(in_features, out_features, bias=False)
        self.norm = nn.BatchNorm1d(out_features) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, relations: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        if not x.shape[1] == relations.shape[1] == self.in_features:
            widths = f"{x.shape[1]} and {relations.shape[1]}"
            raise ValueError(f"x and relations must both have the layer's width, {self.in_features}, got {widths}")
        loop, along, against = self._composed(x, relations, graph)
        # Divide the weights by 3 for the mean, since they have fewer elements than the nodes' features.
        loop_weight, *edge_weights = (weight / 3 for weight in self.weights)
        out = nn.functional.linear(loop, loop_weight.T, self.bias)
        for gathered, weight in zip((along, against), edge_weights, strict=True):
            drops = self.training and self.dropout.p > 0
            out = out + self.dropout(gathered @ weight) if drops else torch.addmm(out, gathered, weight)
        out, mapped = activate(self.activation, self.norm(out)), self.relation_map(relations)
        return (x + out, relations + mapped) if self.residual else (out, mapped)

    def _composed(self, x: Tensor, relations: Tensor, graph: Graph) -> list[Tensor]:
        """The layer's three terms, before they are multiplied by their weight matrices."""

        def gathered(rows: Tensor, kinds: Tensor, message: Message) -> list[Tensor]:
            directions = zip((graph, graph.reversed()), kinds.tensor_split(2), strict=True)
            return [aggregate(edges, rows, relations=half, message=message) for edges, half in directions]

        if self.composition == "mult":
            return [x * self.loop, *gathered(x, relations, "mul")]
        if self.composition == "sub":
            return [x - self.loop, *gathered(x, -relations, "add")]
        # Circular correlation is the product of one spectrum with the other's conjugate.
        spectra = _spectrum(x).conj().resolve_conj()
        sums = gathered(_as_pairs(spectra), _as_pairs(_spectrum(relations)), "complex")
        terms = spectra * _spectrum(self.loop), *(torch.view_as_complex(pairs.unflatten(-1, (-1, 2))) for pairs in sums)
        return [torch.fft.irfft(term, self.in_features).to(x.dtype) for term in terms]


class CompGCN(nn.Module):
    """An encoder whose messages compose an entity with a relation, and which updates the relations too.

    A layer is the mean of three terms, each with a weight matrix: the node composed with a learnt loop, its incoming
    edges, and the inverses of its outgoing edges. The bias, the batch norm and the activation follow, and the
    relations pass through a linear map.

    Args:
        widths: the input's width, followed by each layer's output width.
        num_relations: R, without the inverses.
        composition: how an entity and a relation make a message: `"mult"`, `"sub"`, or `"corr"` for their circular
            correlation.
        bias: whether each layer has a bias.
        batch_norm: whether each layer has a batch norm.
        activation: None, `"relu"` or any function. It follows every layer.
        dropout: the probability of dropping an element of the two terms that come from edges.
        residual: adds each layer's two inputs to its outputs. The widths must then be equal.

    Examples:
        >>> graph = kgscore.Graph(torch.tensor([[0, 1], [1, 2]]), num_nodes=3, edge_type=torch.tensor([0, 1]))
        >>> x, relations = kgscore.CompGCN([8, 4], num_relations=2)(torch.randn(3, 8), torch.randn(4, 8), graph)
        >>> x.shape, relations.shape
        (torch.Size([3, 4]), torch.Size([4, 4]))
    """

    def __init__(
        self,
        widths: Sequence[int],
        num_relations: int,
        *,
        composition: Composition = "mult",
        bias: bool = True,
        batch_norm: bool = True,
        activation: Nonlinearity = torch.tanh,
        dropout: float = 0.0,
        residual: bool = False,
    ) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ValueError(f"widths must hold at least the input's and the output's, got {list(widths)}")
        if residual and len(set(widths)) > 1:
            raise ValueError(f"residual needs equal widths, got {list(widths)}")
        check_count("num_relations", num_relations, least=1)
        check_choice("composition", composition, get_args(Composition))
        if not callable(activation):
            check_choice("activation", activation, (None, "relu"))
        self.num_relations, self.out_features = num_relations, widths[-1]
        options = composition, bias, batch_norm, activation, dropout, residual
        self.layers = nn.ModuleList(CompGCNLayer(d_in, d_out, *options) for d_in, d_out in pairwise(widths))

    def forward(self, x: Tensor, relations: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        """Applies the layers in turn. Call the module itself for this.

        Args:
            x: the entities' features [V, widths[0]].
            relations: [2 R, widths[0]], where row R + r is the inverse of r.
            graph: has each triple once, from head to tail, with its relation as the edge type.

        Returns:
            The entities' features [V, widths[-1]] and the relations' [2 R, widths[-1]].
        """
        check_graph(graph, square=True)
        check_floats("x", x, ("V", "d"))
        check_floats("relations", relations, ("2 R", "d"))
        count = self.num_relations
        if graph.num_relations != count:
            raise ValueError(f"the graph must have edge_type and num_relations={count}, got {graph.num_relations}")
        if relations.shape[0] != 2 * count:
            raise ValueError(f"relations must have {2 * count} rows, the inverses last, got {relations.shape[0]}")
        for layer in self.layers:
            x, relations = layer(x, relations, graph)
        return x, relations

    if TYPE_CHECKING:  # torch declares that a module takes any arguments
        __call__ = forward
