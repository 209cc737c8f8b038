"""Calls the CPU kernels of one instruction set."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..arguments import LossCall, N3Call, QueryCall, RankingCall, ScoreCall, Slice
from ..graph import Adjacency
from ..prepared import Codes
from ..runtime.backends import INSTRUCTION_SETS
from ..runtime.checks import check_range
from ..runtime.library import CPU, cpu_op
from ..runtime.screening import policy
from ..runtime.workspace import workspace_limit
from . import buffers, fallback
from .buffers import ACTIVATION_CODES, METRIC_CODES, EdgeStep, Gradients, RowUpdate
from .fallback import amx

_STATUSES, _SCREENINGS = CPU.enum("statuses"), CPU.enum("screenings")

# With fewer queries, writing and narrowing a float32 copy of a large table's gradient takes longer than scoring again.
_LEAST_QUERIES_FOR_A_COPY = 32
# Up to this number of queries, a loss writes each row of the table's gradient once, and so needs no float32 sums of it.
_QUERIES_IN_ONE_PASS = CPU.number("queries_in_one_pass")
# A call with this number of multiply-adds for each thread can take some tenths of a second, so Ctrl-C must reach it.
_LONG_CALL = 2**31
# What other work costs, in multiply-adds: an element that is gathered from memory, and an entry in a list of the best.
_GATHER_COST, _LISTING_COST = 16, 4096


class CpuKernels:
    """The methods from `score` on are what a backend offers: `cuda` and `fallback` have functions of the same names,
    though the fallback's end with `topk`. The caller allocates every output, and the kernels check every id."""

    def __init__(self, name: str) -> None:
        self.name, self.isa = name, INSTRUCTION_SETS[name]

    def has_bfloat16_products(self) -> bool:
        return cpu_op("has_bfloat16_products")(self.isa)

    def _launch(self, op: str, call: Slice | None, *arguments: Any, work: int = 0, workspace: int = 0) -> int:
        """Runs a native op on the call's slice, if there is one, and on the other arguments. The status is 0 unless the
        kernel refused the call's ids."""
        workspace = workspace or workspace_limit()
        if call is not None:
            rows, width = call.entities.shape
            work += (call.queries.shape[0] + _GATHER_COST) * rows * (width + 16)
            arguments = buffers.native_slice(call) + arguments
        if work > _LONG_CALL and work > _LONG_CALL * torch.get_num_threads():
            status = _interruptible(cpu_op(op), self.isa, workspace, arguments)
        else:
            status = cpu_op(op)(self.isa, workspace, None, *arguments)
        if status and status == _STATUSES["out_of_memory"]:
            raise MemoryError("a kernel could not allocate its workspace; kgscore.set_workspace_limit makes it smaller")
        return status

    def score(self, call: ScoreCall, scores: Tensor) -> None:
        if amx.serves(call):
            return fallback.score(call, scores)
        may_round = call.product_dtype is torch.bfloat16
        self._launch("score", call, may_round, ACTIVATION_CODES[call.activation or "none"], scores)

    def score_backward(self, call: ScoreCall, out: Gradients) -> None:
        if amx.serves(call):
            return fallback.score_backward(call, out)
        may_round, activation = call.product_dtype is torch.bfloat16, ACTIVATION_CODES[call.activation or "none"]
        self._launch("score_backward", call, may_round, activation, call.result, call.upstream, *out)

    def loss(self, call: LossCall, value: Tensor | None, out: Gradients, scales_later: bool = False) -> Any:
        """Fills `value`, in float32, with each query's weighted loss, or with their reduction.

        A mean divides by the number of queries that are not ignored, and counting them first would cost CUDA a launch.
        So with `scales_later`, the gradients may lack a factor, which is returned for `scale_gradients`.
        """
        if amx.serves(call):
            return fallback.loss(call, value, out)
        op, may_round = "cross_entropy" if call.softmax else "bce_loss", call.product_dtype is torch.bfloat16
        workspace = out.spare_bytes(call.entities)
        if self._launch(op, call, may_round, *buffers.native_loss(call, value), *out, workspace=workspace):
            _refuse(call.check_ids, call.ids_name)

    def precomputed_dtype(self, call: LossCall) -> torch.dtype | None:
        """The dtype in which a loss's forward pass keeps a 16-bit table's gradient, or None to leave that for later.

        Scaling a 16-bit gradient would round it twice, so the backward pass computes such a one again unless its
        upstream gradient is a power of two. Only the CPU can look at that without waiting.
        """
        num_queries, entities = call.queries.shape[0], call.entities
        copy_is_faster = num_queries >= _LEAST_QUERIES_FOR_A_COPY or 4 * entities.numel() <= 2**20
        copies = copy_is_faster and buffers.float_copy_fits(entities)
        # Bfloat16 has float32's range, so it can wait for a loss scale. Float16 would have underflowed by then.
        if entities.dtype == call.product_dtype == torch.bfloat16:
            copies = copies and num_queries > _QUERIES_IN_ONE_PASS
            return torch.float32 if copies else torch.bfloat16
        return torch.float32 if copies else None

    scale_gradients = staticmethod(fallback.scale_gradients)

    def target_scores(self, call: RankingCall, scores: Tensor) -> None:
        """Writes the score of each query whose target lies in the slice."""
        assert call.target is not None
        if self._launch("target_scores", call, None, None, call.target, call.total_entities, scores):
            _refuse(check_range, "target", call.target, call.total_entities)

    def prepare(self, entities: Tensor, metric: str) -> Codes | None:
        """The codes of `rank` and `topk`, or None if they never screen such a table."""
        size = cpu_op("prepared_size")(self.isa, entities, METRIC_CODES[metric])
        if not size:
            return None
        codes = entities.new_empty(size, dtype=torch.float32)
        self._launch("prepare", None, entities, METRIC_CODES[metric], codes, work=_GATHER_COST * entities.numel())
        return Codes(codes, buffers.codes_maker(self.name, entities, metric))

    def rank(self, call: RankingCall, scores: Tensor, counts: Tensor) -> None:
        """Fills `counts` [3, B] with the candidates that score above the targets' `scores`, the same, and NaN."""
        self._ranking("rank", call, call.target, scores, counts)

    def topk(self, call: RankingCall, scores: Tensor, ids: Tensor) -> None:
        self._ranking("topk", call, scores, ids)

    def _ranking(self, op: str, call: RankingCall, *tensors: Tensor | None) -> None:
        exclude = call.starts, call.ends, call.ids, call.whole_table or call.entities.shape[0]
        codes = None if call.codes is None else buffers.usable_codes(call, self.name)
        work = _LISTING_COST * call.k * call.queries.shape[0]
        if self._launch(op, call, *exclude, *tensors, _SCREENINGS[policy()], codes, work=work):
            _refuse(call.check_ids, "exclude")

    def aggregate(self, adjacency: Adjacency, x: Tensor, weights: Tensor | None, step: EdgeStep, out: Tensor) -> None:
        """Combines, for each node, its neighbours' rows of `x`. Rows may have a batch axis. The weights' gradient is
        added to an `out` of zeros."""
        # Each dtype would be another copy of each loop, so the steps with several rows to an edge take only float32.
        x = _float_rows(x) if step.reads else x
        arguments = *adjacency, x, weights, *step.native(out, _float_rows)
        self._launch("aggregate", None, *arguments, work=_graph_work(adjacency, x))

    def edge_scores(self, adjacency: Adjacency, node_rows: Tensor, x: Tensor, metric: str, out: Tensor) -> None:
        """For each edge, in the user's order: its factor times the metric of its node's row and its neighbour's."""
        arguments = *adjacency, node_rows, x, METRIC_CODES[metric], out
        self._launch("edge_scores", None, *arguments, work=_graph_work(adjacency, x))

    def query_map(
        self, call: QueryCall, queries: Tensor, d_entities: Tensor | None, d_relations: Tensor | None
    ) -> None:
        """Fills `queries` or, from their gradient given in their place, a row of each table's gradient for each id."""
        arguments = buffers.native_query(call, queries, d_entities, d_relations)
        if self._launch("query_map", None, *arguments, work=_GATHER_COST * queries.numel()):
            check_range("anchors", call.anchors, call.entities.shape[0])
            _refuse(check_range, "relation_ids", call.relation_ids, call.relations.shape[0])

    def n3(self, call: N3Call, sums: Tensor | None, gradient: Tensor | None) -> None:
        """Fills each id's sum, or its row of the gradient."""
        work = _GATHER_COST * call.ids.numel() * call.table.shape[1]
        if self._launch("n3", None, *buffers.native_n3(call, sums, gradient), work=work):
            _refuse(check_range, "ids", call.ids, call.table.shape[0])

    def update_rows(self, table: Tensor, ids: Tensor | None, gradient: Tensor, update: RowUpdate) -> None:
        """An optimiser's step on contiguous float32 matrices. Without `ids` the gradient is dense.
        It is never cancelled, since that would leave some rows updated and others not."""
        if self._launch("update_rows", None, table, ids, None, gradient, *update.native()) and ids is not None:
            _refuse(check_range, "the sparse gradient", ids, table.shape[0])


