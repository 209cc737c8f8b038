"""The bound on the memory that one call may use beyond its inputs, outputs and gradients."""

_LEAST_BYTES = 4096
_limit = 256_000_000


def workspace_limit() -> int:
    """The current bound, in bytes."""
    return _limit


def set_workspace_limit(num_bytes: int) -> None:
    """Sets the bound for the whole process. A larger one spares big tables some recomputation."""
    global _limit
    if not isinstance(num_bytes, int) or num_bytes < _LEAST_BYTES:
        raise ValueError(f"num_bytes must be an integer of at least {_LEAST_BYTES}, got {num_bytes!r}")
    _limit = num_bytes
