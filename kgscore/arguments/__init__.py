"""The ops' arguments: checked once, and put in the record that the kernels and the formulas read."""

from .calls import Call, CandidatesCall, LossCall, N3Call, QueryCall, RankingCall, ScoreCall, Slice
from .metrics import METRICS
from .operands import check_operands, ids_per_query, set_answers

__all__ = [
    "METRICS",
    "Call",
    "CandidatesCall",
    "LossCall",
    "N3Call",
    "QueryCall",
    "RankingCall",
    "ScoreCall",
    "Slice",
    "check_operands",
    "ids_per_query",
    "set_answers",
]
