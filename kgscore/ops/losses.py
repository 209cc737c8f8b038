"""`cross_entropy` and `bce_loss`.

For a scalar loss, the forward pass also computes the gradients, while each tile of scores is at hand, and the backward
pass only scales them.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..answers import Answers
from ..arguments import LossCall, check_operands, checked_targets, flattened, ids_of_answers
from ..arguments.subsets import Subset
from ..formulas.losses import loss_formula
from ..kernels import Kernels, fallback
from ..kernels.buffers import Gradients, softmax_sums
from ..options import Bias, Metric, Reduction, SmoothingRule
from ..runtime.checks import check_choice, check_count, check_length, check_same_device, check_tensor
from ..runtime.modes import graph_is_retained, mode_of
from ..runtime.registration import dense
from .dispatch import NO_KERNELS, Op, Routed, formula_gradients, placed


def cross_entropy(
    queries: Tensor,
    entities: Tensor,
    target: Tensor | Answers,
    *,
    ignore_index: int = -100,
    weights: Tensor | None = None,
    exclude: Answers | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` on the logits that `score` would give, without storing them all.

    Args:
        queries: [B, d], or [..., d] as in `score`.
        entities: the table [N, d].
        target: an id for each query [B]; or `Answers`, for a uniform target over each query's answers. A query with no
            answer adds 0.
        ignore_index: the queries with this target id have a weight of 0. On the CPU they cost no matrix product.
        weights: a factor [B] on each query's loss, which gets no gradient. Without smoothing, torch's class weights `w`
            are ``weights=w[target]``.
        exclude: for each query, entities that are masked as by a bias of -inf, unless they are its target or answers.
        label_smoothing: the share of the target that is spread over all entities.
        reduction: ``"sum"``; ``"mean"``, which divides that by the sum of the weights; or ``"none"``.
        metric: as in `score`.
        bias: as in `score`. A masked entity has no share of the smoothing.
        among: the ids of the only entities to consider. N becomes their number, ids stay those of the whole table, and
            answers outside it are ignored.
        sparse_grad: with `among`, the table and the bias get sparse gradients, so that no cost depends on N.

    Returns:
        The loss in float32, or in float64 for such inputs: a scalar, or [B] under ``reduction="none"``.

    Examples:
        >>> queries, entities = torch.randn(4, 8, requires_grad=True), torch.randn(100, 8, requires_grad=True)
        >>> target = torch.tensor([3, 14, 15, 92])
        >>> loss = kgscore.cross_entropy(queries, entities, target)
        >>> torch.allclose(loss, torch.nn.functional.cross_entropy(queries @ entities.T, target))
        True
        >>> loss.backward()
    """
    call = LossCall(queries, entities, metric, softmax=True, label_smoothing=label_smoothing, reduction=reduction)
    subset = check_operands(call, bias, among, sparse_grad, follows_autocast=True)
    check_loss(call, target, subset, weights, exclude, ignore_index)
    return call.shaped(CROSS_ENTROPY(call))


