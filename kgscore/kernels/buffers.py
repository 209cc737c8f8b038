"""The outputs that the ops hand to a backend's kernels, and the inputs in the form that the native schemas take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import LossCall, N3Call, QueryCall, RankingCall, Slice
from ..runtime.library import CPU, CUDA
from ..runtime.workspace import workspace_limit

_CONSTANTS = CPU if CPU.built else CUDA
METRIC_CODES, ACTIVATION_CODES = _CONSTANTS.enum("metrics"), _CONSTANTS.enum("activations")
_MESSAGE_CODES, _COMBINATION_CODES = _CONSTANTS.enum("messages"), _CONSTANTS.enum("combinations")
_LAYOUT_CODES, _OPTIMIZER_CODES = _CONSTANTS.enum("layouts"), _CONSTANTS.enum("optimizers")
_LAYOUT_CODES["interleaved"] = _LAYOUT_CODES.get("plain", 0)  # the kernels read real and interleaved rows alike
SOFTMAX_SUMS = _CONSTANTS.number("softmax_sums") or 4  # the fallback keeps the same four
_CODES_VERSION = _CONSTANTS.number("codes_version")
_ROW_MAJOR = torch.contiguous_format

Tensors = Sequence[Tensor | None]


class Gradients(NamedTuple):
    """Contiguous outputs for a kernel to fill, each None when it is not wanted. Only the table's may be 16-bit."""

    queries: Tensor | None = None
    entities: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def allocate(call: Slice, table_dtype: torch.dtype | None = None) -> "Gradients":
        """The gradients that the call wants. The table's has its dtype, unless another is given."""
        (wants_queries, wants_entities, *wants_bias), entities = call.wanted or (False, False), call.entities
        return Gradients(
            torch.empty_like(call.queries, dtype=torch.float32, memory_format=_ROW_MAJOR) if wants_queries else None,
            torch.empty_like(entities, dtype=table_dtype, memory_format=_ROW_MAJOR) if wants_entities else None,
            entities.new_empty(entities.shape[0], dtype=torch.float32) if True in wants_bias else None,
        )

    def present(self) -> list[Tensor]:
        return [gradient for gradient in self if gradient is not None]

    def spare_bytes(self, entities: Tensor) -> int:
        """The workspace that is left to the kernel. A float32 gradient of a 16-bit table is not the result itself but
        a copy, so it counts."""
        is_copy = self.entities is not None and self.entities.dtype != entities.dtype
        return workspace_limit(None if entities.is_cpu else entities.device) - (4 * entities.numel() if is_copy else 0)


class Gathered(NamedTuple):
    """A row for each edge: the row of the edge's id or, without ids, that of the node whose group holds the edge."""

    rows: Tensor
    ids: Tensor | None


class EdgeStep(NamedTuple):
    """What an edge sends and how a node combines it, by the names in csrc/views.h. The default sums the rows of x."""

    message: str = "copy"
    combination: str = "sum"
    reads: Sequence[Gathered] = ()  # up to three rows for each edge, beside its neighbour's
    empty: float = 0.0  # the maximum or minimum of no edges
    bias: Tensor | None = None
    relu: bool = False
    # A sum of copies adds this metric's gradient between the node's row and each neighbour's. The dot product's
    # gradient is the neighbour's row itself, and needs no `node_rows`.
    metric: str = "dot"
    node_rows: Tensor | None = None

    def native(self, out: Tensor, convert: Callable[[Tensor], Tensor]) -> list[Any]:
        """The native `aggregate`'s arguments from the bias on. `convert` is applied to the rows in `reads`."""
        rows = [part for rows, ids in self.reads for part in (convert(rows), ids)] + [None] * (6 - 2 * len(self.reads))
        step = _MESSAGE_CODES[self.message], _COMBINATION_CODES[self.combination], self.empty
        return [self.bias, self.relu, METRIC_CODES[self.metric], self.node_rows, out, *step, *rows]


