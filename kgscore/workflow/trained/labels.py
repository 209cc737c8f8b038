"""Reads a table of names and their labels."""

import csv
from collections.abc import Container, Iterator
from itertools import chain, islice
from pathlib import Path

from ..data.file_names import open_bytes
from ..data.text import ReadError, cell_text, check_text, clean_rows, long_cells, split_lines, text_lines

_SEPARATORS = "\t,;"
_SAMPLED_LINES = 200


def read_labels(path: Path, names: Container[str]) -> dict[str, str]:
    """Does the work of `TrainedModel.read_labels`. It keeps only the labels of `names`, so the file may be huge."""
    labels: dict[str, str] = {}
    try:
        with open_bytes(path) as file, long_cells():
            for name, label in _pairs(text_lines(file), names):
                if label and name in names:
                    labels.setdefault(name, label)
    except ReadError as error:
        raise ValueError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None
    if not labels:
        raise ValueError(
            f"{path}: no row has one of the model's names in its first column and a label in its second, "
            "with a tab, a comma or a semicolon between them"
        )
    return labels


def _pairs(lines: Iterator[str], names: Container[str]) -> Iterator[tuple[str, str]]:
    """The first two cells of each row. The separator is the one that leaves the most known names in the first cells."""
    sample = list(islice(lines, _SAMPLED_LINES))

    def votes(separator: str) -> tuple[int, int]:
        rows = [row.cells for row in clean_rows(split_lines(sample, separator), separator) if len(row.cells) > 1]
        return sum(cells[0] in names for cells in rows), len(rows)

    separator = max(_SEPARATORS, key=votes)
    rows = split_lines(chain(sample, lines), separator)
    try:
        for cells in rows:
            check_text("".join(cells[:2]), getattr(rows, "line_num", None))
            if len(cells) > 1:
                yield cell_text(cells[0], separator), cell_text(cells[1], separator)
    except csv.Error as error:
        raise ReadError(f"bad quoting ({error})", getattr(rows, "line_num", None)) from None
