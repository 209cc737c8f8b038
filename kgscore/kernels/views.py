"""The outputs that the ops hand to a device's kernels, and what both devices do to their inputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Labels, Slice
from ..prepared import Codes
from ..runtime.library import CPU, CUDA
from ..runtime.workspace import workspace_limit

_CONSTANTS = CPU if CPU.built else CUDA
METRIC_CODES, ACTIVATION_CODES = _CONSTANTS.enum("metrics"), _CONSTANTS.enum("activations")
_MESSAGE_CODES, _COMBINATION_CODES = _CONSTANTS.enum("messages"), _CONSTANTS.enum("combinations")
SOFTMAX_SUMS = _CONSTANTS.number("softmax_sums")
_CODES_VERSION = _CONSTANTS.number("codes_version")

Tensors = Sequence[Tensor | None]


class Loss(NamedTuple):
    """One pass of a loss. A backward pass is one that has `upstream`."""

    labels: Labels
    scale: float = 1.0  # each query's weight in the result
    upstream: Tensor | None = None  # float32: a further weight on the gradient, for all queries or for each
    # Cross-entropy's float64 [B, SOFTMAX_SUMS]: a forward pass fills them if given, and a backward pass reads them.
    sums: Tensor | None = None
    value: Tensor | None = None  # to fill, in float32: each query's loss, or their sum times `scale`

    def flat(self, operands: Slice) -> tuple[Tensor | float | None, ...]:
        """In the order of the native schemas."""
        answers, answer, floor = self.labels
        return *answers, operands.total_entities, answer, floor, self.scale, self.upstream, self.sums, self.value


class Gradients(NamedTuple):
    """Contiguous outputs for a kernel to fill, each None when it is not wanted. Only the table's may be 16-bit."""

    queries: Tensor | None = None
    entities: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def allocate(queries: Tensor, entities: Tensor, wanted: Sequence[bool], table_dtype: torch.dtype) -> "Gradients":
        return Gradients(
            empty_like(queries, torch.float32) if wanted[0] else None,
            empty_like(entities, table_dtype) if wanted[1] else None,
            queries.new_empty(entities.shape[0], dtype=torch.float32) if wanted[2] else None,
        )

    def any(self) -> bool:
        return self.queries is not None or self.entities is not None or self.bias is not None

    def present(self) -> list[Tensor]:
        """An op cannot return None, so it returns a list of the wanted ones."""
        return [gradient for gradient in self if gradient is not None]

    @staticmethod
    def placed(present: Sequence[Tensor], wanted: Sequence[bool]) -> "Gradients":
        """The inverse of `present`."""
        remaining = iter(present)
        return Gradients(*[next(remaining) if want else None for want in wanted])

    def spare_bytes(self, entities: Tensor) -> int:
        """The workspace that is left to the kernel. A float32 gradient of a 16-bit table is not the result itself but
        a copy, so it counts."""
        is_copy = self.entities is not None and self.entities.dtype != entities.dtype
        return workspace_limit() - (4 * entities.numel() if is_copy else 0)


class Gathered(NamedTuple):
    """A row for each edge: that of its id or, without ids, that of the node whose group holds it."""

    rows: Tensor
    ids: Tensor | None


class Combining(NamedTuple):
    """What an edge sends and how a node combines it, by the names in csrc/views.h. The default sums the rows of x."""

    message: str = "copy"
    combination: str = "sum"
    reads: tuple[Gathered, ...] = ()  # up to three further rows
    empty: float = 0.0

    def flat(self, prepare: Callable[[Tensor], Tensor]) -> list[Tensor | float | None]:
        """In the order of the native schemas."""
        if self is PLAIN_SUM:
            return _PLAIN_SUM_FLAT
        rows = [part for rows, ids in self.reads for part in (prepare(rows), ids)]
        codes = _MESSAGE_CODES[self.message], _COMBINATION_CODES[self.combination]
        return [*codes, self.empty, *rows, *[None] * (6 - len(rows))]


PLAIN_SUM = Combining()
_PLAIN_SUM_FLAT = Combining().flat(Tensor.float) if _CONSTANTS.built else []


def empty_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def float_copy_fits(entities: Tensor) -> bool:
    """Whether a float32 gradient of a 16-bit table leaves a kernel half the workspace."""
    return 4 * entities.numel() <= workspace_limit() // 2


def flat_slice(operands: Slice) -> tuple[Tensor | int | None, ...]:
    """In the order of the native schemas, which take the queries as contiguous float32."""
    queries = operands.queries if operands.queries.dtype == torch.float32 else operands.queries.float()
    return queries.contiguous(), operands.entities, operands.bias, METRIC_CODES[operands.metric], operands.first_id


def dense_rows(matrix: Tensor) -> Tensor:
    """For the graph kernels, which read a row once per edge: scattered columns are gathered once beforehand."""
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def codes_maker(backend: str, entities: Tensor, metric: str) -> str:
    """All that the layout and meaning of a table's codes depend on."""
    return f"{backend} {_CODES_VERSION} {metric} {entities.shape[0]}x{entities.shape[1]} {entities.dtype}"


def own_codes(codes: Codes | None, backend: str, operands: Slice) -> Tensor | None:
    """The codes, if this backend made them for such a table. An exported program carries its codes to other
    processors and later versions, and a call without codes gives the same result."""
    if codes is None or codes.maker != codes_maker(backend, operands.entities, operands.metric):
        return None
    return codes.data if codes.data.dtype == torch.float32 and codes.data.device == operands.entities.device else None
