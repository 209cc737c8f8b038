"""Finds what separates the cells of a text file. Only the usual separators are ever chosen; others are suggested."""

import re
from collections import Counter
from collections.abc import Sequence

from .text import ReadError, clean_rows, split_lines

SEPARATOR_HINT = "--separator (separator= in Python)"
# Each usual separator, and the weight of a line that it cuts. Names often hold spaces, and rarely tabs.
_USUAL = {"\t": 2, ",": 1, ";": 1, " ": 0.5}
_PUNCTUATION = re.compile(r"""[^\w\t\r\n ,;.'"/()<>\[\]-]+""")  # apart from the marks that are common in names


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
    rows = [row.cells for row in clean_rows(split_lines(lines, separator), separator) if len(row.cells) >= 3]
    relations = [cells[1] for cells in rows if len(cells) == 3]
    return max(Counter(map(len, rows)).values(), default=0), len(relations) - len(set(relations))


def _is_in_both_ends(mark: str, line: str, separator: str) -> bool:
    """True for the :: in "Gene::1 regulates Gene::2"."""
    cells = list(filter(None, line.split(separator)))
    return len(cells) >= 3 and mark in cells[0] and mark in cells[2]
