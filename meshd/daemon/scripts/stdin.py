"""Rank 0's stdin. What it has been given since the last snapshot is kept, to be given again."""

import fcntl
import os
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from meshd.errors import Error

MAX_KEPT_BYTES = 64 << 20


class Stdin:
    def __init__(self, read: Callable[[], Awaitable[bytes]] | None) -> None:
        """`read` gives no bytes at the end."""
        self._read = read
        self._kept = bytearray()
        self._first = 0  # the position of the first byte kept
        self._at_snapshot = 0
        self._written = 0
        self._has_ended = read is None
        self._ends: tuple[int, int] | None = None  # we hold both, to see how much is unread
        self._news = trio.Event()

    def open(self) -> int:
        """A pipe that starts where the snapshot was. Returns a descriptor for the rank."""
        if self._at_snapshot < self._first:
            raise Error(
                f"cannot recover: rank 0 has read more than {MAX_KEPT_BYTES >> 20} MiB of stdin "
                "since the last snapshot, and no more is kept; let the script open a file instead"
            )
        self.close()
        self._ends, self._written = os.pipe(), self._at_snapshot
        os.set_blocking(self._ends[1], False)
        self._news.set()
        return os.dup(self._ends[0])

    def open_for_a_prompt(self) -> int:
        """What a debugger reads, rank 0 does not get. Unlike the rank's, this end never blocks."""
        path = f"/proc/self/fd/{self._ends[0]}" if self._ends else os.devnull
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def keep(self) -> None:
        """While the rank is paused."""
        if self._ends:
            unread = int.from_bytes(
                fcntl.ioctl(self._ends[0], termios.FIONREAD, bytes(4)), sys.byteorder
            )
            self._at_snapshot = self._written - unread
            self._forget(self._at_snapshot)

    def start_over(self) -> None:
        if self._at_snapshot:
            raise Error("cannot start from the top, since rank 0 has read some of its stdin")

    def _forget(self, position: int) -> None:
        if position > self._first:
            del self._kept[: position - self._first]
            self._first = position

    async def feed(self) -> None:
        """For as long as the script runs."""
        while True:
            if not self._ends or self._ends[1] < 0:
                await self._news.wait()
                self._news = trio.Event()
            elif (start := self._written - self._first) < len(self._kept):
                with suppress(trio.ClosedResourceError):
                    await self._write(self._ends[1], start)
            elif self._read and not self._has_ended:
                self._kept += (data := await self._read())
                self._has_ended = not data
                self._forget(min(self._written, self._first + len(self._kept) - MAX_KEPT_BYTES))
            else:
                os.close(self._ends[1])
                self._ends = self._ends[0], -1

    async def _write(self, fd: int, start: int) -> None:
        try:
            self._written += os.write(fd, self._kept[start : start + (64 << 10)])
        except BlockingIOError:
            await trio.lowlevel.wait_writable(fd)

    def close(self) -> None:
        for fd in self._ends or ():
            if fd >= 0:
                trio.lowlevel.notify_closing(fd)
                os.close(fd)
        self._ends = None
