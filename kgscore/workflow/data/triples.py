"""Reads triples of names from files or from memory, and numbers the names in order of appearance."""

import csv
import lzma
import os
import warnings
import zlib
from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from . import doubts, formats
from .file_names import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, RDF_FORMATS, format_suffix, open_bytes
from .layout import HEADER_HINT, Columns
from .numbering import SKIP_HINT, Numbered, RowCollector
from .rdf import are_one_graph, read_rdf
from .separators import SEPARATOR_HINT
from .text import ReadError, long_cells

_PANDAS_HINT = ", but first see that read_csv had dtype=str and keep_default_na=False, which keep a name such as NA"
_SEVERAL_HINT = ". Options apply to every file, so if the files differ, start each with a header of known words"


class Reading(TypedDict, total=False):
    """The options of `load_triples`, for the functions that pass them on."""

    columns: Columns | None
    header: bool | None
    separator: str | None
    skip_incomplete: bool


@dataclass(frozen=True, eq=False)
class Triples:
    """Triples as ids, with the names that the ids stand for.

    Attributes:
        ids: [T, 3] int64. The head, relation and tail of each triple, as positions in the two lists of names.
        entities: The entities' names, in order of first appearance.
        relations: The relations' names, likewise.
        skipped: The number of rows that `skip_incomplete` dropped.
        literals: The number of RDF triples that were left out because they have a literal, or a quoted triple.
    """

    ids: Tensor
    entities: list[str]
    relations: list[str]
    skipped: int = 0
    literals: int = 0

    def __len__(self) -> int:
        return len(self.ids)