class RowUpdate(NamedTuple):
    """An optimiser's state and settings for one step, as in csrc/views.h."""

    optimizer: str
    squares: Tensor
    means: Tensor | None
    sign: float
    step: float
    eps: float
    mean_rate: float = 0.0
    square_rate: float = 0.0

    def native(self) -> tuple[Any, ...]:
        return _OPTIMIZER_CODES[self.optimizer], *self[1:]


def empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=_ROW_MAJOR)


def softmax_sums(call: LossCall) -> Tensor:
    return call.per_query(SOFTMAX_SUMS, dtype=sums_dtype(call.queries))


def sums_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64  # Apple's GPUs have no float64


def product_error(device: torch.device) -> float:
    """The relative error that torch's settings allow a float32 matrix product to add by rounding its inputs."""
    settings: Any = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}.get(device.type)
    # A device that has no such setting may use bfloat16 by default, as TPUs do.
    precision = settings.matmul.fp32_precision if settings else "ieee" if device.type == "mps" else "bf16"
    return {"tf32": 2**-8, "bf16": 2**-5}.get(precision, 0.0)


def float_copy_fits(entities: Tensor) -> bool:
    """Whether a float32 gradient of a 16-bit table leaves a kernel half the workspace."""
    return 4 * entities.numel() <= workspace_limit(entities.device) // 2


def native_slice(call: Slice) -> tuple[Tensor | int | None, ...]:
    """A slice in the order of the native schemas, which take the queries as contiguous float32."""
    queries = call.queries if call.queries.dtype is torch.float32 else call.queries.float()
    return queries.contiguous(), call.entities, call.bias, METRIC_CODES[call.metric], call.first_id


def native_loss(call: LossCall, value: Tensor | None, mean_factor: Tensor | None = None) -> tuple[Any, ...]:
    """The rest of a loss in the order of the native schemas."""
    ids = call.starts, call.ends, call.ids, call.whole_table or call.entities.shape[0]
    exclude = call.exclude_starts, call.exclude_ends, call.exclude_ids
    factors = call.weights, call.scale, call.reduction == "mean", call.upstream
    return *ids, *call.labels(), *exclude, *factors, call.sums, call.ignore_index, value, mean_factor


def native_query(call: QueryCall, queries: Tensor, d_entities: Tensor | None, d_relations: Tensor | None) -> list[Any]:
    """The arguments of the native `query_map`."""
    entities = call.entities, _LAYOUT_CODES[call.entity_layout], call.anchors, d_entities
    relations = call.relations, _LAYOUT_CODES[call.relation_layout], call.relation_ids, d_relations
    message = _MESSAGE_CODES[call.message], call.inverts
    return [*entities, *relations, *message, _LAYOUT_CODES[call.query_layout], queries]


def native_n3(call: N3Call, sums: Tensor | None, gradient: Tensor | None) -> list[Any]:
    """The arguments of the native `n3`."""
    layout = _LAYOUT_CODES[call.complex or "plain"]
    return [call.table, layout, call.ids, gradient, call.complex is not None, sums, call.upstream]


def dense_rows(matrix: Tensor) -> Tensor:
    """For the graph kernels, which read a row once per edge: scattered columns are gathered once beforehand."""
    if matrix.stride(-1) == 1:
        return matrix
    is_repeated = matrix.ndim == 3 and matrix.stride(0) == 0  # as the gradient of a sum over the batch is
    return matrix[:1].contiguous().expand_as(matrix) if is_repeated else matrix.contiguous()


def codes_maker(backend: str, entities: Tensor, metric: str) -> str:
    """All that the layout and meaning of a table's codes depend on."""
    return f"{backend} {_CODES_VERSION} {metric} {entities.shape[0]}x{entities.shape[1]} {entities.dtype}"


def usable_codes(call: RankingCall, backend: str) -> Tensor | None:
    """The call's codes, if this backend made them for such a table. An exported program carries its codes to other
    processors and later versions, and a call without codes gives the same result."""
    if call.codes is None or call.codes_maker != codes_maker(backend, call.entities, call.metric):
        return None
    return call.codes if call.codes.dtype == torch.float32 and call.codes.device == call.entities.device else None
