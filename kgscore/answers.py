"""A set of entity ids for each query: the sparse labels of a loss, or the filter of a ranking."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .runtime.checks import as_ids, check_count, check_length, check_range, check_same_device, check_tensor
from .runtime.registration import custom_op
from .runtime.workspace import workspace_limit


@dataclass(frozen=True, eq=False)
class Answers:
    """A set of entity ids for each query: the sparse labels of a loss, or the filter of a ranking.

    Query ``i`` has the ids ``ids[starts[i]:ends[i]]``, ascending and distinct. Queries may share or skip parts of
    `ids`, so selecting some by ``answers[rows]`` costs O(B). Building `Answers` from pairs or labels waits for the
    device. A lookup in an `AnswerIndex` does not.

    Attributes:
        starts: int64 [B].
        ends: int64 [B].
        ids: int64 [P].

    Examples:
        >>> answers = kgscore.Answers.from_pairs(torch.tensor([1, 0, 1]), torch.tensor([2, 0, 1]), num_queries=2)
        >>> answers.to_dense(3).int().tolist()
        [[1, 0, 0], [0, 1, 1]]
    """

    starts: Tensor
    ends: Tensor
    ids: Tensor

    @staticmethod
    def from_pairs(rows: Tensor, ids: Tensor, num_queries: int) -> "Answers":
        """Gives query ``rows[j]`` the answer ``ids[j]``. Both are [P], and order and repeats do not matter.

        Of the `num_queries` queries, one that `rows` does not name has no answer.
        """
        rows, ids = as_ids("rows", rows, ("P",)), as_ids("ids", ids, ("P",))
        check_length("ids", ids.shape[0], rows.shape[0], "element of rows")
        check_same_device("ids", ids, "rows", rows)
        check_count("num_queries", num_queries)
        return Answers(*_from_pairs(rows, ids, num_queries))

    @staticmethod
    def from_dense(labels: Tensor) -> "Answers":
        """Lists the ones in each row of a matrix [B, N] of zeros and ones. Any other value raises."""
        check_tensor("labels", labels, ("B", "N"))
        return Answers(*_from_dense(labels.detach()))

    def __len__(self) -> int:
        return self.starts.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Answers":
        """The answers of some queries, chosen by a slice, ids or a mask."""
        return Answers(self.starts[rows].reshape(-1), self.ends[rows].reshape(-1), self.ids)

    @property
    def device(self) -> torch.device:
        """The device of the three tensors."""
        return self.ids.device

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Answers":
        """Returns the answers on this device. `non_blocking` is that of `Tensor.to`."""
        return Answers(*(part.to(device, non_blocking=non_blocking) for part in (self.starts, self.ends, self.ids)))

    def pairs(self) -> tuple[Tensor, Tensor]:
        """Returns the rows [P] and the ids [P] of all answers, sorted: the inverse of `from_pairs`."""
        counts = self.ends - self.starts
        rows = torch.repeat_interleave(counts)
        positions = torch.arange(len(rows), device=self.device) + (self.ends - counts.cumsum(0))[rows]
        return rows, self.ids[positions]

    def to_dense(self, num_entities: int) -> Tensor:
        """Returns a boolean [B, num_entities] matrix: the inverse of `from_dense`."""
        ends = checked_ends("answers", self.starts, self.ends, self.ids, num_entities)
        return answer_mask(self.starts, ends, self.ids, 0, num_entities)

    def check(self, name: str, num_entities: int) -> None:
        """Raises unless every row is a set of ids of a table of this size."""
        if ((self.starts < 0) | (self.starts > self.ends) | (self.ends > len(self.ids))).any():
            raise ValueError(f"{name} must have 0 <= starts <= ends <= {len(self.ids)}, the length of its ids")

        def fails_to_rise(places: Tensor) -> Tensor:
            check_range(name, self.ids[places], num_entities)
            return self.ids[places] <= self.ids[places - 1]

        # A row's first id need not exceed the one before it, which belongs to another row.
        rows = self[self.ends > self.starts]
        before, after = rows.running_totals(fails_to_rise)
        if (after - before != fails_to_rise(rows.starts).long()).any():
            raise ValueError(f"{name} must list each query's ids once, ascending; Answers.from_pairs sorts them")

    def running_totals(self, term: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Adds up ``term(places)`` along the places in `ids` that some row has, and gives the total at each row's start
        and at its end.

        Rows that share their ids can have far more answers together than `ids` has elements. This visits each place
        once, in ascending order, and few enough at a time for the workspace.
        """
        if len(self) == 0:
            return self.starts.clone(), self.ends.clone()
        # Taken in the order of their starts, each row adds the places from the furthest end so far to its end.
        starts, order = self.starts.sort()
        reach = self.ends[order].cummax(0).values
        counted = (reach - torch.maximum(starts, pad(reach[:-1], (1, 0)))).cumsum(0)
        skipped = reach - counted  # the places before that row's which no row has
        bounds = torch.stack([self.starts, self.ends]) - torch.empty_like(skipped).index_copy_(0, order, skipped)
        totals, count, piece = torch.zeros_like(bounds), int(counted[-1]), _ids_at_once()
        for first in range(0, count, piece):
            steps = torch.arange(first, min(first + piece, count), device=self.device)
            sums = pad(term(steps + skipped[torch.searchsorted(counted, steps, right=True)]).cumsum(0), (1, 0))
            totals += sums[(bounds - first).clamp(0, len(steps))]
        return totals[0].clone(), totals[1].clone()


