"""Where a process's time goes, for `--trace`. It is written at once, so a kill loses nothing.

Each line of a rank's file has a time, a process, a thread, a depth, a name and a detail. It ends
that thread's spans at that depth and below and, unless its name is empty, begins another.
"""

import os
import threading
import time
from contextlib import suppress

GROUP_BYTES = 48 << 20  # which the ranks share equally
FULL = "the trace is full"


def file_of(folder: str, rank: int) -> str:
    return os.path.join(folder, f"{rank}.spans")


class Spans:
    def __init__(self, folder: str, rank: int, size: int) -> None:
        self.fd = os.open(file_of(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.is_full = False
        self._room_bytes = GROUP_BYTES // size

    def begin(self, depth: int, name: str, detail: object = "") -> None:
        if self.is_full:
            return
        with suppress(OSError):
            if os.lseek(self.fd, 0, os.SEEK_END) > self._room_bytes:
                self.is_full, depth, name, detail = True, 0, FULL, ""
            who = f"{os.getpid()}\t{threading.get_native_id()}"
            line = f"{time.monotonic_ns()}\t{who}\t{depth}\t{name}\t{detail!s}"
            os.write(self.fd, line.replace("\n", " ").encode(errors="replace") + b"\n")

    def end(self, depth: int) -> None:
        self.begin(depth, "")
