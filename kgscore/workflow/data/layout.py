"""Works out, from a file's first lines, how its cells are separated and which columns hold the triples."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Columns = Sequence[str | int]

# The two ends are recognised as a pair, so that a further column called "source" is not taken for the head.
END_WORDS = (
    ("head", "tail"),
    ("sub(j|ject)?", "obj(ect)?"),
    ("(entity|node)1", "(entity|node)2"),
    ("source|src", "target|tgt|destination|dest|dst"),
    ("from", "to"),
    ("start", "end"),
    ("h", "t"),
    ("s", "o"),
    ("x(id|name|index)", "y(id|name|index)"),
)
# A later pattern names the relation only if no earlier one does.
RELATION_WORDS = (
    "rel|relation(ship)?|predicate|(rel|relation(ship)?|edge)type",
    "(meta)?edge|type",
    "interaction|property|pred|label|link",
    "r|p",
)
_SUFFIXES = "(entity|node)?(id|name|label|uri|iri|curie|index|idx)?"

COLUMNS_HINT = "give the head, relation and tail columns with --columns (columns= in Python)"
HEADER_HINT = "add --header if it is one, or --no-header if it is a triple (header= in Python)"
# Each row that a separator cuts like the others is a vote for it. Names often hold spaces, and hardly ever tabs.
_VOTES = {"\t": 2, ",": 1, ";": 1, " ": 0.5}
_MOST_TITLE_ROWS = 20
_OTHER_FORMATS = {
    r"\s*(<[^>]*>|_:\S+)\s+<[^>]*>\s+.+\.\s*$|\s*@prefix\s": "N-Triples or Turtle; convert it to three columns",
    r"version https://git-lfs": "a Git LFS pointer, not the data; fetch that with `git lfs pull`",
}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class LayoutError(ValueError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Row(NamedTuple):
    before: int  # how many rows come before it
    line: int
    cells: list[str]  # without trailing empty ones


class Layout(NamedTuple):
    delimiter: str
    header: list[str] | None
    first: Row  # the header, or else the first row of data
    positions: tuple[int, ...]  # of the head, the relation and the tail
    width: int
    is_named: bool  # whether a header's words gave the positions


def read_rows(lines: Iterable[str], delimiter: str) -> Any:
    """A csv reader. Between tabs a quote is an ordinary character, as published graphs expect; see `cell_text`."""
    if delimiter == "\t":
        return csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    # The reader takes spaces before a quoted cell but not after it.
    quoted = re.compile(rf'((?:^|{delimiter}) *"(?:[^"]|"")*") *(?={delimiter}|\r?$)')
    lines = (quoted.sub(r"\1", line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def trimmed(cell: str) -> str:
    return cell.strip().lstrip("\ufeff").lstrip()


def cell_text(cell: str, delimiter: str) -> str:
    """Without the spaces round it and, between tabs, without the quotes that a spreadsheet puts round a whole cell."""
    text = trimmed(cell)
    quoted = delimiter == "\t" and text.startswith('"') and _QUOTED.fullmatch(text)
    return quoted[1].replace('""', '"').strip() if quoted else text


def check_text(text: str, line: int | None = None) -> None:
    if _NOT_TEXT.search(text):
        raise LayoutError("this is not UTF-8 text; save the file as UTF-8 (in a spreadsheet, as 'CSV UTF-8')", line)


def named_roles(cells: Sequence[str]) -> list[set[int]]:
    """The columns that a header's words name as the head, the relation and the tail."""
    words = [re.sub(r"(?<=id)\(.*\)|[\W_]", "", cell.casefold()) for cell in cells]

    def find(word: str) -> set[int]:
        exact, suffixed = (
            {i for i, own in enumerate(words) if re.fullmatch(f"({word}){end}", own)} for end in ("", _SUFFIXES)
        )
        return exact or suffixed

    pairs = [pair for pair in ((find(head), find(tail)) for head, tail in END_WORDS) if all(pair)]
    # Single letters may be statistics, beside ends that are named by words.
    pairs = [pair for pair in pairs if len(words[min(pair[0])]) > 1] or pairs
    heads, tails = (set().union(*(pair[end] for pair in pairs)) for end in (0, 1))
    return [heads, next(filter(None, map(find, RELATION_WORDS)), set()), tails]


