"""PyKEEN's three models with fused 1-N scores. Class names are kept, because its checkpoints hash ``str(model)``."""

from contextlib import suppress
from functools import update_wrapper
from typing import Any

import torch
from pykeen import models as host
from pykeen import regularizers, utils
from pykeen.nn import modules
from torch import Tensor

from ...options import Side
from ..unmodified import are_ids, is_dense, is_unmodified
from .guards import NotFused, has_plain_gradient, kernel_is_faster, only_looks_up, require_unmodified
from .interactions import formula_of, model_formula


class _FusedInteraction:
    _tail_gain = 1.0  # the share of PyKEEN's work for tails that the kernel saves

    def forward(self, h: Tensor, r: Tensor, t: Tensor) -> Tensor:
        """PyKEEN's broadcast scores. They are fused if one end is [1, N, d] and the other vectors are [B, 1, d]."""
        if all(is_dense(vectors, 3, [h.dtype]) for vectors in (h, r, t)) and h.shape[2] == r.shape[2] == t.shape[2]:
            for is_tail, anchor, table in ((True, h, t), (False, t, h)):
                work = max(len(anchor), len(r)) * table.numel() * (self._tail_gain if is_tail else 1)
                if anchor.shape[1] == r.shape[1] == len(table) == 1 and kernel_is_faster(work):
                    with suppress(NotFused):
                        require_unmodified(self)
                        formula = formula_of(self, "tail" if is_tail else "head")
                        formula.require_dtypes(h, r, t)
                        return formula.scores(anchor, r, table.transpose(0, 1)).compute()
        return super().forward(h, r, t)  # type: ignore[misc]


class DistMultInteraction(_FusedInteraction, modules.DistMultInteraction):
    """PyKEEN's interaction, with fused 1-N scores."""


class ComplExInteraction(_FusedInteraction, modules.ComplExInteraction):
    """PyKEEN's interaction, with fused 1-N scores."""

    _tail_gain = 0.1  # for tails PyKEEN has a matrix product too


class TransEInteraction(_FusedInteraction, modules.TransEInteraction):
    """PyKEEN's interaction, with fused 1-N scores."""


class LpRegularizer(regularizers.LpRegularizer):
    """PyKEEN's regulariser, on the real view of complex vectors.

    ComplEx's default penalty reads the whole table at every step, and torch's complex norm is far slower than the real.
    """

    def forward(self, x: Tensor) -> Tensor:
        """The mean norm of the vectors `x` [..., d]."""
        if not (x.is_complex() and self.p == 2 and self.dim == -1 and is_unmodified(self, LpRegularizer)):
            return super().forward(x)
        norms = torch.linalg.vector_norm(torch.view_as_real(x.resolve_conj()).flatten(-2), dim=-1)
        return (norms / utils.get_expected_norm(p=self.p, d=x.shape[-1]) if self.normalize else norms).mean()


class _FusedModel:
    """Scores each query's candidates, ids [B, K], without gathering their rows."""

    def score_t(self: Any, hr_batch: Tensor, *, tails: Tensor | None = None, **options: Any) -> Tensor:
        """Scores (head, relation) pairs [B, 2] against all entities, or against the ids `tails` [K] or [B, K]."""
        scores = self._score_candidates(hr_batch, tails, "tail", **options)
        return super().score_t(hr_batch, tails=tails, **options) if scores is None else scores  # type: ignore[misc]

    def score_h(self: Any, rt_batch: Tensor, *, heads: Tensor | None = None, **options: Any) -> Tensor:
        """Scores (relation, tail) pairs [B, 2] against all entities, or against the ids `heads` [K] or [B, K]."""
        scores = self._score_candidates(rt_batch, heads, "head", **options)
        return super().score_h(rt_batch, heads=heads, **options) if scores is None else scores  # type: ignore[misc]

    def _score_candidates(self: Any, pairs: Tensor, ids: Any, side: Side, **options: Any) -> Tensor | None:
        if options.keys() <= {"slice_size", "mode"} and ids is not None and pairs.shape == (*ids.shape[:-1], 2):
            with suppress(NotFused):
                formula = model_formula(self, side)
                if self._can_read_table(ids, options.get("slice_size")):
                    anchor, relation, table = formula.fetch(self, *formula.split(pairs), None, options.get("mode"))
                    return formula.scores(anchor, relation, table).compute(ids.to(table.device))
        return None

    def _can_read_table(self: Any, ids: Tensor, slice_size: int | None) -> bool:
        """The kernel reads the table itself, so nothing may act on the gathered rows or on their gradient."""
        if not len(self.entity_representations) == len(self.relation_representations) == 1:
            return False
        entities, relations = self.entity_representations[0], self.relation_representations[0]
        if not (isinstance(self.interaction, _FusedInteraction) and isinstance(relations, type(entities))):
            return False
        is_plain = only_looks_up(entities) and has_plain_gradient(entities)
        if not is_plain or (slice_size and not only_looks_up(relations)):
            return False
        alike = entities.is_complex == relations.is_complex == self.interaction.is_complex  # type: ignore[attr-defined]
        alike = alike and len(entities.shape) == 1 and entities.shape == relations.shape
        return alike and kernel_is_faster(ids.numel() * entities.shape[0]) and are_ids(ids, entities.max_id, axes=2)


class DistMult(_FusedModel, host.DistMult):
    """PyKEEN's DistMult, with its arguments and state, and with fused `score_t` and `score_h`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.interaction = DistMultInteraction()


class ComplEx(_FusedModel, host.ComplEx):
    """PyKEEN's ComplEx, with its arguments and state, and with fused `score_t` and `score_h`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.interaction = ComplExInteraction()
        for module in self.modules():
            if type(module) is regularizers.LpRegularizer:
                module.__class__ = LpRegularizer


class TransE(_FusedModel, host.TransE):
    """PyKEEN's TransE, with its arguments and state, and with fused `score_t` and `score_h`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.interaction: Any = TransEInteraction(p=self.interaction.p, power_norm=self.interaction.power_norm)


# PyKEEN's pipeline, search and command line read a model's options from the signature and annotations of `__init__`.
for _model in (DistMult, ComplEx, TransE):
    update_wrapper(_model.__init__, _model.__bases__[1].__init__)
