"""Reads triples of names from files or from memory, and numbers the names in order of appearance."""

import csv
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypedDict

import torch

from . import doubts, formats
from .file_names import PARQUET_SUFFIXES, RDF_FORMATS, format_suffix
from .layout import HEADER_HINT, Columns
from .numbering import SKIP_HINT, RowCollector, Triples, renumber
from .rdf import are_one_graph, read_rdf
from .separators import SEPARATOR_HINT
from .text import ReadError

_PANDAS_HINT = ", but first see that read_csv had dtype=str and keep_default_na=False, which keep a name such as NA"
_SEVERAL_HINT = ". Options apply to every file, so if the files differ, start each with a header of known words"


class Reading(TypedDict, total=False):
    """The options of `load_triples`, for the functions that pass them on."""

    columns: Columns | None
    header: bool | None
    separator: str | None
    skip_incomplete: bool


def load_triples(
    path_or_frame: Any,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    separator: str | None = None,
    skip_incomplete: bool = False,
    relations: Iterable[str] = (),
) -> Triples:
    """Reads triples, and numbers their names. Names stay text, so `007` and `7` differ.

    A file's suffix chooses its format: RDF, Parquet, JSON lines, or else delimited text. Where the first row or a
    column's role is in doubt, the error names the option that settles it. A warning counts any rows left out.

    Args:
        path_or_frame: A path, a list of paths that make one graph, a pandas DataFrame, an array or a list of rows.
        columns: The head, relation and tail columns: a DataFrame's labels, or else names in the header or numbers
            counted from 1. By default a header of known words gives them, or else they are the first three.
        header: Whether the first row is a header. By default only a row of known words is.
        separator: The text between cells. By default it is a tab, a comma, a semicolon or a space.
        skip_incomplete: Drop and count the rows whose head, relation or tail is missing or has a line break.
        relations: Names that are known to be relations. A first row that has one is taken for a triple.

    Returns:
        The triples in the order of their rows, repeats included.

    Raises:
        ValueError: The input is malformed or ambiguous. The message gives the file, the line and the cause.

    Examples:
        >>> triples = load_triples([("Ada", "knows", "Bram"), ("Bram", "knows", "Cleo")])
        >>> triples.ids.tolist(), triples.entities, triples.relations
        ([[0, 0, 1], [1, 0, 2]], ['Ada', 'Bram', 'Cleo'], ['knows'])
    """
    reading = Reading(columns=columns, header=header, separator=separator, skip_incomplete=skip_incomplete)
    source, notes, first = path_or_frame, list[str](), list[Any]()
    if not hasattr(source, "iloc"):  # the first item tells paths from rows, and the rest stay lazy
        items = iter(source if isinstance(source, Iterable) and not isinstance(source, str) else [source])
        first = list(islice(items, 1))
        source = chain(first, items)
    if first and isinstance(first[0], (str, os.PathLike)):
        triples = _read_paths(list(source), reading, relations, notes)
    else:
        triples = _read_rows(source, reading, set(relations), notes)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return triples


def distinct_files(files: Iterable[Path]) -> list[Path]:
    """The files in order, without any that was named before."""
    return list({os.path.realpath(file): file for file in files}.values())


def read_files(files: Sequence[tuple[Path, Reading]], relations: Iterable[str], notes: list[str]) -> list[Triples]:
    """Reads the files of one graph, each under its options. The relations of earlier files count as known."""
    shares_labels, known, parts = are_one_graph([file for file, _ in files]), set(relations), []
    for file, reading in files:
        columns, header, separator = _checked(reading)
        try:
            if format_suffix(file) in RDF_FORMATS:
                triples = read_rdf(file, shares_labels)
            else:
                with formats.open_table(file, columns, header, separator) as table:
                    triples = _collect(table, reading, known, is_one_of_several=len(files) > 1)
        except ReadError as error:
            unit = "row" if format_suffix(file) in PARQUET_SUFFIXES else "line"
            where = f", {unit} {error.line}" if error.line else ""
            hint = _SEVERAL_HINT if len(files) > 1 and re.search("--columns|-header", str(error)) else ""
            raise ValueError(f"{file}{where}: {error}{hint}") from None
        notes += _notes_on(file, triples)
        known.update(triples.relations)
        parts.append(triples)
    if not any(parts):
        raise ValueError(f"{files[0][0]}: there are no triples without a literal")
    return parts


