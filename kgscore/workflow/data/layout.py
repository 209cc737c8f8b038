"""Finds a table's separator, header and columns from its first rows. `doubts` then tests them on the whole table."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import mode
from typing import Any, NamedTuple, TypedDict

from .files import ReadError, Row, sampled_rows

Columns = Sequence[str | int]

COLUMNS_HINT = "give the head, relation and tail columns with --columns (columns= in Python)"
HEADER_HINT = "add --header if it is one, or --no-header if it is a triple (header= in Python)"

# A word for the head, and its word for the tail. Both must occur, so that a lone column "source" is not the head.
_END_WORDS = {"head": "tail", "sub(j|ject)?": "obj(ect)?", "from": "to", "start": "end"}
_END_WORDS |= {"source|src": "target|tgt|destination|dest|dst"}
_END_WORDS |= {"(entity|node)1": "(entity|node)2", "x(id|name|index)": "y(id|name|index)", "h": "t", "s": "o"}
CLEAR_WORDS = "rel|relation(ship)?|predicate|(rel|relation(ship)?|edge)type|metaedge"
# Vague words also name other columns, and relations themselves. They count only in a header with no clear word.
_VAGUE_WORDS = ("edge|type", "interaction|property|pred|label|link")
_WORD_SUFFIX = "(entity|node)?(id|name|label|uri|iri|curie|index|idx)?"
_IGNORED_IN_HEADER = re.compile(r"(?<=id)\(.*\)|(?<=\w):(token(_seq)?|str(ing)?|int|long)$|[\W_]")
_MAX_TITLE_ROWS = 20

SEPARATOR_HINT = "--separator (separator= in Python)"
# Each usual separator, and the weight of a line that it cuts. Names often hold spaces, and rarely tabs.
_USUAL = {"\t": 2, ",": 1, ";": 1, " ": 0.5}
_PUNCTUATION = re.compile(r"""[^\w\t\r\n ,;.'"/()<>\[\]-]+""")  # apart from the marks that are common in names


class Reading(TypedDict, total=False):
    """The options of `load_triples`, for the functions that pass them on."""

    columns: Columns | None
    header: bool | None
    separator: str | None
    skip_incomplete: bool
    weights: str | int | None


class Layout(NamedTuple):
    """Where a table's triples are."""

    separator: str  # empty for rows that were never lines of text
    first: Row  # the header, or else the first row of data
    has_header: bool
    positions: tuple[int, ...]  # of the head, the relation and the tail
    width: int
    is_named: bool  # whether the header has known words for all three, or the names that `columns` gave
    weight: tuple[int, ...] = ()  # the position of the weights, if they were asked for and the table has them
    labels: Sequence[Any] = ()  # a DataFrame's, which `columns` takes in place of numbers

    def spell(self, order: Sequence[int] = (0, 1, 2)) -> str:
        """The value of `columns` that reads the present head, relation and tail columns in this order."""
        positions = [self.positions[role] for role in order]
        return ",".join(repr(self.labels[i]) if self.labels else str(i + 1) for i in positions)


def find_word(pattern: str, cells: Sequence[str]) -> set[int]:
    """The columns that are named by the pattern or, if there are none, by the pattern and a suffix such as _id."""
    words = [_IGNORED_IN_HEADER.sub("", cell[:100].casefold()) for cell in cells]
    exact = {i for i, word in enumerate(words) if re.fullmatch(pattern, word)}
    return exact or {i for i, word in enumerate(words) if re.fullmatch(f"({pattern}){_WORD_SUFFIX}", word)}


def named_roles(cells: Sequence[str]) -> list[set[int]]:
    """The columns that a header's words name as the head, as the relation and as the tail."""
    pairs = [pair for words in _END_WORDS.items() if all(pair := [find_word(word, cells) for word in words])]
    # Beside ends that are named by words, single letters such as t and p are statistics.
    pairs = [pair for pair in pairs if len(re.sub(r"[\W_]", "", cells[min(pair[0])])) > 1] or pairs
    heads, tails = (set().union(*(pair[end] for pair in pairs)) for end in (0, 1))
    vague = set().union(*(find_word(words, cells) for words in _VAGUE_WORDS)) or find_word("r|p", cells)
    # A vague word does not outweigh a column between the head and the tail, as in subject,verb,object,label.
    head, tail = min(heads, default=0), min(tails, default=2)
    if vague and abs(head - tail) == 2 and not cells[(head + tail) // 2].startswith(cells[head] + "_"):
        vague.add((head + tail) // 2)
    return [heads, find_word(CLEAR_WORDS, cells) or vague, tails]


def find_layout(rows: Sequence[Row], separator: str, reading: Reading) -> Layout:
    """The layout of a table that starts with these rows, under the options of `load_triples`."""
    if not (full := [row for row in rows if len(row.cells) >= 3]):
        raise ReadError("expected a head, a relation and a tail in each row" if rows else "there are no triples")
    columns, header, weights = reading.get("columns") or (), reading.get("header"), reading.get("weights")
    numbers = [{column - 1} for column in columns if isinstance(column, int)]
    names = [str(column).strip() for column in columns] if len(numbers) < 3 else []
    named, roles = (None, []) if header is False else _find_header(full, names)
    if names and not named:
        raise ReadError(f"no header row above the triples has the columns {', '.join(map(repr, names))}", 1)
    if header is None and isinstance(weights, str):  # a column that has a name is in a header
        header = len(full[0].cells) > 3 and bool(_find_name(weights, full[0]))
    header_row = named or (full[0] if header else None)
    first = header_row or rows[0]
    if len(first.cells) == 1 and first.cells[0].isdigit():
        if not numbers:
            cause = "this looks like the count that starts an OpenKE file, whose columns are head, tail, relation"
            raise ReadError(f"{cause}; if it is one, give its folder, or --columns 1,3,2", first.line)
        first = rows[1]
    width = len(header_row.cells) if header_row else mode(len(row.cells) for row in full)
    roles = roles if names else numbers or named_roles(header_row.cells if header_row else [])
    found = _find_name(weights, header_row) if isinstance(weights, str) else {(weights or 0) - 1}
    if not columns and header_row:  # a vague word for the relation, such as p, may name the weights
        roles[1] -= found - find_word(CLEAR_WORDS, header_row.cells)
    weight = tuple(found.intersection(range(width)).difference(*roles)) if len(found) == 1 and width > 3 else ()
    positions = _positions(roles, header_row or full[0], width, weight)
    return Layout(separator, first, bool(header_row), positions, width, bool(named), weight)


def _find_name(name: str, row: Row | None) -> set[int]:
    return {i for i, cell in enumerate(row.cells if row else ()) if cell.casefold() == name.strip().casefold()}


def _find_header(rows: Sequence[Row], names: list[str]) -> tuple[Row | None, list[set[int]]]:
    """The row that has the three names, or else known words, if only a title is above it; and the columns of each."""
    for row, below in zip(rows[:_MAX_TITLE_ROWS], [*rows[1:], rows[-1]], strict=False):
        chosen = [_find_name(name, row) for name in names]
        if all(chosen or named_roles(row.cells)):
            return row, chosen
        # A title shares no name with the table. Unless the user named the columns, it is also a single row, which is
        # set apart by a blank row, by its length or by a leading #.
        cells = {(i, cell) for i, cell in enumerate(row.cells) if cell}
        is_data = any(cells.intersection(enumerate(other.cells)) for other in rows if other is not row)
        is_apart = below.before > row.before + 1 or len(row.cells) != len(below.cells) or row.cells[0][:1] == "#"
        if is_data or not (names or (is_apart and row is rows[0])):
            break
    return None, []


def _positions(roles: list[set[int]], first: Row, width: int, weight: tuple[int, ...]) -> tuple[int, ...]:
    """One column for each role. Of three columns beside any `weight`, those that no word names keep their order."""
    for role, found in zip(("head", "relation", "tail"), roles, strict=True):
        if len(found) > 1:
            candidates = " and ".join(repr(first.cells[i]) for i in sorted(found))
            raise ReadError(f"{candidates} could each be the {role}; {COLUMNS_HINT}, by name or number", first.line)
    if width - len(weight) > 3 and not all(roles):
        cause = f"there are {width} columns and no header that names all three, in {str(first.cells)[:200]}"
        raise ReadError(f"{cause}; {COLUMNS_HINT}", first.line)
    unnamed = (i for i in range(width) if {i} not in roles and i not in weight)
    positions = tuple(min(found) if found else next(unnamed) for found in roles)
    if not all(0 <= position < width for position in positions):
        raise ReadError(f"the columns are numbered 1 to {width}, got {[i + 1 for i in positions]}", first.line)
    return positions


def find_separator(lines: Sequence[str]) -> str:
    """The usual separator that cuts the most lines evenly. The file is refused if another mark fits it as well."""
    lines = [line for line in lines if line.strip(" \t\r\n,;")] or [""]
    best = max(_USUAL, key=lambda separator: _USUAL[separator] * _fit(lines, separator)[0])
    count, repeats = _fit(lines, best)
    for mark in (";", *_PUNCTUATION.findall(lines[-1])[:10]):
        # Tabs are never in doubt. Nor is a colon a reason for doubt, since prefixes, URNs and times have them.
        if count and (best in ("\t", mark) or mark == ":"):
            continue
        other_count, other_repeats = _fit([line for line in lines if not _is_in_both_ends(mark, line, best)], mark)
        loses_ties = not count or (best != " " and mark not in (";", "|"))  # rarer marks tie only with spaces
        if other_count >= count + loses_ties and other_repeats >= repeats:
            choices = repr(mark) + f" or {best!r}" * (2 * count > other_count)
            raise ReadError(f"the cells seem to be separated by {choices}; say so with {SEPARATOR_HINT}", 1)
    if lines[0] and not count:
        quoting = "bad quoting: a cell that starts with a quote must end with one, or else " * ('"' in lines[0])
        cause = "expected three cells, separated by tabs, commas, semicolons or spaces"
        raise ReadError(f"{quoting}{cause}; give any other separator with {SEPARATOR_HINT}", 1)
    return best


def _fit(lines: Sequence[str], separator: str) -> tuple[int, int]:
    """The most lines that the separator cuts into the same number of cells, and how often a relation then repeats.

    Relations repeat far more than pieces of names do, such as the P12345 that | cuts from "sp|P12345|HBA binds iron".
    """
    # "Ann Lee,Bob Ray" is two names, so spaces count only in lines without another usual separator.
    lines = [line for line in lines if separator != " " or not re.search("[\t,;]", line)]
    rows = [row.cells for row in sampled_rows(lines, separator) if len(row.cells) >= 3]
    relations = [cells[1] for cells in rows if len(cells) == 3]
    return max(Counter(map(len, rows)).values(), default=0), len(relations) - len(set(relations))


def _is_in_both_ends(mark: str, line: str, separator: str) -> bool:
    """True for the :: in "Gene::1 regulates Gene::2"."""
    cells = list(filter(None, line.split(separator)))
    return len(cells) >= 3 and mark in cells[0] and mark in cells[2]
