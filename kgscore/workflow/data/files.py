"""Opens a file as its name says, and cuts its text into lines and cells. Nothing here guesses from the content."""

import bz2
import csv
import gzip
import importlib
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

MAX_LINE_LENGTH = 1_000_000
SAMPLED_ROWS = 200  # from the start of a table, to find its layout
_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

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


class ReadError(ValueError):
    """Why a file's content was refused."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line

    def located(self, path: Path, hint: str = "") -> ValueError:
        """The error as the user sees it, with the file and the line."""
        unit = "row" if format_suffix(path) in PARQUET_SUFFIXES else "line"
        return ValueError(f"{path}{f', {unit} {self.line}' if self.line else ''}: {self}{hint}")


class Row(NamedTuple):
    """A row from the start of a table, with its cells cleaned."""

    before: int  # the number of rows before it, blank ones included
    line: int
    cells: list[str]  # without trailing empty cells


def check_text(text: str, line: int | None = None) -> None:
    """Refuses text that was decoded from a binary file, or from another encoding."""
    if _NOT_TEXT.search(text):
        raise ReadError(
            "this is not UTF-8 text, or has a NUL; save the file as UTF-8 (in a spreadsheet, as 'CSV UTF-8'), "
            "or, if it is compressed or in another format, give it that format's suffix",
            line,
        )


def text_lines(file: IO[bytes]) -> Iterator[str]:
    """The file's lines. Undecodable bytes become surrogates, so that `check_text` can name their line."""
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 2), ""), 1):
            if len(line) > MAX_LINE_LENGTH and len(line.rstrip("\r\n")) > MAX_LINE_LENGTH:
                check_text(line, number)
                raise ReadError(f"this line has over {MAX_LINE_LENGTH:,} characters; put each triple on a line", number)
            yield line


def read_lines(path: Path) -> list[str]:
    """A UTF-8 file's lines that are not blank, trimmed."""
    try:
        return list(filter(None, map(str.strip, path.read_text("utf-8-sig").split("\n"))))
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from None


def follows_csv(separator: str) -> bool:
    """Whether quotes can protect a separator. Between tabs they cannot, as published graphs expect."""
    return separator != "\t" and len(separator) < 2


def split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """The cells of each row. A csv reader is returned as it is, for its `line_num`."""
    if len(separator) > 1:
        return (line.rstrip("\r\n").split(separator) for line in lines)
    if separator == "\t":
        return csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    if separator == " ":
        return csv.reader(lines, delimiter=" ", skipinitialspace=True, strict=True)
    # The csv module allows no spaces around a quoted cell.
    mark = re.escape(separator)
    padded = re.compile(rf"(^|{mark}) *({_QUOTED}) *(?={mark}|\r?$)")
    lines = (padded.sub(r"\1\2", line) if '" ' in line or ' "' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, strict=True)


def trimmed(cell: str) -> str:
    """The cell without the spaces around it, and without the BOM that joining two files leaves."""
    return cell.strip().lstrip("\ufeff").lstrip()


def cell_text(cell: str, separator: str) -> str:
    """The trimmed cell. Between tabs it also loses the quotes that a spreadsheet puts around a whole cell."""
    text = trimmed(cell)
    quoted = text.startswith('"') and not follows_csv(separator) and re.fullmatch(_QUOTED, text)
    return quoted[1].replace('""', '"').strip() if quoted else text


def sampled_rows(sample: Iterable[Any], separator: str) -> Iterator[Row]:
    """The rows that are not blank, up to the first quoting error. The sample is lines or, with no separator, rows."""
    reader = split_lines(sample, separator) if separator else sample
    with suppress(csv.Error):
        for before, row in enumerate(reader):
            cells = [cell_text(cell, separator) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(before, getattr(reader, "line_num", before + 1), cells)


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
    # A cell may be as long as a line. The csv module has one limit for the whole process, so it is put back.
    cell_limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the decompressors' errors have no errno
            raise
        raise ReadError(f"not a whole {path.suffix[1:].replace('gz', 'gzip')} file ({error})") from None
    finally:
        csv.field_size_limit(cell_limit)


def split_name(path: Path) -> SplitName | None:
    """Finds the last word such as train or test in the name. It is a whole word, so contest.tsv has none."""
    stem = re.sub(rf"(-\d+-of-\d+)?{READABLE_ENDING}$", "", path.name.lower(), count=1)
    for word in reversed(list(re.finditer("[a-z]+", stem))):
        for split, words in SPLIT_WORDS.items():
            if re.fullmatch(words, word[0]):
                return SplitName(split, f"{stem[: word.start()]}*{stem[word.end() :]}")
    return None


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports the module, or raises a ValueError that says what `purpose`, such as "drawing", needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(
            f"{purpose} needs {package}, which is kgscore's {extra} extra: "
            f"run pip install --no-build-isolation '.[{extra}]' in kgscore's source folder, or pip install {package}"
        ) from None
