"""`cross_entropy`: softmax over all entities."""

from torch import Tensor

from ..answers import Answers
from ..arguments import Bias, Operands
from .loss import loss_call, loss_op

CROSS_ENTROPY = loss_op(
    "cross_entropy(Tensor queries, Tensor entities, Tensor? bias, Tensor? starts, Tensor? ends, Tensor? ids, "
    "bool softmax, str metric, SymInt first_id, SymInt? whole_table, ScalarType? autocast, "
    "float label_smoothing, str smoothing_rule, str reduction) -> Tensor"
)


def cross_entropy(
    queries: Tensor,
    entities: Tensor,
    target: Tensor | Answers,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` on the logits that `score` would give, without storing them all.

    Args:
        target: an id per query, or `Answers` for a uniform target over each query's answers. A query with none adds 0.
        reduction: ``"mean"`` over the B queries, ``"sum"`` or ``"none"``.
    """
    operands = Operands(queries, entities, metric, bias, among, sparse_grad=sparse_grad)
    return CROSS_ENTROPY(
        loss_call(True, operands, operands.targets("target", target), label_smoothing, "torch", reduction)
    )
