"""Large bfloat16 products on a processor with AMX, which torch's matrix product uses and the native kernels do not."""

import torch
from torch import Tensor

from ...arguments import RankingCall, Slice

HAS_AMX = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)() and torch.backends.mkldnn.is_available()

# The fallback makes about ten passes over each score, where a native kernel makes one. By their arithmetic, AMX's
# faster products outweigh that from about this width on, once there are enough queries and entities to fill its tiles.
LEAST_QUERIES, LEAST_ENTITIES, LEAST_WIDTH = 64, 1024, 256


def serves(call: Slice) -> bool:
    """It depends only on the call's arguments, so a backward pass recomputes the scores that its forward pass had."""
    if not (HAS_AMX and call.product_dtype is torch.bfloat16 and call.queries.is_cpu) or isinstance(call, RankingCall):
        return False
    num_queries, width = call.queries.shape
    return num_queries >= LEAST_QUERIES and call.entities.shape[0] >= LEAST_ENTITIES and width >= LEAST_WIDTH


def multiply(out: Tensor, left: Tensor, right: Tensor, keeps_digits: bool) -> None:
    """``out = left @ right``, from bfloat16 to float32. Torch sums in float32, but rounds the result to bfloat16, which
    would move a score of 20 by up to 0.06. With `keeps_digits`, a second product gives what was rounded away."""
    out.copy_(rounded := left @ right)
    if keeps_digits:
        out.add_(rounded.addmm_(left, right, beta=-1).nan_to_num_(0, 0, 0))
