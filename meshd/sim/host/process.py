"""A process as a greenlet, which the timeline runs until it next waits."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from greenlet import getcurrent, greenlet

from meshd import native
from meshd.program.loader import take_modules
from meshd.sim.host.ambient import Ambient
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.plan import PlannedFault, Point
from meshd.sim.world.world import World


class Gone(BaseException):
    """Unwinds a dead process's stack, once the run is over and nothing that it does can matter."""


class Overrun(BaseException):
    """The program has computed for longer than `task_ms`, in real time."""


class _Thread(greenlet):
    ambient: Ambient


class SimulatedProcess:
    def __init__(
        self, world: World, host: str, main: Callable[[], int], on_exit: Callable[[], None]
    ) -> None:
        world.processes.append(self)
        self.world = world
        self.host = host
        self.pid = pid = len(world.processes)
        self.rank = -1
        self.status: int | None = None
        self.links: SimulatedLinks | None = None
        self.traps: dict[Point, list[PlannedFault]] = {}
        self.modules: dict[str, ModuleType] = {}  # its own copies of the program's
        self.ambient = Ambient(
            pid, world.plan.clock, world.plan.entropy, world.subject.spec.image, world.record.uses
        )
        self.on_send: Callable[[object], None] = lambda message: None
        self._on_exit = on_exit
        self._thread = _Thread(lambda: self._exit(main()))
        self._thread.ambient = self.ambient
        self._waiting: greenlet = self._thread  # or a compiled step's stack within it
        self._caller = getcurrent()

    # For the daemon, and for faults.

    def has_exited(self) -> bool:
        return self.status is not None

    def kill(self) -> None:
        self._exit(-signal.SIGKILL)

    def hold_up_link(self, seconds: float) -> None:
        if self.links:
            self.links.lag_s[self.rank] = seconds

    def _exit(self, status: int) -> None:
        if self.status is None:
            self.status = status
            self._on_exit()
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
            if len(modules) != count:
                self.modules = take_modules(self.world.subject.spec.image)
            else:
                for name in self.modules:
                    del modules[name]

    def unwind(self) -> None:
        self._caller = self._thread.parent = getcurrent()
        with suppress(Gone):
            (self._waiting or self._thread).throw(Gone)

    # For the code that runs in it.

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
        self.world.listeners.append(self.resume)
        self.wait()

    def reach(self, point: Point) -> None:
        due = self.traps.get(point)
        while due and due[0].step <= self.world.step:
            self.world.strike(due.pop(0), self)
