"""Taking a snapshot of this process, and waking from it.

The *frozen copy* is a fork that is nobody's child but the daemon's. It runs none of the script's
code. Each time that the daemon wakes it, it forks again, and that process returns into the script.
"""

import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from meshd import native
from meshd.script import messages
from meshd.script.snapshot.changes import journal
from meshd.script.snapshot.descriptors import Descriptors
from meshd.script.snapshot.descriptors import Obstacle as Obstacle
from meshd.script.snapshot.entries import STORE

_PAGE_FAULT_S = 2.5e-6  # to copy a page that is written after a fork, and to free the old one
_THREADS_ENDING_S = 0.02  # a thread that has been joined stays in /proc for a moment
_FEEDERS_ENDING_S = 0.02
_IDLE_THREADS = {"jemalloc_bg_thd"}  # their libraries start them again after a fork
_OPENMP = "libgomp", "libomp", "libiomp"
_OMP_PAUSE_SOFT = 1
_TIMERS = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
_ALARMS = signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF


class Frozen(NamedTuple):
    """What the process that goes on knows of its copy."""

    pid: int
    control: socket.socket
    later_cost_s: float


class Awake(NamedTuple):
    channel_fd: int
    lifeline_fd: int


def busy_with() -> str | None:
    """The obstacles that are quick to find."""
    if len(frames := sys._current_frames()) > 1:
        others = [it for it in threading.enumerate() if it is not threading.main_thread()]
        return _name_thread(others[0]) if others else f"{len(frames)} threads"
    return "a child process" if _has_children() else None


def _name_thread(thread: threading.Thread) -> str:
    package = type(thread).__module__.partition(".")[0]
    return f"the thread {thread.name!r}" + ("" if package == "threading" else f" of {package}")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def let_feeders_end() -> None:
    """The threads of a DataLoader's last queues outlive its workers by a moment."""
    if not _has_children():
        deadline_s = time.monotonic() + _FEEDERS_ENDING_S
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread" and thread.is_alive():
                thread.join(max(0.0, deadline_s - time.monotonic()))


class Snapshots:
    def __init__(self) -> None:
        self._streams = _find_streams(range(3))
        self._faults: int | None = None  # at the last fork, less the pages that it had
        self._unknown_threads: set[str] = set()  # they were still there after the last fork

    def take(
        self, number: int, ours: Iterable[int], leave_epoch: Callable[[], None],
        run_folder: bytes,
    ) -> Frozen | Awake:  # fmt: skip
        """Returns in this process, and again in each that is woken. Signals must be blocked."""
        try:
            if self._unknown_threads:
                self._check_threads(self._unknown_threads)
            descriptors = Descriptors(ours, self._streams)
            journal.note_open_files(number, descriptors.written)
            store = os.path.join(run_folder, STORE)
            store_bytes = os.path.getsize(store) if os.path.exists(store) else 0
            (timers, pending), pid = _signals_to_come(), os.getpid()
            _pause_openmp()
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            near.setblocking(True)
            far.setblocking(True)
            with far:
                if copy := _fork(near):
                    far.close()
                    return self._hand_over(copy, near)
                channel_fd, lifeline_fd, *streams = _sleep(far, descriptors, leave_epoch)
        except OSError as error:
            raise Obstacle(f"the system's refusal ({error})") from None

        try:
            descriptors.restore(streams)
            with suppress(FileNotFoundError):
                os.truncate(store, store_bytes)
        except OSError as error:
            os.write(streams[2], f"meshd: cannot wake from the snapshot: {error}\n".encode())
            os._exit(1)
        self._streams, self._faults = _find_streams(streams), None
        for fd in streams:
            os.close(fd)
        for timer, (left_s, interval_s) in zip(_TIMERS, timers, strict=True):
            signal.setitimer(timer, left_s, interval_s)
        for due in pending:
            signal.raise_signal(due)
        _inherit_from(pid)
        return Awake(channel_fd, lifeline_fd)

    def _hand_over(self, pid: int, control: socket.socket) -> Frozen:
        """Pools of threads shut down in their fork handlers, so threads are counted only now."""
        try:
            self._check_threads(None)
            if not control.recv(1):
                raise Obstacle("the loss of its copy")
        except BaseException:
            control.close()
            raise
        with open("/proc/self/statm", "rb") as pages:
            _, resident, shared, *_ = map(int, pages.read().split())
        # The pages that were written since the last fork foretell the next. Growth is no such
        # write.
        private, before = resident - shared, self._faults
        self._faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - private
        written = private // 8 if before is None else max(0, min(private, self._faults - before))
        return Frozen(pid, control, written * _PAGE_FAULT_S)

    def _check_threads(self, among: set[str] | None) -> None:
        deadline_s = time.monotonic() + (0 if among else _THREADS_ENDING_S)
        while found := {it: name for it, name in _other_threads() if not among or it in among}:
            if time.monotonic() >= deadline_s:
                self._unknown_threads = set(found)
                raise Obstacle(f"a library's own thread ({next(iter(found.values()))!r})")
            os.sched_yield()
        self._unknown_threads = set()


