"""Output that waits in memory for a slow reader, so that the daemon's loop never does."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from meshd.cli.output import write_all

MAX_BYTES = 256 << 20  # past this the writer waits after all
_CHUNK_BYTES = 64 << 10


@contextmanager
def spooled(fd: int) -> Iterator[None]:
    """Everything has been written when the block ends."""
    real_fd, (near, far) = os.dup(fd), os.pipe()
    waiting, changed, has_ended = bytearray(), threading.Condition(), threading.Event()

    def take_in() -> None:
        while not has_ended.is_set():
            data = os.read(near, _CHUNK_BYTES)
            with changed:
                changed.wait_for(lambda: len(waiting) < MAX_BYTES)
                waiting.extend(data)
                if not data:
                    has_ended.set()
                changed.notify_all()

    def pass_on() -> None:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or has_ended.is_set())
                if not waiting:
                    return
                data, waiting[:_CHUNK_BYTES] = waiting[:_CHUNK_BYTES], b""
                changed.notify_all()
            write_all(real_fd, bytes(data), is_stdout=fd == 1)

    threads = [threading.Thread(target=it, daemon=True) for it in (take_in, pass_on)]
    os.dup2(far, fd)
    os.close(far)
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        os.dup2(real_fd, fd)
        for thread in threads:
            thread.join()
        os.close(near)
        os.close(real_fd)
