"""The rows whose query is the output of a network, with its dropout and batch norm. rows.py lists them."""

from typing import Any

import torch
from pykeen import utils
from torch import Tensor, nn

from .fallback import NotFused
from .form import Row, Vectors, blocks


class Network(Row):
    """Scores as ``network(head, relation) . tail``. For heads, the network's outputs are the relation's table.

    `network` calls the interaction's own layers, in PyKEEN's order and on its shapes, so that dropout draws the same
    masks and batch norm sees the same batch.
    """

    heads_at_once = 512  # ConvE's feature maps take 41 kB for each

    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        self.projected = not self.tail

    def network(self, head: Tensor, relation: Vectors) -> Tensor:
        raise NotImplementedError

    def query(self, anchor: Vectors, relation: Vectors) -> Tensor:
        return self.network(anchor, relation) if self.tail else blocks(anchor)[0]

    def table(self, candidates: Vectors, relation: Vectors) -> Tensor:
        if self.tail:
            return blocks(candidates)[0]
        return torch.cat([self.network(heads, relation) for heads in candidates.split(self.heads_at_once)])


class ConvE(Network):
    """A tail is (vector, bias)."""

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        shape = self.interaction.shape_info
        sizes = (shape.input_channels, shape.image_height, shape.image_width)
        image = torch.cat([part.reshape(-1, *sizes) for part in torch.broadcast_tensors(head, relation)], -2)
        return self.interaction.hr1d(self.interaction.hr2d(image).flatten(1))

    def offset(self, anchor: Vectors, relation: Tensor) -> Tensor | None:
        return None if self.tail else anchor[1]

    def bias(self, candidates: Vectors) -> Tensor | None:
        return candidates[1] if self.tail else None


class TuckER(Network):
    matrices, heads_at_once = True, 16384  # each call contracts the core anew

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        of = self.interaction
        head = of.head_dropout(_normed(of.head_batch_norm, head))
        # PyKEEN's own einsum, since a dropout mask follows the strides of its input.
        matrix = of.relation_dropout(utils.einsum("ijk,...j->...ik", of.core_tensor, relation))
        mapped = utils.einsum("...ik,...i->...k", matrix, head)
        return of.head_relation_dropout(_normed(of.head_relation_batch_norm, mapped))


class ERMLPE(Network):
    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        return self.interaction.mlp(torch.cat(torch.broadcast_tensors(head, relation), -1).flatten(1))


class ProjE(Network):
    def __init__(self, interaction: Any, side: str) -> None:
        super().__init__(interaction, side)
        if not isinstance(interaction.outer_activation, (nn.Identity, nn.Sigmoid, nn.Tanh)):
            raise NotFused("ProjEInteraction has an outer activation other than a sigmoid or tanh")
        if not isinstance(interaction.outer_activation, nn.Identity):
            self.squashes.append(interaction.outer_activation)

    def network(self, head: Tensor, relation: Tensor) -> Tensor:
        of = self.interaction
        return of.inner_activation(head * of.d_e + (relation * of.d_r + of.b_c))

    def bias(self, candidates: Tensor) -> Tensor:
        return self.interaction.b_p.expand(len(candidates))


class CrossE(Network):
    def network(self, head: Tensor, relation: Vectors) -> Tensor:
        of, crossed = self.interaction, relation[1] * head
        combined = of.activation(of.bias + crossed + crossed * relation[0])
        return combined if of.dropout is None else of.dropout(combined)


def _normed(batch_norm: nn.Module | None, vectors: Tensor) -> Tensor:
    return vectors if batch_norm is None else batch_norm(vectors.flatten(1)).view(vectors.shape)
