"""The daemon's ends of a script's processes: its ranks, and their frozen copies."""

import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec

from meshd import limits, native, script
from meshd.daemon.workers.interface import Subreaper
from meshd.daemon.workers.poller import Poller
from meshd.errors import InputError
from meshd.program.script import Command
from meshd.script import messages
from meshd.worker.channel import close_all
from meshd.worker.process import kill_group

_BOOT = os.fsencode(Path(script.__file__).with_name("boot.py"))
_MESSAGES_PER_TURN = 64

# `on_message` takes the descriptors over, and raises ValueError if no sound process would send
# that.
OnMessage = Callable[[messages.FromRank, list[int]], None]


class Child:
    """A child of the daemon, with a socket to it."""

    def __init__(self, sock: socket.socket, poller: Poller, subreaper: Subreaper) -> None:
        sock.setblocking(False)
        self.pid: int | None = None  # once it is known to exist
        self.on_message: OnMessage = lambda message, fds: close_all(fds)
        self.on_nonsense: Callable[[str], None] = lambda text: self.kill()
        self.on_exit: Callable[[int], None] = lambda status: None
        self._socket = sock
        self._poller = poller
        self._subreaper = subreaper
        self._cleanup = ExitStack()
        self._cleanup.enter_context(sock)
        self._watch(sock.fileno(), self.read_messages)

    def _watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._poller.watch(fd, handler)
        self._cleanup.callback(self._poller.unwatch, fd)

    def adopt(self, pid: int) -> bool:
        """False if it is gone already."""
        try:
            self._subreaper.claim(pid)
        except ChildProcessError:
            return False
        self.pid = pid
        self._cleanup.callback(os.close, exit_fd := native.open_pidfd(pid))
        self._watch(exit_fd, self._reap)
        return True

    def send(self, message: messages.ToRank, fds: Sequence[int] = ()) -> None:
        """A process that cannot be told something is dead, or has stopped reading."""
        try:
            messages.send(self._socket, message, fds)
        except (BlockingIOError, ConnectionError):
            self.kill()

    def read_messages(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not self._poller.is_watching(self._socket.fileno()):
                return
            try:
                kind, fields, fds = messages.receive(self._socket)
                self.on_message(msgspec.convert(fields, kind), fds)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it left our messages unread; its own are still queued
                continue
            except EOFError:
                self._poller.unwatch(self._socket.fileno())
            except (ValueError, TypeError, KeyError) as error:
                self._poller.unwatch(self._socket.fileno())
                self.on_nonsense(str(error))

    def signal(self, number: int) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        if self.pid is not None:
            kill_group(self.pid)
            os.kill(self.pid, signal.SIGKILL)  # its script may have left that group

    def _reap(self) -> None:
        self.read_messages()
        self.on_exit(self.close())

    def close(self) -> int:
        """Returns its exit status, or minus the signal that ended it."""
        self.kill()
        self._cleanup.close()
        pid, self.pid = self.pid, None
        return -signal.SIGKILL if pid is None else self._subreaper.reap(pid)


class FrozenCopy(Child):
    def __init__(self, sock: socket.socket, poller: Poller, subreaper: Subreaper) -> None:
        super().__init__(sock, poller, subreaper)
        self.on_message = self._hear
        self._wakers: deque[Callable[[int], None]] = deque()

    def wake(self, fds: Sequence[int], on_woken: Callable[[int], None]) -> None:
        """`on_woken` gets the new process's pid."""
        self._wakers.append(on_woken)
        self.send(messages.Wake(), fds)

    def _hear(self, message: messages.FromRank, fds: list[int]) -> None:
        close_all(fds)
        if not isinstance(message, messages.Woken) or not self._wakers:
            raise ValueError("it speaks out of turn")
        self._wakers.popleft()(message.pid)


class RankProcess(Child):
    """Its descriptors are made first. It is then started afresh, or woken from a frozen copy."""

    def __init__(
        self,
        stdin_fd: int,
        poller: Poller,
        subreaper: Subreaper,
        on_output: Callable[[int, bytes], None],
    ) -> None:
        """It takes `stdin_fd` over. `on_output` gets 0 for stdout, and 1 for stderr."""
        near_end, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(near_end, poller, subreaper)
        self._on_output = on_output
        lifeline, held_end = os.pipe()
        self._cleanup.callback(os.close, held_end)
        self._theirs = [far_end.detach(), lifeline, stdin_fd]
        self._cleanup.callback(self._close_theirs)
        self._outputs: list[int] = []
        for stream in range(2):
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            self._theirs.append(theirs)
            self._outputs.append(ours)
            self._cleanup.callback(os.close, ours)
            self._watch(ours, partial(self._read_output, stream))
        self._cleanup.callback(self.drain_output)

    def start(self, command: Command, environment: Mapping[bytes, bytes]) -> None:
        channel, lifeline, stdin, stdout, stderr = self._theirs
        words = [*command.interpreter, _BOOT, b"%d" % channel, b"%d" % lifeline, *command.words]
        try:
            started = subprocess.Popen(
                words, stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=(channel, lifeline),
                cwd=command.cwd, env=environment, process_group=0,
            )  # fmt: skip
        except OSError as error:
            what = os.fsdecode(error.filename or words[0])
            raise InputError(f"cannot start the script: {what}: {limits.explain(error)}") from None
        started.returncode = 0  # or the object would try to reap it
        self.adopt(started.pid)
        self._close_theirs()

    def wake_from(self, copy: FrozenCopy, on_woken: Callable[[int], None]) -> None:
        copy.wake(self._theirs, on_woken)
        self._close_theirs()

    def _close_theirs(self) -> None:
        close_all(self._theirs)
        self._theirs = []

    def drain_output(self) -> None:
        for stream in range(2):
            self._poller.drain(self._outputs[stream], partial(self._on_output, stream))

    def _read_output(self, stream: int) -> None:
        self._poller.read(self._outputs[stream], partial(self._on_output, stream))
