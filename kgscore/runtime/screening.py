"""When `rank` and `topk` screen. No result depends on it, so only the tests and the benchmarks change it."""

from collections.abc import Iterator
from contextlib import contextmanager

from .checks import check_choice

POLICIES = ("never", "automatic", "always")

_policy = "automatic"


def policy() -> str:
    return _policy


@contextmanager
def screening(when: str) -> Iterator[None]:
    """Sets the policy for the whole process."""
    global _policy
    check_choice("when", when, POLICIES)
    before, _policy = _policy, when
    try:
        yield
    finally:
        _policy = before
