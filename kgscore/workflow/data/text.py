"""Cuts a text file into lines, and lines into cells. Nothing here guesses."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple

MAX_LINE_LENGTH = 1_000_000
_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class ReadError(ValueError):
    """Why triples were refused. `load_triples` adds the name of the file."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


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


@contextmanager
def long_cells() -> Iterator[None]:
    """Lets a cell be as long as a line. The csv module has one limit for the whole process, so it is put back."""
    previous = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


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


def clean_rows(reader: Iterable[Sequence[str]], separator: str) -> Iterator[Row]:
    """The rows that are not blank, up to the first quoting error."""
    with suppress(csv.Error):
        for before, row in enumerate(reader):
            cells = [cell_text(cell, separator) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(before, getattr(reader, "line_num", before + 1), cells)
