"""Refuses a table whose first row or column order may have been misread. The evidence is which names recur.

No check changes what was read. Each raises a `ReadError` that names the option which settles the doubt.
"""

import re

import torch

from .files import ReadError
from .layout import CLEAR_WORDS, COLUMNS_HINT, HEADER_HINT, Layout, find_word, named_roles
from .numbering import Triples, named_rows

_MIN_ROWS_TO_JUDGE = 10  # a shorter table shows no pattern in how many names a column has
_RARE_ONE_IN = 10  # a trait is unusual if at most one row in ten has it


def check_header(
    table: Triples, layout: Layout, known: set[str], header: bool | None, is_shared: bool, is_repeated: bool
) -> None:
    """Refuses a header that may be a triple.

    `known` has the relations of earlier files or of a model, and `header` is the user's option. If that `is_shared`
    by several files, it may not fit this one. `is_repeated` says that later copies of the header were passed over.
    """
    cells, line = layout.first.cells, layout.first.line
    is_from_pandas = list(filter(None, cells)) == list(map(str, range(max(sum(map(bool, cells)), 3))))
    if is_from_pandas and header is None:
        raise ReadError(f"{cells} may be the header that pandas writes; {HEADER_HINT}", line)
    if is_shared and header is False and find_word(CLEAR_WORDS, cells) and all(named_roles(cells)):
        raise ReadError(f"--no-header would keep {cells} as a triple", line)
    if is_from_pandas or not layout.has_header:
        return
    head, relation, tail = (cells[i] for i in layout.positions)
    shares_relation = relation in table.relations or relation in known
    # A header such as head,relation,tail is trusted even if "head" is an entity. Other words are in doubt if an
    # entity has that name, or differs from it only in its number, as node7 does from node1.
    is_clear = find_word(CLEAR_WORDS, [relation]) and relation != "rel" and layout.positions[0] < layout.positions[2]
    like_an_end = re.compile("|".join(re.sub(r"\d$", r"\\d+", re.escape(end)) for end in (head, tail)))
    shares_entity = not header and not is_clear and any(map(like_an_end.fullmatch, table.entities))
    is_settled = header and not is_repeated and (layout.is_named or not is_shared)
    if shares_entity or (shares_relation and not is_settled):
        advice = "--header would drop it, so remove any header rows and add --no-header" if header else HEADER_HINT
        raise ReadError(f"{cells} may be a header or a triple, since other rows use its names; {advice}", line)


def check_first_triple(table: Triples, layout: Layout, known: set[str]) -> None:
    """Refuses a first triple that may be a header, because its names do not recur."""
    # Joined files repeat their header, so the first triple's copies are no evidence.
    first, names, is_other = table.ids[0], named_rows(table, 1)[0], (table.ids != table.ids[0]).any(1)
    if layout.is_named or names[1] in known or not is_other.any() or is_other[table.ids[:, 1] == first[1]].any():
        return
    others = table.ids[is_other]
    has_new_ends = not any((others[:, ::2] == end).any() for end in first[::2])
    is_unusual = _RARE_ONE_IN * (1 + (others[:, 1].bincount() == 1).sum()) <= 1 + len(others)
    cause = f"{names} may be a header, since no other row has that relation"
    if not layout.has_header and (has_new_ends or is_unusual):
        raise ReadError(f"{cause}; {HEADER_HINT}", layout.first.line)
    if has_new_ends and (is_unusual or all(named_roles(names))):  # the row that --header dropped may have been a title
        if_triple = f"if it is a triple, add --columns {layout.spell()}"
        raise ReadError(f"{cause}; if it is one, below a title, {COLUMNS_HINT} by name; {if_triple}")


def check_columns(table: Triples, layout: Layout, known: set[str]) -> None:
    """Refuses a relation column that seems to hold something else: edge ids, Gephi's direction, or entities."""
    middle, first, is_short = set(table.relations), named_rows(table, 1)[0], len(table.ids) < _MIN_ROWS_TO_JUDGE
    is_edge_id = len(middle) == len(table.ids) and not is_short
    if layout.width > 3 and (is_edge_id or middle <= {"Directed", "Undirected", "Mixed"}):
        cause = f"the column {layout.first.cells[layout.positions[1]]!r} holds {first[1]!r}"
        raise ReadError(f"{cause}, which may be no relation; {COLUMNS_HINT}", layout.first.line)
    if layout.is_named or first[1] in known or (is_short and first[1].isdigit()):
        return
    # Heads and tails share names, and relations do not. Overlaps are compared, as any two columns of numbers have some.
    names = [*table.entities, *middle.difference(table.entities)]
    in_middle = torch.tensor([name in middle for name in names], device="cpu")
    heads, tails = (table.ids[:, end].bincount(minlength=len(names)) > 0 for end in (0, 2))
    between_ends = _overlap(heads, tails)
    # The suspect is the end that would hold the relations in the other order.
    for place, order, suspect, end in (("last", (0, 2, 1), tails, heads), ("first", (1, 0, 2), heads, tails)):
        with_end, with_suspect = _overlap(in_middle, end), _overlap(in_middle, suspect)
        has_few_names = 2 * suspect.sum() < len(middle) and suspect.sum() <= end.sum() and not is_short
        # A schema uses a few relations as entities, so the overlap must be large, or the suspect have fewer names.
        if with_end > 2 * max(between_ends, with_suspect) and (with_end >= 0.5 or suspect.sum() < len(middle)):
            cause = "the middle column shares names with one end"
        elif first[order[1]] in known and not first[1].isdigit():
            cause = f"the {place} column starts with a known relation"
        elif has_few_names and between_ends <= max(with_end, with_suspect):
            cause = "the middle column has many names for a relation"
        else:
            continue
        advice = f"{COLUMNS_HINT}: {layout.spell(order)} if so, or {layout.spell()} if not"
        raise ReadError(f"{cause}, so the relation may be {place} in {first}; {advice}", layout.first.line)


def _overlap(names: torch.Tensor, others: torch.Tensor) -> float:
    """The Jaccard similarity of two sets of names, each given as a mask."""
    return int((names & others).sum()) / int((names | others).sum())
