"""Fused PyTorch kernels for knowledge-graph completion."""

from . import distributed, optim, reference
from .answer_index import AnswerIndex
from .answers import Answers
from .graph import Graph
from .models import (
    GCN,
    CompGCN,
    ComplEx,
    Decoder,
    DistMult,
    GCNLayer,
    LinkPredictor,
    Metrics,
    RotatE,
    SharedNegatives,
    TransE,
    evaluate,
    self_adversarial_loss,
)
from .ops import aggregate, bce_loss, cross_entropy, n3, prepare, rank, score, score_candidates, topk
from .prepared import Prepared
from .runtime.backends import available_backends, backend, use_backend
from .runtime.workspace import set_workspace_limit, workspace_limit
from .workflow import load_model, load_triples

__version__ = "0.3.0"

__all__ = [
    "GCN",
    "AnswerIndex",
    "Answers",
    "CompGCN",
    "ComplEx",
    "Decoder",
    "DistMult",
    "GCNLayer",
    "Graph",
    "LinkPredictor",
    "Metrics",
    "Prepared",
    "RotatE",
    "SharedNegatives",
    "TransE",
    "aggregate",
    "available_backends",
    "backend",
    "bce_loss",
    "cross_entropy",
    "distributed",
    "evaluate",
    "load_model",
    "load_triples",
    "n3",
    "optim",
    "prepare",
    "rank",
    "reference",
    "score",
    "score_candidates",
    "self_adversarial_loss",
    "set_workspace_limit",
    "topk",
    "use_backend",
    "workspace_limit",
]
