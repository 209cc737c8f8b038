"""`score`: every query against every entity."""

from dataclasses import replace

import torch
from torch import Tensor

from ..arguments import ScoreCall, check_operands
from ..formulas.scoring import all_scores
from ..kernels import Kernels
from ..kernels.buffers import Gradients
from ..options import Activation, Bias, Metric
from ..runtime.checks import check_choice
from .dispatch import Op, formula_gradients

ACTIVATIONS = (None, "sigmoid", "tanh")


def score(
    queries: Tensor,
    entities: Tensor,
    *,
    activation: Activation | None = None,
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Scores each query against every entity. A higher score is better.

    Args:
        queries: [B, d]. Every op also takes [..., d]. Those leading axes then replace B in the other arguments and in
            the result, and `Answers` count the queries in flattened order.
        entities: the table [N, d].
        activation: applied last.
        metric: ``"dot"``, or a negative distance: ``"l1"``, ``"l2"``, or ``"modulus"``, which sums the moduli of the
            differences of complex rows (re, im, re, im, ...). A pair at distance 0 scores 0 and adds no gradient.
        bias: a number, or a tensor [N] that may have a gradient. It is added to every query's scores, and -inf masks
            an entity.
        among: the ids [M] of the only entities to score. The columns then follow its order.
        sparse_grad: with `among`, the table and the bias get sparse gradients, so that no cost depends on N.

    Returns:
        The scores [B, N], in the inputs' promoted dtype. Under autocast, dot products have autocast's dtype.

    Examples:
        >>> queries, entities = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0.0], [0.0, 4.0]])
        >>> kgscore.score(queries, entities)
        tensor([[1., 8.]])
        >>> kgscore.score(queries, entities, metric="l1")
        tensor([[-2., -3.]])
    """
    call = ScoreCall(queries, entities, metric, activation=activation)
    check_operands(call, bias, among, sparse_grad, keep_order=True, follows_autocast=True)
    check_choice("activation", activation, ACTIVATIONS)
    return call.shaped(SCORE(call))


def _forward(kernels: Kernels, call: ScoreCall) -> Tensor:
    kernels.score(call, scores := call.per_query(call.entities.shape[0], dtype=call.dtype))
    return scores


def _keep(call: ScoreCall, scores: Tensor) -> None:
    """The caller may change the bias in place before the backward pass, and without an activation the scores too."""
    call.result = scores if call.activation else None
    # Only a vector can mask some entities, which then get no gradient.
    call.bias = None if call.bias is None or call.bias.stride(0) == 0 else call.bias.detach().clone()


def _backward(kernels: Kernels, call: ScoreCall) -> list[Tensor]:
    kernels.score_backward(call, out := Gradients.allocate(call))
    return out.present()


def _backward_formula(call: ScoreCall) -> list[Tensor]:
    assert call.upstream is not None and call.wanted is not None
    upstream, (*sides, wants_bias) = call.upstream.float(), call.wanted
    if call.result is not None:
        upstream = getattr(torch.ops.aten, f"{call.activation}_backward")(upstream, call.result.float())
    upstream = upstream if call.bias is None else upstream.masked_fill(call.bias == -torch.inf, 0)
    plain = replace(call, activation=None, dtype=torch.float32, upstream=upstream, wanted=[*sides, False])
    return formula_gradients(all_scores, plain) + ([upstream.sum(0)] if wants_bias else [])


SCORE_BACKWARD = Op("score_backward", ScoreCall, "Tensor[]", kernel=_backward, formula=_backward_formula)
SCORE = Op("score", ScoreCall, kernel=_forward, formula=all_scores, keep=_keep, backward=SCORE_BACKWARD)
