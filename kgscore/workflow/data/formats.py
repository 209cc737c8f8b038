"""Turns delimited text, JSON lines, Parquet, DataFrames and lists into tables: rows of text, and their layout."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..extras import import_extra
from .file_names import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, format_suffix, open_bytes
from .layout import COLUMNS_HINT, Columns, Layout, find_layout
from .separators import find_separator
from .text import ReadError, Row, check_text, clean_rows, long_cells, split_lines, text_lines

_SAMPLED_ROWS = 200
# How the first line of a file that is no delimited text starts, and what to do about it.
_OTHER_FORMATS = {
    r"(<[^>]*>|_:\S+)\s+<[^>]*>\s.*\.$|(@prefix|PREFIX)\s+\S*:\s*<|@base\s+<": (
        "N-Triples or Turtle; give it the suffix .nt or .ttl, or .nq for N-Quads"
    ),
    r"<\?xml\s|<rdf:RDF\s": "XML; if it is RDF/XML, give it the suffix .rdf",
    r'\{\s*"[^"]*"\s*:.*\}$|\[\s*"[^"]*"\s*,.*\]$': "JSON; if each line is a triple, give it the suffix .jsonl",
    r"[\[{]$|\[\s*(\{\s*\"|\[\s*[\"\d]).*[\],]$": "JSON; write one triple a line, in a file with the suffix .jsonl",
    r"version https://git-lfs": "a Git LFS pointer, not the data; fetch that with `git lfs pull`",
}


class Table(NamedTuple):
    """Rows that are read lazily, and where their triples are."""

    rows: Iterator[Sequence[str]]
    layout: Layout
    width: int = 0  # of a row. It is set where the header is a list of labels, and rows start with the triple


@contextmanager
def open_table(path: Path, columns: Columns | None, header: bool | None, separator: str | None) -> Iterator[Table]:
    """Opens a file in the format that its suffix stands for. Its rows can be read within the `with` block."""
    with open_bytes(path) as file, long_cells():
        if format_suffix(path) in PARQUET_SUFFIXES:
            arrow, parquet = (import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
            try:
                yield _parquet_table(parquet.ParquetFile(file), columns)
            except (arrow.ArrowException, OSError) as error:
                raise ReadError(f"not a whole Parquet file ({error})") from None
        elif format_suffix(path) in JSON_LINES_SUFFIXES:
            yield _json_lines_table(file, columns, header)
        else:
            yield _text_table(file, columns, header, separator)


def _text_table(file: IO[bytes], columns: Columns | None, header: bool | None, separator: str | None) -> Table:
    """Reads delimited text, whose separator is found if it is None."""
    lines = text_lines(file)
    sample = list(islice(lines, _SAMPLED_ROWS))
    for number, line in enumerate(sample, 1):
        check_text(line, number)
    starts = [(number, line.strip()) for number, line in enumerate(sample, 1) if line.strip()[:1] not in "#"]
    for pattern, description in _OTHER_FORMATS.items():
        if starts and not separator and re.match(pattern, starts[0][1]):
            raise ReadError(f"this is {description}", starts[0][0])
    separator = separator or find_separator(sample)
    layout = find_layout(list(clean_rows(split_lines(sample, separator), separator)), separator, columns, header)
    return Table(split_lines(chain(sample, lines), separator), layout)


def listed_table(rows: Iterable[Any], columns: Columns | None, header: bool | None) -> Table:
    """Reads an array, or a list of rows."""
    texts = map(_row_texts, rows)
    sample = list(islice(texts, _SAMPLED_ROWS))
    return Table(chain(sample, texts), find_layout(list(clean_rows(sample, "")), "", columns, header))


def frame_table(frame: Any, columns: Columns | None) -> Table:
    """Reads a pandas DataFrame, whose columns are chosen by their labels."""
    labels = list(frame.columns)
    if columns is not None and any(labels.count(column) != 1 for column in columns):
        raise ValueError(f"columns must each name one of the frame's columns {labels}, got {list(columns)}")
    layout = _labelled_layout(labels, None if columns is None else [labels.index(column) + 1 for column in columns])
    chosen = (map(_text, frame.iloc[:, position].astype(object)) for position in layout.positions)
    return Table(zip(*chosen, strict=True), layout._replace(labels=labels), width=3)


def _parquet_table(source: Any, columns: Columns | None) -> Table:
    """Reads only the three chosen columns of a `ParquetFile`, a batch at a time."""
    labels = [name for name in source.schema_arrow.names if not name.startswith("__index_level_")]
    layout = _labelled_layout(labels, columns)
    chosen = [labels[position] for position in layout.positions]
    batches = ([batch[name].to_pylist() for name in chosen] for batch in source.iter_batches(columns=chosen))
    rows = (zip(*(map(_scalar_text, values) for values in batch), strict=True) for batch in batches)
    return Table(chain.from_iterable(rows), layout, width=3)


def _json_lines_table(file: IO[bytes], columns: Columns | None, header: bool | None) -> Table:
    """Reads an object on each line, whose keys are the labels of the columns, or else an array on each line."""
    values = _json_values(file)
    sample = list(islice(values, _SAMPLED_ROWS))
    keys = list(dict.fromkeys(key for value in sample if isinstance(value, dict) for key in value))
    if not keys:
        return listed_table((list(map(_scalar_text, value)) for value in chain(sample, values)), columns, header)
    layout = _labelled_layout(keys, columns)
    if not (layout.is_named or columns):  # the order of keys means nothing
        raise ReadError(f"the keys {keys} do not name a head, a relation and a tail; {COLUMNS_HINT}, by name")
    chosen = [keys[position] for position in layout.positions]
    # An object that lacks all three keys must count as incomplete and not as blank, so each row gets a fourth cell.
    rows = ([*(_scalar_text(row.get(key)) for key in chosen), "}"] if row else [] for row in chain(sample, values))
    return Table(rows, layout, width=4)


def _json_values(file: IO[bytes]) -> Iterator[Any]:
    """The object or the array of each line, with numbers as they were written. A blank line gives an empty array."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    kind = None
    for number, line in enumerate(text_lines(file), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            yield []
            continue
        try:
            value = decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            check_text(line, number)
            raise ReadError(f"this line is not one whole JSON value ({getattr(error, 'msg', error)})", number) from None
        kind = kind or type(value)
        if kind not in (dict, list) or type(value) is not kind:
            raise ReadError("expected a JSON object on every line, or an array on every line", number)
        yield value


def _labelled_layout(labels: Sequence[Any], columns: Columns | None) -> Layout:
    return find_layout([Row(0, 0, list(map(str, labels)))], "", columns, header=True)


def _text(value: Any) -> str:
    """A value as a name. Every kind of missing value gives an empty one."""
    if type(value) is str:
        return value
    try:
        if value is None or value != value:  # NaN and NaT
            return ""
    except TypeError:  # pandas.NA has no truth value
        return ""
    except (ValueError, RuntimeError):  # nor has an array, which an unused column may hold
        pass
    # pandas turns a column of integers into floats as soon as one is missing, and 7.0 must still be the name 7.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _scalar_text(value: Any) -> str:
    if isinstance(value, (list, dict)):
        raise ReadError(f"expected a name, but found {str(value)[:60]}; put a single name in each cell")
    return str(value).lower() if isinstance(value, bool) else _text(value)


def _row_texts(row: Any) -> Sequence[str]:
    if not isinstance(row, (list, tuple)) and not getattr(row, "ndim", 0):
        raise TypeError(f"expected paths, a DataFrame, an array or a list of rows, but found a {type(row).__name__}")
    return list(map(_text, row.tolist() if hasattr(row, "tolist") else row))
