"""The ops' options, and what each means in numbers."""

import torch
from torch import Tensor

from ..runtime.checks import check_choice

ACTIVATIONS = (None, "sigmoid", "tanh")
REDUCTIONS = ("mean", "sum", "none")
SMOOTHING_RULES = ("torch", "conve", "pykeen")

# The share of the rivals that are level with the target that count against it.
TIE_SHARES = {"optimistic": 0.0, "realistic": 0.5, "pessimistic": 1.0}
TIES = (*TIE_SHARES, "bounds")


def check_loss_options(label_smoothing: float, smoothing_rule: str, reduction: str) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    check_choice("smoothing_rule", smoothing_rule, SMOOTHING_RULES)
    check_choice("reduction", reduction, REDUCTIONS)


def smoothed_labels(label_smoothing: float, smoothing_rule: str, num_entities: int) -> tuple[float, float]:
    """(a, b), where a label y in {0, 1} becomes a * y + b."""
    if label_smoothing == 0:
        return 1.0, 0.0
    if smoothing_rule == "pykeen":
        floor = label_smoothing / max(num_entities - 1, 1)
        return 1 - label_smoothing - floor, floor
    return 1 - label_smoothing, (1 if smoothing_rule == "conve" else label_smoothing) / max(num_entities, 1)


def rank_from_counts(counts: Tensor, target_scores: Tensor, ties: str) -> Tensor:
    """`counts` is [3, B]: the rivals above the target, level with it, and unordered."""
    above, level, unordered = (counts.cpu() if counts.is_mps else counts).double()  # that device has no float64
    ranks = torch.stack([above, above + level]) if ties == "bounds" else above.add(level, alpha=TIE_SHARES[ties])
    return ranks.add_(1).masked_fill(unordered.logical_or(target_scores.isnan().to(ranks.device)), torch.nan)
