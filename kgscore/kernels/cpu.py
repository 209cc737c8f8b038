"""Calls the CPU kernels of one instruction set. `protocol` says what each method does."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..arguments import IdSets, Slice
from ..graph import Adjacency
from ..prepared import Codes
from ..runtime.backends import INSTRUCTION_SETS
from ..runtime.library import CPU
from ..runtime.screening import policy
from ..runtime.workspace import workspace_limit
from .views import (
    ACTIVATION_CODES,
    METRIC_CODES,
    PLAIN_SUM,
    Combining,
    Gradients,
    Loss,
    Tensors,
    codes_maker,
    dense_rows,
    flat_slice,
    float_copy_fits,
    own_codes,
)

_native = torch.ops.kgscore_cpu
_STATUSES, _SCREENINGS = CPU.enum("statuses"), CPU.enum("screenings")

# With fewer queries, writing and narrowing a float32 copy of a large table's gradient takes longer than scoring again.
_LEAST_QUERIES_FOR_A_COPY = 32
# Up to this many queries, a loss writes each row of the table's gradient once, and so needs no float32 sums of it.
_QUERIES_IN_ONE_PASS = 384
# A call with this many multiply-adds for each thread can take some tenths of a second, so Ctrl-C must reach it.
_LONG_CALL = 2**31


class CpuKernels:
    def __init__(self, name: str) -> None:
        self.name, self.isa = name, INSTRUCTION_SETS[name]

    def has_bfloat16_products(self) -> bool:
        return _native.has_bfloat16_products.default(self.isa)

    def _launch(self, op: Any, *arguments: Any, work: int = 0, workspace: int = 0) -> int:
        workspace = workspace or workspace_limit()
        if work > _LONG_CALL and work > _LONG_CALL * torch.get_num_threads():
            status = _interruptible(op, self.isa, workspace, arguments)
        else:
            status = op.default(self.isa, workspace, None, *arguments)
        if status and status == _STATUSES["out_of_memory"]:
            raise MemoryError(f"{op} could not allocate its workspace; kgscore.set_workspace_limit makes it smaller")
        return status

    def _launch_on(
        self, op: Any, operands: Slice, *arguments: Any, ids: tuple[str, IdSets] | None = None, workspace: int = 0
    ) -> None:
        """`ids` names the id sets among the arguments, for the error if the kernel refuses them."""
        rows, width = operands.entities.shape
        work = operands.queries.shape[0] * rows * (width + 16)
        if self._launch(op, *flat_slice(operands), *arguments, work=work, workspace=workspace):
            assert ids is not None
            ids[1].check(ids[0], operands.total_entities)
            raise RuntimeError(f"{ids[0]} was changed while {op} read it")

    def score(self, operands: Slice, activation: str | None, scores: Tensor) -> None:
        self._launch_on(_native.score, operands, _may_round(operands), ACTIVATION_CODES[activation or "none"], scores)

    def score_backward(
        self, operands: Slice, activation: str | None, scores: Tensor | None, upstream: Tensor, out: Gradients
    ) -> None:
        code = ACTIVATION_CODES[activation or "none"]
        self._launch_on(_native.score_backward, operands, _may_round(operands), code, scores, upstream, *out)

    def _loss(self, op: Any, ids_name: str, operands: Slice, loss: Loss, out: Gradients) -> None:
        ids, workspace = (ids_name, loss.labels.answers), out.spare_bytes(operands.entities)
        self._launch_on(op, operands, _may_round(operands), *loss.flat(operands), *out, ids=ids, workspace=workspace)

    def bce_loss(self, operands: Slice, loss: Loss, out: Gradients) -> None:
        self._loss(_native.bce_loss, "answers", operands, loss, out)

    def cross_entropy(self, operands: Slice, loss: Loss, out: Gradients) -> None:
        self._loss(_native.cross_entropy, "target", operands, loss, out)

    def kept_dtype(self, operands: Slice) -> torch.dtype | None:
        num_queries, entities = operands.queries.shape[0], operands.entities
        pays = num_queries >= _LEAST_QUERIES_FOR_A_COPY or 4 * entities.numel() <= 2**20
        copies = pays and float_copy_fits(entities)
        # Bfloat16 has float32's range, so it can wait for a loss scale. Float16 would have underflowed by then.
        if entities.dtype == operands.product_dtype == torch.bfloat16:
            copies = copies and num_queries > _QUERIES_IN_ONE_PASS
            return torch.float32 if copies else torch.bfloat16
        return torch.float32 if copies else None

    def scale_gradients(self, kept: Tensors, upstream: Tensor, inputs: Tensors, reuse: bool) -> Tensors:
        """Autograd narrows the results to their inputs' dtypes."""
        if reuse and upstream.item() == 1:
            return kept
        return [None if part is None else part.mul_(upstream) if reuse else part * upstream for part in kept]

    def target_scores(self, operands: Slice, targets: Tensor, scores: Tensor) -> None:
        sets = IdSets(ids=targets)
        self._launch_on(_native.target_scores, operands, *sets, operands.total_entities, scores, ids=("target", sets))

    def prepare(self, entities: Tensor, metric: str) -> Codes | None:
        size = _native.prepared_size.default(self.isa, entities, METRIC_CODES[metric])
        if not size:
            return None
        codes = entities.new_empty(size, dtype=torch.float32)
        self._launch(_native.prepare, entities, METRIC_CODES[metric], codes)
        return Codes(codes, codes_maker(self.name, entities, metric))

    def _ranking(self, op: Any, operands: Slice, exclude: IdSets, codes: Codes | None, *arguments: Tensor) -> None:
        screen = _SCREENINGS[policy()], own_codes(codes, self.name, operands)
        self._launch_on(op, operands, *exclude, operands.total_entities, *arguments, *screen, ids=("exclude", exclude))

    def rank(
        self, operands: Slice, exclude: IdSets, targets: Tensor, scores: Tensor, counts: Tensor, codes: Codes | None
    ) -> None:
        self._ranking(_native.rank, operands, exclude, codes, targets, scores, counts)

    def topk(self, operands: Slice, exclude: IdSets, scores: Tensor, ids: Tensor, codes: Codes | None) -> None:
        self._ranking(_native.topk, operands, exclude, codes, scores, ids)

    def aggregate(
        self,
        adjacency: Adjacency,
        x: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
        relu: bool,
        metric: str,
        own: Tensor | None,
        out: Tensor,
        how: Combining = PLAIN_SUM,
    ) -> None:
        # Each dtype would be another copy of each loop, so those with several rows to an edge take only float32.
        operands = _float_rows(x) if how.reads else x, weights, bias, relu, METRIC_CODES[metric], own, out
        self._launch(_native.aggregate, *adjacency, *operands, *how.flat(_float_rows))

    def edge_scores(self, adjacency: Adjacency, own: Tensor, other: Tensor, metric: str, out: Tensor) -> None:
        self._launch(_native.edge_scores, *adjacency, own, other, METRIC_CODES[metric], out)


def _float_rows(rows: Tensor) -> Tensor:
    return dense_rows(rows.float())  # in that order, because a conversion may choose another layout


def _may_round(operands: Slice) -> bool:
    return operands.product_dtype == torch.bfloat16


def _interruptible(op: Any, isa: int, workspace: int, arguments: Sequence[Any]) -> int:
    """Python handles a signal only in the main thread, and only between native calls. So the kernel runs in another
    thread while this one waits. If a handler raises, as Ctrl-C's does, the kernel is told to stop."""
    if threading.current_thread() is not threading.main_thread():
        return op.default(isa, workspace, None, *arguments)
    cancel, threads = torch.zeros((), dtype=torch.bool, device="cpu"), torch.get_num_threads()

    def run() -> int:
        if torch.get_num_threads() != threads:  # OpenMP keeps a count for each thread
            torch.set_num_threads(threads)
        with torch.inference_mode():
            return op.default(isa, workspace, cancel, *arguments)

    with ThreadPoolExecutor(1) as pool:  # leaving it waits for the kernel, which still uses the tensors
        try:
            return pool.submit(run).result()
        finally:
            cancel.fill_(True)
