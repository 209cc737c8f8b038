"""The bound on the memory that one call may use beyond its inputs, outputs and gradients."""

import torch

_LEAST_BYTES = 4096
_DEFAULT_BYTES = 256_000_000
# A card gives a twentieth of its memory, up to 4 GB. That holds the scores of some hundreds of queries against a
# million entities, which spares cross-entropy a fourth matrix product.
_CARD_SHARE, _MOST_CARD_BYTES = 20, 4_000_000_000

_limit: int | None = None


def workspace_limit(device: torch.device | str | None = None) -> int:
    """The most memory that a loss or a ranking uses beyond its inputs, outputs, gradients and copies of the queries.

    It is in bytes, and for the CPU unless a device is given. Unless it has been set, it is 256 MB, and on a CUDA card a
    twentieth of the card's memory, between 256 MB and 4 GB.
    """
    if _limit is not None or device is None:
        return _limit or _DEFAULT_BYTES
    device = torch.device(device) if isinstance(device, str) else device
    if device.type != "cuda":
        return _DEFAULT_BYTES
    share = torch.cuda.get_device_properties(device).total_memory // _CARD_SHARE
    return min(max(share, _DEFAULT_BYTES), _MOST_CARD_BYTES)


def set_workspace_limit(num_bytes: int | None) -> None:
    """Sets `workspace_limit` for every device, in the whole process. A larger one spares big tables recomputation.

    Args:
        num_bytes: at least 4096, or None for each device's default.
    """
    global _limit
    if num_bytes is not None and (not isinstance(num_bytes, int) or num_bytes < _LEAST_BYTES):
        raise ValueError(f"num_bytes must be an integer of at least {_LEAST_BYTES}, got {num_bytes!r}")
    _limit = num_bytes
