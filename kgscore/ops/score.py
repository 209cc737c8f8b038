"""`score`: every query against every entity."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, Bias, Operands, Slice
from ..kernels import kernels_of
from ..kernels.views import Gradients
from ..reference.piecewise import gradients_of
from ..reference.scoring import all_scores
from ..runtime.checks import check_choice
from ..runtime.registration import Op, dense, savable


def score(
    queries: Tensor,
    entities: Tensor,
    *,
    activation: str | None = None,
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """The scores [B, N] of queries [B, d] against entities [N, d], in the inputs' promoted dtype. Higher is better.

    Under autocast, dot products have its dtype.

    Args:
        activation: None, ``"sigmoid"`` or ``"tanh"``, applied last.
        metric: ``"dot"``, or ``"l1"`` or ``"l2"`` for the negative distance.
        bias: a number or a tensor [N], added to every query's scores.
        among: the ids of the only entities to consider. The columns then follow it; other ops keep the table's ids.
        sparse_grad: with `among`, the table and the bias get sparse gradients, so that no cost depends on N.
    """
    operands = Operands(queries, entities, metric, bias, among, keep_order=True, sparse_grad=sparse_grad)
    operands = operands.following_autocast()
    check_choice("activation", activation, ACTIVATIONS)
    return scores_of_slice(operands.slice, activation, operands.dtype)


def scores_of_slice(operands: Slice, activation: str | None, dtype: torch.dtype) -> Tensor:
    queries, entities, bias, metric, _, _, autocast = operands
    return SCORE(ScoreCall(queries, entities, bias, metric, autocast, activation, dtype))


class ScoreCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    bias: Tensor | None
    metric: str
    autocast: torch.dtype | None
    activation: str | None
    dtype: torch.dtype

    @property
    def operands(self) -> Slice:
        return Slice(self.queries, self.entities, self.bias, self.metric, autocast=self.autocast)


def _empty_scores(call: ScoreCall) -> Tensor:
    return call.queries.new_empty((call.queries.shape[0], call.entities.shape[0]), dtype=call.dtype)


def _score(call: ScoreCall) -> Tensor:
    scores = _empty_scores(call)
    kernels_of(scores).score(call.operands, call.activation, scores)
    return scores


class FusedScore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ScoreCall, run: Callable[[ScoreCall], Tensor], *_: Tensor | None) -> Tensor:
        scores, ctx.options = run(call), (call.metric, call.autocast, call.activation)
        # Without an activation the scores are not saved, so the caller may mask them in place.
        ctx.save_for_backward(*savable((call.queries, call.entities)), scores if call.activation else None)
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (queries, entities, scores), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[2:])
        metric, autocast, activation = ctx.options
        call = BackwardCall(queries, entities, dense(upstream), scores, metric, autocast, activation, wanted)
        return None, None, *Gradients.placed(SCORE_BACKWARD(call), wanted)


SCORE = Op(
    "score(Tensor queries, Tensor entities, Tensor? bias, str metric, ScalarType? autocast, str? activation, "
    "ScalarType dtype) -> Tensor",
    ScoreCall,
    operands=3,
    kernel=_score,
    fake=_empty_scores,
    twin=lambda call: all_scores(call.operands, call.activation, call.dtype),
    rule=FusedScore,
)


class BackwardCall(NamedTuple):
    queries: Tensor
    entities: Tensor
    upstream: Tensor
    scores: Tensor | None  # the forward pass's result, under an activation
    metric: str
    autocast: torch.dtype | None
    activation: str | None
    wanted: list[bool]  # which of the queries', the table's and the bias's gradients

    @property
    def operands(self) -> Slice:
        return Slice(self.queries, self.entities, None, self.metric, autocast=self.autocast)

    def empty_gradients(self) -> Gradients:
        return Gradients.allocate(self.queries, self.entities, self.wanted, self.entities.dtype)


def _backward(call: BackwardCall) -> list[Tensor]:
    out = call.empty_gradients()
    kernels_of(call.queries).score_backward(call.operands, call.activation, call.scores, call.upstream, out)
    return out.present()


def _backward_twin(call: BackwardCall) -> list[Tensor]:
    def scores(queries: Tensor, entities: Tensor) -> Tensor:
        return all_scores(Slice(queries, entities, None, call.metric), None, torch.float32)

    gradient, sides = call.upstream.float(), call.wanted[:2]
    if call.scores is not None:
        gradient = getattr(torch.ops.aten, f"{call.activation}_backward")(gradient, call.scores.float())
    gradients = gradients_of(scores, (call.queries, call.entities), sides, gradient) if any(sides) else []
    return [*gradients, gradient.sum(0)] if call.wanted[2] else gradients


SCORE_BACKWARD = Op(
    "score_backward(Tensor queries, Tensor entities, Tensor upstream, Tensor? scores, str metric, "
    "ScalarType? autocast, str? activation, bool[] wanted) -> Tensor[]",
    BackwardCall,
    operands=3,
    kernel=_backward,
    fake=lambda call: call.empty_gradients().present(),
    twin=_backward_twin,
)
