"""Finds the `Formula` for one of PyKEEN's interactions, or for a whole model."""

from functools import partial
from typing import Any

import torch
from pykeen.nn import Embedding

from ....options import Side
from ....runtime.modes import autocast_dtype
from ...unmodified import library_class
from ..guards import NotFused, OtherVersion, representations, require_unmodified_model
from . import distances, networks, products
from .formula import Formula

# By name, so that a version of PyKEEN that lacks one of these interactions loses only that formula.
FORMULAS = {
    f"{name}Interaction": member
    for name, member in {**vars(products), **vars(distances), **vars(networks)}.items()
    if isinstance(member, type) and Formula in member.__mro__[1:] and not name.startswith("_")
}


def formula_of(interaction: Any, side: Side) -> Formula:
    """The formula of an unmodified interaction. Raises `NotFused` if there is none."""
    name = library_class(interaction).__name__
    try:
        if name == "ClampedInteraction":  # which the SimplE model puts around its interaction
            formula, limits = formula_of(interaction.base, side), interaction.clamp_score
            formula.activations += [] if limits is None else [partial(torch.clamp, min=limits[0], max=limits[1])]
            return formula
        if name not in FORMULAS:
            raise NotFused(f"the adapter has no query map for {type(interaction).__name__}")
        return FORMULAS[name](interaction, side)
    except AttributeError as error:
        raise OtherVersion(f"{name}.{error.name}") from error


def model_formula(model: Any, side: Side) -> Formula:
    """The formula that gives a model's scores. Raises `NotFused` if the model is modified or there is none."""
    require_unmodified_model(model)
    formula, weight = formula_of(model.interaction, side), next(model.parameters(), None)
    rounds = weight is not None and autocast_dtype(weight) is not None
    if rounds and not (formula.ignores_autocast and all(isinstance(e, Embedding) for e in representations(model))):
        raise NotFused(f"under autocast, PyKEEN may round the scores of {type(model).__name__} differently")
    return formula
