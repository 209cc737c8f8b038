"""Reads RDF files through pyoxigraph."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..extras import import_extra
from .file_names import RDF_FORMATS, format_suffix, open_bytes, split_name
from .layout import Layout
from .numbering import Numbered, RowCollector
from .text import ReadError, Row

_BOM = b"\xef\xbb\xbf"
_BASE_IRI = "file:///"  # for relative IRIs. The file's real address would change the names when the file moves.
_RANDOM_LABEL = re.compile("_:[0-9a-f]{16,32}")  # as the parser gives to a blank node that has no label


def are_one_graph(files: Iterable[Path]) -> bool:
    """Whether the RDF files are the splits of one graph. Otherwise, as RDF specifies, each has separate blank nodes."""
    names = {file: split_name(file) for file in files if format_suffix(file) in RDF_FORMATS}
    training = {file: name for file, name in names.items() if not name or name.split == "train"}
    return len({(file.parent, name.pattern) if name else file for file, name in training.items()}) < 2


def read_rdf(path: Path, shares_labels: bool) -> Numbered:
    """The triples between IRIs and blank nodes, in whichever named graph. The other triples are counted.

    Args:
        path: a file with a suffix in `RDF_FORMATS`.
        shares_labels: whether `_:b1` is the same node as `_:b1` in another file. If not, a blank node is named by its
            position and a digest of the file's triples, as a blank node with no label always is.
    """
    graph = _parse(path)
    local = [i for i, name in enumerate(graph.entities) if name.startswith("_:")]
    if shares_labels:
        local = [i for i in local if _RANDOM_LABEL.fullmatch(graph.entities[i])]
        # A label that only looks random is the same in a second reading.
        again = _parse(path).entities if local else []
        local = [i for i in local if graph.entities[i] != again[i]]
    if local:
        for i in local:
            graph.entities[i] = ""
        digest = hashlib.sha256("\n".join(graph.entities + graph.relations).encode())
        for rows in graph.ids.split(100_000):
            digest.update(str(rows.tolist()).encode())
        for i in local:
            graph.entities[i] = f"_:{digest.hexdigest()[:12]}/{i}"
    return graph


def _parse(path: Path) -> Numbered:
    rdf, literals = import_extra("pyoxigraph", "rdf", "reading RDF"), 0
    syntax = getattr(rdf.RdfFormat, RDF_FORMATS[format_suffix(path)])
    prefixes = {rdf.NamedNode: "", rdf.BlankNode: "_:"}

    def rows() -> Iterator[tuple[str, str, str]]:
        nonlocal literals
        with open_bytes(path) as file:
            if file.peek(len(_BOM)).startswith(_BOM):  # type: ignore[attr-defined]
                file.read(len(_BOM))
            for head, relation, tail, _ in rdf.parse(file, syntax, base_iri=_BASE_IRI):
                if type(head) in prefixes and type(tail) in prefixes:
                    yield prefixes[type(head)] + head.value, relation.value, prefixes[type(tail)] + tail.value
                else:
                    literals += 1

    layout = Layout("", Row(0, 0, []), has_header=False, positions=(0, 1, 2), width=3, is_named=True)
    try:
        graph = RowCollector(layout, skip_incomplete=False, has_numbers=False, has_separator=False).collect(rows())
    except SyntaxError as error:
        raise ReadError(f"this is not valid {syntax.name}, which its suffix stands for: {error.msg}") from None
    return graph._replace(literals=literals)
