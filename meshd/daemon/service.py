"""The daemon: its groups, and what clients can ask of them."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from meshd.core import events
from meshd.core.actions import TaskResult
from meshd.core.events import Milestone
from meshd.core.group import Group
from meshd.core.journal import Origin, Progress
from meshd.core.status import GroupStatus, State
from meshd.daemon.buffers import Buffers
from meshd.daemon.checkpoints import Checkpoints
from meshd.daemon.children import Spares
from meshd.daemon.host import Facilities, Host, Reporter
from meshd.daemon.state_file import Record, StateFile
from meshd.errors import Code, Error, InputError, name_bytes, suggest
from meshd.mailbox.region import Budget
from meshd.program.image import open_scratch
from meshd.program.spec import Spec, Wish, prepare
from meshd.worker.process import raise_descriptor_limit

MAX_GET_BYTES = 1 << 30
PARTING_S = 5.0  # how long groups get to reach a hold and save it, when the daemon is ending


@dataclass(frozen=True)
class Options:
    programs: Path | None = None
    state: Path | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class ArrayCopy:
    step: int
    dtype: str
    shape: tuple[int, ...]
    values: bytearray


@asynccontextmanager
async def open_daemon(reporter: Reporter, options: Options) -> AsyncIterator["Daemon"]:
    """No worker outlives the block."""
    raise_descriptor_limit()
    async with AsyncExitStack() as stack:
        state = StateFile(options.state) if options.state else None
        if state:
            stack.callback(state.close)
        records = state.read() if state else []
        images = state.images if state else stack.enter_context(open_scratch())
        nursery = await stack.enter_async_context(trio.open_nursery())
        stack.callback(nursery.cancel_scope.cancel)
        shared = Facilities(Budget(options.memory_bytes), Spares(), reporter, nursery)
        nursery.start_soon(shared.spares.keep_warm)
        daemon = Daemon(shared, images, options.programs, state)
        for record in records:
            daemon._bring_back(record)
        yield daemon


class Daemon:
    def __init__(
        self, shared: Facilities, images: Path, programs: Path | None, state: StateFile | None
    ) -> None:
        self._shared = shared
        self._images = images
        self._programs = programs
        self._state = state
        self._hosts: dict[str, Host] = {}
        self._recorded: dict[str, Host] = {}  # those whose load has been acknowledged
        self._parting: dict[str, bool] | None = None  # who was running when the end began

    def host(self, name: str) -> Host:
        if self._parting is not None:
            raise Error("the daemon is shutting down", Code.UNREACHABLE)
        if name not in self._hosts:
            hint = suggest(name, self._hosts)
            raise InputError(f"no group named {name[:80]!r}; {hint}", Code.NOT_FOUND)
        return self._hosts[name]

    def statuses(self) -> list[GroupStatus]:
        return [host.status() for host in self._hosts.values()]

    def warm_up(self) -> None:
        self._shared.spares.refill()

    # Loading and unloading.

    async def load(
        self, wish: Wish, *, checkpoints: Path | None = None, unattended: bool = False
    ) -> GroupStatus:
        """Returns once init has run. A load that fails leaves nothing behind."""
        spec = await trio.to_thread.run_sync(prepare, wish, self._images, self._programs)
        host = None
        try:
            if self._state:
                checkpoints = self._state.checkpoints_of(spec)
                await trio.to_thread.run_sync(self._state.sync_image, spec)
            if spec.name in self._hosts:
                raise InputError(
                    f"a group named {spec.name!r} exists; unload it, or choose another --name",
                    Code.WRONG_STATE,
                )
            host = self._open(Record(spec, True, Progress()), checkpoints, unattended)
            await host.reach(Milestone.LOADED)
            self._recorded[spec.name] = host
            await self._persist()
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._remove(host, spec)
            raise
        self.warm_up()
        return host.status()

    def _open(self, record: Record, folder: Path | None, unattended: bool = False) -> Host:
        spec, buffers, checkpoints, commit = record.spec, Buffers(self._shared.budget), None, None
        log = self._shared.reporter.log
        try:
            if folder:
                checkpoints = Checkpoints(folder, spec)
                if commit := checkpoints.load(buffers, lambda text: log(spec.name, text)):
                    log(spec.name, f"resuming from the checkpoint of step {commit.step}")
            if (commit.tasks if commit else 0) < record.progress.trimmed:
                raise Error(f"no sound checkpoint in {folder} holds the tasks that it acknowledged")
        except BaseException:
            buffers.close()
            if checkpoints:
                checkpoints.close()
            raise
        origin = Origin(commit, record.progress, durable=checkpoints is not None)
        group = Group(spec, origin, running=record.running, unattended=unattended)
        host = self._hosts[spec.name] = Host(group, buffers, checkpoints, self._shared)
        return host

    def _bring_back(self, record: Record) -> None:
        """A group that cannot come back is kept as failed, so the state file does not lose it."""
        name = record.spec.name
        try:
            self._open(record, self._state.checkpoints_of(record.spec) if self._state else None)
        except Error as error:
            origin = Origin(progress=record.progress)
            group = Group(record.spec, origin, running=record.running, unattended=False)
            self._hosts[name] = Host(group, Buffers(self._shared.budget), None, self._shared)
            self._hosts[name].feed([events.Abort(error)])
        self._recorded[name] = self._hosts[name]

    async def unload(self, name: str) -> None:
        host = self.host(name)
        if self._recorded.pop(name, None):
            try:
                await self._persist()
            except BaseException:
                self._recorded[name] = host
                raise
        with trio.CancelScope(shield=True):
            await self._remove(host, host.group.spec)

    async def _remove(self, host: Host | None, spec: Spec) -> None:
        if host:
            for table in (self._hosts, self._recorded):
                if table.get(spec.name) is host:
                    del table[spec.name]
            await host.close()
        shutil.rmtree(spec.image, ignore_errors=True)
        if self._state:
            shutil.rmtree(self._state.checkpoints_of(spec), ignore_errors=True)

    # Working with a group.

    async def wait(self, name: str) -> GroupStatus:
        host = self.host(name)
        await host.reach(Milestone.ENDED)
        return await self._acknowledge(host)

    async def switch(self, name: str, running: bool) -> GroupStatus:
        host = await self._loaded(name)
        await host.ask(lambda call: events.Switch(call, running))
        return await self._acknowledge(host)

    async def advance(self, name: str, steps: int) -> GroupStatus:
        host = await self._loaded(name)
        await host.ask(lambda call: events.Advance(call, steps))
        return await self._acknowledge(host)

    async def task(self, name: str, op: int, arg: int) -> TaskResult | None:
        host = await self._loaded(name)
        result = await host.ask(lambda call: events.Task(call, op, arg))
        if host.group.has_steps:
            await self._persist(after="the task took effect")
        return result

    async def export(self, name: str, folder: Path) -> None:
        host = await self._loaded(name)
        make_folder(folder)
        await host.ask(lambda call: events.Export(call, str(folder)))

    async def get(self, name: str, array_name: str, rank: int) -> ArrayCopy:
        host = self.host(name)
        if not 0 <= rank < (size := host.group.spec.size):
            raise InputError(f"{name} has ranks 0 to {size - 1}, not {rank}", Code.NOT_FOUND)
        with suppress(Error):  # a failed group's last commit can still be read
            await self._loaded(name)
        await host.reach(Milestone.FRESH)
        if commit := host.group.commit:
            step, arrays = commit.step, commit.snapshots[rank].arrays
            region = host.buffers.get(commit.buffer, rank)
        elif host.crew.mailboxes:
            step, arrays, region = 0, host.crew.arrays[rank], host.crew.mailboxes[rank].view
        else:
            raise Error(f"{name} failed, and has no commit to read")
        by_name = {array.name: array for array in arrays}
        if not (array := by_name.get(array_name)):
            hint = suggest(array_name, by_name)
            raise InputError(f"{name} has no array {array_name[:80]!r}; {hint}", Code.NOT_FOUND)
        if array.size_bytes > MAX_GET_BYTES:
            raise InputError(f"{array_name!r} is over {name_bytes(MAX_GET_BYTES)}; use `export`")
        return ArrayCopy(
            step, array.dtype, array.shape, region.read(array.offset, array.size_bytes)
        )

    async def _loaded(self, name: str) -> Host:
        """A group that a restarted daemon is bringing back takes requests as soon as it can."""
        host = self.host(name)
        if host.group.state is State.STARTING:
            await host.reach(Milestone.LOADED)
        return host

    # The state file.

    async def _acknowledge(self, host: Host) -> GroupStatus:
        status = host.status()
        await self._persist(after=f"{status.name} is {status.state} at step {status.step}")
        return status

    async def _persist(self, after: str | None = None) -> None:
        if self._state is None:
            return
        try:
            await self._state.write(self._records)
        except Error as error:
            raise Error(
                f"{after}, but a crash would undo that: {error}" if after else error
            ) from None

    def _records(self) -> list[Record]:
        running = self._parting or {}
        return [
            Record(host.group.spec, running.get(name, host.group.running), host.group.progress)
            for name, host in self._recorded.items()
        ]

    async def part(self) -> None:
        """Refuse further requests, and leave the next daemon as little as possible to redo."""
        self._parting = {name: host.group.running for name, host in self._recorded.items()}
        if self._state is None:
            return

        async def stop(host: Host) -> None:
            with suppress(Error):
                await host.ask(lambda call: events.Switch(call, False))

        with trio.move_on_after(PARTING_S):
            async with trio.open_nursery() as nursery:
                for host in self._recorded.values():
                    nursery.start_soon(stop, host)
        await self._persist()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot make the folder {folder}: {reason}") from None
