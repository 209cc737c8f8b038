"""Checks the arguments that the 1-N ops share, and completes the op's record with them."""

from numbers import Real

import torch
from torch import Tensor

from ..answers import Answers
from ..options import Bias
from ..runtime.checks import as_ids, check_floats, check_length, check_same_device
from ..runtime.modes import autocast_dtype
from ..runtime.rows import gather_rows
from .calls import Slice
from .metrics import METRICS, check_metric
from .subsets import ShiftedBias, Subset, answers_among, subset_ids, targets_among

# Top-k keeps a row number in 32 bits, and the CUDA kernels a column number.
MOST_ENTITIES = 2**32 - 1
MOST_COLUMNS = 2**30


def check_operands(
    call: Slice,
    bias: Bias | ShiftedBias,
    among: Tensor | None = None,
    sparse_grad: bool = False,
    *,
    keep_order: bool = False,
    follows_autocast: bool = False,
) -> Subset | None:
    """Checks that the call's queries, table and metric fit together, and sets its bias and dtypes.

    With `among`, the call's table and bias become those rows, and the result translates ids to and from them. If the
    call has a `whole_table`, its table and bias are one shard, and `among` refers to the whole.
    """
    queries, entities = call.queries, call.entities
    if isinstance(queries, Tensor) and queries.ndim not in (0, 2) and queries.layout is torch.strided:
        call.leading = queries.shape[:-1]
        call.queries = queries = queries.flatten(0, -2) if queries.ndim > 1 else queries[None]
    check_floats("queries", queries, ("...", "d"))
    check_floats("entities", entities, ("N", "d"))
    if not (queries.is_cpu and entities.is_cpu):
        check_same_device("entities", entities, "queries", queries)
    rows, width = entities.shape
    if call.metric != "dot":
        check_metric(call.metric, width)
    if queries.shape[1] != width:
        raise ValueError(f"queries have width {queries.shape[1]} but entities have width {width}")
    table_rows = call.whole_table or rows
    if table_rows > MOST_ENTITIES:
        raise ValueError(f"entities must have at most {MOST_ENTITIES} rows, got {table_rows}")
    if width > MOST_COLUMNS:
        raise ValueError(f"entities must have a width of at most {MOST_COLUMNS}, got {width}")
    call.dtype, is_product = queries.dtype, METRICS[call.metric].is_product
    if entities.dtype is not call.dtype:
        call.dtype = torch.promote_types(call.dtype, entities.dtype)
    elif is_product:
        call.product_dtype = call.dtype

    subset = ids = None
    if among is not None:
        ids = subset_ids(among, entities, table_rows, keep_order)
        subset = Subset(ids, table_rows)
        if call.whole_table is not None:
            first, last = (int((ids < call.first_id + offset).sum()) for offset in (0, rows))
            ids, call.first_id, call.whole_table = ids[first:last] - call.first_id, first, ids.shape[0]
        call.entities = gather_rows(entities, ids, sparse_grad)
    elif sparse_grad:
        raise ValueError("sparse_grad needs among: against the whole table, every row has a gradient")
    if bias is not None:
        call.bias = _bias_vector(call, bias, rows, ids, sparse_grad)
    if follows_autocast and is_product and (dtype := autocast_dtype(queries)) and call.dtype != torch.float64:
        call.dtype = call.product_dtype = dtype
    return subset


def _bias_vector(
    call: Slice, bias: Tensor | float | ShiftedBias, rows: int, ids: Tensor | None, sparse: bool
) -> Tensor:
    """The bias of these ids, or of all `rows`. A vector takes part in the call's dtype, and one number does not."""
    if isinstance(bias, ShiftedBias):
        return _bias_vector(call, bias.vector, rows, ids, sparse) + bias.shift
    if isinstance(bias, Tensor) and bias.dim() > 0:
        check_floats("bias", bias, ("N",))
        check_length("bias", bias.shape[0], rows, "entity")
        check_same_device("bias", bias, "queries", call.queries)
        call.dtype = torch.promote_types(call.dtype, bias.dtype)
        return (bias if ids is None else gather_rows(bias, ids, sparse)).to(call.precision)
    if isinstance(bias, Tensor):
        return bias.to(call.queries.device, call.precision).expand(call.entities.shape[0])
    if not isinstance(bias, (float, int, Real)):
        raise TypeError(f"bias must be None, a number or a tensor [N], got {type(bias).__name__}")
    return call.queries.new_full((), bias, dtype=call.precision).expand(call.entities.shape[0])


def flattened(call: Slice, name: str, tensor: Tensor, trailing: int = 0) -> Tensor:
    """An argument that has the queries' leading axes, and then `trailing` more, with one axis in their place."""
    if call.leading is None or not isinstance(tensor, Tensor):
        return tensor
    if tensor.ndim != len(call.leading) + trailing or tensor.shape[: len(call.leading)] != call.leading:
        axes = ", ".join([*map(str, call.leading), *["K"] * trailing])
        raise ValueError(f"{name} must have the queries' leading axes, so the shape [{axes}], got {list(tensor.shape)}")
    return tensor.reshape(call.queries.shape[0], *tensor.shape[len(call.leading) :])


def checked_targets(call: Slice, target: Tensor, subset: Subset | None, ignore_index: int | None = None) -> Tensor:
    """One id for each query, as int64. With a subset it becomes a place in that, or -1 if it is ignored."""
    ids = _ids_per_query(call, "target", target if call.leading is None else flattened(call, "target", target))
    return ids if subset is None else targets_among(ids, *subset, ignore_index)


def _ids_per_query(call: Slice, name: str, ids: Tensor) -> Tensor:
    ids = as_ids(name, ids, ("B",))
    if ids.shape[0] != call.queries.shape[0] or not (ids.is_cpu and call.queries.is_cpu):
        check_length(name, ids.shape[0], call.queries.shape[0], "query")
        check_same_device(name, ids, "queries", call.queries)
    return ids


def ids_of_answers(call: Slice, name: str, answers: object, subset: Subset | None) -> tuple[Tensor, Tensor, Tensor]:
    """A set of ids for each query, as the three parts of `Answers`."""
    if not isinstance(answers, Answers):
        raise TypeError(
            f"{name} must be Answers, got {type(answers).__name__}; "
            "make them with Answers.from_dense, Answers.from_pairs or an AnswerIndex"
        )
    ids = as_ids(name, answers.ids, ("P",))
    check_same_device(name, ids, "queries", call.queries)
    parts = _ids_per_query(call, name, answers.starts), _ids_per_query(call, name, answers.ends), ids
    return parts if subset is None else answers_among(name, *parts, *subset)
