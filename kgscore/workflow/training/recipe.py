"""Everything that determines a training run, apart from its data."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ...answers import sort_pairs
from ...arguments import METRICS
from ...arguments.operands import MOST_COLUMNS
from ...graph import Graph
from ...kernels import bfloat16_is_faster
from ...models import GCN, CompGCN, ComplEx, Decoder, DistMult, LinkPredictor, RotatE, TransE
from ...runtime.checks import check_choice, check_count
from ...runtime.rows import zeros_table
from ..data.dataset import Dataset
from ..data.holdout import Holdout

Device = torch.device | str
Model = Literal["distmult", "complex", "transe", "rotate"]
Encoder = Literal["none", "gcn", "compgcn"]
Loss = Literal["ce", "bce"]
Precision = Literal["auto", "float32", "bfloat16"]
Negatives = int | Literal["auto", "all"]

MODELS, LOSSES = get_args(Model), get_args(Loss)
# Under BCE, the distance at which TransE or RotatE gives a triple even odds.
MARGIN = 2.0
# Unless `new_trainer` has chosen, each query is scored against all entities up to this many, and else against a sample.
MOST_FOR_ALL, DEFAULT_NEGATIVES = 100_000, 500

CHOICES = {"model": MODELS, "encoder": get_args(Encoder), "loss": LOSSES, "p": (1, 2), "precision": get_args(Precision)}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {"transe": {"n3": 0.0}, "rotate": {"n3": 0.0, "p": 1}}
# Each option must be below its limit, which is the most that torch, the kernels or the model file can take.
_LIMITS = {
    "dim": MOST_COLUMNS + 1,
    **dict.fromkeys(("epochs", "patience", "batch_size"), 1e100),  # `weights_only` refuses a very long integer
    **dict.fromkeys(("lr", "n3", "relation_weight", "anchor_weight"), torch.finfo(torch.float32).max),
    **dict.fromkeys(("label_smoothing", "average"), 1),
    **dict.fromkeys(("seed", "negatives"), 2**63),
    "holdout": 0.5,
    "n3_power": 2,
}
# The words that a numeric option takes too.
WORDS = {"negatives": ("auto", "all"), "holdout": ("auto",)}
_LEAST_COUNTS = {"dim": 1, "epochs": 1, "patience": 1, "batch_size": 1, "negatives": 1, "seed": 0}

# A saved recipe that lacks an option takes this value, which gives the behaviour from before the option existed.
# Every new option needs an entry here, and the model file then needs no new version.
OPTIONS_ADDED_LATER: dict[str, Any] = {"precision": "float32", "negatives": "all", "holdout": "auto"}  # in 0.2.0
OPTIONS_ADDED_LATER |= {"relation_weight": 0.0, "anchor_weight": 0.0, "average": 0.0, "n3_power": 1.0}


class ModelOptions(TypedDict, total=False):
    """The fields of `Recipe` apart from `model`, as keywords."""

    encoder: Encoder
    loss: Loss
    dim: int
    epochs: int
    patience: int
    batch_size: int
    lr: float
    n3: float
    label_smoothing: float
    p: Literal[1, 2]
    seed: int
    precision: Precision
    negatives: Negatives
    holdout: Holdout
    relation_weight: float
    anchor_weight: float
    average: float
    n3_power: float


class RecipeOptions(ModelOptions, total=False):
    """The fields of `Recipe`, as keywords."""

    model: Model


@dataclass(frozen=True)
class Recipe:
    """The options of a training run. `Recipe.of` fills in fixed defaults, and `new_trainer` ones that suit the graph.

    Attributes:
        model: The decoder.
        encoder: A graph convolution over the training triples; "compgcn" also sees their relations.
        loss: Cross-entropy for each triple, or binary cross-entropy for each distinct query with all its answers.
        dim: The number of reals in a vector, so twice the complex dimensions of ComplEx or RotatE.
        epochs: The most epochs.
        patience: The number of epochs without a better validation MRR after which the run stops.
        batch_size: The number of queries in a step.
        lr: Adagrad's learning rate.
        n3: The weight of the N3 penalty.
        label_smoothing: The share of the label that is spread over all candidates.
        p: The norm of TransE, or of RotatE, whose own default is 1.
        seed: The seed of the split, the weights, the batches and the negatives.
        precision: What the loss's dot products may round their inputs to. "auto" is bfloat16 where that is faster.
        negatives: The number of entities that a step samples, or "all". "auto" follows the graph's sizes.
        holdout: The share held out for validation, and again for test; "auto" is a tenth, at most 20,000.
        relation_weight: The weight of predicting the relation of (head, ?, tail); 0 turns it off.
        average: The memory of the weights' moving average, as a share of the steps so far; 0 turns it off.
        anchor_weight: Under cross-entropy, the weight of ranking each answer above the query's own entity.
        n3_power: An entity's share of the N3 penalty is its number of examples to this power.
    """

    model: Model = "complex"
    encoder: Encoder = "none"
    loss: Loss = "ce"
    dim: int = 256
    epochs: int = 100
    patience: int = 10
    batch_size: int = 500
    lr: float = 0.1
    n3: float = 0.01
    label_smoothing: float = 0.0
    p: Literal[1, 2] = 2
    seed: int = 0
    precision: Precision = "float32"
    negatives: Negatives = "auto"
    holdout: Holdout = "auto"
    relation_weight: float = 0.0
    average: float = 0.0
    anchor_weight: float = 0.0
    n3_power: float = 1.0

    @staticmethod
    def of(model: Model = "complex", **options: Unpack[ModelOptions]) -> "Recipe":
        """Makes a recipe with a model's defaults, apart from the fields that are given.

        Examples:
            >>> recipe = Recipe.of("rotate", dim=64)
            >>> recipe.dim, recipe.p, recipe.lr
            (64, 1, 0.03)
        """
        rate = {"lr": 0.03} if model == "rotate" and options.get("loss", "ce") == "ce" else {}
        return Recipe(model, **{**_MODEL_DEFAULTS.get(model, {}), **rate, **options})

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _checked_option(name, value))
        if self.model in ("complex", "rotate") and self.dim % 2:
            raise ValueError(f"dim counts reals, so it must be even for the model {self.model}, got {self.dim}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(OPTIONS_ADDED_LATER | state)

    def for_graph(self, dataset: Dataset, device: Device = "cpu") -> "Recipe":
        """Settles an "auto" in `negatives` by the graph's size, and one in `precision` by the device."""
        negatives: Negatives = "all" if len(dataset.entities) <= MOST_FOR_ALL else DEFAULT_NEGATIVES
        recipe = replace(self, negatives=negatives) if self.negatives == "auto" else self
        if self.precision != "auto":
            return recipe
        is_faster = METRICS[self.decoder().metric].is_product and bfloat16_is_faster(torch.device(device))
        return replace(recipe, precision="bfloat16" if is_faster else "float32")

    @property
    def updates_rows(self) -> bool:
        """Whether a step changes only the rows that it looked up. Through an encoder, every row has a gradient."""
        return isinstance(self.negatives, int) and self.encoder == "none"

    def decoder(self) -> Decoder:
        """Returns a new decoder of this recipe's model."""
        # With halves, the real and imaginary parts are contiguous, which torch's elementwise kernels need.
        # RotatE's metric reads interleaved pairs, and would copy a table in halves at every step.
        products = {"distmult": DistMult(), "complex": ComplEx("halves")}
        return (products | {"transe": TransE(self.p), "rotate": RotatE(self.p)})[self.model]

    def weight_shapes(self, dataset: Dataset) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that `build` would allocate, by its name, in the order of the optimiser's state."""
        shapes: dict[str, tuple[int, ...]] = {
            "entities.weight": (len(dataset.entities), self.dim),
            "relations.weight": (2 * len(dataset.relations), self.decoder().relation_width(self.dim)),
        }
        with torch.device("meta"):
            layers = encoder.named_parameters("encoder") if (encoder := self._encoder(1)) else ()
        return shapes | {name: tuple(weight.shape) for name, weight in layers}

    def _encoder(self, num_relations: int) -> nn.Module | None:
        if self.encoder == "compgcn":  # the tables start near 0, where a batch norm would blow up their noise
            return CompGCN([self.dim] * 2, num_relations, batch_norm=False, residual=True)
        return GCN([self.dim] * 3, residual=True) if self.encoder == "gcn" else None

    def build(self, dataset: Dataset, weights: dict[str, Tensor] | None = None) -> LinkPredictor:
        """Builds the model on the CPU, with an inverse for each relation. An encoder sees only the training triples.

        It draws new weights, or else uses the tensors of `weights`, a `state_dict`, without a copy.
        """
        count, kinds, train = len(dataset.entities), len(dataset.relations), dataset.train
        encoder, graph = self._encoder(kinds), training_graph(dataset) if self.encoder == "gcn" else None
        if self.encoder == "compgcn":
            graph = Graph(train[:, ::2].T, count, edge_type=train[:, 1], num_relations=kinds)
        # `LinkPredictor` draws its table twice, which takes seconds for a large one, so it gets a stand-in of one row.
        replaces = bool(weights) or self.updates_rows
        sizes = 1 if replaces else count, kinds, self.dim
        model = LinkPredictor(self.decoder(), *sizes, encoder, graph=graph, reciprocal=True)
        if replaces:
            model.entities = nn.Embedding.from_pretrained(zeros_table((count, self.dim)), freeze=False)
            model.num_entities = count
        if weights:
            model.load_state_dict(weights, assign=True)
            return model
        for table in (model.entities,) if self.model == "rotate" else (model.entities, model.relations):
            nn.init.normal_(table.weight, std=1e-3)  # RotatE's phases stay spread around the circle
        if self.model in ("transe", "rotate") and self.loss == "bce":
            # Entities start so far apart that a query's wrong answers weigh about as much as its right one. If they are
            # closer, their first gradients fill Adagrad's sums, and the later steps are too small to learn.
            distance = MARGIN + math.log(count)
            nn.init.normal_(model.entities.weight, std=distance / (self.dim if self.p == 1 else (2 * self.dim) ** 0.5))
        return model


def _checked_option(name: str, value: Any) -> Any:
    """The value as a plain str, int or float. A model file can hold no other type, such as NumPy's or a tensor."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool):
        raise TypeError(f"{name} must not be a bool, got {value}")
    choices: Any = CHOICES.get(name) or WORDS.get(name, ())
    if name in CHOICES or value in choices:
        check_choice(name, value, choices)
        return choices[choices.index(value)]
    if name in _LEAST_COUNTS:
        check_count('negatives, unless it is "all",' if name == "negatives" else name, value, _LEAST_COUNTS[name])
    elif not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= value < _LIMITS[name]:
        raise ValueError(f"{name} must be {f'below {_LIMITS[name]}' if value >= 0 else 'at least 0'}, got {value}")
    return int(value) if name in _LEAST_COUNTS else float(value)


def training_graph(dataset: Dataset) -> Graph:
    """One edge each way between entities that a training triple links."""
    heads, _, tails = dataset.train.unbind(1)
    edges = torch.stack(sort_pairs(torch.cat([heads, tails]), torch.cat([tails, heads])))
    return Graph(edges, len(dataset.entities), self_loops=True)