def bce_loss(
    queries: Tensor,
    entities: Tensor,
    answers: Answers,
    *,
    weights: Tensor | None = None,
    exclude: Answers | None = None,
    label_smoothing: float = 0.0,
    smoothing_rule: SmoothingRule = "torch",
    reduction: Reduction = "mean",
    metric: Metric = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Binary cross-entropy on the logits that `score` would give, without storing them.

    The arguments that are not listed here, and the result, are those of `cross_entropy`.

    Args:
        answers: for each query, the entities whose label is 1.
        label_smoothing: e, between 0 and 1.
        smoothing_rule: what a label y becomes if e is not 0. ``"torch"``: (1-e) y + e/N. ``"conve"``, which graph4nlp
            and LibKGE use too: (1-e) y + 1/N. ``"pykeen"``: (1-e) y + e (1-y)/(N-1).
        reduction: ``"sum"``; ``"mean"``, which divides that by N times the sum of the weights, masked pairs included;
            or ``"none"`` for each query's sum.

    Examples:
        >>> queries, entities, labels = torch.randn(4, 8), torch.randn(100, 8), torch.eye(4, 100)
        >>> loss = kgscore.bce_loss(queries, entities, kgscore.Answers.from_dense(labels))
        >>> torch.allclose(loss, torch.nn.functional.binary_cross_entropy_with_logits(queries @ entities.T, labels))
        True
    """
    call = LossCall(queries, entities, metric, label_smoothing=label_smoothing, reduction=reduction)
    call.smoothing_rule = smoothing_rule
    check_loss(call, answers, check_operands(call, bias, among, sparse_grad, follows_autocast=True), weights, exclude)
    return call.shaped(BCE_LOSS(call))


def check_loss(
    call: LossCall,
    target: Tensor | Answers,
    subset: Subset | None,
    weights: Tensor | None,
    exclude: Answers | None,
    ignore_index: int = -100,
) -> None:
    """Checks the call's options, and gives it its targets or answers, its weights and its excluded entities."""
    if type(ignore_index) is not int:
        check_count("ignore_index", ignore_index, least=-(2**63))
    if call.softmax and not isinstance(target, Answers):
        call.ids = checked_targets(call, target, subset, ignore_index)
        call.ignore_index = int(ignore_index) if subset is None else -1
    elif ignore_index >= 0:
        raise ValueError("ignore_index needs one target id for each query; with Answers, give a query a weight of 0")
    else:
        call.starts, call.ends, call.ids = ids_of_answers(call, call.ids_name, target, subset)
        check_choice("smoothing_rule", call.smoothing_rule, ("torch", "conve", "pykeen"))
    if exclude is not None:
        call.exclude_starts, call.exclude_ends, call.exclude_ids = ids_of_answers(call, "exclude", exclude, subset)
    if weights is not None:
        check_tensor("weights", weights := flattened(call, "weights", weights), ("B",))
        check_length("weights", weights.shape[0], call.queries.shape[0], "query")
        check_same_device("weights", weights, "queries", call.queries)
        if weights.is_complex():
            raise TypeError(f"weights must be real, got {weights.dtype}")
        call.weights = weights.detach().to(call.precision).contiguous()
    if not 0 <= call.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {call.label_smoothing}")
    call.label_smoothing = float(call.label_smoothing)
    check_choice("reduction", call.reduction, ("mean", "sum", "none"))


def _pass(kernels: Kernels, call: LossCall, keeps_sums: bool = False, scales_later: bool = False) -> tuple[Any, ...]:
    """One pass over the table: the loss, unless the pass is a backward one, the wanted gradients, and the result of
    `Kernels.loss`. With `keeps_sums`, the call gets the sums that cross-entropy's backward pass will need."""
    shape = call.queries.shape[:1] if call.reduction == "none" else ()
    out = Gradients.allocate(call, call.gradient_dtype)
    value = call.queries.new_empty(shape, dtype=torch.float32) if call.upstream is None else None
    if keeps_sums and call.softmax:
        call.sums = softmax_sums(call)
    if call.reduction == "mean" and kernels is not NO_KERNELS:
        call.scale = 1 / count if (count := call.queries.shape[0] * call.terms_per_query) else torch.nan
    return value, out, kernels.loss(call, value, out, scales_later)


def _listed_pass(kernels: Kernels, call: LossCall) -> list[Tensor]:
    """`_pass` under autograd, as the dispatcher needs it: any loss, then the wanted gradients, or else any sums."""
    call.sums = None if call.sums is None else call.sums.contiguous()
    value, out, _ = _pass(kernels, call, keeps_sums=call.wanted is None)
    results = value, *out, call.sums if call.wanted is None else None
    return [tensor for tensor in results if tensor is not None]


# Only a backward pass is ever differentiated, so the formula need not give the loss.
LOSS_PASS = Op("loss_pass", LossCall, "Tensor[]", kernel=_listed_pass, formula=partial(formula_gradients, loss_formula))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routed: Routed[LossCall], *inputs: Tensor | None) -> Tensor:
        op, call, kernels, keys = routed
        is_narrow = call.entities.dtype is not torch.float32 and call.entities.requires_grad
        # A traced backward pass cannot look at its upstream gradient, so it has the fallback's cautious choice.
        chooser: Any = kernels if keys is None else fallback
        call.gradient_dtype = chooser.precomputed_dtype(call) if is_narrow else torch.float32
        # A scalar loss computes its gradients now, and only scales them in backward. That is impossible for per-query
        # losses, whose upstream gradients are not known yet, and for a 16-bit table whose gradient cannot be kept.
        precomputes = call.reduction != "none" and call.gradient_dtype is not None
        dtypes = call.queries.dtype, call.entities.dtype, torch.float32
        ctx.plan = precomputes, call.wanted, kernels if keys is None else None, dtypes
        call.wanted = call.wanted if precomputes else None
        if keys is None:
            keeps_sums = not precomputes or call.gradient_dtype is not torch.float32
            value, gradients, factor = _pass(kernels, call, keeps_sums, scales_later=True)
        else:
            value, *rest = LOSS_PASS.dispatched(call)
            gradients, factor = Gradients(*placed(rest, call.wanted)), None
            call.sums = rest[0] if rest and not precomputes else None
        op.save(ctx, call, *gradients, factor)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (precomputed, wanted, kernels, dtypes), upstream = ctx.plan, dense(upstream)
        d_queries, d_entities, d_bias, factor, *tensors = ctx.saved_tensors
        # Precomputed gradients are constants, so they will not do if they are to be differentiated again.
        if not precomputed or torch.is_grad_enabled():
            call = ctx.op.restore(ctx, tensors, upstream)
            call.wanted, call.gradient_dtype = wanted, None
            return None, *placed(LOSS_PASS.formula(call) if precomputed else LOSS_PASS(call), wanted)
        gradients = d_queries, d_entities, d_bias
        is_plain = kernels is not None and type(upstream) is Tensor and mode_of((upstream,)) != "transformed"
        is_rounded = d_entities is not None and d_entities.dtype is not torch.float32
        if is_rounded and not (is_plain and abs(math.frexp(upstream.item())[0]) in (0, 0.5)):
            # Any factor but a power of two would round the table's gradient a second time.
            call = ctx.op.restore(ctx, tensors, upstream)
            call.wanted, call.gradient_dtype = [False, True, False], None
            d_queries, d_bias = (None if part is None else part * upstream for part in (d_queries, d_bias))
            return None, d_queries, *LOSS_PASS(call), d_bias
        if not is_plain:
            upstream = upstream if factor is None else upstream * factor
            return None, *[None if part is None else part * upstream for part in gradients]
        return None, *kernels.scale_gradients(gradients, upstream, factor, dtypes, not graph_is_retained())


CROSS_ENTROPY, BCE_LOSS = (
    Op(name, LossCall, kernel=lambda kernels, call: _pass(kernels, call)[0], formula=loss_formula, rule=_Loss)
    for name in ("cross_entropy", "bce_loss")
)
