"""One descriptor that stands for all of a group's, so one task serves them, in a fixed order."""

import os
import select
from collections.abc import Callable
from contextlib import suppress

_READ_BYTES = 64 << 10
_LAST_READS = 32  # enough to empty a pipe, even if a stray grandchild keeps writing to it


class Poller:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def fileno(self) -> int:
        """Readable when `serve` has something to do."""
        return self._poll.fileno()

    def serve(self, until: Callable[[], bool] = bool) -> None:
        """Whatever it leaves keeps `fileno` readable."""
        # A descriptor's number may be in use again by the time that its turn comes.
        for fd, handler in [(fd, self._handlers[fd]) for fd, _ in self._poll.poll(0)]:
            if self._handlers.get(fd) is handler:
                handler()
                if until():
                    return

    def watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._poll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def is_watching(self, fd: int) -> bool:
        return fd in self._handlers

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def read(self, fd: int, on_data: Callable[[bytes], object]) -> bool:
        """From a watched pipe, which is unwatched at its end. Returns whether there may be more."""
        data = None
        if self.is_watching(fd):
            with suppress(BlockingIOError):
                data = os.read(fd, _READ_BYTES)
        if data == b"":
            self.unwatch(fd)
        if data is not None:
            on_data(data)
        return bool(data)

    def drain(self, fd: int, on_data: Callable[[bytes], object]) -> None:
        for _ in range(_LAST_READS):
            if not self.read(fd, on_data):
                break

    def close(self) -> None:
        self._poll.close()
