"""The daemon's side of the fork servers that `meshd.worker.fork_server` describes."""

import errno
import os
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from meshd import native
from meshd.daemon.workers.inspection import has_debugger
from meshd.program.spec import Spec
from meshd.worker import messages
from meshd.worker.channel import Channel, close_all
from meshd.worker.process import Interpreter, Role, kill_group

MAX_LEARNED_MODULES = 20_000
MAX_SPARES = 8  # for one group
_REFILL_DELAY_S = 0.06  # or forking would take a core from the steps that a recovery redoes
_DESCRIPTORS_IN_FLIGHT_S = 0.01  # the kernel limits them, and has no event for when there is room


@asynccontextmanager
async def open_fork_servers(
    started: Interpreter | None, *, warms_up: bool
) -> AsyncIterator["ForkServers"]:
    """`started` is a first fork server that has had a head start, for a daemon with one group. It
    retires once it has forked that group's, which frees its memory. None outlives the block."""
    native.become_subreaper()
    with trio.open_signal_receiver(signal.SIGCHLD) as exits:
        async with trio.open_nursery() as nursery:
            servers = ForkServers(nursery, started)
            with suppress(OSError):  # the first load tries again, and says what went wrong
                if warms_up:
                    servers.start_first(started)
            nursery.start_soon(servers.reap_orphans_at, exits)
            try:
                yield servers
            finally:
                nursery.cancel_scope.cancel()
                servers.close()


class _Requests:
    """The way to one fork server. It may be busy importing, so requests queue here, at most one
    for each worker or group. One that is lost closes its descriptors, which its asker notices."""

    def __init__(self, sock: socket.socket, nursery: trio.Nursery) -> None:
        sock.setblocking(False)
        self.open = True
        self._channel = Channel[None](sock, None)
        self._nursery = nursery
        self._queue: deque[tuple[messages.ToForkServer, Sequence[int]]] = deque()

    def send(self, message: messages.ToForkServer, fds: Sequence[int] = ()) -> None:
        """This takes the descriptors over."""
        self._queue.append((message, fds))
        if len(self._queue) == 1 and self._flush():
            self._nursery.start_soon(self._flush_later)

    def _flush(self) -> int | None:
        """Returns the errno that it has to wait for."""
        try:
            while self._queue:
                self._channel.send(*self._queue[0])
                close_all(self._queue.popleft()[1])
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
                return error.errno
            self.close()
        return None

    async def _flush_later(self) -> None:
        with suppress(trio.ClosedResourceError):
            while obstacle := self._flush():
                if obstacle == errno.EAGAIN:
                    await trio.lowlevel.wait_writable(self._channel.socket)
                else:
                    await trio.sleep(_DESCRIPTORS_IN_FLIGHT_S)

    def close(self) -> None:
        while self._queue:
            close_all(self._queue.popleft()[1])
        if self.open:
            self.open = False
            trio.lowlevel.notify_closing(self._channel.socket)
            self._channel.socket.close()


class ForkServers:
    """The first fork server, and the daemon's duties as the parent of all that descends from it."""

    def __init__(self, nursery: trio.Nursery, retiring: Interpreter | None) -> None:
        self._claimed: set[int] = set()  # the children whose exit status somebody is waiting for
        self._nursery = nursery
        self._first: tuple[Interpreter, _Requests] | None = None
        self._retiring = retiring
        self._retired: tuple[Interpreter, _Requests] | None = None

    def start_first(self, started: Interpreter | None = None) -> _Requests:
        self._end_first()
        interpreter = started or Interpreter(Role.FORK_SERVER)
        self._first = interpreter, _Requests(interpreter.socket, self._nursery)
        return self._first[1]

    def _end_first(self) -> None:
        """The programs' fork servers are in its process group, and end with it."""
        if self._first:
            (interpreter, requests), self._first = self._first, None
            requests.close()
            interpreter.close()

    def for_program(self, spec: Spec) -> "_ProgramForkServer":
        return _ProgramForkServer(self, spec, self._nursery)

    def fork_server_for(self, spec: Spec) -> _Requests:
        first = self._first[1] if self._first and self._first[1].open else self.start_first()
        near_end, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        retires = self._first is not None and self._first[0] is self._retiring
        order = messages.ForkServerFor(spec.image, spec.options.sanitize, retires)
        first.send(order, [far_end.detach()])
        if retires:
            self._retired, self._first = self._first, None
        return _Requests(near_end, self._nursery)

    def claim(self, pid: int) -> None:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises unless it is ours
        self._claimed.add(pid)

    def reap(self, pid: int) -> int:
        self._claimed.remove(pid)
        reaped, status = os.waitpid(pid, os.WNOHANG)
        self.reap_orphans()
        return os.waitstatus_to_exitcode(status) if reaped else -signal.SIGKILL

    async def reap_orphans_at(self, exits: AsyncIterator[int]) -> None:
        async for _ in exits:
            self.reap_orphans()

    def reap_orphans(self) -> None:
        """A subreaper also inherits fork servers, and whatever a program has left behind. A dead
        worker hides those behind it, so this is called again once that is reaped."""
        with suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if dead.si_pid in self._claimed:
                    return
                if self._first and dead.si_pid == self._first[0].pid:
                    self._end_first()
                elif self._retired and dead.si_pid == self._retired[0].pid:
                    self._retired[0].reap()
                else:
                    os.waitpid(dead.si_pid, 0)

    def close(self) -> None:
        for interpreter, requests in filter(None, (self._first, self._retired)):
            requests.close()
            interpreter.close()
            with suppress(ChildProcessError):
                while True:
                    os.waitid(os.P_PGID, interpreter.pid, os.WEXITED)
        self._first = self._retired = None
        self.reap_orphans()


