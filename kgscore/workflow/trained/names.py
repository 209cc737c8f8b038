"""Turns a user's names into ids, and says which names the model lacks."""

import difflib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from ..data.folders import read_lines
from ..data.text import cell_text

_NAMES_SHOWN = 5  # in a message about unknown names

Names = Iterable[str] | str | os.PathLike[str]  # or the path of a file with one on each line


def check_names(*groups: tuple[str, list[str], dict[str, int]]) -> None:
    """Refuses unknown names in one message. A group is a kind, such as "entity", some names, and the known ones."""
    unknown = [(kind, _unknown(kind, names, ids), ids) for kind, names, ids in groups]
    if lacks := [_describe_unknown(kind, names, ids) for kind, names, ids in unknown if names]:
        raise ValueError("; and ".join(lacks))


def relation_ids_of(names: Iterable[str] | str, ids: dict[str, int]) -> Tensor:
    """The ids of one relation's name, or of several."""
    names = [names] if isinstance(names, str) else list(names)
    check_names(("relation", names, ids))
    return torch.tensor([ids[name] for name in names], dtype=torch.int64)


def among_ids(among: Names | None, ids: dict[str, int], stacklevel: int = 3) -> Tensor | None:
    """The ids of the entities that `among` names. A warning counts the unknown names, unless all are unknown."""
    if among is None:
        return None
    if isinstance(among, (str, os.PathLike)):
        # A spreadsheet puts quotes around a name with a comma in it.
        among = [line if line in ids else cell_text(line, "\t") for line in read_lines(Path(among))]
    if not (names := list(among)):
        raise ValueError("among must have at least one name, got none")
    unknown = _unknown("entity", names, ids)
    if not (found := [ids[name] for name in names if name in ids]):
        raise ValueError(_describe_unknown("entity", unknown, ids))
    if unknown:
        warnings.warn(f"{_describe_unknown('entity', unknown)}; among goes on with the rest", stacklevel=stacklevel)
    return torch.tensor(found)


def _unknown(kind: str, names: list[str], ids: dict[str, int]) -> list[str]:
    """The distinct names that `ids` lacks."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"names are text, but the {kind} is the {type(name).__name__} {name!r}")
    return list(dict.fromkeys(name for name in names if name not in ids))


def _describe_unknown(kind: str, unknown: list[str], known: Iterable[str] = ()) -> str:
    """Counts the unknown names, shows some, and suggests the `known` names that are nearest to the first."""
    folded, first = {name.casefold(): name for name in known}, unknown[0].casefold()
    near = difflib.get_close_matches(first, folded, 3) or [key for key in folded if first in key][:3]
    hint = f"did you mean {' or '.join(repr(folded[key]) for key in near)}?" if near else ""
    if len(unknown) == 1:
        return f"the model has no {kind} named {unknown[0]!r}{hint and '; ' + hint}"
    shown = ", ".join(map(repr, unknown[:_NAMES_SHOWN])) + ", ..." * (len(unknown) > _NAMES_SHOWN)
    return f"the model lacks {len(unknown):,} of the {kind} names: {shown}{hint and '; for the first, ' + hint}"
