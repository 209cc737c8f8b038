"""The fused loss kernels of csrc/cuda/fused_loss.cu: a whole loss and its gradients in one native call."""

from functools import lru_cache

import torch

from ...arguments import METRICS, Slice
from ...runtime.library import CUDA
from ..views import Gradients, Loss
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


def _format(operands: Slice) -> str:
    """Float16 in a unit for each row has the same eleven bits as tf32."""
    dtype = operands.product_dtype
    return "bfloat16" if dtype == torch.bfloat16 else "float16" if dtype == torch.float16 or allows_tf32() else "split"


def fused_shape(operands: Slice) -> tuple[int, int, int] | None:
    """The format and the tile of the fused kernels, or None if they do not serve this call."""
    if not METRICS[operands.metric].is_product:
        return None
    name, entities = _format(operands), operands.entities
    route = route_for("split" if name == "split" else "fused", entities, operands.queries.shape[0])
    if route is None or operands.queries.shape[0] > MOST_TENSOR_TERMS:
        return None
    tile = _fitting_tile(route.tiles, entities.shape[1], _FORMATS[name], shared_bytes(entities.get_device()))
    return tile and (_FORMATS[name], *tile)


def fused_loss(softmax: bool, operands: Slice, loss: Loss, out: Gradients, shape: tuple[int, int, int]) -> None:
    queries, entities = operands.queries, operands.entities
    plan = *shape, ENOUGH_TENSOR_BLOCKS, out.spare_bytes(entities), MOST_TENSOR_TERMS
    scratch = queries.new_empty(
        native.fused_scratch_bytes.default(entities, queries.shape[0], *plan), dtype=torch.uint8
    )
    table = entities, operands.bias, operands.first_id
    launch(native.fused_loss, scratch, softmax, queries, *table, *loss.flat(operands), *out, *plan, scratch)
