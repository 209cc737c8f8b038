"""Applies a step's gradients by Adagrad: to whole tables, or only to the rows that the step touched."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad

from ...models import LinkPredictor
from ...runtime.rows import add_rows, zeros_table

# Adagrad's first steps move every weight by its whole rate, which suits sparse embeddings but wrecks a dense layer.
_ENCODER_RATE_SHARE = 0.01


class Rows(NamedTuple):
    """One term of a table's gradient. Ids may repeat, and None stands for all the rows in order."""

    ids: Tensor | None
    values: Tensor


class Adagrad:
    """Torch's update, and its form of `state`. A row with no gradient does not move, so both methods give one result.

    One sum for each row, in place of each number, would save a table of memory. But it learns far more slowly: after
    five epochs of CoDEx-S its MRR is 0.27, where this has 0.38.
    """

    def __init__(self, model: LinkPredictor, rate: float) -> None:
        self.rate, self.weights = rate, [model.entities.weight, model.relations.weight]
        self.weights += [] if model.encoder is None else model.encoder.parameters()
        self.state = {
            i: {"step": torch.zeros((), device="cpu"), "sum": zeros_table(weight.shape, weight.device)}
            for i, weight in enumerate(self.weights)
        }

    def update_all(self, tables: tuple[Tensor, Tensor], terms: tuple[list[Rows], list[Rows]]) -> None:
        """`tables` are the entities and the relations that the decoder saw, which an encoder may have computed."""
        encoded, upstream = [], []
        for table, own in zip(tables, terms, strict=True):
            # The lookups' rows are added into the loss's own buffer. Autograd would copy that to add them.
            gradient = own[0].values if own[0].ids is None else torch.zeros_like(table)
            for ids, values in own:
                if ids is not None:
                    add_rows(gradient, ids, values)
            if table.is_leaf:
                table.grad = gradient
            else:
                encoded.append(table)
                upstream.append(gradient)
        torch.autograd.backward(encoded, upstream)
        for i, weight in enumerate(self.weights):
            if weight.grad is not None:
                self._apply(i, weight.detach(), weight.grad, self.state[i]["sum"])
                weight.grad = None

    def update_rows(self, terms: tuple[list[Rows], list[Rows]]) -> None:
        for i, own in enumerate(terms):
            table, sums = self.weights[i].detach(), self.state[i]["sum"]
            ids, places = torch.cat([term.ids for term in own if term.ids is not None]).unique(return_inverse=True)
            gradient = table.new_zeros(len(ids), table.shape[1])
            for term, own_places in zip(own, places.split([len(term.values) for term in own]), strict=True):
                add_rows(gradient, own_places, term.values)
            rows, row_sums = table.index_select(0, ids), sums.index_select(0, ids)
            self._apply(i, rows, gradient, row_sums)
            table.index_copy_(0, ids, rows)
            sums.index_copy_(0, ids, row_sums)

    def _apply(self, i: int, weight: Tensor, gradient: Tensor, sums: Tensor) -> None:
        rate = self.rate * (1 if i < 2 else _ENCODER_RATE_SHARE)
        tensors = [weight], [gradient.contiguous()], [sums], [self.state[i]["step"]]
        adagrad(*tensors, fused=weight.is_cpu, lr=rate, weight_decay=0, lr_decay=0, eps=1e-10, maximize=False)
