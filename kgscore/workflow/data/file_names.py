"""What a file's name says: its compression, its format and its split."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from .text import ReadError

# The values are the names of pyoxigraph's formats.
RDF_FORMATS = {".nt": "N_TRIPLES", ".nq": "N_QUADS", ".ttl": "TURTLE", ".n3": "TURTLE", ".trig": "TRIG"}
RDF_FORMATS |= dict.fromkeys((".rdf", ".owl", ".xml"), "RDF_XML")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE = "an archive; unpack it, and give the folder or the file of triples"
_UNREADABLE = dict.fromkeys((".zip", ".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar", ".zst"), _ARCHIVE)
_UNREADABLE |= dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet; save it as 'CSV UTF-8'")

SPLIT_WORDS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev", "test": "test(ing)?", "facts": "facts"}
_SUFFIXES = (".txt", ".tsv", ".csv", ".tab", ".kg", ".sif", *RDF_FORMATS, *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES)
READABLE_ENDING = f"({'|'.join(map(re.escape, _SUFFIXES))})?({'|'.join(map(re.escape, _OPENERS))})?"


class SplitName(NamedTuple):
    """The split that a file's name mentions."""

    split: str
    pattern: str  # the name with * for the split's word, and no suffix or shard number: "wn-*" for wn-train.txt


def format_suffix(path: Path) -> str:
    """The suffix that chooses the format, in lower case: ".nt" for graph.NT.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file, and decompresses it if its suffix says so. Damage that is met while reading is a `ReadError`."""
    if kind := _UNREADABLE.get(format_suffix(path)):
        raise ReadError(f"this is {kind}")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the decompressors' errors have no errno
            raise
        raise ReadError(f"not a whole {path.suffix[1:].replace('gz', 'gzip')} file ({error})") from None


def split_name(path: Path) -> SplitName | None:
    """Finds the last word such as train or test in the name. It is a whole word, so contest.tsv has none."""
    stem = re.sub(rf"(-\d+-of-\d+)?{READABLE_ENDING}$", "", path.name.lower(), count=1)
    for word in reversed(list(re.finditer("[a-z]+", stem))):
        for split, words in SPLIT_WORDS.items():
            if re.fullmatch(words, word[0]):
                return SplitName(split, f"{stem[: word.start()]}*{stem[word.end() :]}")
    return None
