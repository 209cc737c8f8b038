"""How the adapter declines: a reason is raised where it is found, and logged once where PyKEEN's code takes over."""

import inspect
import logging
from functools import lru_cache
from typing import Any

import pykeen

logger = logging.getLogger(__package__)

# With fewer multiply-adds than this, PyKEEN's broadcast is done before a kernel call has been checked.
# `python -m bench.pykeen_figures small` times the jobs on both sides of each limit that is derived from it.
_LEAST_WORK = 400_000
# PyKEEN builds one query's dense labels, or its filter, in the time of at least this many.
WORK_PER_QUERY = 12_000


class NotFused(Exception):
    """Its text is the reason, worded to follow "... is not fused: "."""

    level = logging.WARNING

    def say(self, part: str) -> None:
        _say_once(self.level, f"{part} is not fused: {self}.")


class TooSmall(NotFused):
    """Nothing is lost, so this is no warning."""

    level = logging.INFO


class OtherVersion(NotFused):
    def __init__(self, missing: str) -> None:
        super().__init__(f"PyKEEN {pykeen.get_version()} lacks {missing}, which the adapter relies on")


@lru_cache(maxsize=1024)
def _say_once(level: int, message: str) -> None:
    logger.log(level, message)


def repays(work: float) -> bool:
    """Whether a job of this many multiply-adds is large enough for a kernel."""
    return work >= _LEAST_WORK


def require_method(host: type, name: str, *parameters: str) -> None:
    """Raises unless PyKEEN's class has this private method, with these parameters."""
    if not _parameters(getattr(host, name, None)).issuperset(("self", *parameters)):
        raise OtherVersion(f"{host.__name__}.{name}({', '.join(parameters)})")


@lru_cache(maxsize=64)
def _parameters(method: Any) -> frozenset[str]:
    return frozenset(inspect.signature(method).parameters if callable(method) else ())
