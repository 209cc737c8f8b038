"""The standard summaries of a list of ranks."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """MRR, mean rank and Hits@k of a list of ranks. `evaluate` and `Metrics.from_ranks` make it.

    Attributes:
        ranks: the float64 ranks, on the CPU. `evaluate` lists one side's after the other's, in the order of `sides`.
        sides: the metrics of each side that was evaluated.

    Examples:
        >>> kgscore.Metrics.from_ranks(torch.tensor([1, 2, 4, 20]))
        Metrics(mrr=0.4500, mean_rank=6.7500, hits@1=0.2500, hits@3=0.5000, hits@10=0.7500)
    """

    ranks: Tensor
    sides: dict[str, "Metrics"] = field(default_factory=dict)

    @staticmethod
    def from_ranks(ranks: Tensor) -> "Metrics":
        """Summarises ranks from any source and of any shape, which start at 1. The result has no `head` or `tail`."""
        ranks = torch.as_tensor(ranks).detach().cpu().double().flatten()
        if ranks.numel() == 0:
            raise ValueError("ranks must hold at least one rank, got none")
        if ranks.isnan().any():
            raise ValueError(
                f"{int(ranks.isnan().sum())} of {len(ranks)} ranks are NaN, because a target's or a candidate's score "
                "is: the embeddings or the bias hold NaN or overflow"
            )
        if ranks.min() < 1:
            raise ValueError(f"ranks must start at 1, got {ranks.min().item():g}")
        return Metrics(ranks)

    @property
    def mrr(self) -> float:
        """The mean reciprocal rank."""
        return self.ranks.reciprocal().mean().item()

    @property
    def mean_rank(self) -> float:
        """The arithmetic mean of the ranks."""
        return self.ranks.mean().item()

    def hits(self, k: int) -> float:
        """Returns Hits@k: the fraction of the ranks that are at most `k`."""
        return (self.ranks <= k).double().mean().item()

    @property
    def head(self) -> "Metrics":
        """The metrics of the head queries alone."""
        return self._side("head")

    @property
    def tail(self) -> "Metrics":
        """The metrics of the tail queries alone."""
        return self._side("tail")

    def as_dict(self) -> dict[str, float]:
        """Returns `mrr`, `mean_rank`, `hits@1`, `hits@3` and `hits@10` by name."""
        return {"mrr": self.mrr, "mean_rank": self.mean_rank, **{f"hits@{k}": self.hits(k) for k in (1, 3, 10)}}

    def _side(self, side: str) -> "Metrics":
        if side not in self.sides:
            raise AttributeError(f"these metrics have no {side} side: it was not among the sides evaluated")
        return self.sides[side]

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={value:.4f}' for name, value in self.as_dict().items())})"
