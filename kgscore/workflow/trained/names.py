"""Turns a user's names into ids, says which names the model lacks, and reads their labels."""

import csv
import difflib
import os
import warnings
from collections.abc import Container, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data import files

_NAMES_SHOWN = 5  # in a message about unknown names

Names = Iterable[str] | str | os.PathLike[str]  # or the path of a file with one on each line


def ids_of(*groups: tuple[str, Iterable[str] | str, dict[str, int]]) -> list[Tensor]:
    """Numbers each group: a kind such as "entity", a name or several, and the known ids. One error covers them all."""
    listed = [(kind, [names] if isinstance(names, str) else list(names), ids) for kind, names, ids in groups]
    if lacks := [_describe_unknown(kind, x, ids) for kind, names, ids in listed if (x := _unknown(kind, names, ids))]:
        raise ValueError("; and ".join(lacks))
    return [torch.tensor([ids[name] for name in names], dtype=torch.int64) for _, names, ids in listed]


def among_ids(among: Names | None, ids: dict[str, int], stacklevel: int = 3) -> Tensor | None:
    """The ids of the entities that `among` names. A warning counts the unknown names, unless all are unknown."""
    if among is None:
        return None
    if isinstance(among, (str, os.PathLike)):
        # A spreadsheet puts quotes around a name with a comma in it.
        among = [line if line in ids else files.cell_text(line, "\t") for line in files.read_lines(Path(among))]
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


def read_labels(path: Path, names: Container[str]) -> dict[str, str]:
    """Does the work of `TrainedModel.read_labels`. It keeps only the labels of `names`, so the file may be huge."""
    labels: dict[str, str] = {}

    def votes(separator: str) -> tuple[int, int]:
        rows = [row.cells for row in files.sampled_rows(sample, separator) if len(row.cells) > 1]
        return sum(cells[0] in names for cells in rows), len(rows)

    try:
        with files.open_bytes(path) as file:
            sample = list(islice(lines := files.text_lines(file), files.SAMPLED_ROWS))
            separator = max("\t,;", key=votes)  # the one that leaves the most known names in the first cells
            rows: Any = files.split_lines(chain(sample, lines), separator)
            for cells in rows:
                files.check_text("".join(cells[:2]), rows.line_num)
                name, label = (files.cell_text(cell, separator) for cell in [*cells, "", ""][:2])
                if label and name in names:
                    labels.setdefault(name, label)
    except csv.Error as error:
        raise files.ReadError(f"bad quoting ({error})", rows.line_num).located(path) from None
    except files.ReadError as error:
        raise error.located(path) from None
    if not labels:
        raise ValueError(
            f"{path}: no row has one of the model's names in its first column and a label in its second, "
            "with a tab, a comma or a semicolon between them"
        )
    return labels
