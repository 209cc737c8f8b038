"""The encoders that `kgscore train` offers: how each is built, and which weights it has."""

from typing import Literal

import torch
from torch import nn

from ...answers import sort_pairs
from ...graph import Graph
from ...models import GCN, CompGCN
from ..data.dataset import Dataset

Encoder = Literal["none", "gcn", "compgcn"]

_GCN_LAYERS = 2


def build_encoder(name: Encoder, dim: int, dataset: Dataset) -> tuple[nn.Module | None, Graph | None]:
    """The encoder and its graph. Held-out triples stay out of the graph."""
    if name == "gcn":
        return GCN([dim] * (_GCN_LAYERS + 1), residual=True), training_graph(dataset)
    if name == "compgcn":
        count = len(dataset.relations)
        graph = Graph(
            dataset.train[:, ::2].T, len(dataset.entities), edge_type=dataset.train[:, 1], num_relations=count
        )
        return _compgcn(dim, count), graph
    return None, None


def _compgcn(dim: int, num_relations: int) -> CompGCN:
    # The tables start near 0, where a batch norm would blow their noise up to unit size.
    return CompGCN([dim, dim], num_relations, batch_norm=False, residual=True)


def encoder_shapes(name: Encoder, dim: int) -> dict[str, tuple[int, ...]]:
    """The encoder's entries in the model's state, in the order of its parameters."""
    if name == "compgcn":
        with torch.device("meta"):
            return {f"encoder.{key}": tuple(weight.shape) for key, weight in _compgcn(dim, 1).named_parameters()}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(_GCN_LAYERS if name == "gcn" else 0):
        shapes[f"encoder.layers.{layer}.weights.0"] = (dim, dim)
        shapes[f"encoder.layers.{layer}.biases.0"] = (dim,)
    return shapes


def training_graph(dataset: Dataset) -> Graph:
    """One edge each way between entities that a training triple links."""
    heads, _, tails = dataset.train.unbind(1)
    edges = torch.stack(sort_pairs(torch.cat([heads, tails]), torch.cat([tails, heads])))
    return Graph(edges, len(dataset.entities), self_loops=True)
