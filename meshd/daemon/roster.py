"""The daemon's groups by name: loading, replacing and unloading them, and recording that on disk.

A reset, an upgrade and a rollback all put a new driver in the old one's seat. So a successor that
cannot start has touched nothing, and its predecessor simply goes on.
"""

import itertools
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import trio

from meshd.core import events
from meshd.core.events import Milestone
from meshd.core.group import Group
from meshd.core.journal import Progress
from meshd.core.origin import Origin
from meshd.daemon.buffers import Buffers
from meshd.daemon.checkpoints import Checkpoints
from meshd.daemon.driver import Driver, Facilities, unloaded
from meshd.daemon.latency import Latencies
from meshd.daemon.readings import Readings
from meshd.daemon.state_file import Record, StateFile
from meshd.errors import Code, Error, InputError, NoSuchGroup, Reshaped
from meshd.program.spec import Spec
from meshd.text import suggest

MAX_GROUPS = 1024
PARTING_S = 5.0  # how long groups get to reach a hold and save it, when the daemon is ending


@dataclass
class Seat:
    """What stays the same from a group's load to its unload."""

    number: int
    driver: Driver
    previous: Spec | None = None
    recorded: bool = False  # its load has been acknowledged
    stranded: bool = False  # it has checkpoints that this daemon could not open
    held_running: bool | None = None  # while we hold it stopped: whether its user wants it running
    changing: trio.Lock = field(default_factory=trio.Lock)
    holding: trio.CancelScope = field(default_factory=trio.CancelScope)
    latencies: Latencies = field(default_factory=Latencies)

    async def hold(self) -> None:
        if self.held_running is None:
            self.held_running = self.driver.group.running
        with trio.CancelScope() as self.holding:
            await self.driver.ask(lambda call: events.Switch(call, False))
            return
        raise Error(f"{self.driver.group.spec.name} was reset before it came to a hold")

    async def release(self) -> None:
        running, self.held_running = self.held_running, None
        if running:
            with suppress(Error):
                await self.driver.ask(lambda call: events.Switch(call, True))


def no_such_group(name: str, known: Iterable[str]) -> Error:
    return NoSuchGroup(f"no group named {name[:80]!r}; {suggest(name, known)}")


def name_taken(name: str) -> Error:
    message = f"a group named {name!r} exists; unload it, or choose another --name"
    return InputError(message, Code.WRONG_STATE)


def _changeable(seat: Seat) -> Spec:
    spec = seat.driver.group.spec
    if seat.driver.closed:
        raise unloaded(spec.name)
    if not seat.recorded:
        raise InputError(f"{spec.name} is still loading; wait, or unload it", Code.WRONG_STATE)
    return spec


