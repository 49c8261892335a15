"""A warm process that workers are forked from, so that a launch waits for no import.

The daemon starts one, which imports numpy and the runtime. For each group it forks another, which
imports that program's libraries too. A fork server runs no user's code and has a single thread.
"""

import gc
import mmap
import os
import pickle
import random
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from meshd import limits, native
from meshd.program.compiler import sanitizer_environment
from meshd.program.loader import compile_ahead
from meshd.worker import messages
from meshd.worker.channel import Channel, close_all
from meshd.worker.imports import is_library, leading_imports
from meshd.worker.main import work
from meshd.worker.messages import LibraryImport
from meshd.worker.process import Role

_MAX_RETRYING_S = 10.0  # of a list of imports that has unfit ones; a launch may be waiting


def serve_forks(channel_fd: int, image: str | None = None) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps our children
    server = _ForkServer(channel_fd)
    if image:
        compile_ahead(Path(image))
        server.preload(leading_imports(Path(image)))
    with suppress(EOFError):
        while True:
            server.serve_one()
    os._exit(0)


def _serve_with_sanitizer(channel_fd: int) -> NoReturn:
    """It must be the first library of a process, so this takes a new interpreter."""
    os.set_inheritable(channel_fd, True)
    words = [sys.executable, "-P", "-u", "-m", "meshd.worker", Role.SANITIZING, str(channel_fd)]
    os.execve(sys.executable, words, os.environ | sanitizer_environment())


class _ForkServer:
    def __init__(self, channel_fd: int) -> None:
        sock = socket.socket(fileno=channel_fd)
        self._channel = Channel[messages.ToForkServer](sock, messages.ToForkServer)
        self._own: set[str] = set()  # modules that the program has its own versions of
        self._unfit: set[str] = set()

    def serve_one(self) -> None:
        message, fds = self._channel.receive()
        try:
            match message:
                case messages.ForkWorker():
                    self._fork(lambda: _fork_worker(*fds))
                case messages.ForkServerFor(_, True):
                    self._fork(lambda: _serve_with_sanitizer(fds[0]))
                case messages.ForkServerFor(image):
                    self._fork(lambda: serve_forks(fds[0], image))
                case messages.Imported():
                    self.preload(message)
        except OSError as error:
            if isinstance(message, messages.ForkWorker):
                _complain(fds[1], error)
        finally:
            close_all(fds)
        if isinstance(message, messages.ForkServerFor) and message.is_last:
            os._exit(0)

    def _fork(self, child: Callable[[], NoReturn]) -> None:
        if os.fork() == 0:
            try:
                self._channel.socket.close()
                child()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def preload(self, imported: messages.Imported) -> None:
        """An import cannot be undone, so a fork tries it. If all goes well, the fork takes over."""
        self._own.update(imported.own)
        deadline_s = time.monotonic() + _MAX_RETRYING_S
        while time.monotonic() < deadline_s:
            wanted = [one for one in imported.libraries if self._is_wanted(one.module)]
            if not wanted or (failed_at := self._try_in_a_fork(wanted)) is None:
                return
            self._unfit.add(wanted[failed_at].module)
            if failed_at:  # so that no later trial has to repeat these
                self._try_in_a_fork(wanted[:failed_at])

    def _is_wanted(self, module: str) -> bool:
        unfit = any(f"{module}.".startswith(f"{name}.") for name in self._unfit)
        return module not in sys.modules and not unfit

    def _try_in_a_fork(self, wanted: list[LibraryImport]) -> int | None:
        """Returns None in the fork if it succeeds. Otherwise, here, the index that it failed at."""
        verdict, verdict_end = os.pipe()
        position = memoryview(mmap.mmap(-1, 8)).cast("Q")  # shared with the fork
        if (trial := os.fork()) == 0:
            os.close(verdict)
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may run a command
                for index, one in enumerate(wanted):
                    position[0] = index
                    self._import(one)
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                os.write(verdict_end, b"!")
            except BaseException:  # a worker will import it, and report what goes wrong
                os._exit(1)
            os.close(verdict_end)
            gc.freeze()
            return None
        os.close(verdict_end)
        waiting = select.poll()
        waiting.register(verdict, select.POLLIN)
        waiting.register(self._channel.socket, select.POLLHUP)
        if verdict not in dict(waiting.poll()):  # the daemon has given up on an import that hangs
            os.kill(trial, signal.SIGKILL)
            os._exit(0)
        if os.read(verdict, 1):
            os._exit(0)
        os.close(verdict)
        return position[0]

    def _import(self, one: LibraryImport) -> None:
        """Raises if a worker that is forked afterwards would differ from one that imports it."""
        if one.module in sys.modules:
            return
        unseen = self._own - sys.modules.keys()
        changes = {k: v for k, v in one.environment.items() if os.environ.get(k) != v}
        before = {key: os.environ.get(key) for key in changes}
        random.seed()
        random.random()  # the first draw changes more than the position
        descriptors, draws = len(os.listdir("/proc/self/fd")), _generator_states()
        _set_variables(changes)
        import_module(one.module)
        _set_variables(before)
        if len(os.listdir("/proc/self/fd")) > descriptors:
            raise ImportError("it keeps a file open, which all forks would share")
        if not draws.items() <= _generator_states().items():
            raise ImportError("it seeds a global generator or draws from one")
        if len(os.listdir("/proc/self/task")) > 1:
            raise ImportError("it starts a thread, which a fork would lack")
        if any(map(is_library, unseen)):
            raise ImportError("it imports a module that the program has its own version of")


def _generator_states() -> dict[str, bytes]:
    """Several libraries draw a few identifiers from `random`, which changes only its position."""
    states = {"random": pickle.dumps(random.getstate()[1][:-1])}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy_random.get_state())
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def _set_variables(variables: dict[str, str | None]) -> None:
    for key, value in variables.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def _fork_worker(channel_fd: int, output_fd: int, lifeline_fd: int) -> NoReturn:
    """Fork once more and exit. That makes the worker a child of the daemon, the subreaper."""
    try:
        parent_exit_fd = native.open_pidfd(os.getpid())
        if os.fork():
            os._exit(0)
    except OSError as error:
        _complain(output_fd, error)
        os._exit(1)
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)
    _reseed()
    orphaned = select.poll()
    orphaned.register(parent_exit_fd, select.POLLIN)
    orphaned.poll()
    os.close(parent_exit_fd)
    work(channel_fd, lifeline_fd)


def _reseed() -> None:
    """Or every rank would draw the same numbers. `random` reseeds itself after a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _complain(output_fd: int, error: OSError) -> None:
    with suppress(OSError):
        os.write(output_fd, f"cannot start a worker: {limits.explain(error)}\n".encode())