def _read_paths(paths: list[Any], reading: Reading, known: Iterable[str], notes: list[str]) -> Triples:
    """Reads files, and joins their triples."""
    # A single triple, given in place of a list of them, is not mistaken for three paths.
    if len(paths) > 1 and all(isinstance(path, str) and "." not in path and not os.path.exists(path) for path in paths):
        raise TypeError("expected paths, a DataFrame, an array or a list of rows, but found a str")
    parts = read_files([(file, reading) for file in distinct_files(map(Path, paths))], known, notes)
    if len(parts) == 1:
        return parts[0]
    entities, relations = dict[str, int](), dict[str, int]()
    ids = torch.cat([renumber(part, entities, relations) for part in parts])
    skipped, literals = sum(part.skipped for part in parts), sum(part.literals for part in parts)
    return Triples(ids, list(entities), list(relations), skipped, literals)


def _read_rows(source: Any, reading: Reading, known: set[str], notes: list[str]) -> Triples:
    """Reads a DataFrame, an array or a list of rows."""
    (columns, header, _), is_frame = _checked(reading), hasattr(source, "iloc")
    place = "the frame" if is_frame else "the rows"
    try:
        table = formats.frame_table(source, columns) if is_frame else formats.listed_table(source, columns, header)
        triples = _collect(table, reading, known, is_one_of_several=False)
    except ReadError as error:
        where = f", row {source.index[error.line - 1] if is_frame else error.line - 1}" if error.line else ""
        # pandas reads a name such as NA as a missing value, and skipping its rows would lose them.
        hint = _PANDAS_HINT if is_frame and "empty" + SKIP_HINT in str(error) else ""
        raise ValueError(f"{place}{where}: {error}{hint}") from None
    notes += _notes_on(place, triples)
    return triples


def _checked(reading: Reading) -> tuple[Columns | None, bool | None, str | None]:
    """The options `columns`, `header` and `separator`, if their values are possible."""
    columns, separator = reading.get("columns"), reading.get("separator")
    if columns is not None and (isinstance(columns, str) or len(columns) != 3 or len(set(columns)) != 3):
        raise ValueError(f"columns must be three different columns, the head, relation and tail, got {columns!r}")
    if separator is not None and (not isinstance(separator, str) or not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator must be text with no quote or line break in it, got {separator!r}")
    return columns, reading.get("header"), separator


def _notes_on(place: Path | str, triples: Triples) -> list[str]:
    counts = {"incomplete rows skipped": triples.skipped, "triples with a literal left out": triples.literals}
    return [f"{place}: {what}: {count:,}" for what, count in counts.items() if count]


def _collect(table: formats.Table, reading: Reading, known: set[str], is_one_of_several: bool) -> Triples:
    """Numbers a table's rows, and refuses it if what was read is in doubt."""
    layout, (columns, header, separator) = table.layout, _checked(reading)
    has_numbers = columns is not None and all(isinstance(column, int) for column in columns)
    if columns and not has_numbers:
        header = True  # columns that have names are in a header
    of_rows = layout._replace(has_header=False, positions=(0, 1, 2), width=table.width) if table.width else layout
    skips = reading.get("skip_incomplete", False)
    try:
        triples, is_header_repeated = RowCollector(of_rows, skips, has_numbers, bool(separator)).collect(table.rows)
        if not triples:
            hint = f" below {layout.first.cells}, which may be a header; {HEADER_HINT}"
            raise ReadError("there are no triples" + hint * (of_rows.has_header and header is None))
        if not table.width:
            doubts.check_header(triples, layout, known, header, is_one_of_several, is_header_repeated)
            if header is None or (header and not columns):
                doubts.check_first_triple(triples, layout, known)
        if not columns:
            doubts.check_columns(triples, layout, known)
    except csv.Error as error:
        raise ReadError(f"bad quoting ({error})", getattr(table.rows, "line_num", None)) from None
    except ReadError as error:
        if layout.separator == " " and not separator:
            error.args = (f"{error}. The cells were split at spaces; give another with {SEPARATOR_HINT}",)
        raise
    return triples
