"""Subclasses of PyKEEN's models, LCWA training loop and rank-based evaluator, on kgscore's kernels.

Only what is shown to be stock is fused. All else runs PyKEEN's own code, as docs/pykeen.md describes.
"""

from .evaluator import RankBasedEvaluator
from .models import ComplEx, DistMult, TransE
from .training import LCWATrainingLoop

__all__ = ["ComplEx", "DistMult", "LCWATrainingLoop", "RankBasedEvaluator", "TransE"]
