"""What ends a worker when its owner dies."""

import fcntl
import os
import signal


def arm_lifeline(lifeline_fd: int, process_group: int | None = None) -> None:
    """Have the kernel SIGKILL a process group when a pipe's other end closes, as it does when its
    holder dies. Unlike PR_SET_PDEATHSIG, this is tied to no thread and reaches grandchildren."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -(process_group or os.getpgrp()))
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
