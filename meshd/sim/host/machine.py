"""The machine that one life of a simulated daemon runs on."""

import os
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from meshd.core.actions import Action
from meshd.core.events import Event
from meshd.core.group import Group
from meshd.daemon.machine import Machine
from meshd.errors import Error
from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.sim.host.disk import SimulatedDisk
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.host.worker import SimulatedSpawner
from meshd.sim.record import Sign
from meshd.sim.world.world import World


class SimulatedMachine(Machine):
    """It is the daemon's reporter too, and its home folder."""

    def __init__(self, world: World, host: str = "") -> None:
        self.life = world.power_on(host)
        self.path = self.life.folder
        self._world = world
        self._spawner = SimulatedSpawner(world, self.life)
        super().__init__(SimulatedDisk(world, self.life))

    def budget(self, limit_bytes: int | None) -> Budget:
        return Budget(self._world.subject.memory_bytes, lazy=True)

    @asynccontextmanager
    async def open_spawner(self) -> AsyncIterator[SimulatedSpawner]:
        yield self._spawner

    def make_links(
        self, spec: Spec, budget: Budget, last_round: int, ranks: Sequence[int]
    ) -> SimulatedLinks:
        links = SimulatedLinks(self._world, spec, budget, last_round, ranks)
        self._spawner.links |= {os.fstat(links.fds_for(rank)[0]).st_ino: links for rank in ranks}
        return links

    def witness(self, group: Group, heard: list[Event], decided: list[Action]) -> None:
        if self.life.alive:
            self._world.checks.witness(group, heard, decided)
            if self._world.trace:
                self._world.trace.witness(group)

    def mend(self) -> bool:
        return False

    # As the reporter.

    def log(self, group: str, text: str) -> None:
        if self.life.alive:
            self._world.tell(self.life.host or "the daemon", text.replace(f"{self.path}/", ""))

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        pass

    def failed(self, group: str, error: Error) -> None:
        if self.life.alive:
            self._world.record.error = error
            self._world.end(Sign.FAILED, str(error).replace(f"{self.path}/", ""))

    def internal_error(self, group: str) -> None:
        if self.life.alive:
            self._world.end(Sign.BROKEN, f"the daemon crashed:\n{traceback.format_exc().rstrip()}")

    @contextmanager
    def powered(self) -> Iterator[None]:
        """Whatever ends a daemon, other than a fault, ends the run."""
        try:
            with self.life.power:
                yield
        except Exception as error:
            first: BaseException = error
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            if isinstance(first, Error):
                self.failed("", first)
            else:
                self.internal_error("")
