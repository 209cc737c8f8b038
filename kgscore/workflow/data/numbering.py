"""Triples as ids, and the pass that checks a table's rows and numbers their names in order of appearance."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter

import numpy
import torch
from torch import Tensor

from .dataset import MOST_WEIGHT
from .files import ReadError, cell_text, check_text, follows_csv, trimmed
from .layout import SEPARATOR_HINT, Layout, Reading

SKIP_HINT = "; --skip-incomplete (skip_incomplete=True in Python) drops such rows"
_ROWS_AT_ONCE = 256  # few enough not to set off the garbage collector
_LINE_BREAK = re.compile("\r\n|\r|\n")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_HALF_QUOTED = re.compile('"[^"]*|[^"]*"')


@dataclass(frozen=True, eq=False)
class Triples:
    """Triples as ids, with the names that the ids stand for.

    Attributes:
        ids: [T, 3] int64. The head, relation and tail of each triple, as positions in the two lists of names.
        entities: The entities' names, in order of first appearance.
        relations: The relations' names, likewise.
        skipped: The number of rows that `skip_incomplete` dropped.
        literals: The number of RDF triples that were left out because they have a literal, or a quoted triple.
        weights: [T] float64. Each row's weight, if a column of them was asked for.
    """

    ids: Tensor
    entities: list[str]
    relations: list[str]
    skipped: int = 0
    literals: int = 0
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.ids)


def named_rows(triples: Triples, count: int | None = None) -> list[list[str]]:
    """The head's, the relation's and the tail's name of each triple, or of the first `count`."""
    entities, relations = triples.entities, triples.relations
    return [[entities[h], relations[r], entities[t]] for h, r, t in triples.ids[:count].tolist()]


def join(parts: Sequence[Triples], entities: dict[str, int], relations: dict[str, int]) -> Triples:
    """Concatenates triples under two other numberings, which gain the names that they lack."""
    ids = torch.empty(sum(map(len, parts)), 3, dtype=torch.int64)
    for part, rows in zip(parts, ids.split(list(map(len, parts))), strict=True):
        for columns, names, numbering in ((slice(0, 3, 2), part.entities, entities), (1, part.relations, relations)):
            new_ids = torch.tensor([numbering.setdefault(name, len(numbering)) for name in names], dtype=torch.int64)
            rows[:, columns] = new_ids[part.ids[:, columns]]
    skipped, literals = sum(part.skipped for part in parts), sum(part.literals for part in parts)
    weights = [part.weights for part in parts if part.weights is not None]
    return Triples(ids, list(entities), list(relations), skipped, literals, torch.cat(weights) if weights else None)


