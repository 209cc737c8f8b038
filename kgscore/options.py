"""The types of the ops' options, for editors and type checkers.

A decoder's methods pass their keywords on to the op of the same name. Each `TypedDict` here lists one op's keywords,
apart from `metric`, which the decoder sets.
"""

from typing import TYPE_CHECKING, Literal, TypedDict

from torch import Tensor

if TYPE_CHECKING:
    from .answers import Answers

Metric = Literal["dot", "l1", "l2", "modulus"]
Activation = Literal["sigmoid", "tanh"]
Reduction = Literal["mean", "sum", "none"]
SmoothingRule = Literal["torch", "conve", "pykeen"]
Ties = Literal["optimistic", "realistic", "pessimistic", "bounds"]
Side = Literal["head", "tail"]
Message = Literal["mul", "add", "complex"]
Reduce = Literal["sum", "max", "min"]
Norm = Literal["both", "right", "none", "weighted"]
Layout = Literal["interleaved", "halves"]

Bias = Tensor | float | None


class ScoreOptions(TypedDict, total=False):
    """The keywords of `kgscore.score`."""

    activation: Activation | None
    bias: Bias
    among: Tensor | None
    sparse_grad: bool


class LossOptions(TypedDict, total=False):
    """The keywords that both losses have."""

    weights: Tensor | None
    exclude: "Answers | None"
    label_smoothing: float
    reduction: Reduction
    bias: Bias
    among: Tensor | None
    sparse_grad: bool


class CrossEntropyOptions(LossOptions, total=False):
    """The keywords of `kgscore.cross_entropy`."""

    ignore_index: int


class BceLossOptions(LossOptions, total=False):
    """The keywords of `kgscore.bce_loss`."""

    smoothing_rule: SmoothingRule


class TopkOptions(TypedDict, total=False):
    """The keywords of `kgscore.topk`."""

    exclude: "Answers | None"
    bias: Bias
    among: Tensor | None


class RankOptions(TopkOptions, total=False):
    """The keywords of `kgscore.rank`."""

    ties: Ties


class ScoreCandidatesOptions(TypedDict, total=False):
    """The keywords of `kgscore.score_candidates`."""

    bias: Bias
    sparse_grad: bool