class Roster:
    def __init__(self, shared: Facilities, state: StateFile | None) -> None:
        self.seats: dict[str, Seat] = {}
        self.state_file = state
        self.readings = Readings(shared)
        self._shared = shared
        self._offload = shared.machine.offload
        self._parting = False

    def seat(self, name: str) -> Seat:
        if self._parting:
            raise Error("the daemon is shutting down", Code.UNREACHABLE)
        if name not in self.seats:
            raise no_such_group(name, self.seats)
        return self.seats[name]

    # Loading and unloading.

    async def load(
        self,
        spec: Spec,
        *,
        running: bool,
        checkpoints: Path | None = None,
        unattended: bool = False,
    ) -> Seat:
        """Returns once init has run. A load that fails leaves nothing behind."""
        seat = None
        try:
            await self._sync_image(spec)
            if spec.name in self.seats:
                raise name_taken(spec.name)
            if len(self.seats) >= MAX_GROUPS:
                raise Error(f"the daemon holds {MAX_GROUPS} groups; unload one", Code.BUSY)
            record = Record(spec, running, Progress())
            seat = self._seat(self._resume(record, checkpoints, unattended))
            await seat.driver.reach(Milestone.LOADED)
            if checkpoints and not seat.driver.group.has_step:
                raise InputError(
                    f"--checkpoints needs a step program, and {spec.manifest.name} has no `step`"
                )
            seat.recorded = True
            await self.persist()
        except BaseException:
            if seat:
                await self._vacate(seat)
            self._discard(spec)
            raise
        return seat

    def bring_back(self, record: Record) -> None:
        """A group that cannot come back is kept as failed, so the state file does not lose it."""
        try:
            seat = self._seat(self._resume(record))
        except Error as error:
            origin = Origin(progress=record.progress)
            group = Group(record.spec, origin, running=record.running, unattended=False)
            driver = Driver(group, Buffers(self._shared.budget), None, self._shared)
            driver.feed([events.Abort(error)])
            seat = self._seat(driver)
            seat.stranded = True
        seat.previous, seat.recorded = record.previous, True

    def _resume(
        self, record: Record, folder: Path | None = None, unattended: bool = False
    ) -> Driver:
        spec, log = record.spec, self._shared.reporter.log

        def origin(buffers: Buffers, checkpoints: Checkpoints | None) -> Origin:
            commit = checkpoints.load(buffers, partial(log, spec.name)) if checkpoints else None
            if (commit.tasks if commit else 0) < record.progress.trimmed:
                raise Error("no sound checkpoint holds the tasks that were acknowledged")
            if commit:
                log(spec.name, f"resuming from the checkpoint of step {commit.step}")
            return Origin(commit, record.progress, durable=checkpoints is not None)

        return self._open(
            spec, origin, running=record.running, folder=folder, unattended=unattended
        )

    def _open(
        self,
        spec: Spec,
        origin: Callable[[Buffers, Checkpoints | None], Origin],
        *,
        running: bool,
        folder: Path | None = None,
        unattended: bool = False,
    ) -> Driver:
        folder = self.state_file.checkpoints_of(spec) if self.state_file else folder
        buffers = Buffers(self._shared.budget)
        checkpoints = Checkpoints(folder, spec, self._shared.machine) if folder else None
        try:
            gap_s = self._shared.machine.checkpoint_gap_s
            start = replace(origin(buffers, checkpoints), checkpoint_gap_s=gap_s)
            group = Group(spec, start, running=running, unattended=unattended)
            return Driver(group, buffers, checkpoints, self._shared)
        except BaseException:
            buffers.close()
            if checkpoints:
                checkpoints.close()
            raise

    def _seat(self, driver: Driver) -> Seat:
        taken = {seat.number for seat in self.seats.values()}
        number = next(number for number in itertools.count() if number not in taken)
        seat = self.seats[driver.group.spec.name] = Seat(number, driver)
        self._note_readers()
        return seat

    def _note_readers(self) -> None:
        self.readings.follow([seat.driver for seat in self.seats.values()])

    async def unload(self, name: str) -> None:
        seat = self.seat(name)
        was_recorded, seat.recorded = seat.recorded, False
        try:
            await self.persist()
        except BaseException:
            seat.recorded = was_recorded
            raise
        await self._vacate(seat)
        self._discard(seat.driver.group.spec)
        self._discard(seat.previous)

    async def _vacate(self, seat: Seat) -> None:
        if self.seats.get(name := seat.driver.group.spec.name) is seat:
            del self.seats[name]
        self._note_readers()
        await seat.driver.close()

    def _discard(self, spec: Spec | None, *, keep_image: bool = False) -> None:
        if spec and not keep_image:
            shutil.rmtree(spec.image, ignore_errors=True)
        if spec and self.state_file:
            shutil.rmtree(self.state_file.checkpoints_of(spec), ignore_errors=True)

    # Replacing.

    async def reset(self, seat: Seat) -> None:
        """It does not wait for a hold, so it also gets a hung group going again."""
        seat.holding.cancel()
        async with seat.changing:
            old = _changeable(seat)
            await self._succeed(seat, await self._offload(old.copied), may_keep=False)
            self._discard(old)

    async def upgrade(self, seat: Seat, spec: Spec | None) -> bool:
        """With no `spec`, a rollback. Returns whether the view was kept."""
        async with seat.changing:
            try:
                old, older = _changeable(seat), seat.previous
                if seat.stranded:
                    raise Error(
                        f"{old.name} could not be brought back, and its checkpoints would be lost; "
                        "remove the cause and restart the daemon, or reset it"
                    )
            except Error:
                self._discard(spec)
                raise
            if spec is None and older is None:
                raise InputError(f"{old.name} has had no upgrade to roll back", Code.WRONG_STATE)
            new = spec or await self._offload((older or old).copied)
            kept = await self._succeed(seat, new, may_keep=True, previous=old)
            self._discard(old, keep_image=True)
            self._discard(older)
            return kept

    async def _succeed(
        self, seat: Seat, spec: Spec, *, may_keep: bool, previous: Spec | None = None
    ) -> bool:
        old, new = seat.driver, None
        was, now = old.group.spec.manifest, spec.manifest
        may_keep &= (was.view_abi, was.view_bytes) == (now.view_abi, now.view_bytes)
        try:
            await self._sync_image(spec)
            if may_keep and not old.group.error:
                await seat.hold()
            if may_keep and (old.group.commit or not old.group.error):
                with suppress(Reshaped):
                    new = await self._launch_successor(old, spec, keep=True)
            kept = new is not None
            new = new or await self._launch_successor(old, spec, keep=False)
            if old.closed:
                raise unloaded(spec.name)
        except BaseException:
            if new:
                await new.close()
            self._discard(spec)
            await seat.release()
            raise
        if seat.held_running is None:
            seat.held_running = old.group.running
        seat.driver, seat.previous, seat.stranded = new, previous or seat.previous, False
        self._note_readers()
        await old.close(InputError(f"{spec.name} was reset or upgraded", Code.WRONG_STATE))
        try:
            await self.persist(after=f"{spec.name} was replaced")
            await self.readings.supply(new)
        finally:
            await seat.release()
        return kept

    async def _launch_successor(self, old: Driver, spec: Spec, *, keep: bool) -> Driver:
        """Returns it stopped, with its first commit on disk."""
        counters = tuple(member.counters for member in old.status().members)

        def origin(buffers: Buffers, checkpoints: Checkpoints | None) -> Origin:
            durable = checkpoints is not None
            if not keep:
                return Origin(durable=durable, counters=counters)
            commit = old.views.bequeath(buffers, counters)
            # Only a group that has failed can have acknowledged more than it committed.
            was = old.group.progress
            later = tuple(entry for entry in was.entries if entry.serial > commit.tasks)
            return Origin(commit, Progress(was.step, commit.tasks, later), durable, inherited=True)

        new = self._open(spec, origin, running=False)
        try:
            await new.reach(Milestone.SETTLED)
            if keep and new.group.has_step != (old.group.commit is not None):
                raise Reshaped
            if error := new.status().checkpoint_error:
                raise Error(error)
            if not new.group.has_step:
                new.buffers.close()  # they only carried the view over
        except BaseException:
            await new.close()
            self._discard(spec, keep_image=True)
            raise
        return new

    # The state file.

    async def _sync_image(self, spec: Spec) -> None:
        if self.state_file:
            await self._offload(partial(self.state_file.sync_image, spec))

    async def persist(self, after: str | None = None) -> None:
        if (
            self.state_file is None or self.state_file.imported
        ):  # theirs stays until all of it is loaded
            return
        try:
            await self.state_file.write(self._records)
        except Error as error:
            raise Error(
                f"{after}, but a crash would undo that: {error}" if after else error
            ) from None

    def _records(self) -> list[Record]:
        return [
            Record(
                seat.driver.group.spec,
                seat.driver.group.running if seat.held_running is None else seat.held_running,
                seat.driver.group.progress,
                seat.previous,
            )
            for seat in self.seats.values()
            if seat.recorded
        ]

    async def part(self) -> None:
        """Refuse further requests, and leave the next daemon as little as possible to redo."""
        self._parting = True
        if self.state_file is None:
            return

        async def hold(seat: Seat) -> None:
            with suppress(Error):
                await seat.hold()

        with trio.move_on_after(PARTING_S):
            async with trio.open_nursery() as nursery:
                for seat in self.seats.values():
                    nursery.start_soon(hold, seat)
        await self.persist()
