"""The machine that one life of the simulated daemon runs on."""

import errno
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import trio

from meshd.core.actions import Action
from meshd.core.events import Event
from meshd.core.group import Group
from meshd.daemon.machine import Machine, Result
from meshd.errors import Error
from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.sim.links import SimulatedLinks
from meshd.sim.plan import FaultKind, Point
from meshd.sim.process import Process
from meshd.sim.record import Sign

if TYPE_CHECKING:
    from meshd.sim.world import World

_DISK_S = 0.002


class SimulatedMachine(Machine):
    """It is the daemon's reporter too."""

    def __init__(self, world: "World", host: str, folder: Path) -> None:
        self.folder = folder  # its disk
        self._host = host
        self.power = trio.CancelScope()
        self._world = world

    @property
    def alive(self) -> bool:
        return not self.power.cancel_called

    def budget(self, limit_bytes: int | None) -> Budget:
        return Budget(self._world.subject.memory_bytes, lazy=True)

    def start_child(self) -> Process:
        processes = self._world.processes
        processes.append(process := Process(self._world, self._host, len(processes) + 1))
        if not self.alive:
            process.kill()
        return process

    def make_links(
        self, spec: Spec, budget: Budget, last_round: int, ranks: Sequence[int]
    ) -> SimulatedLinks:
        return SimulatedLinks(self._world, spec, budget, last_round, ranks)

    def witness(self, group: Group, heard: list[Event], decided: list[Action]) -> None:
        if self.alive:
            self._world.checks.witness(group, heard, decided)
            if self._world.trace:
                self._world.trace.witness(group)

    # The disk.

    async def offload(self, chore: Callable[[], Result]) -> Result:
        world = self._world
        self._reach(Point.BEFORE_WRITE)
        await trio.sleep(world.stretch(_DISK_S))
        result = chore()
        self._reach(Point.AFTER_WRITE)
        await trio.lowlevel.checkpoint()
        return result

    def _reach(self, point: Point) -> None:
        if self.alive and (fault := self._world.spring(point)):
            self._world.strike(fault, None)

    @contextmanager
    def replacing(self, path: Path, partial: Path) -> Iterator[BinaryIO]:
        fault = self._world.spring(Point.CHECKPOINT) if path.suffix == ".npz" else None
        with super().replacing(path, partial) as file:
            yield file
            if fault and fault.kind is FaultKind.TORN_WRITE and not path.exists():
                # Worse than any sound file system: the name lands, and half of the bytes.
                file.flush()
                path.write_bytes(partial.read_bytes()[: file.tell() // 2])
            if fault:
                self._world.strike(fault, None)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def sync(self, path: Path) -> None:
        pass

    # As the reporter.

    def log(self, group: str, text: str) -> None:
        if self.alive:
            self._world.tell(self._host or "the daemon", text.replace(f"{self.folder}/", ""))

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        pass

    def failed(self, group: str, error: Error) -> None:
        if self.alive:
            self._world.record.error = error
            self._world.end(Sign.FAILED, str(error).replace(f"{self.folder}/", ""))


@contextmanager
def blaming(world: "World", machine: SimulatedMachine) -> Iterator[None]:
    """Whatever ends a daemon, other than a fault, ends the run."""
    try:
        yield
    except Exception as error:
        first: BaseException = error
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, Error):
            machine.failed("", first)
        elif machine.alive:
            told = "".join(traceback.format_exception(first)).rstrip()
            world.end(Sign.BROKEN, f"the daemon crashed:\n{told}")
