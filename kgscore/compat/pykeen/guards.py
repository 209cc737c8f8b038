"""Decides whether a job may be fused.

A guard raises `NotFused` with its reason, which is logged once where PyKEEN's code takes over. The guards on a model's
structure are cheap, and run at every step. The comparison of a sample with PyKEEN's values runs once for each run.
"""

import inspect
import logging
import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import torch
from pykeen import get_version, models
from pykeen.nn import Embedding, TextRepresentation
from pykeen.regularizers import Regularizer
from torch import Tensor, nn

from ..unmodified import agree, are_library_functions, is_dense, is_unmodified, library_class

_log_once = lru_cache(maxsize=1024)(logging.getLogger(__package__).log)

# With fewer multiply-adds than this, PyKEEN's broadcast is done before a kernel call has been checked.
# `python -m bench.pykeen_figures small` times the jobs on both sides of each limit that is derived from it.
_MIN_WORK = 400_000
# Building one query's dense labels, or its filter, takes PyKEEN as long as at least this number of multiply-adds.
WORK_PER_QUERY = 12_000
# The size of the sample whose scores are compared with PyKEEN's.
SAMPLE_RELATIONS, SAMPLE_ENTITIES = 4, 16

# No 16-bit dtypes: PyKEEN rounds those scores into ties that the kernels, which keep float32, would not see.
REAL_DTYPES, COMPLEX_DTYPES = (torch.float32, torch.float64), (torch.complex64, torch.complex128)

# The methods that a subclass may override and still be fused.
_RESETS = ("reset_parameters", "reset_parameters_", "_reset_parameters_")
_NOT_SCORING = ("entity_shape", "relation_shape", "post_parameter_update", "post_forward_pass", *_RESETS)
# The models whose scores are their interaction on `_get_representations`, each subclass before its base.
_MODEL_NAMES = ("InductiveNodePieceGNN", "InductiveERModel", "ERModel")
_MODELS = [getattr(models, name) for name in _MODEL_NAMES if hasattr(models, name)]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.Identity, nn.Flatten)
# With torch's activations, these are its layers that treat each row alone and keep no state in evaluation mode.
_ROWWISE = {nn.Embedding, nn.EmbeddingBag, nn.Linear, nn.Conv2d, nn.LayerNorm, *_BATCH_NORMS, *_DROPOUTS, *_CONTAINERS}


class NotFused(Exception):
    """Its text is the reason, worded to follow "... is not fused: "."""

    level = logging.WARNING

    def log(self, job: str) -> None:
        """Logs the reason, unless it has been logged for this job before."""
        _log_once(self.level, f"{job} is not fused: {self}.")


class TooSmall(NotFused):
    """PyKEEN's code is as fast, so this is no warning."""

    level = logging.INFO


class OtherVersion(NotFused):
    """The installed PyKEEN lacks something private that the adapter overrides or calls."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"PyKEEN {get_version()} lacks {missing}, which the adapter relies on")


def kernel_is_faster(work: float) -> bool:
    """Whether a kernel beats PyKEEN's code on a job of `work` multiply-adds."""
    return work >= _MIN_WORK


def require_method(host: type, name: str, *parameters: str, exactly: bool = False) -> None:
    """Requires PyKEEN's class to have a private method with these parameters, and with no others if `exactly`."""
    found, wanted = _parameters(getattr(host, name, None)), {"self", *parameters}
    if not (found == wanted if exactly else found >= wanted):
        raise OtherVersion(f"{host.__name__}.{name}({', '.join(parameters)})")


@lru_cache(maxsize=64)
def _parameters(method: Any) -> frozenset[str]:
    return frozenset(inspect.signature(method).parameters if callable(method) else ())


def require_unmodified(instance: Any, *classes: type, apart_from: tuple[str, ...] = _NOT_SCORING) -> None:
    """Requires an object to run only the code of one of `classes`, or by default of its own library class."""
    if not is_unmodified(instance, *(classes or [library_class(instance)]), apart_from=apart_from):
        raise NotFused(f"{type(instance).__name__} has a hook, or code that the adapter does not know")


def require_unmodified_model(model: Any) -> None:
    """Requires everything between the ids and the scores to be torch's, PyKEEN's or kgscore's code."""
    require_method(models.ERModel, "_get_representations", "h", "r", "t", "mode")
    require_method(models.ERModel, "_get_entity_len", "mode")
    require_unmodified(model, *([] if library_class(model).__module__.startswith(__package__) else _MODELS))
    for module in _scoring_modules(model):
        name = type(module).__name__
        if library_class(module) is nn.Module:
            raise NotFused(f"the model's {name} is not PyKEEN's or torch's")
        if type(module) is not nn.ModuleList:  # which is never called
            # A regulariser may have any penalty, since it is given the same vectors at the same times.
            require_unmodified(module, apart_from=("forward",) if isinstance(module, Regularizer) else _NOT_SCORING)
        for attribute, function in _functions(module).items():
            if not (isinstance(function, Hashable) and are_library_functions(function)):
                raise NotFused(f"the {attribute} of the model's {name} is not PyKEEN's or torch's")
        if not all(is_dense(weight, weight.dim(), REAL_DTYPES) for weight in module.parameters(recurse=False)):
            raise NotFused(f"the model's {name} has weights that are not plain float32 or float64")
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            raise NotFused("an embedding has a max_norm, so that each lookup changes it")


