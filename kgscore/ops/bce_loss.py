"""`bce_loss`: binary cross-entropy of every pair, against sparse labels."""

from torch import Tensor

from ..answers import Answers
from ..arguments import Bias, Operands
from .loss import loss_call, loss_op

BCE_LOSS = loss_op(
    "bce_loss(Tensor queries, Tensor entities, Tensor? bias, Tensor? starts, Tensor? ends, Tensor? ids, "
    "bool softmax, str metric, SymInt first_id, SymInt? whole_table, ScalarType? autocast, "
    "float label_smoothing, str smoothing_rule, str reduction) -> Tensor"
)


def bce_loss(
    queries: Tensor,
    entities: Tensor,
    answers: Answers,
    *,
    label_smoothing: float = 0.0,
    smoothing_rule: str = "torch",
    reduction: str = "mean",
    metric: str = "dot",
    bias: Bias = None,
    among: Tensor | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Binary cross-entropy on the logits that `score` would give, without storing them.

    Args:
        answers: the entities with label 1, for each query.
        smoothing_rule: what a label y becomes under a `label_smoothing` of e. ``"torch"``: (1-e) y + e/N.
            ``"conve"``: (1-e) y + 1/N. ``"pykeen"``: (1-e) y + e (1-y)/(N-1).
        reduction: ``"mean"`` over all B * N pairs, ``"sum"``, or ``"none"`` for each query's sum.
    """
    operands = Operands(queries, entities, metric, bias, among, sparse_grad=sparse_grad)
    return BCE_LOSS(
        loss_call(False, operands, operands.answers("answers", answers), label_smoothing, smoothing_rule, reduction)
    )
