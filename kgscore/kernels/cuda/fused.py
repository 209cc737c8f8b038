"""The fused loss kernels of csrc/cuda/fused_loss.cu: a whole loss and its gradients in one native call."""

from functools import lru_cache

import torch
from torch import Tensor

from ...arguments import METRICS, LossCall, Slice
from ...runtime.library import CUDA
from ..buffers import Gradients, native_loss
from .launch import launch, native
from .products import allows_tf32
from .routes import route_for, shared_bytes
from .tuning import ENOUGH_TENSOR_BLOCKS, MOST_TENSOR_TERMS

_FORMATS = CUDA.enum("formats")


@lru_cache(maxsize=256)
def _fitting_tile(
    tiles: tuple[tuple[int, int], ...], width: int, format_code: int, room: int
) -> tuple[int, int] | None:
    fits = (tile for tile in tiles if 0 < native.fused_shared_bytes.default(width, format_code, *tile) <= room)
    return next(fits, None)


def _format(call: Slice) -> str:
    """The tensor cores' input format. Float16, with a scale for each row, has the same eleven bits as tf32."""
    dtype = call.product_dtype
    return "bfloat16" if dtype == torch.bfloat16 else "float16" if dtype == torch.float16 or allows_tf32() else "split"


def fused_shape(call: LossCall) -> tuple[int, int, int] | None:
    """The format and the tile of the fused kernels, or None if they do not serve this call."""
    if not METRICS[call.metric].is_product or call.exclude_ids is not None:
        return None
    name, entities = _format(call), call.entities
    route = route_for("split" if name == "split" else "fused", entities, call.queries.shape[0])
    if route is None or call.queries.shape[0] > MOST_TENSOR_TERMS:
        return None
    tile = _fitting_tile(route.tiles, entities.shape[1], _FORMATS[name], shared_bytes(entities.get_device()))
    return tile and (_FORMATS[name], *tile)


def fused_loss(
    call: LossCall, value: Tensor | None, mean_factor: Tensor | None, out: Gradients, shape: tuple[int, int, int]
) -> None:
    queries, entities = call.queries, call.entities
    plan = *shape, ENOUGH_TENSOR_BLOCKS, out.spare_bytes(entities), MOST_TENSOR_TERMS
    scratch = queries.new_empty(
        native.fused_scratch_bytes.default(entities, queries.shape[0], *plan), dtype=torch.uint8
    )
    table = entities, call.bias, call.first_id
    launch(
        native.fused_loss,
        scratch,
        call.softmax,
        queries,
        *table,
        *native_loss(call, value, mean_factor),
        *out,
        *plan,
        scratch,
    )
