"""Reads triples of names from a file or from rows in memory, and numbers the names in order of appearance."""

import csv
import gzip
import math
import os
import re
import warnings
import zlib
from array import array
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO, TypedDict

import torch
from torch import Tensor

from .doubts import judge_first_row, judge_header, judge_order
from .layout import (
    Columns,
    Layout,
    LayoutError,
    Row,
    cell_text,
    check_text,
    find_delimiter,
    find_layout,
    read_rows,
    sample_rows,
    trimmed,
)

_SAMPLED_LINES = 200
_ROWS_AT_ONCE = 256  # few enough not to set off the garbage collector
_LONGEST_LINE = 1_000_000
_SKIP_HINT = "; --skip-incomplete (skip_incomplete=True in Python) drops such rows"
_PANDAS_HINT = ", but first see that read_csv had dtype=str and keep_default_na=False, which keep a name such as NA"


class Reading(TypedDict, total=False):
    """The options of `load_triples`, for the functions that pass them on."""

    columns: Columns | None
    header: bool | None
    separator: str | None
    skip_incomplete: bool


@dataclass(frozen=True, eq=False)
class Triples:
    """`ids` is [T, 3]: head, relation and tail, as positions in the two lists of names."""

    ids: Tensor
    entities: list[str]
    relations: list[str]
    skipped: int = 0  # incomplete rows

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
    """Reads a delimited text file, gzipped or not, a pandas DataFrame, an array or a list of rows. Names stay text.

    Args:
        columns: the head, relation and tail columns, where a header does not make them plain. They are a frame's
            labels, or else names in the header or numbers counted from 1.
        header: whether the first row is one. By default one of known words is, and a doubtful row is refused.
        skip_incomplete: drop rows that lack a head, a relation or a tail, in place of refusing them.
        relations: names that are known to be relations. A first row that has one settles every doubt.
    """
    if columns is not None and (isinstance(columns, str) or len(columns) != 3 or len(set(columns)) != 3):
        raise ValueError(f"columns must be three different columns, the head, relation and tail, got {columns!r}")
    source = path_or_frame
    is_file, is_frame = isinstance(source, (str, os.PathLike)), hasattr(source, "iloc")
    place = str(source) if is_file else "the frame" if is_frame else "the rows"
    try:
        if is_file:
            triples, layout = _load_file(Path(source), columns, header, separator, skip_incomplete)
        else:
            rows, layout = _frame_rows(source, columns) if is_frame else _listed_rows(source, columns, header)
            triples = _Collector(layout, skip_incomplete).collect(rows)
        given, doubts = (triples.ids, triples.entities, triples.relations, layout), []
        is_vouched = triples.relations[triples.ids[0, 1]] in relations
        if not (layout.is_named or is_vouched or columns):
            doubts.append(judge_order(*given))
        # Under `header`, the row that was dropped may have been a title, with the header still to come.
        if not (layout.is_named or is_vouched or is_frame or header is False):
            doubts.append(judge_first_row(*given))
        if not (layout.is_named and header):
            doubts.append(judge_header(layout, triples.relations, relations))
    except LayoutError as error:
        where = f", line {error.line}" if is_file and error.line else ""
        if error.line and not is_file:
            where = f", row {source.index[error.line - 1] if is_frame else error.line - 1}"
        # pandas reads a name such as NA as a missing value, and skipping its rows would lose them.
        hint = _PANDAS_HINT * (is_frame and _SKIP_HINT in str(error))
        raise ValueError(f"{place}{where}: {error}{hint}") from None
    for doubt in filter(None, [*doubts, triples.skipped and f"incomplete rows skipped: {triples.skipped:,}"]):
        warnings.warn(f"{place}: {doubt}", stacklevel=2)
    return triples


