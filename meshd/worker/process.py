"""The owner's handle on a worker process."""

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.tickets import U32_MAX
from meshd.program.spec import Spec
from meshd.relay.links import Link, Links
from meshd.worker import messages
from meshd.worker.channel import Channel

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


def raise_descriptor_limit() -> None:
    """A group of 64 needs more than the customary 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def has_cores_for(processes: int) -> bool:
    """Spinning pays only while the other side is running too."""
    return processes <= len(os.sched_getaffinity(0))


def should_spin(spec: Spec) -> bool:
    relays = spec.link is Link.RELAY and spec.size > 1
    return has_cores_for(max(2, spec.size * spec.manifest.nodes + relays))


def cores_for(spec: Spec, rank: int) -> list[int]:
    """Members that fill the cores evenly stay put. Left alone they swap cores whenever the daemon
    borrows one, and lose their caches. Any other group is better left to the scheduler."""
    cores = sorted(os.sched_getaffinity(0))
    even = spec.link is Link.DIRECT and spec.manifest.nodes == 1 and spec.size % len(cores) == 0
    return [cores[rank % len(cores)]] if even else cores


class Worker:
    """Starts at once, and belongs to no group until `launch`."""

    pid: int
    exit_fd: int  # readable once it has ended

    def __init__(self, output_fd: int | None = None) -> None:
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ExitStack() as cleanup, far:
            cleanup.enter_context(near)
            self._start(far, output_fd, cleanup)
            self._cleanup = cleanup.pop_all()
        self.channel: Channel[messages.FromWorker] = Channel(near, messages.FromWorker)

    def _start(self, channel: socket.socket, output_fd: int | None, cleanup: ExitStack) -> None:
        lifeline, held_end = os.pipe()
        cleanup.callback(os.close, held_end)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "meshd.worker", str(channel.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output_fd,
                stderr=output_fd,
                pass_fds=(channel.fileno(), lifeline),
                env=os.environ | ENVIRONMENT,
                process_group=0,
            )
            self.pid = self._process.pid
            cleanup.callback(self._process.wait)
            cleanup.callback(self.kill)
            _arm(lifeline, self.pid)
        finally:
            os.close(lifeline)
        self.exit_fd = os.pidfd_open(self.pid)
        cleanup.callback(os.close, self.exit_fd)

    def launch(
        self,
        spec: Spec,
        place: tuple[int, int],
        mailbox: Mailbox,
        links: Links,
        *,
        epoch: int = 0,
        completion_fd: int | None = None,
        restore: tuple[messages.Snapshot, int] | None = None,
        counters: dict[str, int] | None = None,
        relaunch: bool = False,
    ) -> None:
        """Send it to a rank and node. `restore` is a snapshot and its buffer's descriptor."""
        rank, node = place
        snapshot, buffer_fd = restore or (None, None)
        message = messages.Launch(
            spec=spec,
            rank=rank,
            node=node,
            epoch=epoch,
            next_ticket=next(iter(mailbox.open), mailbox.next_ticket) & U32_MAX,
            reserved_bytes=mailbox.view.reserved_bytes,
            slot_bytes=links.slot_bytes,
            spin=should_spin(spec),
            cores=cores_for(spec, rank),
            notify=completion_fd is not None,
            restore=snapshot,
            counters=counters or {},
            relaunch=relaunch,
        )
        fds = [mailbox.control.fd, mailbox.view.fd, completion_fd, buffer_fd, *links.fds_for(rank)]
        self.channel.send(message, [fd for fd in fds if fd is not None])

    def has_exited(self) -> bool:
        """Leaves it unreaped, so that its process group's id cannot be reused before `close`."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def kill(self) -> None:
        """Kill it and its children."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill and reap it. Returns its exit status, or minus the signal that ended it."""
        self._cleanup.close()
        return self._process.returncode


def _arm(lifeline: int, process_group: int) -> None:
    """Have the kernel SIGKILL the process group when the pipe's other end closes, as it does when
    we die. Unlike PR_SET_PDEATHSIG, this is tied to no thread and reaches the worker's children."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -process_group)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
