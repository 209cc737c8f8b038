"""`prepare`: a snapshot of the entity table, for answering a few queries at a time."""

import torch
from torch import Tensor

from ..arguments.metrics import check_metric
from ..kernels import kernels_of
from ..prepared import Codes, Prepared
from ..runtime.backends import backend
from ..runtime.checks import check_floats
from ..runtime.modes import can_be_kept


def prepare(entities: Tensor, *, metric: str = "dot") -> Prepared:
    """A copy of the table, with its 8-bit codes, that `rank` and `topk` take in the table's place.

    Their results are the same, but a call reads a quarter of the memory. Later changes to `entities` do not reach it.
    """
    check_floats("entities", entities, ("N", "d"))
    check_metric(metric, entities.shape[1])
    prepared = Prepared(entities.detach().clone(memory_format=torch.contiguous_format), metric)
    codes_of(prepared)
    return prepared


def codes_of(entities: Tensor | Prepared, among: Tensor | None = None) -> tuple[Tensor | None, str]:
    """A prepared table's `Codes` for the backend in use, as two arguments of an op. They are made when first needed."""
    if not isinstance(entities, Prepared) or among is not None:
        return None, ""
    table = entities.entities
    name = backend(table.device)
    codes = entities.codes.get(name)
    if codes is None and name != "reference" and table.dtype != torch.float64 and can_be_kept(table):
        codes = kernels_of(table).prepare(table, entities.metric)
        # If another thread has just switched backends, these are not the named one's.
        if codes is not None and codes.maker.startswith(name):
            entities.codes[name] = codes
    return (None, "") if codes is None else (codes.data, codes.maker)


def packed_codes(data: Tensor | None, maker: str) -> Codes | None:
    return None if data is None else Codes(data, maker)
