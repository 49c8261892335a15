"""The daemon, as its clients see it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from meshd.core import events
from meshd.core.actions import TaskResult
from meshd.core.events import Milestone
from meshd.core.status import GroupStatus, State
from meshd.daemon.bell import Bell
from meshd.daemon.driver import Driver, DriverDependencies, OtherHosts, Reporter, unloaded
from meshd.daemon.exports import RUN_FILE, write_record
from meshd.daemon.job_reports import JobStatus
from meshd.daemon.job_service import JobService
from meshd.daemon.jobs import JobRequest
from meshd.daemon.machine import Machine
from meshd.daemon.plumbing import Plumbing
from meshd.daemon.registry import GroupRegistry, cannot_be_changed
from meshd.daemon.replays import REPLAY, remove_replay, write_replay
from meshd.daemon.scripts.console import Streams
from meshd.daemon.storage.checkpoints import resumed_settings
from meshd.daemon.storage.disk import Folder, make_output_folder
from meshd.daemon.storage.home import Home
from meshd.daemon.storage.job_files import JobFolder
from meshd.daemon.storage.state_file import StateFile
from meshd.daemon.terminal import Terminal
from meshd.daemon.views import ArrayCopy, Chunks
from meshd.daemon.workers.interface import Spawner
from meshd.errors import Error, InputError
from meshd.limits import raise_descriptor_limit
from meshd.mailbox.region import Budget
from meshd.mailbox.view import ViewCopy
from meshd.program.scratch import Scratch
from meshd.program.script import ScriptRequest
from meshd.program.settings import UnfitSetting
from meshd.program.spec import LoadRequest, Spec, check_size, prepare

_PAGE_RECORDS = 16_384
_PAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Options:
    programs: Path | None = None
    state: Path | None = None
    memory_bytes: int | None = None
    machine: Machine = field(default_factory=Machine)
    home: Folder | None = None  # it holds `state`, or else the images; by default a temporary one
    streams: Streams | None = None  # for scripts; by default they write to the log
    terminal: Terminal | None = None  # for breakpoints
    plumbing: Plumbing | None = None
    # In a cluster each group has a daemon of its own, and those on one host share the first two.
    budget: Budget | None = None
    spawner: Spawner | None = None
    other_hosts: OtherHosts | None = None


@asynccontextmanager
async def open_daemon(reporter: Reporter, options: Options) -> AsyncIterator["Daemon"]:
    """No worker outlives the block."""
    raise_descriptor_limit()
    machine = options.machine
    async with AsyncExitStack() as stack:
        state = StateFile(options.state, machine.disk, options.home) if options.state else None
        if state:
            stack.callback(state.close)
        listed = state.read() if state else []
        home = Home(machine.disk, state or options.home or stack.enter_context(Scratch()), state)
        spawner = options.spawner or await stack.enter_async_context(machine.open_spawner())
        nursery = await stack.enter_async_context(trio.open_nursery())
        stack.callback(nursery.cancel_scope.cancel)
        if options.terminal:
            nursery.start_soon(options.terminal.serve)
        daemon = Daemon(reporter, options, home, spawner, nursery)
        for group in listed:
            daemon.registry.bring_back(group)
        if state and state.imported:
            await daemon._import(state)
        yield daemon


class Daemon:
    def __init__(
        self, reporter: Reporter, options: Options, home: Home, spawner: Spawner,
        nursery: trio.Nursery,
    ) -> None:  # fmt: skip
        machine, other_hosts = options.machine, options.other_hosts
        self.programs = options.programs
        self.budget = options.budget or machine.budget(options.memory_bytes)
        self.spawner = spawner
        look_up = other_hosts.look_up if other_hosts else self.view_of
        self.changed, plumbing = Bell(), options.plumbing or Plumbing()
        shared = DriverDependencies(
            machine, self.budget, spawner, reporter, nursery, look_up, other_hosts, plumbing,
            self.changed, options.streams, options.terminal,
        )  # fmt: skip
        self.registry = GroupRegistry(shared, home, plumbing)
        self.jobs = JobService(self.registry, other_hosts.job_id_prefix if other_hosts else 1)
        self._home = home
        self._reporter = reporter

    def driver(self, name: str) -> Driver:
        return self.registry.entry(name).driver

    def statuses(self) -> list[GroupStatus]:
        return [entry.driver.status() for entry in self.registry.entries.values()]

    async def _steady(self, name: str) -> Driver:
        """Requests wait for a group that is being loaded, brought back or replaced."""
        entry = self.registry.entry(name)
        if entry.changing.locked():
            async with entry.changing:
                pass
        if entry.driver.group.state is State.STARTING:
            await entry.driver.reach(Milestone.LOADED)
        return entry.driver

    async def _readable(self, name: str) -> Driver:
        """Unlike `_steady`, this also gives a group that has failed to start."""
        with suppress(Error):
            await self._steady(name)
        return self.driver(name)

    # Lifecycle.

    async def load(
        self, request: LoadRequest, *, running: bool = True, checkpoints: Path | None = None,
        unattended: bool = False, paused: bool = False, job_folder: JobFolder | None = None,
    ) -> GroupStatus:  # fmt: skip
        resumed = None
        if checkpoints and not request.start_from:
            resumed = await self._home.disk.offload(partial(resumed_settings, checkpoints))
        make = partial(prepare, request, programs=self.programs, resumed=resumed)
        image = await self._home.make_image(make)
        for warning in resumed.warnings if resumed else ():
            self._reporter.log(image.spec.name, warning)
        entry = await self.registry.load(
            image, running=running, checkpoints=checkpoints, unattended=unattended, paused=paused,
            job_folder=job_folder, start_from=request.start_from,
        )  # fmt: skip
        return entry.driver.status()

    async def execute(self, request: ScriptRequest) -> GroupStatus:
        image = await self._home.make_image(request.prepare)
        return (await self.registry.load(image, running=True)).driver.status()

    async def _import(self, state: StateFile) -> None:
        for name, program, running in state.imported:
            try:
                await self.load(LoadRequest(program, Path.cwd(), name=name), running=running)
            except Error as error:
                raise Error(f"cannot load {name}, which the state file lists: {error}") from None
        state.imported = []
        await state.write()

    async def reset(self, name: str) -> GroupStatus:
        await self.driver(name).opened.wait()
        await self.registry.reset(entry := self.registry.entry(name))
        return entry.driver.status()

    async def upgrade(
        self, name: str, program: str | None, cwd: Path, source: str | None = None
    ) -> tuple[GroupStatus, bool]:
        """Returns the status, and whether the view was kept. `program` may be `source`'s copy."""
        if (old := (await self._readable(name)).spec).script:
            raise cannot_be_changed(name)
        entry = self.registry.entry(name)

        def make(images: Path) -> Spec:
            spec = prepare(old.again(program or old.source, cwd), images, self.programs)
            return replace(spec, source=source or spec.source)

        try:
            image = await self._home.make_image(make)
        except UnfitSetting as error:
            raise InputError(
                f"the new code does not take a setting that was given at load ({error}); keep it "
                "in `[config]`, or unload and load"
            ) from None
        kept = await self.registry.upgrade(entry, image)
        return entry.driver.status(), kept

    async def rollback(self, name: str) -> tuple[GroupStatus, bool]:
        await self._readable(name)
        kept = await self.registry.upgrade(entry := self.registry.entry(name), None)
        return entry.driver.status(), kept

    async def resize(self, name: str, size: int) -> GroupStatus:
        check_size(size, "resize")
        await self._readable(name)
        await self.registry.resize(entry := self.registry.entry(name), size)
        return entry.driver.status()

    async def wait(self, name: str) -> GroupStatus:
        entry = self.registry.entry(name)
        while True:
            driver = entry.driver
            try:
                await driver.reach(Milestone.ENDED)
            except InputError:
                if entry.driver is driver:
                    raise
            else:
                return driver.status()

    async def set_running(self, name: str, running: bool) -> GroupStatus:
        driver = await self._steady(name)
        if running:
            await self.registry.readings.supply(driver)
        await driver.ask(lambda call: events.SetRunning(call, running))
        return driver.status()

    # Work.

    async def advance(self, name: str, steps: int) -> GroupStatus:
        driver = await self._steady(name)
        await self.registry.readings.supply(driver)
        await driver.ask(lambda call: events.RunSteps(call, steps))
        return driver.status()

    async def task(self, name: str, op: int, arg: int, data: bytes | None = None) -> TaskResult:
        began_s, entry = trio.current_time(), self.registry.entry(name)
        driver = await self._steady(name)
        await self.registry.readings.supply(driver)
        brief = data is None
        result = await driver.ask(lambda call: events.RunTask(call, op, arg, data), brief=brief)
        entry.latencies.add(trio.current_time() - began_s)
        return result or TaskResult(0, 0)

    async def submit(self, name: str, request: JobRequest) -> JobStatus:
        await self._readable(name)
        return await self.jobs.submit(self.registry.entry(name), request)

    async def records(self, name: str, after: int, source: str | None) -> tuple[str, list[bytes]]:
        """Those that follow that number, with the id of the group that has pushed them. It waits
        for one, unless the group is done."""
        entry = self.registry.entry(name)
        while True:
            await (driver := entry.driver).opened.wait()
            if driver.closed and driver is entry.driver:
                raise unloaded(name)
            group, outbox = driver.group, driver.group.pipes.outbox
            if source not in (None, outbox.id):
                raise unloaded(name)
            if records := outbox.page(after, _PAGE_RECORDS, _PAGE_BYTES):
                return outbox.id, records
            if outbox.released < outbox.last or group.state not in (State.DONE, State.FAILED):
                await driver.changed.wait()
            elif entry.changing.locked():
                await self._readable(name)
            elif group.error:
                raise Error(f"{name} has failed: {group.error}")
            else:
                return outbox.id, []

    async def export(self, name: str, folder: Path, *, keeps_replay: bool = False) -> None:
        """Of a group that has failed, it is the last commit that is written, with a replay."""
        driver, disk = await self._readable(name), self._home.disk
        await disk.offload(partial(make_output_folder, folder))
        if not (driver.group.error and driver.group.commit):
            try:
                await driver.ask(lambda call: events.RunExport(call, str(folder)))
            except Error:
                if not (driver.group.error and driver.group.commit):
                    if (folder / RUN_FILE).exists():
                        self._reporter.log(name, f"warning: {folder} has an earlier run's results")
                    raise
        if not driver.group.error or not (commit := driver.group.commit):
            await write_record(driver, folder, disk)
            if not keeps_replay:
                await disk.offload(partial(remove_replay, folder / REPLAY))  # an earlier run's
            return
        await write_replay(driver, commit, folder / REPLAY, disk)
        try:
            image, store = driver.files.image, driver.local.kept.store
            async with self.registry.launched_aside(image, driver.jobs, store, commit) as aside:
                await aside.ask(lambda call: events.RunExport(call, str(folder)))
        except Error as error:
            self._reporter.log(name, f"the export lacks the program's own part: {error}")
        await write_record(driver, folder, disk)

    async def get(self, name: str, array: str, rank: int) -> ArrayCopy:
        driver = await self._readable(name)
        await driver.reach(Milestone.FRESH)
        copy = await driver.views.get(array, rank)
        await driver.ask(events.Confirm)  # what a client has seen, no takeover may undo
        return copy

    async def peek(self, name: str, offset: int, length: int, rank: int) -> Chunks:
        driver = self.driver(name)
        if driver.group.state is State.STARTING:
            driver = await self._readable(name)
        return await driver.views.peek(offset, length, rank)

    def view_of(self, name: str) -> ViewCopy | None:
        """For other groups' `reads`."""
        entry = self.registry.entries.get(name)
        return entry.driver.views.copy() if entry and not entry.driver.closed else None
