"""PyKEEN's three models with fused 1-N scores. Class names are kept, because its checkpoints hash ``str(model)``."""

from collections.abc import Hashable
from functools import update_wrapper
from typing import Any

import torch
from pykeen import models as host
from pykeen import regularizers
from pykeen.nn import Embedding, modules
from pykeen.utils import get_expected_norm
from torch import Tensor, nn

from ... import models
from ...runtime.modes import without_autocast
from ..stock import are_ids, are_stock_functions, is_dense, is_lookup, is_stock

# With fewer multiply-adds than this, PyKEEN's broadcast is done before a kernel call has been checked.
_LEAST_WORK = 400_000

_DISTMULT, _COMPLEX, _TRANSE = models.DistMult(), models.ComplEx(), {p: models.TransE(p) for p in (1, 2)}
# No 16-bit dtypes: PyKEEN rounds those scores into ties that the kernels, which keep float32, would not see.
_REAL_DTYPES, _COMPLEX_DTYPES = (torch.float32, torch.float64), (torch.complex64, torch.complex128)
_NOT_SCORING = ("post_parameter_update", "post_forward_pass", "reset_parameters_", "_reset_parameters_")


def decoder_of(interaction: Any, dtype: torch.dtype) -> models.Decoder | None:
    """The decoder that computes what this interaction does on vectors of this dtype, if there is one.

    PyKEEN runs any interaction on any dtype: on real vectors, its ComplEx is DistMult.
    """
    if dtype in _COMPLEX_DTYPES:
        return _COMPLEX if is_stock(interaction, ComplExInteraction, modules.ComplExInteraction) else None
    if dtype not in _REAL_DTYPES:
        return None
    if is_stock(interaction, TransEInteraction, modules.TransEInteraction):
        return _TRANSE.get(interaction.p) if interaction.p == 1 or not interaction.power_norm else None
    return _DISTMULT if is_stock(interaction, DistMultInteraction, modules.DistMultInteraction) else None


def fused_decoder(model: Any, mode: Any) -> models.Decoder | None:
    """The decoder of a model, ours or PyKEEN's own, that is shown to be two stock embeddings and an interaction."""
    if mode is not None or not is_stock(model, DistMult, ComplEx, TransE, host.ERModel, apart_from=_NOT_SCORING):
        return None
    if not len(model.entity_representations) == len(model.relation_representations) == 1:
        return None
    entities, relations = model.entity_representations[0], model.relation_representations[0]
    dtype = _dtype_of(entities)
    if dtype is None or dtype != _dtype_of(relations):
        return None
    fits = len(entities.shape) == 1 and entities.shape == relations.shape and entities.max_id == model.num_entities
    return decoder_of(model.interaction, dtype) if fits else None


def _dtype_of(representation: Any) -> torch.dtype | None:
    """The dtype of a stock embedding's vectors, and None for any other representation."""
    if not is_stock(representation, Embedding, apart_from=("reset_parameters", "post_parameter_update")):
        return None
    table = _table_of(representation)
    if not (is_lookup(table) and is_dense(table.weight, 2, _REAL_DTYPES)):
        return None
    normalizer, dropout, regularizer = representation.normalizer, representation.dropout, representation.regularizer
    stock_parts = (
        (normalizer is None or (isinstance(normalizer, Hashable) and are_stock_functions(normalizer)))
        and (dropout is None or is_stock(dropout, nn.Dropout))
        # Any penalty will do, since it is given the same vectors at the same times.
        and (regularizer is None or is_stock(regularizer, type(regularizer), apart_from=("forward",)))
    )
    if not stock_parts:
        return None
    return table.weight.dtype.to_complex() if representation.is_complex else table.weight.dtype


def _table_of(embedding: Any) -> Any:
    """The torch module that holds an embedding's rows, found without its private name."""
    return next((child for child in embedding.children() if isinstance(child, nn.Embedding)), None)


def only_looks_up(embedding: Any) -> bool:
    """Whether an embedding's vectors, and the loss, are the same however its rows are split among calls."""
    parts = (embedding.regularizer, embedding.dropout)
    return embedding.normalizer is None and not any(part is not None and part.training for part in parts)


