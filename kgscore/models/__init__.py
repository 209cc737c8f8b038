"""Decoders, whole models and their evaluation, on top of the ops."""

from .compgcn import CompGCN  # noqa: F401
from .decoder import Decoder  # noqa: F401
from .decoders import ComplEx, DistMult, TransE  # noqa: F401
from .evaluation import evaluate  # noqa: F401
from .gcn import GCN, GCNLayer  # noqa: F401
from .link_predictor import LinkPredictor  # noqa: F401
from .metrics import Metrics  # noqa: F401
from .negatives import SharedNegatives  # noqa: F401
from .rotate import RotatE, self_adversarial_loss  # noqa: F401
