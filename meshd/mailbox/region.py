"""Shared memory without a name: nothing leaks, and nothing else can delete it."""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import suppress

from meshd import limits, native
from meshd.errors import InputError
from meshd.text import name_bytes

CHUNK_BYTES = 1 << 20  # large memory is moved in parts of this size
_QUICK_TO_FREE_BYTES = 16 << 20


class Budget:
    """A memfd has no capacity of its own, so this stands between a load and the OOM killer."""

    def __init__(self, limit_bytes: int | None = None, *, lazy: bool = False) -> None:
        """A `lazy` one only counts, and leaves pages to be made when they are first touched."""
        self.lazy = lazy
        self.limit_bytes = limit_bytes or limits.memory_bytes() * 3 // 4
        self.used_bytes = 0

    def take(self, count: int, purpose: str) -> None:
        if count > (left := max(0, self.limit_bytes - self.used_bytes)):
            raise InputError(
                f"the {purpose} needs {name_bytes(count)} more of shared memory, but the budget "
                f"has {name_bytes(left)} left; unload a group, or raise serve's --memory-mb"
            )
        self.used_bytes += count


class Region:
    """A memfd whose first `reserved_bytes` count against the budget."""

    def __init__(self, purpose: str, size_bytes: int, budget: Budget, span_bytes: int = 0) -> None:
        """Without `span_bytes`, its pages are made at once, so using them cannot SIGBUS.

        With it, the region can grow up to that size. Whoever maps it then calls `allocate`, which
        takes too long for the daemon's loop.
        """
        self.reserved_bytes = 0
        self._purpose = purpose
        self._budget = budget
        self.fd = native.create_memfd(f"meshd {purpose}")
        try:
            self.reserve(size_bytes)
            os.ftruncate(self.fd, max(size_bytes, min(span_bytes, limits.file_bytes())))
            if not span_bytes and not budget.lazy:
                allocate(self.fd, 0, size_bytes, purpose)
        except BaseException:
            self.close()
            raise

    def reserve(self, size_bytes: int) -> None:
        if size_bytes > self.reserved_bytes:
            check_file_limit(size_bytes, self._purpose)
            self._budget.take(size_bytes - self.reserved_bytes, self._purpose)
            self.reserved_bytes = size_bytes

    def map(self, *, whole: bool = False) -> mmap.mmap:
        """The mapping outlives the region, for as long as anything refers to it."""
        return mmap.mmap(self.fd, 0 if whole else self.reserved_bytes)

    def close(self) -> None:
        close_memory(self.fd, self.reserved_bytes)
        self._budget.used_bytes -= self.reserved_bytes


def check_file_limit(size_bytes: int, purpose: str) -> None:
    """The kernel holds shared memory to the same limit as files."""
    if size_bytes > limits.file_bytes():
        raise InputError(
            f"the {purpose} needs {name_bytes(size_bytes)} of shared memory, which is past "
            f"{limits.name_file_limit()}"
        )


def allocate(fd: int, start: int, end: int, purpose: str) -> None:
    """Put pages behind a stretch of a region."""
    try:
        os.posix_fallocate(fd, start, end - start)
    except OSError as error:
        raise InputError(
            f"the {purpose} needs {name_bytes(end)} of shared memory, which the system refused: "
            f"{limits.explain(error)}"
        ) from None


def reopen_read_only(fd: int) -> int:
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_CLOEXEC)


def close_memory(fd: int, size_bytes: int) -> None:
    """The last close frees the pages, which takes long if they are many. A thread does that."""
    if size_bytes > _QUICK_TO_FREE_BYTES:
        with suppress(RuntimeError):  # the system has no thread to give
            threading.Thread(target=os.close, args=(fd,), name="meshd-free", daemon=True).start()
            return
    os.close(fd)


def map_whole(fd: int) -> mmap.mmap:
    """Map a region that another process made, with whatever access the descriptor has."""
    writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    return mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


def read_bytes(fd: int, offset: int, count: int) -> bytes:
    if len(data := os.pread(fd, count, offset)) < count:
        raise EOFError("the region is shorter than its contents")
    return data


def read_chunks(fd: int, offset: int, count: int) -> Iterator[bytes]:
    for at in range(0, count, CHUNK_BYTES):
        yield read_bytes(fd, offset + at, min(CHUNK_BYTES, count - at))


def read_into(fd: int, target: memoryview, offset: int = 0) -> None:
    """One system call moves at most 2 GiB, hence the loop, here and in `write_from`."""
    while target:
        if not (count := os.preadv(fd, [target], offset)):
            raise EOFError("the region is shorter than its contents")
        target, offset = target[count:], offset + count


def write_from(fd: int, source: memoryview, offset: int = 0) -> None:
    while source:
        count = os.pwrite(fd, source, offset)
        source, offset = source[count:], offset + count