class _Numbering(dict[str, int]):
    """From a cell as it was read to its name's id. Only a cell's first appearance is cleaned and checked."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        self.names: list[str] = []
        self.quoted: dict[str, int] = {}

    def __missing__(self, cell: str) -> int:
        if cell.isprintable() and cell[:1] not in ' "' and cell[-1] != " " and not self.quoted:  # nothing to clean
            self[cell] = number = len(self.names)
            self.names.append(cell)
            return number
        name = cell_text(cell, self.delimiter)
        if not name.isprintable():
            check_text(name)
            if "\n" in name or "\r" in name:
                raise LayoutError(f"the name {name[:40]!r} runs over several lines; is a quote left open?")
        if not name:
            raise LayoutError(f"a head, relation or tail cell is empty{_SKIP_HINT}")
        # A quoted cell is filed apart, since its name may itself be another quoted cell.
        own, other = (self, self.quoted) if name == trimmed(cell) else (self.quoted, self)
        if name in other and self.names[other[name]] == name and name not in own and cell_text(name, "\t") == name:
            raise LayoutError(
                f"{name!r} appears both with and without quotes round it, which may or may not be one name; "
                "remove the quotes, or save the file as CSV"
            )
        if name not in own:
            own[name] = len(self.names)
            self.names.append(name)
        self[cell] = own[name]
        return own[name]


class _Collector:
    """Numbers rows of cells."""

    def __init__(self, layout: Layout, skips: bool) -> None:
        self.layout, self.skips, self.skipped = layout, skips, 0
        self.rows_read = layout.first.before + (layout.header is not None)
        self.entities, self.relations = _Numbering(layout.delimiter), _Numbering(layout.delimiter)
        self.ends, self.kinds = array("q"), array("q")
        self.usual: dict[str, int] = {}  # relation cells that cannot be those of a blank row or a repeated header

    def collect(self, reader: Iterator[Sequence[str]]) -> Triples:
        rows = islice(reader, self.rows_read, None)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            self.rows_read += len(batch)
            for i, row in enumerate([] if self._add_usual(batch) else batch):
                try:
                    self._add(row)
                except LayoutError as error:
                    # Counted back from the end of the batch. In a file, a quoted cell may span lines.
                    later = batch[i + 1 :]
                    breaks = len(re.findall("\r\n|\r|\n", ",".join(chain.from_iterable(later))))
                    error.line = getattr(reader, "line_num", self.rows_read + breaks) - breaks - len(later)
                    raise
        if not self.kinds:
            raise LayoutError("there are no triples")
        ends, kinds = (torch.frombuffer(ids, dtype=torch.int64) for ids in (self.ends, self.kinds))
        ids = torch.stack([ends[::2], kinds, ends[1::2]], 1)
        return Triples(ids, self.entities.names, self.relations.names, self.skipped)

    def _add_usual(self, batch: list[Sequence[str]]) -> bool:
        """What `_add` does for rows that need no second look, with no Python instruction for each of them."""
        head, relation, tail = self.layout.positions
        # This numbers a row's head before it sees the tail, which would keep the name of a row that is skipped.
        if self.skips or set(map(len, batch)) != {self.layout.width}:
            return False
        try:
            kinds = list(map(self.usual.__getitem__, map(itemgetter(relation), batch)))
            ends = list(map(self.entities.__getitem__, chain.from_iterable(map(itemgetter(head, tail), batch))))
        except (KeyError, LayoutError):
            return False
        self.kinds.fromlist(kinds)
        self.ends.fromlist(ends)
        return True

    def _add(self, row: Sequence[str]) -> None:
        delimiter, header, _, (head, relation, tail), width, _ = self.layout
        if self.skips or len(row) != width or row[relation] not in self.usual:
            cells = [cell_text(cell, delimiter) for cell in row]
            # Joined files repeat their header. But one of numbers, as pandas writes, may be a triple further down.
            if not any(cells) or (cells[:width] == header and not cells[relation].isdigit()):
                return
            is_whole = all(i < len(cells) and cells[i] for i in (head, relation, tail))
            if self.skips and not is_whole:
                self.skipped += 1
                return
            if len(cells) < width or any(cells[width:]):
                raise LayoutError(f"expected {width} cells, found {len(cells)}{_SKIP_HINT * (not is_whole)}")
            if header is None or cells[relation] != header[relation]:
                self.usual[row[relation]] = self.relations[row[relation]]
        self.ends.extend((self.entities[row[head]], self.entities[row[tail]]))
        self.kinds.append(self.relations[row[relation]])


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            check_text(line, number)
            raise LayoutError(f"this line has over {_LONGEST_LINE:,} characters; each triple needs its own", number)
        yield line


def _load_file(
    path: Path, columns: Columns | None, header: bool | None, separator: str | None, skips: bool
) -> tuple[Triples, Layout]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Undecodable bytes are let through as surrogates, so that the error can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            lines = _lines(file)
            sample = list(islice(lines, _SAMPLED_LINES))
            delimiter = separator or find_delimiter(sample)
            layout = find_layout(list(sample_rows(read_rows(sample, delimiter), delimiter)), delimiter, columns, header)
            reader, collector = read_rows(chain(sample, lines), delimiter), _Collector(layout, skips)
            triples = collector.collect(reader)
    except csv.Error as error:
        raise LayoutError(str(error) if "limit" in str(error) else f"bad quoting ({error})", reader.line_num) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: not a whole gzip file ({error})") from None
    if joined := reader.line_num - collector.rows_read:
        warnings.warn(
            f"{path}: {joined} lines were read as parts of quoted cells; check for a stray quote", stacklevel=3
        )
    return triples, layout


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    # pandas turns a column of integers into floats as soon as one is missing, and 7.0 must still be the name 7.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)


def _frame_rows(frame: Any, columns: Columns | None) -> tuple[Iterator[Sequence[str]], Layout]:
    """The three chosen columns as rows of text. The labels are the header."""
    labels = list(frame.columns)
    if columns is not None and any(labels.count(column) != 1 for column in columns):
        raise ValueError(f"columns must each name one of the frame's columns {labels}, got {list(columns)}")
    numbers = None if columns is None else [labels.index(column) + 1 for column in columns]
    layout = find_layout([Row(0, 0, list(map(str, labels)))], ",", numbers, header=True)
    chosen = (frame.iloc[:, position].astype(object) for position in layout.positions)
    rows = zip(*(map(_text, cells.where(cells.notna(), None)) for cells in chosen), strict=True)
    return rows, layout._replace(header=None, positions=(0, 1, 2), width=3)


def _listed_rows(table: Any, columns: Columns | None, header: bool | None) -> tuple[Iterator[Sequence[str]], Layout]:
    rows = map(_texts, table if isinstance(table, Iterable) else [table])
    sample = list(islice(rows, _SAMPLED_LINES))
    return chain(sample, rows), find_layout(list(sample_rows(sample, ",")), ",", columns, header)


def _texts(row: Any) -> Sequence[str]:
    if not isinstance(row, (list, tuple)) and not getattr(row, "ndim", 0):
        raise TypeError(f"expected a path, a DataFrame, an array or a list of rows, but found a {type(row).__name__}")
    return list(map(_text, row.tolist() if hasattr(row, "tolist") else row))
