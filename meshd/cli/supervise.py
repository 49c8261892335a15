"""Running a program's code in a fork, so that somebody is left to say how it ended.

Native code can crash, call `exit(0)`, or loop where no signal handler gets to run.
"""

import mmap
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from meshd.cli.endings import ending_signals
from meshd.errors import Error
from meshd.mailbox.lifeline import arm_lifeline

_GRACE_S = 5.0


@contextmanager
def in_a_fork(explain: Callable[[int], str], *, may_prompt: bool) -> Iterator[None]:
    """Only the fork runs the block and what follows it. This process exits with the fork's status,
    or raises with `explain(status)` if the fork never got out of the block."""
    has_left = mmap.mmap(-1, 1)  # shared with the fork
    lifeline, held_end = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the fork's status is lost
    heeded = {*ending_signals(), signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
    if fork := os.fork():
        status = _wait_for(fork, heeded, may_prompt)
        if not has_left[0]:
            raise Error(explain(status))
        sys.exit(status if status >= 0 else 128 - status)
    arm_lifeline(lifeline, process=os.getpid())
    os.close(held_end)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    finally:
        has_left[0] = 1


def _wait_for(fork: int, heeded: set[int], may_prompt: bool) -> int:
    """The fork gets a few seconds to heed a signal, unless that may be Ctrl-C for a debugger."""
    deadline_s = None
    while True:
        if deadline_s is None:
            heard: signal.struct_siginfo | None = signal.sigwaitinfo(heeded)
        else:
            heard = signal.sigtimedwait(heeded, max(0, deadline_s - time.monotonic()))
        ended, status = os.waitpid(fork, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if heard is None:
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)
            raise KeyboardInterrupt
        if heard.si_signo != signal.SIGCHLD:
            is_ctrl_c = heard.si_signo == signal.SIGINT and not heard.si_pid
            if not is_ctrl_c:  # which the terminal sends to the fork too
                os.kill(fork, heard.si_signo)
            if deadline_s is None and not (is_ctrl_c and may_prompt):
                deadline_s = time.monotonic() + _GRACE_S
