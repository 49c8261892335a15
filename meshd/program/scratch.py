"""A private temporary folder, for images."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

PREFIX = "meshd-images-"


class Scratch:
    """Its lock shows that its owner lives, so the folders of killed processes can be swept up."""

    def __init__(self) -> None:
        for stale in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
            with suppress(OSError), _locked_if_free(stale) as fd:
                # Its owner may have made a new one since we opened it.
                if _is_at(fd, stale) and os.fstat(fd).st_uid == os.getuid():
                    shutil.rmtree(stale)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX))
        self._fd = self._lock()

    def _lock(self) -> int:
        """Another process may sweep the folder away before we have locked it."""
        while True:
            with suppress(FileExistsError):
                self.path.mkdir(0o700, parents=True)
            with suppress(FileNotFoundError):
                fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                if os.fstat(fd).st_uid != os.getuid():
                    os.close(fd)
                    raise PermissionError(f"another user has made {self.path}")
                fcntl.flock(fd, fcntl.LOCK_EX)
                if _is_at(fd, self.path):
                    return fd
                os.close(fd)

    def mend(self) -> bool:
        """Make it again if it is gone. Returns whether it was."""
        if _is_at(self._fd, self.path):
            return False
        lost_fd, self._fd = self._fd, self._lock()
        os.close(lost_fd)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._fd)


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.lstat())
    except FileNotFoundError:
        return False


@contextmanager
def _locked_if_free(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield fd
    finally:
        os.close(fd)


def cache_folder() -> Path | None:
    """None if there is no place for one that only this user can write to."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshd")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if found.st_uid == os.getuid() and not found.st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    return None
