"""The interactions whose query is the output of a network, with its dropout and batch norm."""

from typing import Any

import torch
from pykeen import utils
from torch import Tensor, nn

from ....options import Side
from ..guards import NotFused
from .formula import Formula, Vectors, as_list


class _Network(Formula):
    """Scores as ``network(head, relation) . tail``. For heads, the network's outputs are the relation's table.

    `network` calls the interaction's layers, in PyKEEN's order and on its shapes, so that dropout draws the same
    masks and batch norm sees the same batch.
    """

    heads_at_once = 512  # ConvE's feature maps take 41 kB for each

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        self.per_relation, self.trainable = not self.tail, self.tail

    def network(self, head: Tensor, relation: Vectors) -> Tensor:
        raise NotImplementedError

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return self.network(anchor, relation) if self.tail else as_list(anchor)[0]

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        if self.tail:
            return as_list(candidates)[0]
        return torch.cat([self.network(heads, relation) for heads in candidates.split(self.heads_at_once)])


class ConvE(_Network):
    """A convolution over h and r as one image. A tail is (vector, bias)."""

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        shape = self.interaction.shape_info
        sizes = (shape.input_channels, shape.image_height, shape.image_width)
        image = torch.cat([part.reshape(-1, *sizes) for part in torch.broadcast_tensors(head, relation)], -2)
        return self.interaction.hr1d(self.interaction.hr2d(image).flatten(1))

    def offset(self, anchor: Vectors, relation: Tensor) -> Tensor | None:
        return None if self.tail else anchor[1]

    def bias(self, candidates: Vectors) -> Tensor | None:
        return candidates[1] if self.tail else None


class TuckER(_Network):
    """The core tensor, contracted with r and then with h."""

    has_matrices, heads_at_once = True, 16384  # each call contracts the core anew

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        layers = self.interaction
        head = layers.head_dropout(_normed(layers.head_batch_norm, head))
        # PyKEEN's einsum, since a dropout mask follows the strides of its input.
        matrix = layers.relation_dropout(utils.einsum("ijk,...j->...ik", layers.core_tensor, relation))
        mapped = utils.einsum("...ik,...i->...k", matrix, head)
        return layers.head_relation_dropout(_normed(layers.head_relation_batch_norm, mapped))


class ERMLPE(_Network):
    """A perceptron on h and r side by side."""

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        return self.interaction.mlp(torch.cat(torch.broadcast_tensors(head, relation), -1).flatten(1))


class ProjE(_Network):
    """An activation of a weighted sum of h and r. The score has a bias and an activation too."""

    def __init__(self, interaction: Any, side: Side) -> None:
        super().__init__(interaction, side)
        if not isinstance(interaction.outer_activation, (nn.Identity, nn.Sigmoid, nn.Tanh)):
            raise NotFused("ProjEInteraction has an outer activation other than a sigmoid or tanh")
        if not isinstance(interaction.outer_activation, nn.Identity):
            self.activations.append(interaction.outer_activation)

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        layers = self.interaction
        return layers.inner_activation(head * layers.d_e + (relation * layers.d_r + layers.b_c))

    def bias(self, candidates: Tensor) -> Tensor:
        return self.interaction.b_p.expand(len(candidates))


class CrossE(_Network):
    """An activation of c h + c h r + b. A relation is (r, c)."""

    def network(self, head: Tensor, relation: Vectors) -> Tensor:
        layers, crossed = self.interaction, relation[1] * head
        combined = layers.activation(layers.bias + crossed + crossed * relation[0])
        return combined if layers.dropout is None else layers.dropout(combined)


def _normed(batch_norm: nn.Module | None, vectors: Tensor) -> Tensor:
    return vectors if batch_norm is None else batch_norm(vectors.flatten(1)).view(vectors.shape)
