"""Judges, from the names that recur, whether a table's first row and the order of its columns were read rightly.

Each function raises LayoutError where a misreading is likely, and returns a warning where it is only possible.
"""

from collections.abc import Container

import torch
from torch import Tensor

from .layout import COLUMNS_HINT, HEADER_HINT, Layout, LayoutError, named_roles

# Fewer rows show no pattern, and what under one row in so many does is unusual.
_FEW = 10


def judge_order(ids: Tensor, entities: list[str], relations: list[str], layout: Layout) -> str | None:
    """The two ends share names, and the relation shares none."""
    heads, tails = (ids[:, column].bincount(minlength=len(entities)) > 0 for column in (0, 2))
    middle, sizes = set(relations), (int(heads.sum()), int(tails.sum()))
    in_middle = [i for i, name in enumerate(entities) if name in middle]
    # Each pair's shared names, as a share of all its names. Where ids are numbers, every pair has some.
    shared = int(heads[in_middle].sum()), int(tails[in_middle].sum())
    shares = [count / (size + len(middle) - count) for count, size in zip(shared, sizes, strict=True)]
    as_read = int((heads & tails).sum()) / len(entities)
    h, r, t = (position + 1 for position in layout.positions)
    if len(ids) < _FEW and relations[0].isdigit():
        return None
    for end, order in enumerate((f"{h},{t},{r}", f"{r},{h},{t}")):
        # A schema describes its relations, which gives a few of them as entities. But they are not the many.
        if shares[end] > 2 * max(as_read, shares[1 - end]) and (shares[end] >= 0.5 or sizes[1 - end] < len(middle)):
            cause = f"the middle column shares names with column {(h, t)[end]}, so both seem to hold entities"
            raise LayoutError(f"{cause}; {COLUMNS_HINT}: {order} if so, or {h},{r},{t} if not", layout.first.line)
    if as_read > max(shares) or len(ids) < _FEW or len(middle) <= 2 * min(sizes):
        return None
    doubt = f"the middle column has many names for a relation, such as {relations[0]!r}, and no shared names tell"
    if sizes[1] <= sizes[0]:
        raise LayoutError(f"{doubt} the order; {COLUMNS_HINT}", layout.first.line)
    # A few subjects with many properties each are common enough to be let through.
    return f"{doubt} the order; if it is another, {COLUMNS_HINT}"


def judge_header(layout: Layout, *relations: Container[str]) -> str | None:
    """The row that was dropped may be a triple, as when --header meets a folder in which only some files have one."""
    word = layout.header[layout.positions[1]] if layout.header else ""
    if word.isdigit() or not any(word in names for names in relations):
        return None
    return f"{', '.join(map(repr, layout.first.cells))} was read as a header, but other rows have that relation"


def judge_first_row(ids: Tensor, entities: list[str], relations: list[str], layout: Layout) -> str | None:
    """A header's words occur in no other row, apart from its own repeats in files that were joined."""
    differs = ids != ids[0]
    is_other = differs.any(1)
    if not is_other.any() or (is_other & ~differs[:, 1]).any():
        return None
    rows = torch.cat([ids[:1], ids[is_other]])
    has_lone_relation = rows[:, 1].bincount()[rows[:, 1]] == 1
    is_alone = has_lone_relation & (rows[:, ::2].flatten().bincount()[rows[:, ::2]] == 1).all(1)
    names = entities[rows[0, 0]], relations[rows[0, 1]], entities[rows[0, 2]]
    doubt = f"{', '.join(map(repr, names))} may be a header, since no other row has that relation"
    has_words = len(names[1]) > 1 and any(named_roles(names))
    if is_alone[0] and not layout.header and (_FEW * is_alone[1:].sum() < len(rows) or has_words):
        raise LayoutError(f"{doubt} or those entities; {HEADER_HINT}", layout.first.line)
    if is_alone[0] or _FEW * has_lone_relation.sum() <= len(rows):
        return f"the first triple {doubt}; {'remove it if so' if layout.header else HEADER_HINT}"
    return None
