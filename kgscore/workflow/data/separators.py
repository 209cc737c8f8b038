"""Finds what separates the cells of a text file. Only the usual separators are ever chosen; others are suggested."""

import re
from collections import Counter
from collections.abc import Sequence

from .text import ReadError, clean_rows, split_lines

SEPARATOR_HINT = "--separator (separator= in Python)"
_USUAL = {
    "\t": 2,
    ",": 1,
    ";": 1,
    " ": 0.5,
}  # with the weights of their votes: names often hold spaces, and rarely tabs
_PUNCTUATION = re.compile(r"""[^\w\t\r\n ,;.'"/()<>\[\]-]+""")  # apart from the marks that are common in names
_CLOCK_TIME = re.compile(r"\d(:\d\d)+")


def find_separator(lines: Sequence[str]) -> str:
    """The usual separator that cuts most of the lines into the same number of cells, if no other does as well."""
    lines = [line for line in lines if line.strip(" \t\r\n,;")]
    if not lines:
        raise ReadError("there are no triples")
    marks = _PUNCTUATION.findall(_CLOCK_TIME.sub("", lines[-1][:1000]))[:10]
    votes = {separator: _count_votes(lines, separator) for separator in dict.fromkeys([*_USUAL, *marks])}
    best = max(_USUAL, key=lambda separator: _USUAL[separator] * votes[separator])
    # Punctuation in names can be regular by chance. So a tie is a doubt only against spaces, or for ; and |.
    tying = marks if best == " " else [";", "|"]
    others = [s for s in votes if s not in (best, " ") and votes[s] >= max(1, votes[best] + (s not in tying))]
    if others and (best != "\t" or not votes[best]):
        choices = " or ".join(repr(s) for s in [*others, best] if 2 * votes[s] > votes[others[0]])
        raise ReadError(f"the cells seem to be separated by {choices}; say so with {SEPARATOR_HINT}", 1)
    if not votes[best]:
        quoting = "bad quoting: a cell that starts with a quote must end with one, or else " * ('"' in lines[0])
        cause = "expected three cells, separated by tabs, commas, semicolons or spaces"
        raise ReadError(f"{quoting}{cause}; give any other separator with {SEPARATOR_HINT}", 1)
    return best


def _count_votes(lines: Sequence[str], separator: str) -> int:
    """The most lines that the separator cuts into the same number of cells, which must be three or more."""
    rows = clean_rows(split_lines([line for line in lines if not _is_in_names(separator, line)], separator), separator)
    return max(Counter(len(row.cells) for row in rows if len(row.cells) >= 3).values(), default=0)


def _is_in_names(separator: str, line: str) -> bool:
    """True for the spaces in "Ann Lee,Bob Ray", and for the colons in "ex:ann knows ex:bob"."""
    if separator in _USUAL:
        return separator == " " and bool(re.search("[\t,;]", line))
    names = re.split("[,;]" if separator == "|" else "[,; ]+", line.strip())
    return len(names) >= 3 and separator in names[0] and separator in names[-1]
