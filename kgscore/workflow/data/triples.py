"""Reads triples of names from files or from memory, and numbers the names in order of appearance."""

import csv
import os
import re
import warnings
from collections.abc import Container, Iterable
from itertools import chain, islice
from pathlib import Path
from types import NoneType
from typing import Any

from ...runtime.checks import check_choice
from . import doubts, formats
from .files import RDF_FORMATS, ReadError, format_suffix
from .formats import Table
from .layout import HEADER_HINT, SEPARATOR_HINT, Columns, Reading
from .numbering import SKIP_HINT, RowCollector, Triples, join

_PANDAS_HINT = ", but first see that read_csv had dtype=str and keep_default_na=False, which keep a name such as NA"
_SEVERAL_HINT = ". Options apply to every file, so if the files differ, start each with a header of known words"


def load_triples(
    path_or_frame: Any,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    separator: str | None = None,
    skip_incomplete: bool = False,
    weights: str | int | None = None,
    relations: Iterable[str] = (),
) -> Triples:
    """Reads triples in the order of their rows, repeats included, and numbers their names. `007` and `7` differ.

    A file's suffix chooses its format: RDF, Parquet, JSON lines, or else delimited text. Malformed input raises a
    ValueError with the file, the line and the cause. Where the first row or a column's role is in doubt, it names the
    option that settles it. A warning counts any rows left out.

    Args:
        path_or_frame: A path, a list of paths that make one graph, a pandas DataFrame, an array or a list of rows.
        columns: The head, relation and tail columns: a DataFrame's labels, or else names in the header or numbers
            counted from 1. By default a header of known words gives them, or else they are the first three.
        header: Whether the first row is a header. By default only a row of known words is.
        separator: The text between cells. By default it is a tab, a comma, a semicolon or a space.
        skip_incomplete: Drop and count the rows whose head, relation, tail or weight is missing or has a line break.
        weights: A column with a number of 0 or more for each row, given as one of `columns` is.
        relations: Names that are known to be relations. A first row that has one is taken for a triple.

    Examples:
        >>> triples = load_triples([("Ada", "knows", "Bram"), ("Bram", "knows", "Cleo")])
        >>> triples.ids.tolist(), triples.entities, triples.relations
        ([[0, 0, 1], [1, 0, 2]], ['Ada', 'Bram', 'Cleo'], ['knows'])
    """
    reading = Reading(columns=columns, header=header, separator=separator, skip_incomplete=skip_incomplete)
    reading["weights"] = weights
    source, notes, first = path_or_frame, list[str](), list[Any]()
    if not hasattr(source, "iloc"):  # the first item tells paths from rows, and the rest stay lazy
        items = iter(source if isinstance(source, Iterable) and not isinstance(source, str) else [source])
        first = list(islice(items, 1))
        source = chain(first, items)
    if first and isinstance(first[0], (str, os.PathLike)):
        paths = list(source)
        # A single triple, given in place of a list of them, is not mistaken for three paths.
        if len(paths) > 1 and all(isinstance(x, str) and "." not in x and not os.path.exists(x) for x in paths):
            raise TypeError("expected paths, a DataFrame, an array or a list of rows, but found a str")
        parts = read_files(dict.fromkeys(distinct_files(map(Path, paths)), reading), relations, notes)
        triples = join(parts, {}, {}) if len(parts) > 1 else parts[0]
    else:
        triples = _read_rows(source, reading, set(relations), notes)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return triples


def distinct_files(files: Iterable[Path]) -> list[Path]:
    """The files in order, without any that was named before."""
    return list({os.path.realpath(file): file for file in files}.values())


def read_files(
    files: dict[Path, Reading], relations: Iterable[str], notes: list[str], unweighted: Container[Path] = ()
) -> list[Triples]:
    """Reads the files of one graph, each under its options. The relations of earlier files count as known.

    The `unweighted` files may lack the column of weights. If they have it, its cells are not read.
    """
    shares_labels, known, parts = formats.are_one_graph(files), set(relations), []
    for file, reading in files.items():
        _check_options(reading)
        is_weighted = reading.get("weights") is not None and file not in unweighted
        try:
            if format_suffix(file) in RDF_FORMATS:
                if is_weighted:
                    raise ReadError("RDF has no column for --weights (weights= in Python); give the triples as a table")
                triples = formats.read_rdf(file, shares_labels)
            else:
                with formats.open_table(file, reading) as table:
                    triples = _collect(table, reading, known, is_weighted, is_one_of_several=len(files) > 1)
        except ReadError as error:
            hint = _SEVERAL_HINT if len(files) > 1 and re.search("--columns|-header", str(error)) else ""
            raise error.located(file, hint) from None
        notes += _notes_on(file, triples)
        known.update(triples.relations)
        parts.append(triples)
    if not any(parts):
        raise ValueError(f"{next(iter(files))}: there are no triples without a literal")
    return parts


