"""Running a program's code in a fork, so that somebody is left to say how it ended.

Native code can crash, call `exit(0)`, or loop where no signal handler gets to run.
"""

import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from meshd.errors import Error
from meshd.mailbox.lifeline import arm_lifeline

_ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_HEEDED = {*_ENDINGS, signal.SIGCHLD}
_GRACE_S = 5.0


@contextmanager
def in_a_fork(explain: Callable[[int], str], *, may_prompt: bool) -> Iterator[None]:
    """Only the fork runs the block and what follows it. This process exits with the fork's status,
    or raises with `explain(status)` if the fork never got out of the block."""
    has_left = mmap.mmap(-1, 1)  # shared with the fork
    lifeline, held_end = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or there may be no status to wait for
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HEEDED)
    if fork := os.fork():
        status = _wait_for(fork, may_prompt)
        if not has_left[0]:
            raise Error(explain(status))
        sys.exit(status if status >= 0 else 128 - status)
    arm_lifeline(lifeline, process=os.getpid())
    os.close(held_end)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        has_left[0] = 1


def _wait_for(fork: int, may_prompt: bool) -> int:
    """The fork gets a few seconds to heed a signal, unless that may be Ctrl-C for a debugger."""
    is_ending = False
    while True:
        heard = signal.sigtimedwait(_HEEDED, _GRACE_S) if is_ending else signal.sigwaitinfo(_HEEDED)
        ended, status = os.waitpid(fork, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if heard is None:
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)
            raise KeyboardInterrupt
        if heard.si_signo in _ENDINGS:
            is_from_terminal = not heard.si_pid and heard.si_signo == signal.SIGINT  # to both of us
            is_ending |= not (is_from_terminal and may_prompt)
            if not is_from_terminal:
                os.kill(fork, heard.si_signo)
