"""The ops' arguments: checked once, and put in the record that the kernels and the formulas read."""

from .calls import Call, CandidatesCall, LossCall, N3Call, QueryCall, RankingCall, ScoreCall, Slice  # noqa: F401
from .metrics import METRICS  # noqa: F401
from .operands import check_operands, checked_targets, flattened, ids_of_answers  # noqa: F401
