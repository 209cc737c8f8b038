"""PyKEEN's pipelines, training loops and rank-based evaluator, and three of its models, on kgscore's kernels.

Only what is shown to be unmodified is fused. All else runs PyKEEN's code, as docs/pykeen.md describes.
"""

from .evaluator import RankBasedEvaluator
from .models import ComplEx, DistMult, TransE
from .pipelines import (
    hpo_pipeline,
    hpo_pipeline_from_config,
    hpo_pipeline_from_path,
    pipeline,
    pipeline_from_config,
    pipeline_from_path,
    replicate_pipeline_from_config,
    replicate_pipeline_from_path,
)
from .sampled import SLCWATrainingLoop
from .training import LCWATrainingLoop

__all__ = [
    "ComplEx",
    "DistMult",
    "LCWATrainingLoop",
    "RankBasedEvaluator",
    "SLCWATrainingLoop",
    "TransE",
    "hpo_pipeline",
    "hpo_pipeline_from_config",
    "hpo_pipeline_from_path",
    "pipeline",
    "pipeline_from_config",
    "pipeline_from_path",
    "replicate_pipeline_from_config",
    "replicate_pipeline_from_path",
]