def _read_rows(source: Any, reading: Reading, known: set[str], notes: list[str]) -> Triples:
    """Reads a DataFrame, an array or a list of rows."""
    _check_options(reading)
    place = "the frame" if (is_frame := hasattr(source, "iloc")) else "the rows"
    try:
        table = formats.frame_table(source, reading) if is_frame else formats.listed_table(source, reading)
        triples = _collect(table, reading, known, reading.get("weights") is not None, is_one_of_several=False)
    except ReadError as error:
        where = f", row {source.index[error.line - 1] if is_frame else error.line - 1}" if error.line else ""
        # pandas reads a name such as NA as a missing value, and skipping its rows would lose them.
        hint = _PANDAS_HINT if is_frame and "empty" + SKIP_HINT in str(error) else ""
        raise ValueError(f"{place}{where}: {error}{hint}") from None
    notes += _notes_on(place, triples)
    return triples


def _check_options(reading: Reading) -> None:
    for name in reading:
        check_choice("an option for reading triples", name, Reading.__annotations__)
    if isinstance(weights := reading.get("weights"), bool) or not isinstance(weights, (str, int, NoneType)):
        raise TypeError(f"weights must be a column's name or number, got a {type(weights).__name__}")
    columns, separator = reading.get("columns"), reading.get("separator")
    if columns is not None and (isinstance(columns, str) or len(columns) != 3 or len(set(columns)) != 3):
        raise ValueError(f"columns must be three different columns, the head, relation and tail, got {columns!r}")
    if separator is not None and (not isinstance(separator, str) or not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator must be text with no quote or line break in it, got {separator!r}")


def _notes_on(place: Path | str, triples: Triples) -> list[str]:
    counts = {"incomplete rows skipped": triples.skipped, "triples with a literal left out": triples.literals}
    return [f"{place}: {what}: {count:,}" for what, count in counts.items() if count]


def _collect(table: Table, reading: Reading, known: set[str], is_weighted: bool, is_one_of_several: bool) -> Triples:
    """Numbers a table's rows, and refuses it if what was read is in doubt."""
    layout, columns, weights = table.layout, reading.get("columns"), reading.get("weights")
    if is_weighted and not layout.weight:
        cause = "--weights (weights= in Python) must give one column apart from the head, relation and tail"
        raise ReadError(f"{cause}, but {weights!r} is not one in {str(layout.first.cells)[:200]}", layout.first.line)
    cut = layout._replace(has_header=False, positions=(0, 1, 2), weight=(3,), width=table.width)
    of_rows = cut if table.width else layout
    collector = RowCollector(of_rows if is_weighted else of_rows._replace(weight=()), reading)
    has_names = (columns and not collector.has_numbers) or (isinstance(weights, str) and layout.weight)
    header = True if has_names else reading.get("header")
    try:
        if not (triples := collector.collect(table.rows)):
            hint = f" below {layout.first.cells}, which may be a header; {HEADER_HINT}"
            raise ReadError("there are no triples" + hint * (of_rows.has_header and header is None))
        if not table.width:
            doubts.check_header(triples, layout, known, header, is_one_of_several, collector.is_header_repeated)
            if header is None or (header and not columns):
                doubts.check_first_triple(triples, layout, known)
        if not columns:
            doubts.check_columns(triples, layout, known)
    except csv.Error as error:
        raise ReadError(f"bad quoting ({error})", getattr(table.rows, "line_num", None)) from None
    except ReadError as error:
        if layout.separator == " " and not collector.has_separator:
            error.args = (f"{error}. The cells were split at spaces; give another with {SEPARATOR_HINT}",)
        raise
    return triples
