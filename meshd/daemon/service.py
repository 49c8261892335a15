"""The daemon, as its clients see it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio
from msgspec.structs import replace

from meshd.core import events
from meshd.core.actions import TaskResult
from meshd.core.events import Milestone
from meshd.core.status import GroupStatus, State
from meshd.daemon.child import Child
from meshd.daemon.disk import make_folder
from meshd.daemon.driver import Driver, Facilities, Reporter
from meshd.daemon.machine import Machine
from meshd.daemon.roster import Roster
from meshd.daemon.spares import Spares
from meshd.daemon.state_file import StateFile
from meshd.daemon.views import ArrayCopy
from meshd.errors import Error, InputError
from meshd.mailbox.view import ViewCopy
from meshd.program.image import open_scratch
from meshd.program.settings import UnfitSetting
from meshd.program.spec import LoadRequest, Spec, prepare
from meshd.worker.process import raise_descriptor_limit


@dataclass(frozen=True)
class Options:
    programs: Path | None = None
    state: Path | None = None
    memory_bytes: int | None = None
    images: Path | None = None  # without `state`; by default a temporary folder
    started: Sequence[Child] = ()  # workers that have had a head start
    # In a cluster each group has a daemon of its own, and those on one host share these.
    spares: Spares | None = None
    look_up: Callable[[str], ViewCopy | None] | None = None
    machine: Machine = field(default_factory=Machine)


@asynccontextmanager
async def open_daemon(reporter: Reporter, options: Options) -> AsyncIterator["Daemon"]:
    """No worker outlives the block."""
    raise_descriptor_limit()
    async with AsyncExitStack() as stack:
        state = StateFile(options.state, options.machine) if options.state else None
        if state:
            stack.callback(state.close)
        records = state.read() if state else []
        images = state.images if state else options.images or stack.enter_context(open_scratch())
        nursery = await stack.enter_async_context(trio.open_nursery())
        stack.callback(nursery.cancel_scope.cancel)
        daemon = Daemon(reporter, options, images, state, nursery)
        for record in records:
            daemon.roster.bring_back(record)
        if state and state.imported:
            await daemon._import(state)
        yield daemon


class Daemon:
    def __init__(
        self, reporter: Reporter, options: Options, images: Path, state: StateFile | None,
        nursery: trio.Nursery,
    ) -> None:  # fmt: skip
        self.programs = options.programs
        self._machine = machine = options.machine
        self.spares = options.spares or Spares(machine.start_child, options.started)
        look_up = options.look_up or self.view_of
        self.budget = machine.budget(options.memory_bytes)
        shared = Facilities(machine, self.budget, self.spares, reporter, nursery, look_up)
        self.roster = Roster(shared, state)
        self._images = images
        if not options.spares:
            nursery.start_soon(self.spares.keep_warm)

    def driver(self, name: str) -> Driver:
        return self.roster.seat(name).driver

    def statuses(self) -> list[GroupStatus]:
        return [seat.driver.status() for seat in self.roster.seats.values()]

    async def _steady(self, name: str) -> Driver:
        """Requests wait for a group that is being loaded, brought back or replaced."""
        seat = self.roster.seat(name)
        if seat.changing.locked():
            async with seat.changing:
                pass
        if seat.driver.group.state is State.STARTING:
            await seat.driver.reach(Milestone.LOADED)
        return seat.driver

    # Lifecycle.

    async def load(
        self, request: LoadRequest, *, running: bool = True, checkpoints: Path | None = None,
        unattended: bool = False,
    ) -> GroupStatus:  # fmt: skip
        spec = await self._prepare(request)
        supply_first = running and bool(spec.manifest.reads) and not unattended
        seat = await self.roster.load(
            spec,
            running=running and not supply_first,
            checkpoints=checkpoints,
            unattended=unattended,
        )
        self.spares.refill()
        if not supply_first:
            return seat.driver.status()
        try:
            return await self.switch(spec.name, True)
        except InputError:
            if not seat.driver.closed:
                await self.roster.unload(spec.name)
            raise

    async def _prepare(self, request: LoadRequest) -> Spec:
        return await self._machine.offload(lambda: prepare(request, self._images, self.programs))

    async def _import(self, state: StateFile) -> None:
        for name, program, running in state.imported:
            try:
                await self.load(LoadRequest(program, Path.cwd(), name=name), running=running)
            except Error as error:
                raise Error(f"cannot load {name}, which the state file lists: {error}") from None
        state.imported = []
        await self.roster.persist()

    async def reset(self, name: str) -> GroupStatus:
        await self.roster.reset(seat := self.roster.seat(name))
        self.spares.refill()
        return seat.driver.status()

    async def upgrade(
        self, name: str, program: str | None, cwd: Path, source: str | None = None
    ) -> tuple[GroupStatus, bool]:
        """Returns the status, and whether the view was kept. `program` may be `source`'s copy."""
        old = (await self._readable(name)).group.spec
        seat, request = self.roster.seat(name), old.again(program or old.source, cwd)
        try:
            spec = await self._prepare(request)
        except UnfitSetting as error:
            raise InputError(
                f"the new code lacks a setting that was given at load ({error}); keep it in "
                "`[config]`, or unload and load"
            ) from None
        kept = await self.roster.upgrade(seat, replace(spec, source=source or spec.source))
        self.spares.refill()
        return seat.driver.status(), kept

    async def rollback(self, name: str) -> tuple[GroupStatus, bool]:
        await self._readable(name)
        kept = await self.roster.upgrade(seat := self.roster.seat(name), None)
        self.spares.refill()
        return seat.driver.status(), kept

    async def wait(self, name: str) -> GroupStatus:
        seat = self.roster.seat(name)
        while True:
            driver = seat.driver
            try:
                await driver.reach(Milestone.ENDED)
            except InputError:
                if seat.driver is driver:
                    raise
            else:
                return await self._acknowledge(driver)

    async def switch(self, name: str, running: bool) -> GroupStatus:
        driver = await self._steady(name)
        if running:
            await self.roster.readings.supply(driver)
        await driver.ask(lambda call: events.Switch(call, running))
        return await self._acknowledge(driver)

    async def _acknowledge(self, driver: Driver) -> GroupStatus:
        status = driver.status()
        await self.roster.persist(after=f"{status.name} is {status.state} at step {status.step}")
        return status

    # Work.

    async def advance(self, name: str, steps: int) -> GroupStatus:
        driver = await self._steady(name)
        await self.roster.readings.supply(driver)
        await driver.ask(lambda call: events.Advance(call, steps))
        return await self._acknowledge(driver)

    async def task(self, name: str, op: int, arg: int, data: bytes | None = None) -> TaskResult:
        began_s, seat = trio.current_time(), self.roster.seat(name)
        driver = await self._steady(name)
        await self.roster.readings.supply(driver)
        result = await driver.ask(lambda call: events.Task(call, op, arg, data), brief=data is None)
        if driver.group.has_step:
            await self.roster.persist(after="the task took effect")
        seat.latencies.add(trio.current_time() - began_s)
        return result or TaskResult(0, 0)

    async def export(self, name: str, folder: Path) -> None:
        driver = await self._steady(name)
        make_folder(folder)
        await driver.ask(lambda call: events.Export(call, str(folder)))

    async def get(self, name: str, array: str, rank: int) -> ArrayCopy:
        driver = await self._readable(name)
        await driver.reach(Milestone.FRESH)
        return driver.views.get(array, rank)

    async def peek(self, name: str, offset: int, length: int, rank: int) -> bytearray:
        driver = self.driver(name)
        if driver.group.state is State.STARTING:
            driver = await self._readable(name)
        return driver.views.peek(offset, length, rank)

    async def _readable(self, name: str) -> Driver:
        """Unlike `_steady`, this also gives a group that has failed to start."""
        with suppress(Error):
            await self._steady(name)
        return self.driver(name)

    def view_of(self, name: str) -> ViewCopy | None:
        """For other groups' `reads`."""
        seat = self.roster.seats.get(name)
        return seat.driver.views.copy() if seat and not seat.driver.closed else None