class _FusedInteraction:
    def forward(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        if all(is_dense(vectors, 3, [h.dtype]) for vectors in (h, r, t)) and h.shape[2] == r.shape[2] == t.shape[2]:
            for side, anchor, table in (("tail", h, t), ("head", t, h)):
                work = max(len(anchor), len(r)) * table.numel()
                if (
                    anchor.shape[1] == r.shape[1] == len(table) == 1
                    and work >= self._least_work(side)
                    and (decoder := decoder_of(self, h.dtype))
                ):
                    with without_autocast(h.device):
                        return decoder(anchor.squeeze(1), r.squeeze(1), table.squeeze(0), side=side)
        return super().forward(h, r, t)  # type: ignore[misc]

    def _least_work(self, side: str) -> int:
        return _LEAST_WORK


class DistMultInteraction(_FusedInteraction, modules.DistMultInteraction):
    pass


class ComplExInteraction(_FusedInteraction, modules.ComplExInteraction):
    def _least_work(self, side: str) -> int:
        return _LEAST_WORK * (10 if side == "tail" else 1)  # for tails PyKEEN has a matrix product too


class TransEInteraction(_FusedInteraction, modules.TransEInteraction):
    pass


class LpRegularizer(regularizers.LpRegularizer):
    """ComplEx's default penalty reads the whole table every step, and torch's complex norm is far slower than
    the same norm of the real view."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_complex() and self.p == 2 and self.dim == -1 and is_stock(self, LpRegularizer)):
            return super().forward(x)
        norms = torch.linalg.vector_norm(_COMPLEX.as_real(x), dim=-1)
        return (norms / get_expected_norm(p=self.p, d=x.shape[-1]) if self.normalize else norms).mean()


class _FusedModel:
    """Scores a query's own candidates, ids [B, K], without gathering their rows."""

    def score_t(self: Any, hr_batch: Tensor, *, tails: Tensor | None = None, **options: Any) -> Tensor:
        scores = self._score_candidates(hr_batch, tails, "tail", **options)
        return super().score_t(hr_batch, tails=tails, **options) if scores is None else scores  # type: ignore[misc]

    def score_h(self: Any, rt_batch: Tensor, *, heads: Tensor | None = None, **options: Any) -> Tensor:
        scores = self._score_candidates(rt_batch, heads, "head", **options)
        return super().score_h(rt_batch, heads=heads, **options) if scores is None else scores  # type: ignore[misc]

    def _score_candidates(
        self: Any, pairs: Tensor, ids: Any, side: str, slice_size: int | None = None, mode: Any = None, **others: Any
    ) -> Tensor | None:
        if others or ids is None or ids.ndim != 2 or pairs.shape != (len(ids), 2):
            return None
        decoder = fused_decoder(self, mode)
        if decoder is None:
            return None
        entities, relations = self.entity_representations[0], self.relation_representations[0]
        if ids.numel() * entities.shape[0] < _LEAST_WORK or not are_ids(ids, entities.max_id, axes=2):
            return None
        # The kernel reads the table itself, so nothing may act on the gathered rows or on their gradient.
        table = _table_of(entities)
        plain_gradient = table.padding_idx is None and not (table.sparse or table.scale_grad_by_freq)
        if not (plain_gradient and only_looks_up(entities) and (not slice_size or only_looks_up(relations))):
            return None
        anchors, kinds = (pairs if side == "tail" else pairs.flip(1)).unbind(1)
        vectors = entities(anchors), relations(kinds), entities(None)
        with without_autocast(table.weight.device):
            return decoder.score_candidates(*vectors, ids.to(table.weight.device), side=side)


class DistMult(_FusedModel, host.DistMult):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.interaction = DistMultInteraction()


class ComplEx(_FusedModel, host.ComplEx):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.interaction = ComplExInteraction()
        for module in self.modules():
            if type(module) is regularizers.LpRegularizer:
                module.__class__ = LpRegularizer


class TransE(_FusedModel, host.TransE):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        stock = self.get_submodule("interaction")
        self.interaction = TransEInteraction(p=stock.p, power_norm=stock.power_norm)


# PyKEEN's pipeline, search and command line read a model's options from the signature and annotations of `__init__`.
for _model in (DistMult, ComplEx, TransE):
    update_wrapper(_model.__init__, _model.__bases__[1].__init__)