def load_triples(
    path_or_frame: Any,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    separator: str | None = None,
    skip_incomplete: bool = False,
    relations: Container[str] = (),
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
    source, notes = path_or_frame, list[str]()
    if not hasattr(source, "iloc"):
        items = iter(source if isinstance(source, Iterable) and not isinstance(source, str) else [source])
        first = list(islice(items, 1))
        source = chain(first, items)
        if first and isinstance(first[0], (str, os.PathLike)):
            source = list(source)
    # A single triple, given in place of a list of them, is not mistaken for three paths.
    is_triple = isinstance(source, list) and len(source) > 1 and isinstance(source[0], str)
    if isinstance(source, list) and not (is_triple and not any(map(_may_be_path, source))):
        parts = read_files([(file, reading) for file in distinct_files(map(Path, source))], relations, notes)
    else:
        parts = [_read(source, reading, relations, notes, file_count=0)]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if len(parts) == 1:
        return parts[0]
    entity_ids: dict[str, int] = {}
    relation_ids: dict[str, int] = {}
    ids = torch.cat([renumber(part, entity_ids, relation_ids) for part in parts])
    skipped, literals = sum(part.skipped for part in parts), sum(part.literals for part in parts)
    return Triples(ids, list(entity_ids), list(relation_ids), skipped, literals)


def _may_be_path(item: Any) -> bool:
    return "." in str(item) or os.path.exists(str(item))


def distinct_files(files: Iterable[Path]) -> list[Path]:
    """The files in order, without any that was named before."""
    return list({os.path.realpath(file): file for file in files}.values())


def renumber(triples: Triples, entities: dict[str, int], relations: dict[str, int]) -> Tensor:
    """The triples' ids [T, 3] under two other numberings, which gain the names that they lack."""
    entity_ids, relation_ids = (
        torch.tensor([numbering.setdefault(name, len(numbering)) for name in names], dtype=torch.int64)
        for names, numbering in ((triples.entities, entities), (triples.relations, relations))
    )
    heads, kinds, tails = triples.ids.unbind(1)
    return torch.stack([entity_ids[heads], relation_ids[kinds], entity_ids[tails]], 1)


def read_files(files: Sequence[tuple[Path, Reading]], relations: Container[str], notes: list[str]) -> list[Triples]:
    """Reads the files of one graph, each under its options. The relations of earlier files count as known."""
    shares_labels = are_one_graph([file for file, _ in files])
    seen: dict[str, None] = {}
    known: Mapping[str, None] = ChainMap(seen, relations)  # type: ignore[arg-type]  # only `in` is used
    parts = []
    for file, reading in files:
        parts.append(_read(file, reading, known, notes, len(files), shares_labels))
        seen.update(dict.fromkeys(parts[-1].relations))
    if not any(parts):
        raise ValueError(f"{files[0][0]}: there are no triples without a literal")
    return parts


def _read(
    source: Any, reading: Reading, known: Container[str], notes: list[str], file_count: int, shares_labels: bool = True
) -> Triples:
    """Reads one file, DataFrame or list of rows, and puts its name into errors and notes."""
    columns, header, separator = reading.get("columns"), reading.get("header"), reading.get("separator")
    if columns is not None and (isinstance(columns, str) or len(columns) != 3 or len(set(columns)) != 3):
        raise ValueError(f"columns must be three different columns, the head, relation and tail, got {columns!r}")
    if separator is not None and (not isinstance(separator, str) or not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator must be text with no quote or line break in it, got {separator!r}")
    is_frame = hasattr(source, "iloc")
    place = str(source) if file_count else "the frame" if is_frame else "the rows"
    try:
        if file_count:
            table = _read_file(source, reading, known, file_count > 1, shares_labels)
        else:
            rows = formats.frame_table(source, columns) if is_frame else formats.listed_table(source, columns, header)
            table = _collect(rows, reading, known, is_one_of_several=False)
    except ReadError as error:
        where, cause = "", str(error)
        if error.line and file_count:
            where = f", {'row' if format_suffix(source) in PARQUET_SUFFIXES else 'line'} {error.line}"
        elif error.line:
            where = f", row {source.index[error.line - 1] if is_frame else error.line - 1}"
        # pandas reads a name such as NA as a missing value, and skipping its rows would lose them.
        cause += _PANDAS_HINT * (is_frame and "empty" + SKIP_HINT in cause)
        cause += _SEVERAL_HINT * (file_count > 1 and any(word in cause for word in ("--columns", "-header")))
        raise ValueError(f"{place}{where}: {cause}") from None
    if table.skipped:
        notes.append(f"{place}: incomplete rows skipped: {table.skipped:,}")
    if table.literals:
        notes.append(f"{place}: triples with a literal left out: {table.literals:,}")
    return Triples(table.ids, table.entities, table.relations, table.skipped, table.literals)


def _read_file(
    path: Path, reading: Reading, known: Container[str], is_one_of_several: bool, shares_labels: bool
) -> Numbered:
    suffix, columns, header = format_suffix(path), reading.get("columns"), reading.get("header")
    try:
        if suffix in RDF_FORMATS:
            graph = read_rdf(path, shares_labels)
            if not len(graph.ids) and not graph.literals:
                raise ReadError("there are no triples")
            return graph
        with open_bytes(path) as file, long_cells():
            if suffix in PARQUET_SUFFIXES:
                table = formats.parquet_table(file, columns)
            elif suffix in JSON_LINES_SUFFIXES:
                table = formats.json_lines_table(file, columns, header)
            else:
                table = formats.text_table(file, columns, header, reading.get("separator"))
            return _collect(table, reading, known, is_one_of_several)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the decompressors' errors have no errno
            raise
        raise ReadError(f"not a whole {path.suffix[1:].replace('gz', 'gzip')} file ({error})") from None


def _collect(table: formats.Table, reading: Reading, known: Container[str], is_one_of_several: bool) -> Numbered:
    """Numbers a table's rows, and refuses it if what was read is in doubt."""
    layout, columns, has_separator = table.layout, reading.get("columns"), bool(reading.get("separator"))
    has_numbers = bool(columns) and all(isinstance(column, int) for column in columns or ())
    of_rows = (
        layout._replace(has_header=False, positions=(0, 1, 2), width=table.row_width) if table.row_width else layout
    )
    try:
        skips = reading.get("skip_incomplete", False)
        numbered = RowCollector(of_rows, skips, has_numbers, has_separator).collect(table.rows)
        if not len(numbered.ids):
            hint = f" below {layout.first.cells}, which may be a header; {HEADER_HINT}"
            raise ReadError("there are no triples" + hint * (of_rows.has_header and reading.get("header") is None))
        if not table.row_width:
            header = True if columns and not has_numbers else reading.get("header")  # names imply a header
            doubts.check_header(numbered, layout, known, header, is_one_of_several)
            if header is None or (header and not columns):
                doubts.check_first_triple(numbered, layout, known)
        if not columns:
            doubts.check_columns(numbered, layout, known)
    except csv.Error as error:
        raise ReadError(f"bad quoting ({error})", getattr(table.rows, "line_num", None)) from None
    except ReadError as error:
        if layout.separator == " " and not has_separator:
            error.args = (f"{error}. The cells were split at spaces; give another with {SEPARATOR_HINT}",)
        raise
    return numbered
