"""Shows that a whole model is stock, and finds its row. These checks are cheap enough to repeat at every step."""

import inspect
import math
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

from pykeen import models
from pykeen.nn import Embedding, TextRepresentation
from pykeen.regularizers import Regularizer
from torch import nn

from ...runtime.modes import autocast_dtype
from ..stock import are_stock_functions, is_dense, is_stock, library_class
from .fallback import NotFused, require_method
from .form import REAL_DTYPES, Row
from .rows import NOT_SCORING, row_of

# The models whose scores are their interaction on `_get_representations`, each subclass before its base.
_MODELS = [
    getattr(models, name) for name in ("InductiveNodePieceGNN", "InductiveERModel", "ERModel") if hasattr(models, name)
]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_RANDOM_LAYERS = (
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
    nn.Dropout,
    nn.RReLU,
)
# The layers of torch that keep no state in evaluation mode and treat each row alone, beside its activations.
_ROWWISE_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Flatten, nn.Identity)
_ROWWISE_LAYERS += (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, *_BATCH_NORMS, *_RANDOM_LAYERS)


def model_row(model: Any, side: str) -> Row:
    """Raises `NotFused` unless everything between the ids and the scores is torch's, PyKEEN's or kgscore's."""
    require_method(models.ERModel, "_get_representations", "h", "r", "t", "mode")
    require_method(models.ERModel, "_get_entity_len", "mode")
    kind = library_class(model)
    kinds = [kind] if kind.__module__.startswith(__package__) else _MODELS
    if not is_stock(model, *kinds, apart_from=NOT_SCORING):
        raise NotFused(f"{type(model).__name__} is no ERModel, or has a hook or scoring code of its own")
    row = row_of(model.interaction, side)
    for part in _scoring_parts(model):
        _check_part(part)
    weight = next(model.parameters(), None)
    rounds = weight is not None and autocast_dtype(weight) is not None
    if rounds and not (row.ignores_autocast and all(isinstance(part, Embedding) for part in representations(model))):
        raise NotFused(f"under autocast, PyKEEN may round the scores of {type(model).__name__} in its own way")
    return row


def _scoring_parts(model: Any) -> Iterator[nn.Module]:
    for name, child in model.named_children():
        if name not in ("loss", "weight_regularizers"):
            yield from _parts(child)


def _functions(part: nn.Module) -> Iterator[tuple[str, Any]]:
    """The attributes that a module may call while it scores, such as a normaliser, with their names."""
    for name, value in vars(part).items():
        if callable(value) and not name.endswith(("initializer", "constrainer")):
            yield name, value


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not isinstance(module, Regularizer):
        for child in module.children():
            yield from _parts(child)


def _check_part(part: Any) -> None:
    if type(part) is nn.ModuleList:  # which is never called
        return
    # Any penalty will do, since it is given the same vectors at the same times.
    apart_from = ("forward",) if isinstance(part, Regularizer) else NOT_SCORING
    kind, name = library_class(part), type(part).__name__
    if kind is nn.Module or not is_stock(part, kind, apart_from=apart_from):
        raise NotFused(f"the model's {name} has a hook, or code that is not PyKEEN's or torch's")
    for attribute, value in _functions(part):
        if not (isinstance(value, Hashable) and are_stock_functions(value)):
            raise NotFused(f"the {attribute} of the model's {name} is not PyKEEN's or torch's")
    for weight in part.parameters(recurse=False):
        if not is_dense(weight, weight.dim(), REAL_DTYPES):
            raise NotFused(f"the model's {name} has weights that are not plain float32 or float64")
    if getattr(part, "max_norm", None) is not None and isinstance(part, (nn.Embedding, nn.EmbeddingBag)):
        raise NotFused("an embedding has a max_norm, so that each lookup changes it")


def require_rowwise(model: Any) -> None:
    """Raises `NotFused` unless an id's vector is the same in any batch and at any call, dropout aside.

    Evaluation and sampled negatives need that, because they fetch vectors in other batches than PyKEEN. No sample can
    show it: a text encoder pads to the batch's longest label, which may be rare, and a quantiser learns from each call.
    """
    for part in _scoring_parts(model):
        if not _is_rowwise(part):
            raise NotFused(f"the output of the model's {type(part).__name__} may depend on the batch or on past calls")


def _is_rowwise(part: Any) -> bool:
    kind, axes = library_class(part), [_axis(function) for _, function in _functions(part)]
    if kind.__module__ == nn.modules.activation.__name__:
        axes.append(0 if kind in (nn.MultiheadAttention, nn.Softmax2d) else getattr(part, "dim", -1))
    elif kind.__module__.startswith("torch.") and kind not in _ROWWISE_LAYERS:
        return False
    if isinstance(part, _BATCH_NORMS) and part.running_mean is None:
        return False
    if isinstance(part, TextRepresentation) or vars(part).get("restrict_k_hop"):
        return False
    vector_axes = len(vars(part).get("shape", "d"))
    return all(isinstance(axis, int) and axis != 0 and axis >= -vector_axes for axis in axes)


@lru_cache(maxsize=256)
def _axis(function: Any) -> Any:
    """The `dim` along which a function works. It is -1 if there is none, and None if the function may be random."""
    try:
        options = {name: option.default for name, option in inspect.signature(function).parameters.items()}
    except ValueError:  # torch's built-in functions have no signature
        options = getattr(function, "keywords", {})
    return None if "training" in options else options.get("dim", -1)


def representations(model: Any) -> list[Any]:
    return [*model.entity_representations, *model.relation_representations]


def width(parts: Any) -> int:
    """How many reals the widest of some representations has for one id."""
    return max((math.prod(part.shape) * (1 + getattr(part, "is_complex", False)) for part in parts), default=0)


def depends_on_batch(module: nn.Module) -> bool:
    """Whether dropout or batch norm is active, so that the results depend on how rows are split among calls."""
    return any(
        part.training and isinstance(part, _BATCH_NORMS + _RANDOM_LAYERS) and getattr(part, "p", None) != 0
        for part in module.modules()
    )


def only_looks_up(representation: Any) -> bool:
    """Whether a representation's vectors, and the loss, are the same however its rows are split among calls."""
    if not isinstance(representation, Embedding) or representation.normalizer is not None:
        return False
    regularizer = representation.regularizer
    return not (depends_on_batch(representation) or (regularizer is not None and regularizer.training))


def has_plain_gradient(embedding: Any) -> bool:
    """Whether a row's gradient is the dense sum of those of its uses."""
    tables = [child for child in embedding.children() if isinstance(child, nn.Embedding)]
    return all(table.padding_idx is None and not (table.sparse or table.scale_grad_by_freq) for table in tables)
