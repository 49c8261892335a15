"""Most of a short run is imports, so the fork server does its own while the daemon does."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd.worker.process import Interpreter


@contextmanager
def quick_imports() -> Iterator[None]:
    gc.disable()  # imports make no garbage, and collections would only look for some
    yield
    gc.freeze()
    gc.enable()


@contextmanager
def head_start() -> Iterator["Interpreter | None"]:
    """Import the daemon inside the block. The fork server ends with this process at the latest."""
    with quick_imports():
        from meshd.limits import raise_descriptor_limit
        from meshd.worker.process import Interpreter, Role

        raise_descriptor_limit()
        fork_server = None
        with suppress(OSError):  # the daemon tries again, and says what went wrong
            fork_server = Interpreter(Role.FORK_SERVER)
        yield fork_server
