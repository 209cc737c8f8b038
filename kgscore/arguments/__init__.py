"""The ops' arguments: checked once, and put in one form for the kernels and for the reference."""

from .metrics import METRICS, Metric
from .operands import Bias, Operands, Placement
from .options import ACTIVATIONS, TIE_SHARES, TIES, check_loss_options, rank_from_counts, smoothed_labels
from .views import IdSets, Labels, Slice

__all__ = [
    "ACTIVATIONS",
    "METRICS",
    "TIES",
    "TIE_SHARES",
    "Bias",
    "IdSets",
    "Labels",
    "Metric",
    "Operands",
    "Placement",
    "Slice",
    "check_loss_options",
    "rank_from_counts",
    "smoothed_labels",
]
