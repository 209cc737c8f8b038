"""Where a run saves its model: one run at a time, in one atomic step, and never over another writer's file."""

import fcntl
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .checkpoint import write_checkpoint
from .trainer import Trainer


class Destination:
    """What `reserve` gives. It replaces only the file that was at `path` at the start, or that it saved itself."""

    def __init__(self, path: Path) -> None:
        self.path, self._own = path, _status(path)

    def save(self, trainer: Trainer) -> None:
        """Any failure leaves the last good file. If another file has taken its place, saves beside that and raises."""
        token = secrets.token_hex(4)
        temporary = _sibling(self.path, f"-{token}.tmp")
        try:
            self._write(temporary, trainer)
            present = _status(self.path)
            if present is None or (self._own and _version(present) == _version(self._own)):
                if present:
                    _copy_permissions(self.path, temporary)
                self._own = temporary.replace(self.path).lstat()
                return
            # The stem is cut short, to stay within the 255 bytes that a name may have.
            spare = temporary.replace(self.path.with_name(f"{self.path.stem[:50]}-{token}.pt"))
        except OSError as error:
            raise OSError(f"could not write {self.path}, which is as it was: {error}") from None
        finally:
            temporary.unlink(missing_ok=True)
        raise FileExistsError(
            f"something else wrote {self.path} during this run, and it was left alone. "
            f"This run is saved in {spare}; give that as --out, with --resume, to continue it"
        )

    def _write(self, temporary: Path, trainer: Trainer) -> None:
        # Until it takes the old file's permissions it is private, since whoever opens it early can read it for ever.
        mode = self._own.st_mode & 0o600 if self._own else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            write_checkpoint(file, trainer)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def reserve(path: Path) -> Iterator[Destination]:
    """Keeps other runs off the path, and raises now what saving would raise only after an epoch."""
    real = Path(os.path.realpath(path))  # so that every spelling of the path takes the same lock
    with ExitStack() as stack:
        try:
            if os.path.lexists(real) and not real.is_file():
                raise ValueError(
                    f"cannot write the model to {path}: it is {'a folder' if real.is_dir() else 'not a regular file'}"
                )
            stack.enter_context(_locked(_sibling(real, ".lock")))
            destination = Destination(real)
        except BlockingIOError:
            raise ValueError(f"another run is writing {path}; wait for it to end, or give another --out") from None
        except OSError as error:
            raise OSError(f"cannot write the model to {path}: {error.strerror} ({real.parent})") from None
        for leftover in real.parent.glob(_sibling(real, "-*.tmp").name):  # of a run that was killed while saving
            with suppress(PermissionError):
                leftover.unlink()
        yield destination


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a file that a killed run leaves here blocks nobody."""
    while True:
        # NFS locks only a file that is open for writing, but one that another user's run left can only be read.
        foreign = path.exists() and not os.access(path, os.W_OK)
        with open(path, "rb" if foreign else "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened, and a lock on that one keeps nobody out.
            if (present := _status(path)) and os.path.samestat(present, os.fstat(file.fileno())):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _sibling(path: Path, ending: str) -> Path:
    """In the same folder, since a rename is atomic only within a file system. A digest keeps the name short."""
    return path.with_name(f".kgscore-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}{ending}")


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """Changes when a file is replaced or written to, but not under chmod."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _copy_permissions(old: Path, new: Path) -> None:
    """Nobody may do more with the new file than with the old one."""
    status = old.stat()
    with suppress(OSError):  # only a member may give a file to a group, and only root to another owner
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # unlike chmod, this copies an access control list too
        os.utime(new)
    else:  # the group's and the others' bits would now apply to other people
        new.chmod(status.st_mode & stat.S_IRWXU)
