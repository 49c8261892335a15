"""A process writes its stack when it gets a signal, so it answers even while it hangs in C.

It writes to a memfd, which the daemon finds by its name: first Python's frames, then those of a
`program.c`, and then a NUL.
"""

import faulthandler
import signal
import sys

from meshd import native

SIGNAL = signal.SIGRTMIN + 9
FILE_NAME = "meshd stack"


def write_stack_on_a_crash(fd: int, *, all_threads: bool) -> None:
    """Python 3.14 would add its own C frames, which push the program's out of the last words."""
    options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(fd, all_threads=all_threads, **options)


def write_stack_when_asked() -> int:
    """Returns the descriptor that it keeps open."""
    fd = native.create_memfd(FILE_NAME)
    native.end_stack_on(SIGNAL, fd)
    faulthandler.register(SIGNAL, fd, all_threads=False, chain=True)
    return fd
