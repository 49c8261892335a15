"""One term as a group's leader: a daemon for that group alone, whose files are on two hosts."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import trio

from meshd.cluster.calls import FolderChanges, UpdateCopy
from meshd.cluster.leading.dependencies import ClusterDependencies
from meshd.cluster.leading.mirror import STATE, Mirror
from meshd.cluster.leading.pipes import FarPipes
from meshd.cluster.leading.readings import ClusterReadings
from meshd.cluster.network.interface import Unreachable
from meshd.cluster.peers import Deposed
from meshd.cluster.ranks.spread import SpreadWorkers
from meshd.control.dispatch import Dispatcher
from meshd.core.cluster import messages
from meshd.core.cluster.leadership import SECOND_HOST_S
from meshd.core.cluster.state import GroupRecord, HostId
from meshd.daemon.bell import Bell
from meshd.daemon.registry import GroupRegistry
from meshd.daemon.scripts.ranks import ScriptRanks
from meshd.daemon.service import Options, open_daemon
from meshd.daemon.workers.local import LocalWorkers
from meshd.errors import Error
from meshd.mailbox.view import ViewCopy
from meshd.program.spec import Spec

_FETCH_READINGS_S = 0.1
_PLACING_S = 2.0


class Leader:
    is_replicated = True

    def __init__(
        self, record: GroupRecord, folder: Path, tell: Callable[[messages.ClusterEvent], None],
        readings: ClusterReadings, host: ClusterDependencies,
    ) -> None:  # fmt: skip
        self.record = record
        self.dispatcher: Dispatcher | None = None
        self.opened, self.ended = trio.Event(), trio.Event()
        self.pipes = FarPipes(record.name, host)
        self._folder = folder
        self._tell = tell
        self._readings = readings
        self._host = host
        self._scope = trio.CancelScope()
        self._callers: list[trio.CancelScope] = []
        self._spreads: list[SpreadWorkers] = []  # two during an upgrade
        self._sizes_to_come: list[int] = []
        self._followed = Bell()
        self._has_reads = trio.Event()
        self._mirrors: dict[HostId, Mirror] = {}
        self._copy_numbers = itertools.count()
        self._copy_waiters: dict[int, trio.MemorySendChannel[str | None]] = {}
        self._to_copy, self._deputies = trio.open_memory_channel[HostId](1)

    async def run(self, files_lock: trio.Lock, *, loading: bool) -> None:
        """Until `end`. It raises if the group's files cannot be opened."""
        host = self._host
        options = Options(
            host.daemon.programs, self._folder / STATE, machine=host.machine, home=host.folder,
            budget=host.budget, spawner=host.spawner, other_hosts=self,
            plumbing=self.pipes,
        )  # fmt: skip
        try:
            with self._scope:
                async with files_lock:  # the old leader's last copy is in, or will be refused
                    pass
                async with open_daemon(host.log, options) as daemon, trio.open_nursery() as tasks:
                    self.dispatcher = Dispatcher(daemon, host.log)
                    self.opened.set()
                    if not loading:
                        self.check_for_group()
                    tasks.start_soon(self._keep_readings_fresh)
                    tasks.start_soon(self.pipes.run)
                    async for deputy in self._deputies:
                        self.tell(await self._copy_to(deputy, daemon.registry))
        finally:
            self.end()
            self.opened.set()

    def end(self) -> None:
        self.dispatcher = None
        for scope in (self._scope, *self._callers):
            scope.cancel()

    def tell(self, event: messages.ClusterEvent) -> None:
        if not self._scope.cancel_called:
            self._tell(event)

    def check_for_group(self) -> None:
        """A load that failed, or was cut short, leaves a record and nothing to lead."""
        if self.dispatcher and not self.dispatcher.entries():
            self.tell(messages.Emptied())
        else:
            self._tell_size()

    def _tell_size(self) -> None:
        entries = self.dispatcher.entries() if self.dispatcher else []
        if sizes := [*(entry.driver.spec.size for entry in entries), *self._sizes_to_come]:
            self.tell(messages.Sized(max(sizes)))

    @asynccontextmanager
    async def resizing(self, size: int) -> AsyncIterator[None]:
        """New ranks get hosts of their own first. Failing that, they join the others."""
        self._sizes_to_come.append(size)
        try:
            self._tell_size()
            with trio.move_on_after(_PLACING_S):
                while len(self.record.placement) < size:
                    await self._followed.wait()
            yield
        finally:
            self._sizes_to_come.remove(size)
            self._tell_size()

    @contextmanager
    def serving(self) -> Iterator[Dispatcher]:
        """The block ends with Unreachable if the term does."""
        if not self.dispatcher:
            raise Deposed(f"host {self._host.name} does not lead {self.record.name}")
        with trio.CancelScope() as scope:
            self._callers.append(scope)
            try:
                yield self.dispatcher
                return
            finally:
                self._callers.remove(scope)
        raise Unreachable(f"host {self._host.name} no longer leads {self.record.name}")

    # Ranks.

    @property
    def specs(self) -> list[Spec]:
        return [spread.spec for spread in self._spreads if not spread.closed]

    def spread(
        self,
        spec: Spec,
        local: LocalWorkers,
        ranks: ScriptRanks | None,
        on_news: Callable[[], None],
    ) -> SpreadWorkers:
        workers = SpreadWorkers(spec, local, ranks, on_news, self, self._host)
        self._spreads = [*(spread for spread in self._spreads if not spread.closed), workers]
        if spec.manifest.reads:
            self._has_reads.set()
        return workers

    def follow(self, record: GroupRecord) -> None:
        self.record = record
        self._followed.ring()
        for spread in self._spreads:
            spread.follow_placement()

    @property
    def job_id_prefix(self) -> int:
        return self.record.job_id_prefix

    # Other groups' views.

    def look_up(self, name: str) -> ViewCopy | None:
        return self._readings.view_of(name)

    async def fetch_readings(self) -> None:
        await self._readings.fetch(name for spec in self.specs for name in spec.manifest.reads)

    async def _keep_readings_fresh(self) -> None:
        await self._has_reads.wait()
        while True:
            await self.fetch_readings()
            await trio.sleep(_FETCH_READINGS_S)

    # The deputy.

    async def replicate(self) -> None:
        number = next(self._copy_numbers)
        self._copy_waiters[number], answer = trio.open_memory_channel[str | None](1)
        try:
            self.tell(messages.CopyWanted(number))
            if error := await answer.receive():
                raise Error(error)
        finally:
            del self._copy_waiters[number]

    def copy_held(self, held: messages.CopyHeld) -> None:
        if waiter := self._copy_waiters.get(held.number):
            waiter.send_nowait(held.error)

    def copy_files(self, deputy: HostId) -> None:
        self._to_copy.send_nowait(deputy)

    async def _copy_to(self, deputy: HostId, registry: GroupRegistry) -> messages.ClusterEvent:
        async def send(changes: FolderChanges) -> bool:
            if await registry.count_repairs() != repairs:  # the deputy has the only good copy
                raise Error("files were deleted while they were being copied")
            call = UpdateCopy(self.record.id, self.record.term, deputy, changes)
            return bool(await self._host.peers.call(deputy.name, call))

        mirror = self._mirrors.get(deputy) or Mirror(self._folder, self._host.machine.disk)
        self._mirrors = {deputy: mirror}
        try:
            with trio.fail_after(SECOND_HOST_S):
                repairs = await registry.count_repairs()
                await mirror.update(send)
        except Deposed:
            return messages.Dismissed()
        except (Error, trio.TooSlowError) as error:
            return messages.FilesCopied(str(error) or f"host {deputy.name} does not answer")
        return messages.FilesCopied()
