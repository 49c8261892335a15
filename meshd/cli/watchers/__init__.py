"""What watches a run or a script from beside it: `--trace`, `--tensorboard` and `--http`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from meshd.cli.output import complain
from meshd.daemon.log import Log
from meshd.daemon.service import Daemon

if TYPE_CHECKING:
    import socket

    from meshd.cli.watchers.tensorboard import EventFiles
    from meshd.cli.watchers.timeline import Timeline


@dataclass
class Watchers:
    trace: Path | None = None
    tensorboard: Path | None = None
    http: str | None = None
    _timeline: "Timeline | None" = None
    _events: "EventFiles | None" = None
    _listener: "socket.socket | None" = None
    _log: Log | None = None

    @contextmanager
    def opened(self) -> Iterator[str | None]:
        """It refuses a path or a port now, not after hours. Gives the folder for the spans."""
        with ExitStack() as stack:
            if self.http:
                from meshd.control import tcp

                self._listener = stack.enter_context(tcp.listen(self.http, "--http"))
                self._log = Log(is_silent=True)
                stack.callback(self._log.close)
                complain(f"HTTP at http://{tcp.spell(self._listener)}")
            if self.tensorboard:
                from meshd.cli.watchers.tensorboard import EventFiles

                self._events = EventFiles(self.tensorboard)
            if self.trace:
                from meshd.cli.watchers.timeline import recording

                self._timeline = stack.enter_context(recording(self.trace))
            yield self._timeline.folder if self._timeline else None

    def log(self, group: str, text: str) -> None:
        if self._log:
            self._log.log(group, text)
        if self._timeline:
            self._timeline.mark(text)

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        if self._log:
            self._log.output(group, rank, lines)

    @asynccontextmanager
    async def watching(self, daemon: Daemon) -> AsyncIterator[None]:
        async with trio.open_nursery() as nursery:
            if self._listener and self._log:
                from meshd.control import http_port
                from meshd.control.dispatch import Dispatcher

                nursery.start_soon(http_port.serve, Dispatcher(daemon, self._log), self._listener)
            if self._timeline:
                nursery.start_soon(self._timeline.follow, daemon)
            if self._events:
                nursery.start_soon(self._events.follow, daemon)
            yield
            nursery.cancel_scope.cancel()