class _ProgramForkServer:
    """One that has died is replaced, and the new one is taught what the old one had learned.

    Forking is half of a small program's recovery, so the next workers are forked ahead of time.
    """

    def __init__(self, servers: ForkServers, spec: Spec, nursery: trio.Nursery) -> None:
        self._servers = servers
        self._spec = spec
        self._nursery = nursery
        self._requests: _Requests | None = None
        self._libraries: dict[str, messages.LibraryImport] = {}
        self._own: dict[str, None] = {}
        self._spares: deque[_ForkedWorker] = deque()
        self._spares_wanted = min(spec.size * spec.manifest.nodes, MAX_SPARES)
        self._refilling = trio.CancelScope()

    def spawn(self) -> "_ForkedWorker":
        return self._spares.popleft() if self._spares else self._fork()

    def _fork(self) -> "_ForkedWorker":
        if not (self._requests and self._requests.open):
            self._requests = self._servers.fork_server_for(self._spec)
            if self._libraries:
                self._requests.send(messages.Imported([*self._libraries.values()], [*self._own]))
        return _ForkedWorker(self._servers, self._requests.send, self._refill_soon)

    def _refill_soon(self) -> None:
        async def refill(scope: trio.CancelScope) -> None:
            with scope, suppress(OSError):  # without spares, a recovery is only slower
                await trio.sleep(_REFILL_DELAY_S)
                while len(self._spares) < self._spares_wanted:
                    self._spares.append(self._fork())

        self._refilling.cancel()
        self._refilling = trio.CancelScope()
        self._nursery.start_soon(refill, self._refilling)

    def _end_spares(self) -> None:
        self._refilling.cancel()
        while self._spares:
            self._spares.pop().close()

    def learn(self, imported: messages.Imported) -> None:
        libraries = [one for one in imported.libraries if one.module not in self._libraries]
        own = [module for module in imported.own if module not in self._own]
        count = len(self._libraries) + len(self._own) + len(libraries) + len(own)
        if (libraries or own) and count <= MAX_LEARNED_MODULES:
            self._libraries |= {one.module: one for one in libraries}
            self._own |= dict.fromkeys(own)
            if self._requests:
                self._requests.send(messages.Imported(libraries, own))
            self._end_spares()
            self._refill_soon()

    def close(self) -> None:
        self._end_spares()
        if self._requests:
            self._requests.close()


class _ForkedWorker:
    def __init__(
        self,
        servers: ForkServers,
        ask: Callable[[messages.ForkWorker, Sequence[int]], None],
        on_start: Callable[[], None],
    ) -> None:
        self._on_start = on_start
        self._servers = servers
        self._pid: int | None = None
        with ExitStack() as ours, ExitStack() as theirs:
            near_end, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(near_end)
            theirs.callback(os.close, channel_fd := far_end.detach())
            self.output_fd, output_end = os.pipe()
            ours.callback(os.close, self.output_fd)
            theirs.callback(os.close, output_end)
            lifeline, held_end = os.pipe()
            ours.callback(os.close, held_end)
            theirs.pop_all()
            ask(messages.ForkWorker(), [channel_fd, output_end, lifeline])
            self._cleanup = ours.pop_all()
        near_end.setblocking(False)
        os.set_blocking(self.output_fd, False)
        self.channel = Channel[messages.FromWorker](near_end, messages.FromWorker)
        self._cleanup.callback(self.channel.close)

    def adopt(self, pid: int) -> int:
        self._servers.claim(pid)
        self._pid = pid
        exit_fd = native.open_pidfd(pid)
        self._cleanup.callback(os.close, exit_fd)
        self._on_start()
        return exit_fd

    def has_debugger(self) -> bool:
        return self._pid is not None and has_debugger(self._pid)

    def kill(self) -> None:
        if self._pid is not None:
            kill_group(self._pid)
            os.kill(self._pid, signal.SIGKILL)  # its program may have left that group

    def close(self) -> int:
        """One that has not ended yet is left to be reaped as an orphan."""
        self.kill()
        self._cleanup.close()
        pid, self._pid = self._pid, None
        return 1 if pid is None else self._servers.reap(pid)
