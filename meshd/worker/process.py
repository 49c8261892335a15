"""Starting a new interpreter as a fork server or a worker, and making sure that it ends."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from enum import StrEnum

from meshd.mailbox.lifeline import arm_lifeline

ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    # A BLAS sums in another order with another number of threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "BLIS_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    # glibc would hand a step's temporary arrays back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Role(StrEnum):
    FORK_SERVER = "fork-server"
    SANITIZING = "sanitizing-fork-server"  # one program's, which the first fork server starts
    WORKER = "worker"


class Interpreter:
    """`python -m meshd.worker`, in a process group of its own."""

    def __init__(self, role: Role) -> None:
        with ExitStack() as cleanup, ExitStack() as theirs:
            self.socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(self.socket)
            theirs.enter_context(far_end)
            lifeline, held_end = os.pipe()
            cleanup.callback(os.close, held_end)
            theirs.callback(os.close, lifeline)
            fds = far_end.fileno(), lifeline
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "meshd.worker", role, *map(str, fds)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if role is Role.FORK_SERVER else None,
                pass_fds=fds,
                env=os.environ | ENVIRONMENT,
                process_group=0,
            )
            self.pid = self._process.pid
            arm_lifeline(lifeline, self.pid)
            self._cleanup = cleanup.pop_all()

    def reap(self) -> None:
        """It has exited. The rest of its process group lasts until `close` drops their lifeline."""
        if self._process.returncode is None:
            self._process.wait()
        else:  # a later child has been given its number
            os.waitpid(self.pid, 0)

    def close(self) -> int:
        """Kill its process group. Returns its exit status, or minus the signal that ended it."""
        self._cleanup.close()
        if self._process.returncode is None:
            kill_group(self.pid)
        return self._process.wait()


def kill_group(pid: int) -> None:
    """`pid` must be a child that has not been reaped, so that its number is not in other use."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
