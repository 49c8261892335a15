"""Shared memory without a name: nothing leaks, and nothing else can delete it."""

import fcntl
import mmap
import os
from contextlib import suppress
from pathlib import Path

from meshd.errors import InputError
from meshd.text import name_bytes


class Budget:
    """A memfd has no capacity of its own, so this stands between a load and the OOM killer."""

    def __init__(self, limit_bytes: int | None = None, *, lazy: bool = False) -> None:
        """A `lazy` one only counts, and leaves pages to be made when they are first touched."""
        self.lazy = lazy
        self.limit_bytes = limit_bytes or _machine_bytes() * 3 // 4
        self.used_bytes = 0

    def take(self, count: int, purpose: str) -> None:
        if count > (left := self.limit_bytes - self.used_bytes):
            raise InputError(
                f"the {purpose} needs {name_bytes(count)} more of shared memory, but the budget "
                f"has {name_bytes(left)} left; unload a group, or raise serve's --memory-mb"
            )
        self.used_bytes += count


def _machine_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return min(limits)


class Region:
    """A memfd whose first `reserved_bytes` have pages behind them, so using those cannot SIGBUS.

    `span_bytes` leaves room to reserve more later, at no cost until then.
    """

    def __init__(self, purpose: str, size_bytes: int, budget: Budget, span_bytes: int = 0) -> None:
        self.reserved_bytes = 0
        self._purpose = purpose
        self._budget = budget
        self.fd = os.memfd_create(f"meshd {purpose}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            self.reserve(size_bytes)
            os.ftruncate(self.fd, max(size_bytes, span_bytes))
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        except BaseException:
            self.close()
            raise

    def reserve(self, size_bytes: int) -> None:
        if (more := size_bytes - self.reserved_bytes) <= 0:
            return
        self._budget.take(more, self._purpose)
        try:
            start = size_bytes - 1 if self._budget.lazy else self.reserved_bytes
            os.posix_fallocate(self.fd, start, size_bytes - start)
        except OSError as error:
            self._budget.used_bytes -= more
            raise InputError(
                f"the {self._purpose} needs {name_bytes(size_bytes)} of shared memory, which the "
                f"system refused: {error.strerror}"
            ) from None
        self.reserved_bytes = size_bytes

    def map(self) -> mmap.mmap:
        """The mapping outlives the region, for as long as anything refers to it."""
        return mmap.mmap(self.fd, self.reserved_bytes)

    def read(self, offset: int, count: int) -> bytearray:
        data = bytearray(count)
        read_into(self.fd, memoryview(data), offset)
        return data

    def reopen_read_only(self) -> int:
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_CLOEXEC)

    def close(self) -> None:
        os.close(self.fd)
        self._budget.used_bytes -= self.reserved_bytes


def map_whole(fd: int) -> mmap.mmap:
    """Map a region that another process made, with whatever access the descriptor has."""
    writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    return mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


# One system call moves at most 2 GiB, hence the loops.


def read_into(fd: int, target: memoryview, offset: int = 0) -> None:
    while target:
        if not (count := os.preadv(fd, [target], offset)):
            raise EOFError("the region is shorter than its contents")
        target, offset = target[count:], offset + count


def write_from(fd: int, source: memoryview, offset: int = 0) -> None:
    while source:
        count = os.pwrite(fd, source, offset)
        source, offset = source[count:], offset + count
