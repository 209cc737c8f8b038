"""The arguments that the 1-N ops share, checked."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..answers import Answers
from ..graph import MOST_EDGES
from ..runtime.checks import as_ids, check_floats, check_length, check_same_device, ids_in_range
from ..runtime.modes import autocast_dtype
from .metrics import METRICS, check_metric
from .subsets import ShiftedBias, answers_among, distinct_candidates, gather_rows, subset_ids, targets_among
from .views import IdSets, Slice

# Top-k keeps a row number in 32 bits, and the CUDA kernels a column number.
MOST_ENTITIES = 2**32 - 1
MOST_COLUMNS = 2**30

Bias = Tensor | float | None


class Placement(NamedTuple):
    """Where some consecutive rows lie in a table."""

    first_id: int
    total_entities: int


class Operands:
    """Queries, table, metric and bias, once they are known to fit together.

    `slice` has them as the kernels and the reference take them, and `dtype` is their promoted dtype. With `among`, the
    table and the bias are its rows, and the methods translate ids to and from them. With a `placement`, the table and
    the bias are one shard, and ids refer to the whole.
    """

    def __init__(
        self,
        queries: Tensor,
        entities: Tensor,
        metric: str,
        bias: Bias | ShiftedBias,
        among: Tensor | None = None,
        keep_order: bool = False,
        placement: Placement | None = None,
        sparse_grad: bool = False,
    ) -> None:
        check_floats("queries", queries, ("B", "d"))
        check_floats("entities", entities, ("N", "d"))
        check_same_device("entities", entities, "queries", queries)
        (self.num_queries, query_width), (rows, width) = queries.shape, entities.shape
        check_metric(metric, width)
        if query_width != width:
            raise ValueError(f"queries have width {query_width} but entities have width {width}")
        first_id, whole_table = placement or (0, None)
        self._table_rows = rows if whole_table is None else whole_table
        if self._table_rows > MOST_ENTITIES:
            raise ValueError(f"entities must have at most {MOST_ENTITIES} rows, got {self._table_rows}")
        if width > MOST_COLUMNS:
            raise ValueError(f"entities must have a width of at most {MOST_COLUMNS}, got {width}")
        self._queries, self.among, self.dtype = queries, None, queries.dtype
        if entities.dtype != self.dtype:
            self.dtype = torch.promote_types(self.dtype, entities.dtype)
        ids = None
        if among is not None:
            ids = self.among = subset_ids(among, entities, self._table_rows, keep_order)
            if placement:
                first, last = (int((ids < first_id + offset).sum()) for offset in (0, rows))
                ids, first_id, whole_table = ids[first:last] - first_id, first, ids.shape[0]
            entities = gather_rows(entities, ids, sparse_grad)
        elif sparse_grad:
            raise ValueError("sparse_grad needs among: against the whole table, every row has a gradient")
        vector = None if bias is None else self._bias_vector(bias, rows, ids, sparse_grad)
        self.slice = Slice(queries, entities, vector, metric, first_id, whole_table)

    def following_autocast(self) -> "Operands":
        """For the ops that follow autocast as `torch.mm` does. Its dtype becomes that of the scores."""
        dtype = autocast_dtype(self._queries)
        if dtype is not None and self.dtype != torch.float64 and METRICS[self.slice.metric].is_product:
            self.dtype, self.slice = dtype, self.slice._replace(autocast=dtype)
        return self

    def _bias_vector(self, bias: Tensor | float | ShiftedBias, rows: int, ids: Tensor | None, sparse: bool) -> Tensor:
        """For these ids, or all the rows. A bias vector takes part in `dtype`, and a single number does not."""
        if isinstance(bias, ShiftedBias):
            return self._bias_vector(bias.vector, rows, ids, sparse) + bias.shift
        if isinstance(bias, Tensor) and bias.dim() > 0:
            check_floats("bias", bias, ("N",))
            check_length("bias", bias.shape[0], rows, "entity")
            check_same_device("bias", bias, "queries", self._queries)
            self.dtype = torch.promote_types(self.dtype, bias.dtype)
            bias = bias if ids is None else gather_rows(bias, ids, sparse)
        rows = rows if ids is None else ids.shape[0]
        precision = torch.float64 if self.dtype == torch.float64 else torch.float32
        if isinstance(bias, Tensor):
            vector = bias.to(self._queries.device, precision)
            return vector if bias.dim() else vector.expand(rows)
        if not isinstance(bias, (float, int, Real)):
            raise TypeError(f"bias must be None, a number or a tensor [N], got {type(bias).__name__}")
        return self._queries.new_full((), bias, dtype=precision).expand(rows)

    def target(self, name: str, ids: Tensor) -> Tensor:
        """One id per query."""
        ids = self._per_query(name, ids)
        return ids if self.among is None else targets_among(name, ids, self.among, self._table_rows)

    def _per_query(self, name: str, ids: Tensor) -> Tensor:
        ids = as_ids(name, ids, ("B",))
        check_length(name, ids.shape[0], self.num_queries, "query")
        check_same_device(name, ids, "queries", self._queries)
        return ids

    def answers(self, name: str, answers: Answers) -> IdSets:
        if not isinstance(answers, Answers):
            raise TypeError(
                f"{name} must be Answers, got {type(answers).__name__}; "
                "make them with Answers.from_dense, Answers.from_pairs or an AnswerIndex"
            )
        ids = as_ids(name, answers.ids, ("P",))
        check_same_device(name, ids, "queries", self._queries)
        sets = IdSets(self._per_query(name, answers.starts), self._per_query(name, answers.ends), ids)
        return sets if self.among is None else IdSets(*answers_among(name, *sets, self.among, self._table_rows))

    def targets(self, name: str, target: Tensor | Answers) -> IdSets:
        """One id per query, or a set of them."""
        return self.answers(name, target) if isinstance(target, Answers) else IdSets(ids=self.target(name, target))

    def exclusions(self, exclude: Answers | None) -> IdSets:
        return IdSets() if exclude is None else self.answers("exclude", exclude)

    def global_ids(self, ids: Tensor) -> Tensor:
        """The caller's ids for rows of `entities`; -1 stays -1."""
        return ids if self.among is None else pad(self.among, (0, 1), value=-1)[ids]

    def candidates(self, candidates: Tensor) -> Tensor:
        if isinstance(candidates, Tensor) and max(candidates.numel(), self._table_rows) >= MOST_EDGES:
            raise ValueError(f"candidates and entities must each number under {MOST_EDGES}")
        candidates = as_ids("candidates", candidates, ("B", "K"))
        check_length("candidates", candidates.shape[0], self.num_queries, "query")
        check_same_device("candidates", candidates, "queries", self._queries)
        return ids_in_range("candidates", candidates, self._table_rows, least=-1)


def candidate_operands(
    queries: Tensor, entities: Tensor, candidates: Tensor, metric: str, bias: Bias, sparse_grad: bool
) -> tuple[Operands, Tensor]:
    """The operands, and the candidates as their rows. With `sparse_grad` they hold only the rows that are named."""
    if not sparse_grad:
        operands = Operands(queries, entities, metric, bias)
        return operands, operands.candidates(candidates)
    among, places = distinct_candidates(Operands(queries, entities, metric, None).candidates(candidates))
    return Operands(queries, entities, metric, bias, among, keep_order=True, sparse_grad=True), places
