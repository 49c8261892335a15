"""A process writes its stack when it gets a signal, so it answers even while it hangs in C.

It writes to a memfd, which the daemon finds by its name: first Python's frames, then those of a
`program.c`, and then a NUL.
"""

import faulthandler
import signal

from meshd import native

SIGNAL = signal.SIGRTMIN + 9
FILE_NAME = "meshd stack"


def write_stack_when_asked() -> int:
    """Returns the descriptor that it keeps open."""
    fd = native.create_memfd(FILE_NAME)
    native.end_stack_on(SIGNAL, fd)
    faulthandler.register(SIGNAL, fd, all_threads=False, chain=True)
    return fd
