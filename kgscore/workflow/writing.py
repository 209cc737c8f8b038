"""Writes files so that a failure loses nothing: a user's file is replaced only once its successor is whole."""

import fcntl
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

from .training.checkpoint import write_checkpoint
from .training.trainer import Trainer

Writer = Callable[[BinaryIO], object]

_version = attrgetter("st_ino", "st_size", "st_mtime_ns")  # changes if a file is replaced or written, not under chmod


def write_files(writers: Mapping[Path, Writer], force: bool) -> None:
    """Writes all the files or, after any failure, leaves them all as they were. Only `force` lets it replace one."""
    targets = {path: _regular_target(path, f"cannot write {path}", force) for path in writers}
    with ExitStack() as cleanup, ExitStack() as rollback:
        temporaries = {}
        for path, target in targets.items():
            try:
                temporaries[target] = cleanup.enter_context(_written_beside(target, writers[path], _status_of(target)))
            except OSError as error:
                raise OSError(f"could not write {path}, so nothing was changed: {error.strerror or error}") from None
        backups = []
        for target, temporary in temporaries.items():
            if not _regular_target(target, f"cannot write {target}", force).exists():  # one may have appeared meanwhile
                rollback.callback(target.unlink, missing_ok=True)
            else:
                _copy_permissions(target, temporary)
                if len(temporaries) > 1:  # one rename is atomic, but several may stop halfway
                    backups.append(target.replace(temporary.with_suffix(".old")))
                    rollback.callback(backups[-1].replace, target)
            temporary.replace(target)
        rollback.pop_all()
        for backup in backups:
            backup.unlink()


def _regular_target(path: str | Path, failure: str, force: bool) -> Path:
    """The path with its links resolved. Raises ValueError if a file cannot be written there, or only with `force`."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise ValueError(f"{failure}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    if target.exists() and not force:
        raise ValueError(f"{path} exists; add --force (force=True in Python) to overwrite it")
    return target


@contextmanager
def _written_beside(path: Path, write: Writer, replaced: os.stat_result | None) -> Iterator[Path]:
    """Gives a whole temporary file beside `path`, and removes it afterwards unless it was renamed.

    If it replaces a file, it is private until `_copy_permissions`, since whoever opens it early can read it for ever.
    """
    temporary = _hidden_sibling(path, f"-{secrets.token_hex(4)}.tmp")
    mode = replaced.st_mode & 0o600 if replaced else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _hidden_sibling(path: Path, ending: str) -> Path:
    """A path in the same folder, since a rename is atomic only within a file system. A digest keeps the name short."""
    return path.with_name(f".kgscore-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}{ending}")


def _status_of(path: Path) -> os.stat_result | None:
    """The file's status, or None if there is no file."""
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


def _copy_permissions(old: Path, new: Path) -> None:
    """Gives the new file the old one's owner and permissions, so that nobody may do more with it."""
    status = old.stat()
    with suppress(OSError):  # only a member may give a file to a group, and only root to another owner
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # unlike chmod, this copies an access control list too
        os.utime(new)
    else:  # the group's and the others' bits would now apply to other people
        new.chmod(status.st_mode & stat.S_IRWXU)


class Destination:
    """A reserved path for a model. It replaces only the file that was there at the start, or one that it saved."""

    def __init__(self, path: Path) -> None:
        self.path, self._replaceable = path, _status_of(path)

    def save(self, trainer: Trainer) -> None:
        """Writes the model file in one atomic step, between any two training steps. A failure leaves the last file.

        Raises:
            FileExistsError: Something else has written the path. The message names the file that has the run instead.
            FloatingPointError: The run has diverged.
            ValueError: The run's state is not one that `load_model` would accept.
        """
        trainer.check_finite()  # a run that has diverged must not replace its last good file
        try:
            with _written_beside(self.path, partial(write_checkpoint, trainer), self._replaceable) as temporary:
                present = _status_of(self.path)
                if present is None or (self._replaceable and _version(present) == _version(self._replaceable)):
                    if present:
                        _copy_permissions(self.path, temporary)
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

    It yields the destination, whose first `save` replaces a file that is there.
    """
    failure = f"cannot write the model to {path}"
    real = _regular_target(path, failure, force=True)  # so that every spelling of the path takes the same lock
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(_hidden_sibling(real, ".lock")))
            destination = Destination(real)
        except BlockingIOError:
            raise ValueError(f"another run is writing {path}; wait for it to end, or give another --out") from None
        except OSError as error:
            raise OSError(f"{failure}: {error.strerror} ({real.parent})") from None
        for leftover in real.parent.glob(_hidden_sibling(real, "-*.tmp").name):  # of a run that was killed while saving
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
            if (present := _status_of(path)) and os.path.samestat(present, os.fstat(file.fileno())):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return
