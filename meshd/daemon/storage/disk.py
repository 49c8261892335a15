"""Writing files so that a crash at any moment leaves the old contents or the new, whole."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import trio

from meshd import limits
from meshd.errors import Code, Error, InputError

LOCK = "meshd.lock"
PARTIAL = ".partial"

Result = TypeVar("Result")


class Disk:
    """Every write that matters goes through here. The simulator has its own, which can fail."""

    async def offload(self, chore: Callable[[], Result]) -> Result:
        """Run something that waits for the disk, or moves much memory. It cannot be cancelled."""
        return await trio.to_thread.run_sync(chore)

    @contextmanager
    def replacing(self, path: Path, partial: Path) -> Iterator[BinaryIO]:
        try:
            with partial.open("wb") as file:
                yield file
            self.sync(partial)
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self.sync(path.parent)

    def append(self, path: Path, data: bytes | bytearray, at: int, *, syncs: bool = True) -> None:
        """Write at the end of a file that has `at` bytes. If that is 0, make the file."""
        with path.open("r+b" if at else "wb") as file:
            file.seek(at)
            file.write(data)
        if not syncs:
            return
        self.sync(path)
        if not at:
            self.sync(path.parent)

    def make_folder(self, folder: Path, mode: int = 0o777) -> None:
        if not folder.is_dir():
            self.make_folder(folder.parent)
            folder.mkdir(mode, exist_ok=True)
            self.sync(folder.parent)

    def sync(self, path: Path) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


class Folder(Protocol):
    """One that a daemon needs for as long as it runs, and that somebody may delete meanwhile."""

    path: Path

    def mend(self) -> bool:
        """Make it again if it is gone. Returns whether it was."""


class ClaimedFolder:
    """It is locked against a second daemon. Both making and mending raise OSError."""

    def __init__(
        self, path: Path, disk: Disk, complaint: str, mode: int = 0o700, home: Folder | None = None
    ) -> None:
        """`home` is a folder somewhere above this one."""
        self.path = path
        self._disk = disk
        self._complaint = complaint
        self._mode = mode
        self._home = home
        self._lock_fd = self._claim()

    def _claim(self) -> int:
        if self._home:
            self._home.mend()
        self._disk.make_folder(self.path, self._mode)
        return lock(self.path / LOCK, self._complaint)

    @property
    def intact(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._lock_fd), os.stat(self.path / LOCK))
        except FileNotFoundError:
            return False

    def mend(self) -> bool:
        if self.intact:
            return False
        lost_fd, self._lock_fd = self._lock_fd, self._claim()
        os.close(lost_fd)
        return True

    def close(self) -> None:
        os.close(self._lock_fd)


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


def make_output_folder(folder: Path) -> None:
    """Make a folder that a user has named, and make sure that files can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = limits.explain(error) if isinstance(error, OSError) else error
        raise InputError(f"cannot make the folder {folder}: {reason}") from None
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None
