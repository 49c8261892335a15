"""One descriptor that stands for all of a group's, so one task serves them, in a fixed order."""

import select
from collections.abc import Callable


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

    def close(self) -> None:
        self._poll.close()