def sample_rows(reader: Any, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, as far as they parse."""
    with suppress(csv.Error):
        for before, row in enumerate(reader):
            cells = [cell_text(cell, delimiter) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(before, getattr(reader, "line_num", before + 1), cells)


def find_delimiter(lines: Sequence[str]) -> str:
    for number, text in enumerate(lines, 1):
        check_text(text, number)
    line, text = next(((number, text) for number, text in enumerate(lines, 1) if text.strip(" \t\r\n,;")), (1, ""))
    for pattern, name in _OTHER_FORMATS.items():
        if re.match(pattern, text):
            raise LayoutError(f"this is {name}", line)
    votes = {}
    for delimiter, weight in _VOTES.items():
        # A line such as "Ann Lee,Bob Ray" is two names, and no vote for spaces.
        own = [line for line in lines if delimiter != " " or not re.search("[\t,;]", line)]
        widths = Counter(len(row.cells) for row in sample_rows(read_rows(own, delimiter), delimiter))
        votes[delimiter] = weight * max((count for width, count in widths.items() if width >= 3), default=0)
    best = max(votes, key=votes.__getitem__)
    if text and not votes[best]:
        cause = "bad quoting: a cell that starts with a quote must end with one, or else " * ('"' in text)
        raise LayoutError(f"{cause}expected three cells, separated by tabs, commas, semicolons or spaces", line)
    if best == "," and votes[","] == votes[";"]:
        raise LayoutError("either commas or semicolons could separate the cells; add a header row", line)
    return best


def find_layout(rows: Sequence[Row], delimiter: str, columns: Columns | None, header: bool | None) -> Layout:
    full = [row for row in rows if len(row.cells) >= 3]
    if not full:
        raise LayoutError("expected a head, a relation and a tail" if rows else "there are no triples")
    numbers = [column - 1 for column in columns or () if isinstance(column, int)]
    names = [str(column).strip().casefold() for column in columns or ()] if len(numbers) < 3 else []

    def roles_of(row: Row) -> list[set[int]]:
        chosen = [{i for i, cell in enumerate(row.cells) if cell.casefold() == name} for name in names]
        return chosen or named_roles(row.cells)

    # One row of three cells may be a title with commas in it. More are data, and no header follows data.
    searched = [] if header is False else full[: _MOST_TITLE_ROWS if names else 2]
    named = next((row for row in searched if all(roles_of(row))), None)
    if names and not named:
        raise LayoutError(f"no header row has the columns {', '.join(map(repr, columns or ()))}", 1)
    top = named or (full[0] if header else None)
    first, width = top or rows[0], Counter(len(row.cells) for row in ([top] if top else full)).most_common(1)[0][0]
    if not top and len(first.cells) == 1 and first.cells[0].isdigit():
        if not numbers:
            raise LayoutError(
                "this looks like the count that starts an OpenKE file, whose columns are head, tail, relation; "
                "if it is one, give its folder, or --columns 1,3,2",
                first.line,
            )
        first = rows[1]
    if header is None and list(filter(None, first.cells)) == list(map(str, range(max(sum(map(bool, first.cells)), 3)))):
        raise LayoutError(f"{', '.join(first.cells)} may be the header that pandas writes; {HEADER_HINT}", first.line)

    roles = [{number} for number in numbers] if columns and not names else roles_of(top) if top else [set()] * 3
    for role, found in zip(("head", "relation", "tail"), roles, strict=True):
        if len(found) > 1:
            rivals = " and ".join(repr(first.cells[i]) for i in sorted(found))
            raise LayoutError(f"{rivals} could each be the {role}; {COLUMNS_HINT}, by name or number", first.line)
    if width > 3 and not all(roles):
        raise LayoutError(f"there are {width} columns and no header that names all three; {COLUMNS_HINT}", first.line)
    unnamed = (i for i in range(3) if {i} not in roles)
    positions = tuple(min(found) if found else next(unnamed) for found in roles)
    if not all(0 <= position < width for position in positions):
        raise LayoutError(f"the columns are numbered 1 to {width}, got {list(columns or ())}", first.line)
    return Layout(delimiter, top.cells if top else None, first, positions, width, bool(named))