def _refuse(check: Callable[..., None], name: str, *arguments: Any) -> NoReturn:
    """A kernel only says that the ids are bad. `check` finds out how, and raises."""
    check(name, *arguments)
    raise RuntimeError(f"{name} was changed while a kernel read it")


def _graph_work(adjacency: Adjacency, x: Tensor) -> int:
    *batch, _, width = x.shape
    return _GATHER_COST * (adjacency.neighbours.numel() + adjacency.offsets.numel()) * (sum(batch) or 1) * (width + 16)


def _float_rows(rows: Tensor) -> Tensor:
    return buffers.dense_rows(rows.float())  # in that order, because a conversion may choose another layout


def _interruptible(op: Any, isa: int, workspace: int, arguments: Sequence[Any]) -> int:
    """Python handles a signal only in the main thread, and only between native calls. So the kernel runs in another
    thread while this one waits. If a handler raises, as Ctrl-C's does, the kernel is told to stop."""
    if threading.current_thread() is not threading.main_thread():
        return op(isa, workspace, None, *arguments)
    cancel, threads = torch.zeros((), dtype=torch.bool, device="cpu"), torch.get_num_threads()

    def run() -> int:
        if torch.get_num_threads() != threads:  # OpenMP keeps a count for each thread
            torch.set_num_threads(threads)
        with torch.inference_mode():
            return op(isa, workspace, cancel, *arguments)

    with ThreadPoolExecutor(1) as pool:  # leaving it waits for the kernel, which still uses the tensors
        try:
            return pool.submit(run).result()
        finally:
            cancel.fill_(True)