def _scoring_modules(
    parent: nn.Module, skipped: tuple[str, ...] = ("loss", "weight_regularizers")
) -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if name not in skipped:
            yield child
            yield from () if isinstance(child, Regularizer) else _scoring_modules(child, ())


def _functions(module: nn.Module) -> dict[str, Any]:
    """The attributes that a module may call while it scores, such as its normaliser."""
    attributes, others = vars(module).items(), ("initializer", "constrainer")
    return {name: value for name, value in attributes if callable(value) and not name.endswith(others)}


def require_rowwise(model: Any) -> None:
    """Requires an id's vector to be the same in any batch and at any call, dropout aside.

    Evaluation and sampled negatives need that, because they fetch vectors in other batches than PyKEEN. No sample can
    show it: a text encoder pads to the batch's longest label, which may be rare, and a quantiser learns from each call.
    """
    for module in _scoring_modules(model):
        if not _is_rowwise(module):
            raise NotFused(f"the output of the model's {type(module).__name__} may depend on its batch or past calls")


def _is_rowwise(module: Any) -> bool:
    kind, axes = library_class(module), list(map(_axis, _functions(module).values()))
    if kind.__module__ == nn.modules.activation.__name__:
        axes.append(0 if kind in (nn.MultiheadAttention, nn.Softmax2d) else getattr(module, "dim", -1))
    elif kind.__module__.startswith("torch.") and kind not in _ROWWISE:
        return False
    if kind in _BATCH_NORMS and module.running_mean is None:
        return False
    if isinstance(module, TextRepresentation) or vars(module).get("restrict_k_hop"):
        return False
    # A negative axis reaches the batch if it counts past the axes of one vector.
    return all(isinstance(axis, int) and 0 != axis >= -len(vars(module).get("shape", [1])) for axis in axes)


@lru_cache(maxsize=256)
def _axis(function: Any) -> Any:
    """The `dim` along which a function works. It is -1 if there is none, and None if the function may be random."""
    try:
        options = {name: option.default for name, option in inspect.signature(function).parameters.items()}
    except ValueError:  # torch's built-in functions have no signature
        options = getattr(function, "keywords", {})
    return None if "training" in options else options.get("dim", -1)


def representations(model: Any) -> list[Any]:
    """The model's representations of entities, and then of relations."""
    return [*model.entity_representations, *model.relation_representations]


def width(group: Any) -> int:
    """The number of reals for one id in the widest of a group of representations."""
    return max((math.prod(member.shape) * (1 + getattr(member, "is_complex", False)) for member in group), default=0)


def uses_dropout_or_batch_norm(parent: nn.Module) -> bool:
    """Whether either is active, so that the results depend on how rows are split among calls."""
    layers = (module for module in parent.modules() if isinstance(module, _BATCH_NORMS + _DROPOUTS))
    return any(layer.training and getattr(layer, "p", None) != 0 for layer in layers)


def only_looks_up(representation: Any) -> bool:
    """Whether a representation's vectors, and the loss, are the same however its rows are split among calls."""
    if not isinstance(representation, Embedding) or representation.normalizer is not None:
        return False
    return not (uses_dropout_or_batch_norm(representation) or getattr(representation.regularizer, "training", False))


def has_plain_gradient(representation: Any) -> bool:
    """Whether this is an `Embedding` in which a row's gradient is the dense sum of the gradients of its uses."""
    tables = [child for child in representation.children() if isinstance(child, nn.Embedding)]
    special = any(table.padding_idx is not None or table.sparse or table.scale_grad_by_freq for table in tables)
    return isinstance(representation, Embedding) and not special


def spread(length: int, device: torch.device, count: int = SAMPLE_ENTITIES) -> Tensor:
    """Up to `count` evenly spaced positions below `length`, the first and the last among them."""
    count = min(count, length)
    return torch.arange(count, device=device) * (length - 1) // max(count - 1, 1)


def varied_sample(relations: Tensor) -> Tensor:
    """The positions of a few queries to check: the first, the last, and some with different relations."""
    ordered, order = relations.sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1]
    middles = order[counts.cumsum(0) - 1 - counts // 2]
    chosen = middles[spread(len(middles), order.device, SAMPLE_RELATIONS)]
    return torch.cat([chosen, spread(len(order), order.device, 2)]).unique()


def require_agreement(fused: Tensor, expected: Tensor) -> None:
    """Requires a sample's fused values to be PyKEEN's, up to rounding."""
    if not agree(fused.detach(), expected.detach()):
        raise NotFused("the fused scores of a few triples differ from the model's own")


@contextmanager
def failures_as_reasons() -> Iterator[None]:
    """Turns an error in a check into `NotFused`. If the fault is the caller's, PyKEEN's code then reports it."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise NotFused(f"a check of a few scores raised {error!r}") from error


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restores the random state of the CPU and of `device` on exit."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def without_side_effects(model: Any) -> Iterator[None]:
    """For a check during training, which must leave no trace. Two uses in a row draw the same dropout masks.

    The modules work on copies of their buffers and weights, which batch norm, a regulariser or a quantiser updates in
    place. Embedding tables are large and only read, so they are not copied. The attributes are restored too, because
    R-GCN and CompGCN keep their last output, and the next step would train on that, without gradients.
    """
    attributes = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module in attributes:
            for kind in ("_buffers",) if isinstance(module, nn.Embedding) else ("_buffers", "_parameters"):
                tensors = vars(module)[kind].items()
                vars(module)[kind] = {name: None if old is None else old.detach().clone() for name, old in tensors}
        with forked_rng(model.device), failures_as_reasons():
            yield
    finally:
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