def _signals_to_come() -> tuple[list[tuple[float, float]], list[int]]:
    """The timers, and the script's own signals that have come during the pause."""
    while True:
        pending, timers = signal.sigpending(), list(map(signal.getitimer, _TIMERS))
        if signal.sigpending() == pending:
            return timers, [it for it in pending if it in _ALARMS or callable(signal.getsignal(it))]


def _find_streams(fds: Iterable[int]) -> dict[int, int]:
    return {os.fstat(fd).st_ino: standard for standard, fd in enumerate(fds)}


def _other_threads() -> Iterable[tuple[str, str]]:
    for thread in os.listdir("/proc/self/task"):
        with suppress(FileNotFoundError, ProcessLookupError):
            with open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
                name = file.read().strip()
            if int(thread) != os.getpid() and name not in _IDLE_THREADS:
                yield thread, name


def _pause_openmp() -> None:
    """Its threads end, and start again when they are needed. Their number stays, and so do the
    bits."""
    if len(os.listdir("/proc/self/task")) == 1:
        return
    for path in native.loaded_libraries():
        if os.path.basename(path).startswith(_OPENMP):
            import ctypes

            if pause := getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_SOFT)


def _fork(parents: socket.socket) -> int:
    pid = -1
    try:
        return (pid := native.fork_orphan())
    finally:
        if pid <= 0:
            parents.close()


def _sleep(
    control: socket.socket, descriptors: Descriptors, leave_epoch: Callable[[], None]
) -> list[int]:
    """The life of a frozen copy. This returns only in a fork of it, with that one's descriptors."""
    try:
        os.setpgid(0, 0)  # out of reach of the rank's end
        leave_epoch()
        descriptors.let_go()
        name = _rename(b"meshd-snapshot")
        control.send(b"!")
        while True:
            _, _, fds = messages.receive(control)
            if not (pid := native.fork_orphan()):
                os.setpgid(0, 0)
                _rename(name)
                return fds
            for fd in fds:
                os.close(fd)
            messages.send(control, messages.Woken(pid))
    except BaseException:
        os._exit(0)  # it has been dropped, or the daemon has gone


def _rename(name: bytes) -> bytes:
    with open("/proc/self/comm", "r+b", buffering=0) as file:
        before = file.read().rstrip(b"\n")
        file.write(name)
    return before


def _inherit_from(old_pid: int) -> None:
    """multiprocessing lets only the process that made an object start it, join it or clean it
    up."""
    if module := sys.modules.get("multiprocessing.process"):
        for process in module._dangling:
            if process._parent_pid == old_pid:
                process._parent_pid = os.getpid()
    if module := sys.modules.get("multiprocessing.util"):
        for finalizer in module._finalizer_registry.values():
            if finalizer._pid == old_pid:
                finalizer._pid = os.getpid()
