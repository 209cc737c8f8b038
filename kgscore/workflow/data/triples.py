"""Reads triples of names from files or from memory, and numbers the names in order of appearance."""

import csv
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from . import doubts, formats
from .files import RDF_FORMATS, ReadError, format_suffix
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
        paths = list(source)
        # A single triple, given in place of a list of them, is not mistaken for three paths.
        if len(paths) > 1 and all(isinstance(x, str) and "." not in x and not os.path.exists(x) for x in paths):
            raise TypeError("expected paths, a DataFrame, an array or a list of rows, but found a str")
        parts = read_files([(file, reading) for file in distinct_files(map(Path, paths))], relations, notes)
        triples = join(parts, {}, {}) if len(parts) > 1 else parts[0]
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
    shares_labels, known, parts = formats.are_one_graph([file for file, _ in files]), set(relations), []
    for file, reading in files:
        _check_options(reading)
        try:
            if format_suffix(file) in RDF_FORMATS:
                triples = formats.read_rdf(file, shares_labels)
            else:
                with formats.open_table(file, reading) as table:
                    triples = _collect(table, reading, known, is_one_of_several=len(files) > 1)
        except ReadError as error:
            hint = _SEVERAL_HINT if len(files) > 1 and re.search("--columns|-header", str(error)) else ""
            raise error.located(file, hint) from None
        notes += _notes_on(file, triples)
        known.update(triples.relations)
        parts.append(triples)
    if not any(parts):
        raise ValueError(f"{files[0][0]}: there are no triples without a literal")
    return parts


def _read_rows(source: Any, reading: Reading, known: set[str], notes: list[str]) -> Triples:
    """Reads a DataFrame, an array or a list of rows."""
    _check_options(reading)
    place = "the frame" if (is_frame := hasattr(source, "iloc")) else "the rows"
    try:
        table = formats.frame_table(source, reading) if is_frame else formats.listed_table(source, reading)
        triples = _collect(table, reading, known, is_one_of_several=False)
    except ReadError as error:
        where = f", row {source.index[error.line - 1] if is_frame else error.line - 1}" if error.line else ""
        # pandas reads a name such as NA as a missing value, and skipping its rows would lose them.
        hint = _PANDAS_HINT if is_frame and "empty" + SKIP_HINT in str(error) else ""
        raise ValueError(f"{place}{where}: {error}{hint}") from None
    notes += _notes_on(place, triples)
    return triples


def _check_options(reading: Reading) -> None:
    columns, separator = reading.get("columns"), reading.get("separator")
    if columns is not None and (isinstance(columns, str) or len(columns) != 3 or len(set(columns)) != 3):
        raise ValueError(f"columns must be three different columns, the head, relation and tail, got {columns!r}")
    if separator is not None and (not isinstance(separator, str) or not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator must be text with no quote or line break in it, got {separator!r}")


def _notes_on(place: Path | str, triples: Triples) -> list[str]:
    counts = {"incomplete rows skipped": triples.skipped, "triples with a literal left out": triples.literals}
    return [f"{place}: {what}: {count:,}" for what, count in counts.items() if count]


def _collect(table: formats.Table, reading: Reading, known: set[str], is_one_of_several: bool) -> Triples:
    """Numbers a table's rows, and refuses it if what was read is in doubt."""
    layout, columns = table.layout, reading.get("columns")
    of_rows = layout._replace(has_header=False, positions=(0, 1, 2), width=table.width) if table.width else layout
    collector = RowCollector(of_rows, reading)
    header = True if columns and not collector.has_numbers else reading.get("header")  # names are in a header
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
