"""What ends a worker when its owner dies."""

import fcntl
import os
import signal


def arm_lifeline(lifeline_fd: int, process_group: int = 0, *, process: int = 0) -> None:
    """Have the kernel SIGKILL a process group, or one process, when a pipe's other end closes, as
    it does when its holder dies. Unlike PR_SET_PDEATHSIG, this is tied to no thread."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, process or -(process_group or os.getpgrp()))
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
