"""The daemon's log: recent lines in memory, everything on stderr, and workers' output in files."""

import json
import os
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

from meshd.daemon.bell import Bell
from meshd.daemon.workers.output import MAX_LINE_CHARS
from meshd.errors import Error
from meshd.text import log_line

RECENT_LINES = 2000
FILE_BYTES = 10 << 20
OLD_FILES = 3
_QUEUED_WRITES = 256  # each at most one read of a worker's pipe
_FLUSH_S = 2.0


@dataclass(frozen=True)
class LogLine:
    time: float
    group: str
    rank: int | None  # None for the daemon's own words
    text: str


class _Writer:
    """Writes from a thread, so that a stalled reader or disk cannot stall the daemon."""

    def __init__(self, write: Callable[[str, bytes], None], as_json: bool) -> None:
        self._queue: queue.Queue[tuple[LogLine, list[str]] | None] = queue.Queue(_QUEUED_WRITES)
        self._dropped: dict[str, int] = {}
        self._thread = threading.Thread(target=self._run, args=(write, as_json), daemon=True)
        self._thread.start()

    def put(self, head: LogLine, texts: list[str]) -> None:
        """A full queue drops its oldest lines, since the newest may be somebody's last words."""
        if self._queue.full():
            with suppress(queue.Empty):
                if old := self._queue.get_nowait():
                    self._dropped[old[0].group] = self._dropped.get(old[0].group, 0) + len(old[1])
        self._queue.put_nowait((head, texts))

    def _run(self, write: Callable[[str, bytes], None], as_json: bool) -> None:
        while item := self._queue.get():
            head, texts = item
            lines = [LogLine(head.time, head.group, head.rank, text) for text in texts]
            if dropped := self._dropped.pop(head.group, 0):
                note = f"dropped {dropped} lines, which came faster than they could be written"
                lines.insert(0, LogLine(head.time, head.group, None, note))
            spelled = (
                json.dumps(vars(line)) if as_json else log_line(**vars(line)) for line in lines
            )
            with suppress(OSError):
                write(head.group, "".join(f"{text}\n" for text in spelled).encode())

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put(None, timeout=_FLUSH_S)
            self._thread.join(_FLUSH_S)


def _to_stderr(group: str, data: bytes) -> None:
    while data:
        data = data[os.write(2, data) :]


def _to_nowhere(group: str, data: bytes) -> None:
    pass


def _to_file(path: Path, data: bytes) -> None:
    if path.exists() and path.stat().st_size + len(data) > FILE_BYTES:
        names = [path, *(Path(f"{path}.{age}") for age in range(1, OLD_FILES + 1))]
        for newer, older in reversed(list(pairwise(names))):
            with suppress(FileNotFoundError):
                newer.replace(older)
    with path.open("ab") as file:
        file.write(data)


class Log:
    def __init__(
        self, folder: Path | None = None, *, as_json: bool = False, is_silent: bool = False
    ) -> None:
        """A silent one only remembers."""
        self._recent: deque[LogLine] = deque(maxlen=RECENT_LINES)
        self._count = 0
        self.changed = Bell()
        self._own: deque[tuple[int, LogLine]] = deque(maxlen=RECENT_LINES)  # about groups
        self._stderr = self._output = _Writer(_to_nowhere if is_silent else _to_stderr, as_json)
        if folder:
            self._output = _Writer(
                lambda name, data: _to_file(folder / f"{name}.log", data), as_json
            )

    def log(self, group: str, text: str) -> None:
        self._add(self._stderr, group, None, text.split("\n"))

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        self._add(self._output, group, rank, lines)

    def internal_error(self, group: str) -> None:
        """Call this while the exception is being handled."""
        self.log(group, f"internal error:\n{traceback.format_exc()}")

    def failed(self, group: str, error: Error) -> None:
        self.log(group, f"failed: {error}")

    def _add(self, writer: _Writer, group: str, rank: int | None, texts: list[str]) -> None:
        now = time.time()
        writer.put(LogLine(now, group, rank, ""), texts)
        lines = [LogLine(now, group, rank, it[:MAX_LINE_CHARS]) for it in texts[-RECENT_LINES:]]
        if group != "meshd":
            self._own += enumerate(lines, self._count + 1)
        self.add_copies(lines)

    def add_copies(self, lines: list[LogLine]) -> None:
        """They are only remembered, as another host's are."""
        self._recent += lines
        self._count += len(lines)
        self.changed.ring()

    def own_lines(self, after: int) -> list[tuple[int, LogLine]]:
        """Those about groups that are no copies, each with its position."""
        return list(takewhile(lambda it: it[0] > after, reversed(self._own)))[::-1]

    async def read(
        self, group: str | None, count: int, after: int | None
    ) -> tuple[list[LogLine], int]:
        """The last `count` lines or, waiting if need be, all that we have after a position."""
        while True:
            unseen = self._count - (after or 0)
            fresh = list(self._recent)[-unseen:] if unseen > 0 else []
            lines = [line for line in fresh if group in (None, line.group)]
            if after is None:
                lines.sort(key=lambda line: line.time)  # copies may have come late
                return lines[max(0, len(lines) - count) :], self._count
            if lines:
                return lines, self._count
            await self.changed.wait()

    def close(self) -> None:
        for writer in {self._output, self._stderr}:
            writer.close()
