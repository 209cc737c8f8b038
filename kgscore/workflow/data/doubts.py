"""Refuses a table whose first row or column order may have been misread. The evidence is which names recur.

No check changes what was read. Each raises a `ReadError` that names the option which settles the doubt.
"""

from collections.abc import Container

from .layout import COLUMNS_HINT, HEADER_HINT, Layout, has_clear_word, named_roles
from .numbering import Numbered
from .text import ReadError

_MIN_ROWS_TO_JUDGE = 10  # a shorter table shows no pattern in how many names a column has
_RARE_ONE_IN = 10  # a trait is unusual if at most one row in ten has it
_MAX_ROWS_TO_INSPECT = 1000  # bounds the search for header words where nearly every row has a new relation


def check_header(table: Numbered, layout: Layout, known: Container[str], header: bool | None, is_shared: bool) -> None:
    """Refuses a header that may be a triple.

    Args:
        table: The triples that were read.
        layout: The layout that they were read by.
        known: The relations of earlier files, or of a model.
        header: What the user said of the first row.
        is_shared: Whether `header` was given for several files at once, and so may not fit this file.
    """
    cells, line = layout.first.cells, layout.first.line
    is_from_pandas = list(filter(None, cells)) == list(map(str, range(max(sum(map(bool, cells)), 3))))
    if header is None and is_from_pandas:
        raise ReadError(f"{cells} may be the header that pandas writes; {HEADER_HINT}", line)
    if is_shared and header is False and has_clear_word(cells) and all(named_roles(cells)):
        raise ReadError(f"--no-header would keep {cells} as a triple", line)
    if layout.has_header and not is_from_pandas:
        head, relation, tail = (cells[i] for i in layout.positions)
        shares_relation = relation in table.relations or relation in known
        if not header and (shares_relation or _has_entity_words(table, layout)):
            # Below a title, --header could mean either row, so the header is named.
            advice = HEADER_HINT.replace("--header", f"--columns '{head},{relation},{tail}'", int(line > 1))
            raise ReadError(f"{cells} may be a header, but other rows use its names; {advice}", line)
        if is_shared and shares_relation and not layout.is_named:
            raise ReadError(f"--header would drop {cells}, but other rows have that relation", line)
        if table.header_repeats and shares_relation and (head in table.entities or tail in table.entities):
            raise ReadError(f"a later row repeats the header {cells}; remove the header rows, and add --no-header")


def _has_entity_words(table: Numbered, layout: Layout) -> bool:
    """Whether the header's head or tail is an entity, or is numbered like one. head,relation,tail is trusted."""
    head, relation, tail = (layout.first.cells[i] for i in layout.positions)
    if has_clear_word([relation]) and relation != "rel" and layout.positions[0] < layout.positions[2]:
        return False
    if head[-1].isdigit():
        return any(name.rstrip("0123456789") == head[:-1] for name in table.entities)
    return head in table.entities or tail in table.entities


def check_triples(table: Numbered, layout: Layout, known: Container[str]) -> None:
    """Refuses a triple that may be a header: the first if its names do not recur, or any such row of known words."""
    is_copy = (table.ids == table.ids[0]).all(1)  # joined files repeat their header, so its copies are no evidence
    is_copy[0] = False
    ids = table.ids[~is_copy] if is_copy.any() else table.ids
    # A name is lone if it occurs once in the table, and a row is isolated if all three of its names are lone.
    with_lone_relation = (ids[:, 1].bincount() == 1)[ids[:, 1]].nonzero().flatten()
    if len(ids) == 1 or not len(with_lone_relation):
        return
    is_unusual = _RARE_ONE_IN * len(with_lone_relation) <= len(ids)
    has_lone_ends = (ids[:, ::2].flatten().bincount()[ids[with_lone_relation, ::2]] == 1).all(1)
    for row, is_isolated in zip(
        with_lone_relation[:_MAX_ROWS_TO_INSPECT].tolist(), has_lone_ends.tolist(), strict=False
    ):
        names = table.names(ids[row])
        cause = f"{names} may be a header, since no other row has that relation"
        if names[1] in known:
            continue
        if row == 0 and not layout.has_header and (is_isolated or is_unusual):
            raise ReadError(f"{cause}; {HEADER_HINT}", layout.first.line)
        if is_isolated and ((row == 0 and is_unusual and not layout.is_named) or all(named_roles(names))):
            if_header = f"remove it, or, if only a title is above it, {COLUMNS_HINT} by name"
            if_triple = f"--header --columns {layout.spell()}" if layout.has_header else "--no-header"
            raise ReadError(f"{cause}; if it is one, {if_header}; if it is a triple, add {if_triple}")


def check_columns(table: Numbered, layout: Layout, known: Container[str]) -> None:
    """Refuses a relation column that seems to hold something else: entities, edge ids or Gephi's direction."""
    is_edge_id = len(table.relations) == len(table.ids) >= _MIN_ROWS_TO_JUDGE
    if layout.width > 3 and (is_edge_id or set(table.relations) <= {"Directed", "Undirected", "Mixed"}):
        cause = f"the column {layout.first.cells[layout.positions[1]]!r} holds {table.relations[0]!r}"
        raise ReadError(f"{cause}, which may be no relation; {COLUMNS_HINT}", layout.first.line)
    if not layout.is_named and table.relations[0] not in known:
        _check_order(table, layout, known)


def _check_order(table: Numbered, layout: Layout, known: Container[str]) -> None:
    """Refuses a table whose middle column seems to hold entities. Heads and tails share names, and relations do not."""
    is_short, is_numeric = len(table.ids) < _MIN_ROWS_TO_JUDGE, table.relations[0].isdigit()
    if is_short and is_numeric:
        return
    middle = set(table.relations)
    in_middle = [i for i, name in enumerate(table.entities) if name in middle]
    ends = [table.ids[:, column].bincount(minlength=len(table.entities)) > 0 for column in (0, 2)]
    sizes, shared = [int(end.sum()) for end in ends], [int(end[in_middle].sum()) for end in ends]
    # Jaccard similarities of the columns' names. They are compared, since any two columns of numbers overlap.
    with_middle = [count / (size + len(middle) - count) for count, size in zip(shared, sizes, strict=True)]
    between_ends = int((ends[0] & ends[1]).sum()) / len(table.entities)
    first_triple = table.names(table.ids[0])
    # The two alternatives are that the last column holds the relations, and that the first does.
    for column, order, (end, suspect) in (("last", (0, 2, 1), (0, 1)), ("first", (1, 0, 2), (1, 0))):
        # A schema uses a few relations as entities, so the overlap must be large, or the suspect have fewer names.
        is_large = with_middle[end] >= 0.5 or sizes[suspect] < len(middle)
        has_few_names = 2 * sizes[suspect] < len(middle) and sizes[suspect] <= sizes[end]
        if with_middle[end] > 2 * max(between_ends, with_middle[suspect]) and is_large:
            cause = "the middle column shares names with one end"
        elif not is_numeric and first_triple[order[1]] in known:
            cause = f"the {column} column starts with a known relation"
        elif has_few_names and not is_short and between_ends <= max(with_middle):
            cause = "the middle column has many names for a relation"
        else:
            continue
        advice = f"{COLUMNS_HINT}: {layout.spell(order)} if so, or {layout.spell()} if not"
        raise ReadError(f"{cause}, so the relation may be {column} in {first_triple}; {advice}", layout.first.line)
