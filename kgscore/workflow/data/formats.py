"""Reads RDF as triples, and delimited text, JSON lines, Parquet, DataFrames and lists as tables: rows of text."""

import hashlib
import json
import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import torch

from . import files
from .files import SAMPLED_ROWS, ReadError, Row, check_text, format_suffix, sampled_rows, text_lines
from .layout import COLUMNS_HINT, Layout, Reading, find_layout, find_separator
from .numbering import Triples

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

_BASE_IRI = "file:///"  # for relative IRIs. The file's real address would change the names when the file moves.
_RANDOM_LABEL = re.compile("_:[0-9a-f]{16,32}")  # as the parser gives to a blank node that has no label


class Table(NamedTuple):
    """Rows that are read lazily, and where their triples are."""

    rows: Iterator[Sequence[str]]
    layout: Layout
    width: int = 0  # of a row. It is set where the header is a list of labels, and rows start with the chosen cells


@contextmanager
def open_table(path: Path, reading: Reading) -> Iterator[Table]:
    """Opens a file in the format that its suffix stands for. Its rows can be read within the `with` block."""
    with files.open_bytes(path) as file:
        if format_suffix(path) in files.PARQUET_SUFFIXES:
            arrow, parquet = (files.import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
            try:
                yield _parquet_table(parquet.ParquetFile(file), reading)
            except (arrow.ArrowException, OSError) as error:
                raise ReadError(f"not a whole Parquet file ({error})") from None
        elif format_suffix(path) in files.JSON_LINES_SUFFIXES:
            yield _json_lines_table(file, reading)
        else:
            yield _text_table(file, reading)


def _text_table(file: IO[bytes], reading: Reading) -> Table:
    """Reads delimited text."""
    lines, separator = text_lines(file), reading.get("separator")
    sample = list(islice(lines, SAMPLED_ROWS))
    for number, line in enumerate(sample, 1):
        check_text(line, number)
    starts = [(number, line.strip()) for number, line in enumerate(sample, 1) if line.strip()[:1] not in "#"]
    for pattern, description in _OTHER_FORMATS.items():
        if starts and not separator and re.match(pattern, starts[0][1]):
            raise ReadError(f"this is {description}", starts[0][0])
    separator = separator or find_separator(sample)
    layout = find_layout(list(sampled_rows(sample, separator)), separator, reading)
    return Table(files.split_lines(chain(sample, lines), separator), layout)


def listed_table(rows: Iterable[Any], reading: Reading) -> Table:
    """Reads an array, or a list of rows."""
    texts = map(_row_texts, rows)
    sample = list(islice(texts, SAMPLED_ROWS))
    return Table(chain(sample, texts), find_layout(list(sampled_rows(sample, "")), "", reading))


def frame_table(frame: Any, reading: Reading) -> Table:
    """Reads a pandas DataFrame, whose columns are chosen by their labels."""
    labels, columns = list(frame.columns), reading.get("columns")
    if columns is not None and any(labels.count(column) != 1 for column in columns):
        raise ValueError(f"columns must each name one of the frame's columns {labels}, got {list(columns)}")
    numbers: dict[Any, int] = {label: i for i, label in enumerate(labels, 1) if labels.count(label) == 1}
    by_number = Reading(columns=[numbers[x] for x in columns or ()], weights=numbers.get(reading.get("weights")))
    layout = _labelled_layout(labels, by_number)
    chosen = (map(_text, frame.iloc[:, position].astype(object)) for position in layout.positions + layout.weight)
    return Table(zip(*chosen, strict=True), layout._replace(labels=labels), 3 + len(layout.weight))


def _parquet_table(source: Any, reading: Reading) -> Table:
    """Reads only the chosen columns of a `ParquetFile`, a batch at a time."""
    labels = [name for name in source.schema_arrow.names if not name.startswith("__index_level_")]
    layout = _labelled_layout(labels, reading)
    chosen = [labels[position] for position in layout.positions + layout.weight]
    batches = ([batch[name].to_pylist() for name in chosen] for batch in source.iter_batches(columns=chosen))
    rows = (zip(*(map(_scalar_text, values) for values in batch), strict=True) for batch in batches)
    return Table(chain.from_iterable(rows), layout, len(chosen))


def _json_lines_table(file: IO[bytes], reading: Reading) -> Table:
    """Reads an object on each line, whose keys are the labels of the columns, or else an array on each line."""
    values = _json_values(file)
    sample = list(islice(values, SAMPLED_ROWS))
    keys = list(dict.fromkeys(key for value in sample if isinstance(value, dict) for key in value))
    if not keys:
        return listed_table((list(map(_scalar_text, value)) for value in chain(sample, values)), reading)
    layout = _labelled_layout(keys, reading)
    if not (layout.is_named or reading.get("columns")):  # the order of keys means nothing
        raise ReadError(f"the keys {keys} do not name a head, a relation and a tail; {COLUMNS_HINT}, by name")
    chosen = [keys[position] for position in layout.positions + layout.weight]
    # An object that lacks all the keys must count as incomplete and not as blank, so each row gets a further cell.
    rows = ([*(_scalar_text(row.get(key)) for key in chosen), "}"] if row else [] for row in chain(sample, values))
    return Table(rows, layout, len(chosen) + 1)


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


def _labelled_layout(labels: Sequence[Any], reading: Reading) -> Layout:
    return find_layout([Row(0, 0, list(map(str, labels)))], "", reading | Reading(header=True))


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


def are_one_graph(paths: Iterable[Path]) -> bool:
    """Whether the RDF files are the splits of one graph. Otherwise, as RDF specifies, each has separate blank nodes."""
    names = {file: files.split_name(file) for file in paths if format_suffix(file) in files.RDF_FORMATS}
    training = {file: name for file, name in names.items() if not name or name.split == "train"}
    return len({(file.parent, name.pattern) if name else file for file, name in training.items()}) < 2


def read_rdf(path: Path, shares_labels: bool) -> Triples:
    """Reads the triples between IRIs and blank nodes, in whichever named graph, and counts the others.

    With `shares_labels`, `_:b1` is the same node as `_:b1` in another file. Otherwise a blank node is named by its
    position and a digest of the file's triples, as a blank node with no label always is.
    """
    graph = _parse_rdf(path)
    local = [i for i, name in enumerate(graph.entities) if name.startswith("_:")]
    if shares_labels:
        local = [i for i in local if _RANDOM_LABEL.fullmatch(graph.entities[i])]
        # A label that only looks random is the same in a second reading.
        again = _parse_rdf(path).entities if local else []
        local = [i for i in local if graph.entities[i] != again[i]]
    if local:
        for i in local:
            graph.entities[i] = ""
        digest = hashlib.sha256("\n".join(graph.entities + graph.relations).encode() + graph.ids.numpy().tobytes())
        for i in local:
            graph.entities[i] = f"_:{digest.hexdigest()[:12]}/{i}"
    return graph


def _parse_rdf(path: Path) -> Triples:
    rdf, literals = files.import_extra("pyoxigraph", "rdf", "RDF"), 0
    syntax = getattr(rdf.RdfFormat, files.RDF_FORMATS[format_suffix(path)])
    prefixes = {rdf.NamedNode: "", rdf.BlankNode: "_:"}
    ids, entities, relations = array("q"), dict[str, int](), dict[str, int]()
    try:
        with files.open_bytes(path) as file:
            if file.peek(len(BOM_UTF8)).startswith(BOM_UTF8):  # type: ignore[attr-defined]
                file.read(len(BOM_UTF8))
            for head, relation, tail, _ in rdf.parse(file, syntax, base_iri=_BASE_IRI):
                if type(head) in prefixes and type(tail) in prefixes:
                    ids.append(entities.setdefault(prefixes[type(head)] + head.value, len(entities)))
                    ids.append(relations.setdefault(relation.value, len(relations)))
                    ids.append(entities.setdefault(prefixes[type(tail)] + tail.value, len(entities)))
                else:
                    literals += 1
    except SyntaxError as error:
        raise ReadError(f"this is not valid {syntax.name}, which its suffix stands for: {error.msg}") from None
    if not (ids or literals):
        raise ReadError("there are no triples")
    return Triples(torch.from_numpy(numpy.asarray(ids)).view(-1, 3), list(entities), list(relations), literals=literals)
