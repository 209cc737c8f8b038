"""Reads RDF files through pyoxigraph."""

import hashlib
import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable
from pathlib import Path

import numpy
import torch

from ..extras import import_extra
from .file_names import RDF_FORMATS, format_suffix, open_bytes, split_name
from .numbering import Triples
from .text import ReadError

_BASE_IRI = "file:///"  # for relative IRIs. The file's real address would change the names when the file moves.
_RANDOM_LABEL = re.compile("_:[0-9a-f]{16,32}")  # as the parser gives to a blank node that has no label


def are_one_graph(files: Iterable[Path]) -> bool:
    """Whether the RDF files are the splits of one graph. Otherwise, as RDF specifies, each has separate blank nodes."""
    names = {file: split_name(file) for file in files if format_suffix(file) in RDF_FORMATS}
    training = {file: name for file, name in names.items() if not name or name.split == "train"}
    return len({(file.parent, name.pattern) if name else file for file, name in training.items()}) < 2


def read_rdf(path: Path, shares_labels: bool) -> Triples:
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
        digest = hashlib.sha256("\n".join(graph.entities + graph.relations).encode() + graph.ids.numpy().tobytes())
        for i in local:
            graph.entities[i] = f"_:{digest.hexdigest()[:12]}/{i}"
    return graph


def _parse(path: Path) -> Triples:
    rdf, literals = import_extra("pyoxigraph", "rdf", "RDF"), 0
    syntax = getattr(rdf.RdfFormat, RDF_FORMATS[format_suffix(path)])
    prefixes = {rdf.NamedNode: "", rdf.BlankNode: "_:"}
    ids, entities, relations = array("q"), dict[str, int](), dict[str, int]()
    try:
        with open_bytes(path) as file:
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
