"""Most of a short run is imports, so the workers do theirs while the daemon does its own."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd.daemon.child import Child


@contextmanager
def head_start(members: int) -> Iterator[list["Child"]]:
    """Import the daemon inside the block. Workers that nobody takes end with this process."""
    gc.disable()  # imports make no garbage, and collections would only look for some
    from meshd.daemon.child import Child
    from meshd.worker.process import raise_descriptor_limit

    raise_descriptor_limit()
    workers: list[Child] = []
    with suppress(OSError):  # the daemon tries again, and says what went wrong
        while len(workers) < min(members, len(os.sched_getaffinity(0))):
            workers.append(Child())
    yield workers
    gc.freeze()
    gc.enable()
