"""A worker process as a greenlet. The daemon holds it by the same descriptors as a real one."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet
from msgspec.structs import replace

from meshd import native
from meshd.daemon.child import Child
from meshd.daemon.output import LAST_WORDS_BYTES
from meshd.mailbox.mailbox import Mailbox
from meshd.program.loader import take_modules
from meshd.program.spec import Spec
from meshd.relay.links import Links
from meshd.sim.ambient import Ambient
from meshd.sim.links import SimulatedLinks
from meshd.sim.plan import Fault, Point
from meshd.sim.residence import SimulatedSession
from meshd.worker import messages
from meshd.worker.channel import Channel
from meshd.worker.loop import Owner, stay

if TYPE_CHECKING:
    from meshd.sim.world import World

_START_S = 0.005


class Gone(BaseException):
    """Unwinds a dead process's stack, once the run is over and nothing that it does can matter."""


class _Thread(greenlet):
    ambient: Ambient


class Process(Child):
    def __init__(self, world: "World", host: str, pid: int) -> None:
        self.world = world
        self.host = host
        self.pid = pid
        self.rank = -1
        self.status: int | None = None
        self.pending_links: dict[
            int, SimulatedLinks
        ] = {}  # by epoch, from its launch until it moves in
        self.links: SimulatedLinks | None = None  # those of the epoch that it is in
        self.traps: dict[Point, list[Fault]] = {}
        self.modules: dict[str, ModuleType] = {}  # its own copies of the program's
        self.importing = False
        self.ambient = Ambient(
            pid, world.plan.clock, world.plan.entropy, world.subject.spec.image, world.record.uses
        )
        self.on_send: Callable[[object], None] = lambda message: None
        self._thread = _Thread(self._main)
        self._thread.ambient = self.ambient
        self._waiting: greenlet = self._thread  # or a compiled step's stack within it
        self._caller = getcurrent()
        super().__init__()

    # For the daemon.

    def _start(self, channel: socket.socket, output_fd: int | None, cleanup: ExitStack) -> None:
        self._socket = cleanup.enter_context(channel.dup())
        self._socket.setblocking(False)
        self._last_words_fd = os.dup(output_fd or 0)
        cleanup.callback(os.close, self._last_words_fd)
        self.exit_fd = os.eventfd(0, os.EFD_CLOEXEC)
        cleanup.callback(os.close, self.exit_fd)
        self.world.timeline.after(self.world.stretch(_START_S), self.resume)

    def launch(
        self, spec: Spec, place: tuple[int, int], mailbox: Mailbox, links: Links, **more: Any
    ) -> None:
        """Whatever the daemon has been told of images and steps, the program gets the user's."""
        if isinstance(links, SimulatedLinks):
            self.pending_links[more["epoch"]] = links
        self.rank, self.traps = place[0], self.world.traps[place[0]]
        super().launch(
            replace(self.world.subject.spec, link=spec.link), place, mailbox, links, **more
        )

    def has_exited(self) -> bool:
        return self.status is not None

    def kill(self) -> None:
        self._exit(-signal.SIGKILL)

    def close(self) -> int:
        self.kill()
        self._cleanup.close()
        return self.status or 0

    def _exit(self, status: int) -> None:
        if self.status is None:
            self.status = status
            os.eventfd_write(self.exit_fd, 1)
            self.world.alert_daemon()
            if self.world.trace:
                self.world.trace.end_all(self)

    # For the timeline.

    def resume(self) -> None:
        """Run it until it next waits."""
        if self.status is not None:
            return
        modules = sys.modules
        modules.update(self.modules)
        count, self._caller = len(modules), getcurrent()
        if torch := modules.get("torch"):
            self.ambient.enter(torch)
        try:
            self._waiting.switch()
        finally:
            if torch := modules.get("torch"):
                self.ambient.leave(torch)
            if self.importing or len(modules) != count:
                self.modules = take_modules(self.world.subject.spec.image)
            else:
                for name in self.modules:
                    del modules[name]

    def unwind(self) -> None:
        self._caller = self._thread.parent = getcurrent()
        with suppress(Gone):
            (self._waiting or self._thread).throw(Gone)

    # For the code that runs in it.

    def _main(self) -> None:
        owner = Owner(_Channel(self._socket, self))
        try:
            while True:
                stay(owner, lambda *launch: SimulatedSession(self, *launch))
        except SystemExit as leaving:
            self._exit(leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code)))
        except (EOFError, BrokenPipeError):
            self._exit(0)
        except Exception:
            if self.status is None:
                os.write(self._last_words_fd, traceback.format_exc().encode()[-LAST_WORDS_BYTES:])
            self._exit(1)

    def wait(self) -> None:
        """Until somebody resumes it, which nobody does once it is dead."""
        if self.world.unwinding:
            raise Gone
        flushing = native.flush_subnormals(False)  # that is the thread's, and we share one
        self._waiting = getcurrent()
        self._caller.switch()
        if flushing:
            native.flush_subnormals(True)

    def sleep(self, seconds: float) -> None:
        self.world.timeline.after(seconds, self.resume)
        self.wait()

    def wait_for_daemon(self) -> None:
        self.world.listeners.append(self)
        self.wait()

    def reach(self, point: Point) -> None:
        due = self.traps.get(point)
        while due and due[0].step <= self.world.step:
            self.world.strike(due.pop(0), self)


class _Channel(Channel[messages.ToWorker]):
    def __init__(self, sock: socket.socket, process: Process) -> None:
        super().__init__(sock, messages.ToWorker)
        self._process = process

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self._process.on_send(message)
        super().send(message, fds)
        self._process.world.alert_daemon()

    def receive(self) -> tuple[messages.ToWorker, list[int]]:
        while True:
            try:
                return super().receive()
            except BlockingIOError:
                pass
            self._process.wait_for_daemon()