def _ids_at_once() -> int:
    """Working on ids takes about ten int64 temporaries for each, and malloc keeps as many again."""
    return max(workspace_limit() // 256, 4096)


def sort_pairs(keys: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct (key, id) pairs in ascending order."""
    if len(ids):
        (least_key, most_key), (least_id, most_id) = (map(int, values.aminmax()) for values in (keys, ids))
        shift = most_id.bit_length()
        # Where a pair fits one integer, one sort does.
        if min(least_key, least_id) >= 0 and most_key.bit_length() + shift < 64:
            packed = (keys << shift | ids).sort().values.unique_consecutive()
            return packed >> shift, packed & ((1 << shift) - 1)
    ids, order = ids.sort()
    keys, order = keys[order].sort(stable=True)
    ids = ids[order]
    first = torch.ones_like(keys, dtype=torch.bool)
    first[1:] = (keys[1:] != keys[:-1]) | (ids[1:] != ids[:-1])
    return keys[first], ids[first]


def look_up(sorted_keys: Tensor, ids: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of the `Answers` that give each key the ids that `sort_pairs` has put beside it."""
    return torch.searchsorted(sorted_keys, keys), torch.searchsorted(sorted_keys, keys, right=True), ids


def fake_parts(like: Tensor, num_queries: int) -> tuple[Tensor, ...]:
    """The parts of `Answers` as a compiler sees them: it cannot know the number of ids."""
    sizes = (num_queries, num_queries, torch.library.get_ctx().new_dynamic_size())
    return tuple(like.new_empty(size, dtype=torch.int64) for size in sizes)


@custom_op("answers_from_pairs", fake=lambda rows, ids, num_queries: fake_parts(rows, num_queries))
def _from_pairs(rows: Tensor, ids: Tensor, num_queries: int) -> tuple[Tensor, Tensor, Tensor]:
    check_range("rows", rows, num_queries)
    return look_up(*sort_pairs(rows, ids), torch.arange(num_queries, device=rows.device))


@custom_op("answers_from_dense", fake=lambda labels: fake_parts(labels, labels.shape[0]))
def _from_dense(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, ids = (part.clone(memory_format=torch.contiguous_format) for part in labels.nonzero(as_tuple=True))
    values = labels[rows, ids]
    if (values != 1).any():
        raise ValueError(
            f"labels must hold only 0 and 1, got {values[values != 1][0].item():g}; "
            "to smooth them, pass label_smoothing to the loss"
        )
    return look_up(rows, ids, torch.arange(labels.shape[0], device=rows.device))


@custom_op("checked_ends", fake=lambda name, starts, ends, ids, limit: torch.empty_like(ends))
def checked_ends(name: str, starts: Tensor, ends: Tensor, ids: Tensor, limit: int) -> Tensor:
    """`Answers.check` for code that may be compiled: use the result in place of `ends`."""
    Answers(starts, ends, ids).check(name, limit)
    return ends.clone()


def first_from(least: int | Tensor, starts: Tensor, ends: Tensor, ids: Tensor) -> Tensor:
    """The place of each row's first id from `least` on, by one binary search in all rows at once."""
    for _ in range(int((ends - starts).max()).bit_length() if len(starts) else 0):
        middle = (starts + ends) // 2
        later = (ids[middle.clamp(max=len(ids) - 1)] < least) & (middle < ends)
        starts, ends = torch.where(later, middle + 1, starts), torch.where(later, ends, middle)
    return starts


def _empty_mask(starts: Tensor, ends: Tensor, ids: Tensor, first: int, count: int) -> Tensor:
    return starts.new_zeros((starts.shape[0], count), dtype=torch.bool)


@custom_op("answer_mask", fake=_empty_mask)
def answer_mask(starts: Tensor, ends: Tensor, ids: Tensor, first: int, count: int) -> Tensor:
    """Which of the `count` entities from `first` on are answers. As an op, it hides their number from the compiler."""
    inside = Answers(first_from(first, starts, ends, ids), first_from(first + count, starts, ends, ids), ids)
    mask = _empty_mask(starts, ends, ids, first, count)
    longest = int((inside.ends - inside.starts).max()) if len(inside) else 0
    step = max(_ids_at_once() // max(longest, 1), 1)
    for row in range(0, len(inside), step):
        rows, columns = inside[row : row + step].pairs()
        mask[row + rows, columns - first] = True
    return mask
