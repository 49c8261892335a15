"""Writing files so that a crash at any moment leaves the old one or the new one, whole."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from meshd.errors import Code, Error, InputError

LOCK = "meshd.lock"
PARTIAL = ".partial"


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot make the folder {folder}: {reason}") from None


@contextmanager
def replacing(path: Path, partial: Path, sync: Callable[[Path], None]) -> Iterator[BinaryIO]:
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    sync(path.parent)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def lock(path: Path, complaint: str) -> int:
    """Lock a file until the descriptor closes or we die, so a leftover never blocks anybody."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise Error(complaint, Code.BUSY) from None
        if os.fstat(fd).st_nlink:  # else its last holder removed it after we had opened it
            return fd
        os.close(fd)


def claim_folder(folder: Path, complaint: str, mode: int = 0o700) -> int:
    """Make it if need be, and `lock` it."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    return lock(folder / LOCK, complaint)
