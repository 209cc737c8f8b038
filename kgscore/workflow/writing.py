"""Writes files so that a failure loses nothing: a user's file is replaced only once its successor is whole."""

import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]


def write_files(writers: Mapping[Path, Writer], force: bool) -> None:
    """Writes all of the files or, after any failure, leaves them all as they were.

    Args:
        writers: For each path, a function that writes its content.
        force: Whether files that exist may be replaced.
    """
    targets = {path: regular_target(path, f"cannot write {path}") for path in writers}
    _check_free(targets, force)
    with ExitStack() as cleanup, ExitStack() as rollback:
        temporaries = {}
        for path, target in targets.items():
            try:
                temporaries[target] = cleanup.enter_context(written_beside(target, writers[path], status_of(target)))
            except OSError as error:
                raise OSError(f"could not write {path}, so nothing was changed: {error.strerror or error}") from None
        _check_free(targets, force)  # a file may have appeared meanwhile
        backups = []
        for target, temporary in temporaries.items():
            if not target.exists():
                rollback.callback(target.unlink, missing_ok=True)
            else:
                copy_permissions(target, temporary)
                if len(temporaries) > 1:  # one rename is atomic, but several may stop halfway
                    backups.append(target.replace(temporary.with_suffix(".old")))
                    rollback.callback(backups[-1].replace, target)
            temporary.replace(target)
        rollback.pop_all()
        for backup in backups:
            backup.unlink()


def _check_free(targets: Mapping[Path, Path], force: bool) -> None:
    for path, target in targets.items():
        if target.exists() and not force:
            raise ValueError(f"{path} exists; add --force (force=True in Python) to overwrite it")


def regular_target(path: str | Path, failure: str) -> Path:
    """The path with its links resolved. Raises ValueError, starting with `failure`, if it is not one for a file."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise ValueError(f"{failure}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    return target


@contextmanager
def written_beside(path: Path, write: Writer, replaced: os.stat_result | None) -> Iterator[Path]:
    """Gives a whole temporary file beside `path`, and removes it afterwards unless it was renamed.

    If it replaces a file, it is private until `copy_permissions`, since whoever opens it early can read it for ever.
    """
    temporary = hidden_sibling(path, f"-{secrets.token_hex(4)}.tmp")
    mode = replaced.st_mode & 0o600 if replaced else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def hidden_sibling(path: Path, ending: str) -> Path:
    """A path in the same folder, since a rename is atomic only within a file system. A digest keeps the name short."""
    return path.with_name(f".kgscore-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}{ending}")


def status_of(path: Path) -> os.stat_result | None:
    """The file's status, or None if there is no file."""
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


def copy_permissions(old: Path, new: Path) -> None:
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
