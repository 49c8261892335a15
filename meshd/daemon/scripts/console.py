"""Where a script's output goes: to its caller's streams, or to the daemon's log."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from meshd.daemon.workers.output import Output

_PARTIAL_LINE_S = 0.05  # a line that has not ended by then is shown as it is
_OPEN_LINE_S = 2.0  # and others' output waits this long for it to end, unless it is a progress bar
_MAX_PENDING_BYTES = 1 << 20  # for one rank


class Screen(Protocol):
    """One stream of all ranks."""

    @property
    def due_s(self) -> float:
        """When `flush` will have something to do."""

    def show(self, rank: int, data: bytes, now_s: float) -> None: ...
    def flush(self, now_s: float) -> None: ...


@dataclass(frozen=True)
class Streams:
    """What a script is attached to."""

    stdout: Screen
    stderr: Screen
    read_stdin: Callable[[], Awaitable[bytes]] | None = None


class LogScreen:
    due_s = math.inf

    def __init__(self, on_lines: Callable[[int, list[str]], None]) -> None:
        self._on_lines = on_lines
        self._outputs: defaultdict[int, Output] = defaultdict(Output)

    def show(self, rank: int, data: bytes, now_s: float) -> None:
        if lines := self._outputs[rank].feed(data):
            self._on_lines(rank, lines)

    def flush(self, now_s: float) -> None:
        while now_s == math.inf and self._outputs:
            rank, output = self._outputs.popitem()
            if lines := output.feed(b""):
                self._on_lines(rank, lines)


class CopiedScreen:
    """A screen, and a log that gets the same."""

    def __init__(self, screen: Screen, log: LogScreen) -> None:
        self._both = screen, log

    @property
    def due_s(self) -> float:
        return self._both[0].due_s

    def show(self, rank: int, data: bytes, now_s: float) -> None:
        for screen in self._both:
            screen.show(rank, data, now_s)

    def flush(self, now_s: float) -> None:
        for screen in self._both:
            screen.flush(now_s)


class SharedScreen:
    """The bytes are the ranks' own, in whole lines. A prompt or a progress bar leaves a line
    *open*, and a newline is added only if another rank's output then has to follow it."""

    def __init__(self, write: Callable[[bytes], None], *, tags: bool) -> None:
        self._write = write
        self._tags = tags
        self._pending: dict[int, tuple[bytearray, float]] = {}  # each with when it began to wait
        self._open: int | None = None
        self._open_until_s = 0.0

    @property
    def due_s(self) -> float:
        return min(map(self._due_s, self._pending), default=math.inf)

    def _due_s(self, rank: int) -> float:
        data, since_s = self._pending[rank]
        if len(data) > _MAX_PENDING_BYTES or rank == self._open:
            return 0.0
        due_s = 0.0 if b"\n" in data else since_s + _PARTIAL_LINE_S
        return due_s if self._open is None else max(due_s, self._open_until_s)

    def show(self, rank: int, data: bytes, now_s: float) -> None:
        self._pending.setdefault(rank, (bytearray(), now_s))[0].extend(data)
        self.flush(now_s)

    def flush(self, now_s: float) -> None:
        while due := [rank for rank in self._pending if self._due_s(rank) <= now_s]:
            rank = self._open if self._open in due else due[0]
            data, _ = self._pending.pop(rank)
            end = data.rfind(b"\n") + 1 or len(data)
            if end < len(data):
                self._pending[rank] = data[end:], now_s
            self._put(rank, bytes(data[:end]), now_s)

    def _put(self, rank: int, data: bytes, now_s: float) -> None:
        is_whole = data.endswith(b"\n")
        if self._open != rank:
            self.end_line()
            self._open_until_s = now_s + _OPEN_LINE_S
        if b"\r" in data:
            self._open_until_s = now_s
        if self._tags:
            tag = b"[%d] " % rank
            data = tag * (self._open is None) + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
        self._write(data)
        self._open = None if is_whole else rank

    def end_line(self) -> None:
        if self._open is not None:
            self._write(b"\n")
        self._open = None
