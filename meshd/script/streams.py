"""A rank's stdout and stderr. They are unbuffered, and carry marks that say how many calls the rank
had made, by which the daemon tells what a recovery prints again."""

import io
import os
import sys
from typing import Any

from meshd.script.engine import engine
from meshd.script.messages import OUTPUT_MARK


class _MarkedStream(io.FileIO):
    def __init__(self, fd: int, name: str) -> None:
        super().__init__(fd, "w", closefd=False)
        self.name = name
        self.marks_fd = os.dup(fd)  # the script may point `fd` at a file of its own
        self._marked = 0

    def mark(self, calls: int) -> None:
        if calls > self._marked:
            self._marked = calls
            os.write(self.marks_fd, OUTPUT_MARK + calls.to_bytes(8))

    def write(self, data: Any) -> int:
        self.mark(engine.endpoint.calls)
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:  # a signal can cut a write short, and nothing above us would go on with it
            rest = rest[super().write(rest) or 0 :]
        return size


_streams: list[_MarkedStream] = []


def install() -> None:
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        _streams.append(raw := _MarkedStream(fd, f"<{name}>"))
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        new.mode = "w"  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def mark_both(calls: int) -> None:
    for stream in _streams:
        stream.mark(calls)
