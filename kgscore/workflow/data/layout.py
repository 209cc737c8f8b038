"""Finds a table's header and columns from its first rows. `doubts` then tests them on the whole table."""

import re
from collections.abc import Sequence
from statistics import mode
from typing import Any, NamedTuple

from .text import ReadError, Row

Columns = Sequence[str | int]

COLUMNS_HINT = "give the head, relation and tail columns with --columns (columns= in Python)"
HEADER_HINT = "add --header if it is one, or --no-header if it is a triple (header= in Python)"

# The head and the tail are recognised as a pair, so that a lone column called "source" is not taken for the head.
_END_WORDS = (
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
_CLEAR_WORDS = "rel|relation(ship)?|predicate|(rel|relation(ship)?|edge)type|metaedge"
# Vague words also name other columns, and relations themselves. They count only in a header with no clear word.
_VAGUE_WORDS = ("edge|type", "interaction|property|pred|label|link")
_WORD_SUFFIX = "(entity|node)?(id|name|label|uri|iri|curie|index|idx)?"
_IGNORED_IN_HEADER = re.compile(r"(?<=id)\(.*\)|(?<=\w):(token(_seq)?|str(ing)?|int|long)$|[\W_]")
_MAX_TITLE_ROWS = 20


class Layout(NamedTuple):
    """Where a table's triples are."""

    separator: str  # empty for rows that were never lines of text
    first: Row  # the header, or else the first row of data
    has_header: bool
    positions: tuple[int, ...]  # of the head, the relation and the tail
    width: int
    is_named: bool  # whether the header has known words for all three, or the names that `columns` gave
    labels: Sequence[Any] = ()  # a DataFrame's, which `columns` takes in place of numbers

    def spell(self, order: Sequence[int] = (0, 1, 2)) -> str:
        """The value of `columns` that reads the present head, relation and tail columns in this order."""
        positions = [self.positions[role] for role in order]
        return ",".join(repr(self.labels[i]) if self.labels else str(i + 1) for i in positions)


def _find_word(pattern: str, cells: Sequence[str]) -> set[int]:
    """The columns that are named by the pattern or, if there are none, by the pattern and a suffix such as _id."""
    words = [_IGNORED_IN_HEADER.sub("", cell[:100].casefold()) for cell in cells]
    exact = {i for i, word in enumerate(words) if re.fullmatch(pattern, word)}
    return exact or {i for i, word in enumerate(words) if re.fullmatch(f"({pattern}){_WORD_SUFFIX}", word)}


def has_clear_word(cells: Sequence[str]) -> bool:
    """Whether a cell is a word such as "relation" or "predicate", which only a header would hold."""
    return bool(_find_word(_CLEAR_WORDS, cells))


def named_roles(cells: Sequence[str]) -> list[set[int]]:
    """The columns that a header's words name as the head, as the relation and as the tail."""
    pairs = [pair for words in _END_WORDS if all(pair := [_find_word(word, cells) for word in words])]
    # Beside ends that are named by words, single letters such as t and p are statistics.
    pairs = [pair for pair in pairs if len(re.sub(r"[\W_]", "", cells[min(pair[0])])) > 1] or pairs
    heads, tails = (set().union(*(pair[end] for pair in pairs)) for end in (0, 1))
    vague = set().union(*(_find_word(words, cells) for words in _VAGUE_WORDS))
    return [heads, _find_word(_CLEAR_WORDS, cells) or vague or _find_word("r|p", cells), tails]


def find_layout(rows: Sequence[Row], separator: str, columns: Columns | None, header: bool | None) -> Layout:
    """The layout of a table that starts with these rows, under the options of `load_triples`."""
    full = [row for row in rows if len(row.cells) >= 3]
    if not full:
        raise ReadError("expected a head, a relation and a tail in each row" if rows else "there are no triples")
    numbers = [column - 1 for column in columns or () if isinstance(column, int)]
    names = [str(column).strip().casefold() for column in columns or ()] if len(numbers) < 3 else []

    def roles_in(row: Row) -> list[set[int]]:
        chosen = [{i for i, cell in enumerate(row.cells) if cell.casefold() == name} for name in names]
        return chosen or named_roles(row.cells)

    # The header is the first full row, unless the rows above it are a title. A title shares no name with the table.
    searched = [] if header is False else full[: _MAX_TITLE_ROWS if names else 1 + _starts_with_title(full, header)]
    named = next((row for row in searched if all(roles_in(row))), None)
    if named and any(_shares_names(row, full) for row in searched[: searched.index(named)]):
        named = None
    if names and not named:
        raise ReadError(f"no header row above the triples has the columns {', '.join(map(repr, columns or ()))}", 1)
    header_row = named or (full[0] if header else None)
    first = header_row or rows[0]
    width = len(header_row.cells) if header_row else mode(len(row.cells) for row in full)
    if not header_row and len(first.cells) == 1 and first.cells[0].isdigit():
        if not numbers:
            cause = "this looks like the count that starts an OpenKE file, whose columns are head, tail, relation"
            raise ReadError(f"{cause}; if it is one, give its folder, or --columns 1,3,2", first.line)
        first = rows[1]
    roles = [{i} for i in numbers] if columns and not names else roles_in(header_row) if header_row else [set()] * 3
    positions = _positions(roles, first if header_row else full[0], width, is_chosen=bool(columns))
    return Layout(separator, first, bool(header_row), positions, width, bool(named))


def _starts_with_title(rows: Sequence[Row], header: bool | None) -> bool:
    """Whether the first row is set apart from the second by a blank row, by its length or by a leading #.

    Under `header=True` that row is more likely the header itself, unless the second has a word such as "relation".
    """
    title, below = rows[0], rows[:2][-1]
    is_apart = below.before > title.before + 1 or len(title.cells) != len(below.cells) or title.cells[0][:1] == "#"
    return is_apart and (not header or has_clear_word(below.cells))


def _shares_names(row: Row, rows: Sequence[Row]) -> bool:
    """Whether another row has one of this row's cells in the same column."""
    return any(a and a == b for other in rows if other != row for a, b in zip(row.cells, other.cells, strict=False))


def _positions(roles: list[set[int]], first: Row, width: int, is_chosen: bool) -> tuple[int, ...]:
    """One column for each role. In a table of three columns, those that no word names keep their order."""
    for role, found in zip(("head", "relation", "tail"), roles, strict=True):
        if len(found) > 1:
            candidates = " and ".join(repr(first.cells[i]) for i in sorted(found))
            raise ReadError(f"{candidates} could each be the {role}; {COLUMNS_HINT}, by name or number", first.line)
    if width > 3 and not all(roles):
        cause = f"there are {width} columns and no header that names all three, in {str(first.cells)[:200]}"
        raise ReadError(f"{cause}; {COLUMNS_HINT}", first.line)
    unnamed = (i for i in range(3) if {i} not in roles)
    head, relation, tail = positions = tuple(min(found) if found else next(unnamed) for found in roles)
    if not all(0 <= position < width for position in positions):
        raise ReadError(f"the columns are numbered 1 to {width}, got {[i + 1 for i in positions]}", first.line)
    # A vague word does not outweigh the column in the relation's usual place, as in subject,verb,object,label.
    middle = (head + tail) // 2 if roles[0] else 1
    is_contested = relation != middle and (abs(head - tail) == 2 or not roles[0]) and not is_chosen
    if is_contested and not has_clear_word(first.cells) and not first.cells[middle].startswith(first.cells[head] + "_"):
        cause = f"{first.cells[middle]!r} and {first.cells[relation]!r} could each be the relation"
        raise ReadError(f"{cause}; {COLUMNS_HINT}", first.line)
    return positions