class _Names(dict[str, int]):
    """Maps a raw cell to the id of its name. A cell is cleaned and checked only at its first appearance."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.names: list[str] = []
        self.quoted: dict[str, int] = {}

    def __missing__(self, cell: str) -> int:
        if cell.isprintable() and cell[:1] not in ' "' and cell[-1] != " " and not self.quoted:  # nothing to clean
            self[cell] = number = len(self.names)
            self.names.append(cell)
            return number
        name = cell_text(cell, self.separator)
        if not name.isprintable():
            check_text(name)
            if _LINE_BREAK.search(name):
                raise ReadError(f"the name {name[:40]!r} runs over several lines, or a quote is left open{SKIP_HINT}")
        if not name:
            raise ReadError(f"a head, relation or tail cell is empty{SKIP_HINT}")
        # Names that lost their quotes are kept in a second dictionary, since such a name may equal another raw cell.
        alike, unlike = (self, self.quoted) if name == trimmed(cell) else (self.quoted, self)
        if name in unlike and self.names[unlike[name]] == name and name not in alike and cell_text(name, "\t") == name:
            raise ReadError(
                f"{name!r} appears both with and without quotes around it, which may or may not be one name; "
                "remove the quotes, or save the file as CSV"
            )
        if name not in alike:
            alike[name] = len(self.names)
            self.names.append(name)
        self[cell] = alike[name]
        return alike[name]


class RowCollector:
    """Numbers the rows of one table, under the options of `load_triples`."""

    def __init__(self, layout: Layout, reading: Reading) -> None:
        self.layout, self.skip_incomplete = layout, reading.get("skip_incomplete", False)
        self.has_numbers = all(isinstance(column, int) for column in reading.get("columns") or [""])
        self.has_separator = bool(reading.get("separator"))
        self.header = layout.first.cells if layout.has_header else None
        self.skipped, self.is_header_repeated = 0, False
        self.entities, self.relations = _Names(layout.separator), _Names(layout.separator)
        self.entity_ids, self.relation_ids, self.weights = array("q"), array("q"), array("d")
        self.checked_relations: dict[str, int] = {}  # raw cells that cannot belong to a blank row or a repeated header

    def collect(self, reader: Iterator[Sequence[str]]) -> Triples:
        """Reads all rows, from the table's very first."""
        rows_read = self.layout.first.before + self.layout.has_header
        rows, extra_lines = islice(reader, rows_read, None), 0
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            rows_read += len(batch)
            last_line = getattr(reader, "line_num", rows_read)
            spans_lines, extra_lines = last_line - rows_read > extra_lines, last_line - rows_read
            for i, row in enumerate(batch if spans_lines or not self._add_batch(batch) else []):
                try:
                    if spans_lines and not self.has_separator:
                        self._check_quotes(row)
                    self._add_row(row)
                except ReadError as error:
                    later = batch[i + 1 :]
                    breaks = len(_LINE_BREAK.findall(",".join(chain.from_iterable(later)))) * spans_lines
                    error.line = last_line - breaks - len(later)
                    raise
        ends, relations = (torch.from_numpy(numpy.asarray(ids)) for ids in (self.entity_ids, self.relation_ids))
        ids = torch.stack([ends[::2], relations, ends[1::2]], 1)
        weights = torch.from_numpy(numpy.asarray(self.weights)) if self.layout.weight else None
        return Triples(ids, self.entities.names, self.relations.names, self.skipped, weights=weights)

    def _add_batch(self, batch: list[Sequence[str]]) -> bool:
        """The fast path, with no Python instruction for each row. It returns False if a row needs `_add_row`."""
        head, relation, tail = self.layout.positions
        # A row's head is numbered before its tail is seen, which would keep the name of a row that is skipped.
        if self.skip_incomplete or set(map(len, batch)) != {self.layout.width}:
            return False
        try:
            relations = list(map(self.checked_relations.__getitem__, map(itemgetter(relation), batch)))
            weights = [self._weight(row[i]) for i in self.layout.weight for row in batch]
            entities = list(map(self.entities.__getitem__, chain.from_iterable(map(itemgetter(head, tail), batch))))
        except (KeyError, ReadError):
            return False
        self.relation_ids.fromlist(relations)
        self.entity_ids.fromlist(entities)
        self.weights.fromlist(weights)
        return True

    def _add_row(self, row: Sequence[str]) -> None:
        (head, relation, tail), width = self.layout.positions, self.layout.width
        if self.skip_incomplete or len(row) != width or row[relation] not in self.checked_relations:
            cells = [cell_text(cell, self.layout.separator) for cell in row]
            if not any(cells):
                return
            # Joined files repeat their header. But a header of numbers, as pandas writes, may be a triple further down.
            if cells[:width] == self.header and not cells[relation].isdigit():
                self.is_header_repeated = True
                return
            names = [cells[i] if i < len(cells) else "" for i in (head, relation, tail, *self.layout.weight)]
            is_whole = all(names) and not any(map(_LINE_BREAK.search, names))
            if not is_whole and not follows_csv(self.layout.separator) and any(map(_HALF_QUOTED.fullmatch, cells)):
                # Skipping this half of a row would leave its other half as a triple.
                raise ReadError("a quoted cell seems to run over several lines; join them, or save the file as CSV")
            if self.skip_incomplete and not is_whole:
                self.skipped += 1
                return
            if len(cells) < width or any(cells[width:]):
                self._check_length(row, is_whole)
            if self.header is None or cells[relation] != self.header[relation]:
                self.checked_relations[row[relation]] = self.relations[row[relation]]
        self.entity_ids.extend((self.entities[row[head]], self.entities[row[tail]]))
        self.relation_ids.append(self.relations[row[relation]])
        for i in self.layout.weight:
            self.weights.append(self._weight(row[i]))

    def _weight(self, cell: str) -> float:
        text = cell_text(cell, self.layout.separator)
        if "," in text and _THOUSANDS.fullmatch(text):
            raise ReadError(f"the comma in the weight {text!r} may mark decimals or thousands; write a point, or none")
        with suppress(ValueError):
            if 0 <= (weight := float(text.replace(",", "."))) <= MOST_WEIGHT:
                return weight
        hint = "; if this row is a header, add --header" * (self.header is None and not self.weights)
        cause = f"a weight must be a number from 0 to {MOST_WEIGHT:g}, got {text[:40]!r}{hint}"
        raise ReadError(cause if text else f"the weight is empty{SKIP_HINT}")

    def _check_length(self, row: Sequence[str], is_whole: bool) -> None:
        """Lets a longer or shorter row pass if the user numbered the columns, and no name seems to be cut in two."""
        separator, relation = self.layout.separator, self.layout.positions[1]
        cause = f"expected {self.layout.width} cells, found {len(row)}"
        if not is_whole:
            raise ReadError(cause + SKIP_HINT)
        is_csv = bool(separator) and follows_csv(separator)
        cause += f"; put quotes around any name that has {separator!r} in it" * is_csv
        beside = relation + (1 if len(row) > self.layout.width else -1)
        is_shifted = row[relation] not in self.checked_relations and row[beside % len(row)] in self.checked_relations
        is_prose = len({cell.startswith(" ") for cell in row[1:]}) > 1  # as in Ann,lives_in,Washington, D.C.
        if is_shifted or (is_csv and (is_prose or max(self.layout.positions + self.layout.weight) > 2)):
            raise ReadError(f"{cause}; the cells may have shifted, so give each row the same columns")
        if not self.has_numbers or (separator == " " and not self.has_separator):
            options = "--separator ' ' " * (separator == " ") + f"--columns {self.layout.spell()}"
            raise ReadError(f"{cause}; if only three are the triple, add {options} (columns= in Python)")

    def _check_quotes(self, row: Sequence[str]) -> None:
        """Refuses a cell that seems to have swallowed the rows between two stray quotes."""
        separator = self.layout.separator
        if any(_LINE_BREAK.search(cell) and cell.count(separator) >= self.layout.width - 1 for cell in row):
            raise ReadError(
                "a quoted cell that ends here has lines that look like rows; is a quote left open? "
                f"If the quotes are meant, confirm that this is CSV by giving {separator!r} as {SEPARATOR_HINT}"
            )
