"""Decoders, whole models and their evaluation, on top of the ops."""

from .compgcn import CompGCN
from .decoder import Decoder
from .decoders import ComplEx, DistMult, TransE
from .evaluation import evaluate
from .gcn import GCN, GCNLayer
from .link_predictor import LinkPredictor
from .metrics import Metrics
from .negatives import SharedNegatives
from .rotate import RotatE, self_adversarial_loss

__all__ = [
    "GCN",
    "CompGCN",
    "ComplEx",
    "Decoder",
    "DistMult",
    "GCNLayer",
    "LinkPredictor",
    "Metrics",
    "RotatE",
    "SharedNegatives",
    "TransE",
    "evaluate",
    "self_adversarial_loss",
]
