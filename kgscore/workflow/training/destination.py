"""Where a run saves its model: one run at a time, in one atomic step, and never over another writer's file."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..writing import copy_permissions, hidden_sibling, regular_target, status_of, written_beside
from .checkpoint import write_checkpoint
from .trainer import Trainer


class Destination:
    """A reserved path for a model. It replaces only the file that was there at the start, or one that it saved."""

    def __init__(self, path: Path) -> None:
        self.path, self._replaceable = path, status_of(path)

    def save(self, trainer: Trainer) -> None:
        """Writes the model file in one atomic step. Any failure leaves the last good file.

        Args:
            trainer: The run, between any two steps.

        Raises:
            FileExistsError: Something else has written the path. The run is saved beside it, in a file that the
                message names.
            FloatingPointError: The run has diverged.
            ValueError: The run's state is not one that `load_model` would accept.
        """
        trainer.check_finite()  # a run that has diverged must not replace its last good file
        try:
            with written_beside(
                self.path, lambda file: write_checkpoint(file, trainer), self._replaceable
            ) as temporary:
                present = status_of(self.path)
                if present is None or (self._replaceable and _version(present) == _version(self._replaceable)):
                    if present:
                        copy_permissions(self.path, temporary)
                    self._replaceable = temporary.replace(self.path).lstat()
                    return
                # The stem is cut short, to stay within the 255 bytes that a name may have.
                spare = temporary.replace(self.path.with_name(f"{self.path.stem[:50]}-{secrets.token_hex(4)}.pt"))
        except OSError as error:
            raise OSError(f"could not write {self.path}, which is as it was: {error}") from None
        raise FileExistsError(
            f"something else wrote {self.path} during this run, and it was left alone. "
            f"This run is saved in {spare}; give that as --out, with --resume, to continue it"
        )


@contextmanager
def reserve(path: str | Path) -> Iterator[Destination]:
    """Keeps other runs off a path, and raises now the errors that saving there would raise only after an epoch.

    Args:
        path: Where the model will be saved. The first save replaces a file that is there.

    Yields:
        The destination, whose `save` writes the model.
    """
    failure = f"cannot write the model to {path}"
    real = regular_target(path, failure)  # so that every spelling of the path takes the same lock
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(hidden_sibling(real, ".lock")))
            destination = Destination(real)
        except BlockingIOError:
            raise ValueError(f"another run is writing {path}; wait for it to end, or give another --out") from None
        except OSError as error:
            raise OSError(f"{failure}: {error.strerror} ({real.parent})") from None
        for leftover in real.parent.glob(hidden_sibling(real, "-*.tmp").name):  # of a run that was killed while saving
            with suppress(PermissionError):
                leftover.unlink()
        yield destination


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a lock on a file. The system drops it when the process dies, so a killed run's file blocks nobody."""
    while True:
        # NFS locks only a file that is open for writing, but one that another user's run left can only be read.
        foreign = path.exists() and not os.access(path, os.W_OK)
        with open(path, "rb" if foreign else "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened, and a lock on that one keeps nobody out.
            if (present := status_of(path)) and os.path.samestat(present, os.fstat(file.fileno())):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """A fingerprint that changes when a file is replaced or written to, but not under chmod."""
    return status.st_ino, status.st_size, status.st_mtime_ns
