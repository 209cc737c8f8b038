"""PyKEEN's three models with fused 1-N scores. Class names are kept, because its checkpoints hash ``str(model)``."""

from contextlib import suppress
from functools import update_wrapper
from typing import Any

import torch
from pykeen import models as host
from pykeen import regularizers, utils
from pykeen.nn import modules
from torch import Tensor

from ..stock import are_ids, is_dense, is_stock
from .fallback import NotFused, repays
from .parts import has_plain_gradient, model_row, only_looks_up
from .queries import anchors_and_relations, fetch
from .rows import row_of


class _FusedInteraction:
    is_complex: bool

    def forward(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        if all(is_dense(vectors, 3, [h.dtype]) for vectors in (h, r, t)) and h.shape[2] == r.shape[2] == t.shape[2]:
            for side, anchor, table in (("tail", h, t), ("head", t, h)):
                work = max(len(anchor), len(r)) * table.numel()
                if anchor.shape[1] == r.shape[1] == len(table) == 1 and repays(work * self._share_saved(side)):
                    with suppress(NotFused):
                        row = row_of(self, side)
                        row.check_dtypes(h, r, t)
                        return row.form(anchor, r, table.transpose(0, 1)).scores()
        return super().forward(h, r, t)  # type: ignore[misc]

    def _share_saved(self, side: str) -> float:
        return 1.0


class DistMultInteraction(_FusedInteraction, modules.DistMultInteraction):
    pass


class ComplExInteraction(_FusedInteraction, modules.ComplExInteraction):
    def _share_saved(self, side: str) -> float:
        return 0.1 if side == "tail" else 1.0  # for tails PyKEEN has a matrix product too


class TransEInteraction(_FusedInteraction, modules.TransEInteraction):
    pass


class LpRegularizer(regularizers.LpRegularizer):
    """ComplEx's default penalty reads the whole table every step, and torch's complex norm is far slower than
    the same norm of the real view."""

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_complex() and self.p == 2 and self.dim == -1 and is_stock(self, LpRegularizer)):
            return super().forward(x)
        norms = torch.linalg.vector_norm(torch.view_as_real(x.resolve_conj()).flatten(-2), dim=-1)
        return (norms / utils.get_expected_norm(p=self.p, d=x.shape[-1]) if self.normalize else norms).mean()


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
        with suppress(NotFused):
            row = model_row(self, side)
            if self._reads_its_table(ids, slice_size):
                anchor, relation, table = fetch(self, row, *anchors_and_relations(pairs, row), None, mode)
                return row.form(anchor, relation, table).scores(ids.to(table.device))
        return None

    def _reads_its_table(self: Any, ids: Tensor, slice_size: int | None) -> bool:
        """The kernel reads the table itself, so nothing may act on the gathered rows or on their gradient."""
        if not len(self.entity_representations) == len(self.relation_representations) == 1:
            return False
        entities, relations = self.entity_representations[0], self.relation_representations[0]
        if not (isinstance(self.interaction, _FusedInteraction) and isinstance(relations, type(entities))):
            return False
        return (
            only_looks_up(entities)
            and has_plain_gradient(entities)
            and (not slice_size or only_looks_up(relations))
            and entities.is_complex == relations.is_complex == self.interaction.is_complex
            and len(entities.shape) == 1
            and entities.shape == relations.shape
            and repays(ids.numel() * entities.shape[0])
            and are_ids(ids, entities.max_id, axes=2)
        )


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
