"""This host's part in each of the cluster's groups: the loop round `core.cluster.Failover`."""

import math
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from meshd.cluster.calls import UpdateCopy
from meshd.cluster.leading import mirror
from meshd.cluster.leading.dependencies import ClusterDependencies
from meshd.cluster.leading.leader import Leader
from meshd.cluster.leading.readings import ClusterReadings
from meshd.cluster.membership.store import EtcdAway, WriteNotSent
from meshd.cluster.peers import Deposed
from meshd.core.cluster import messages
from meshd.core.cluster.failover import Failover, HostRole, TermFence
from meshd.core.cluster.leadership import SILENCE_S
from meshd.core.cluster.state import GroupRecord
from meshd.daemon.registry import name_taken
from meshd.daemon.service import Daemon
from meshd.errors import Error


class ClusterGroups:
    def __init__(self, host: ClusterDependencies, end_terms: Callable[[str, float], None]) -> None:
        """`end_terms` is given a group's id, and the first of its terms that is not over."""
        self.host = host
        self.readings = ClusterReadings(host, self._daemon_of)
        self.draining = False
        self._end_terms = end_terms
        self._fence = TermFence()
        self._drivers: dict[str, _FailoverDriver] = {}  # by the group's id, as are the locks
        self._file_locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._has_swept = False

    @property
    def leaders(self) -> list[Leader]:
        return [driver.leader for driver in self._drivers.values() if driver.leader]

    def leader_of(self, name: str) -> Leader | None:
        record = self.host.membership.state.groups.get(name)
        driver = self._drivers.get(record.id) if record else None
        leader = driver.leader if driver else None
        return leader if leader and record and leader.record.term == record.term else None

    def _daemon_of(self, name: str) -> Daemon | None:
        leader = self.leader_of(name)
        return leader.dispatcher.daemon if leader and leader.dispatcher else None

    # Following etcd.

    async def follow(self) -> None:
        membership, seen = self.host.membership, None
        while True:
            if (state := membership.state) is seen or not state.revision:
                await membership.changed()
                continue
            if not self._has_swept:
                self._has_swept = True
                for left in sorted(self._groups_folder.glob("*")):
                    self._driver_of(left.name)  # which sets it aside, unless it has a record
            for record in state.groups.values():
                self._driver_of(record.id)
                self.fence_off(record.id, record.term)
            for driver in list(self._drivers.values()):
                driver.tell()
            self.host.peers.close(but=state.hosts.values())
            seen = state

    def _driver_of(self, group_id: str) -> "_FailoverDriver":
        if group_id not in self._drivers:
            driver = self._drivers[group_id] = _FailoverDriver(group_id, self)
            self.host.nursery.start_soon(driver.keep_time)
        return self._drivers[group_id]

    def fence_off(self, group_id: str, term: float) -> None:
        self._fence.raise_to(group_id, term)
        self._end_terms(group_id, term)

    def check_term(self, group_id: str, term: int) -> None:
        if record := self.host.membership.state.by_id.get(group_id):
            self._fence.raise_to(group_id, record.term)
        if not self._fence.admits(group_id, term):
            raise Deposed("the group has another leader now")

    async def create_group(self, record: GroupRecord) -> Leader:
        """Write a new group's record, and lead it."""
        if record.name in self.host.membership.state.groups:
            raise name_taken(record.name)
        return await self._driver_of(record.id).create_group(record)

    async def drain(self) -> None:
        """Leave the deputies as little as possible to redo."""
        self.draining = True

        async def drain(driver: _FailoverDriver) -> None:
            if driver.leader:
                with suppress(Error), driver.leader.serving() as dispatcher:
                    await dispatcher.daemon.registry.drain()
            driver.tell(messages.Dismissed(for_good=True))

        with trio.move_on_after(SILENCE_S):
            async with trio.open_nursery() as nursery:
                for driver in self._drivers.values():
                    nursery.start_soon(drain, driver)

    # Files.

    @property
    def _groups_folder(self) -> Path:
        """One for each cluster, so that joining a wrong etcd clears nothing away."""
        return self.host.folder.path / "groups" / self.host.membership.state.cluster[:64]

    def folder_of(self, group_id: str) -> Path:
        return self._groups_folder / Path(group_id).name

    def files_lock(self, group_id: str) -> trio.Lock:
        """It is held while a deputy's copy of the group's folder changes."""
        return self._file_locks.setdefault(group_id, trio.Lock())

    async def take_copy(self, call: UpdateCopy) -> bool:
        host, lock = self.host, self.files_lock(call.group_id)
        async with lock:
            if not self._has_swept or call.deputy != host.membership.me.holder:
                raise Error(f"host {host.name} has restarted, and is yet to join")
            self.check_term(call.group_id, call.term)
            if (driver := self._drivers.get(call.group_id)) and driver.leader:
                raise Error(
                    f"host {host.name} led the group before, and is still closing its files"
                )
            folder, disk = self.folder_of(call.group_id), host.machine.disk
            return await disk.offload(
                partial(mirror.apply_changes, folder, call.changes, host.folder, disk)
            )

    def discard(self, group_id: str) -> None:
        """Its record has gone."""

        async def remove_files() -> None:
            async with lock:
                if was_unloaded:
                    await offload(partial(shutil.rmtree, folder, ignore_errors=True))
                elif (folder / mirror.STATE).exists():
                    self.host.log.log("meshd", await offload(partial(self._set_aside, folder)))

        folder, offload = self.folder_of(group_id), self.host.machine.disk.offload
        was_unloaded = self._drivers.pop(group_id).was_unloaded
        self.fence_off(group_id, math.inf)
        self.readings.forget(group_id)
        lock = self.files_lock(group_id)
        self.host.nursery.start_soon(remove_files)

    def _set_aside(self, folder: Path) -> str:
        aside = self.host.folder.path / "set-aside" / folder.name
        try:
            aside.parent.mkdir(exist_ok=True)
            folder = folder.rename(aside)
        except OSError:
            pass  # then they stay where they are
        return (
            f"warning: etcd has no record of the group in {folder}, and this host saw no unload. "
            "If etcd was restored from an older backup, bring the group back with "
            f"`meshd serve --state {folder / mirror.STATE}`; if it was unloaded, delete that folder"
        )


class _FailoverDriver:
    def __init__(self, group_id: str, groups: ClusterGroups) -> None:
        self.leader: Leader | None = None
        self.was_unloaded = False
        self._group_id = group_id
        self._groups = groups
        self._host = host = groups.host
        self._failover = Failover(host.membership.me.holder, group_id)
        self._actions: deque[messages.ClusterAction] = deque()
        self._nap = trio.CancelScope()
        self._not_before_s = 0.0  # after a bug, so that it is not repeated without pause
        self._predecessor = ""
        self._created, self._creation = trio.open_memory_channel[messages.GroupCreated](1)

    async def create_group(self, record: GroupRecord) -> Leader:
        self.tell(messages.CreateGroup(record))
        with trio.CancelScope(shield=True):  # whoever wins a record must also load, or give it up
            created = await self._creation.receive()
        if created.error:
            raise Error(created.error)
        if not created.written or not self.leader:
            raise name_taken(record.name)
        return self.leader

    @property
    def _wake_at_s(self) -> float:
        return max(self._failover.wake_at_s, self._not_before_s)

    async def keep_time(self) -> None:
        while self._failover.role is not HostRole.GONE:
            with trio.CancelScope(deadline=self._wake_at_s) as self._nap:
                await trio.sleep_forever()
            if trio.current_time() >= self._wake_at_s:
                self.tell()

    def tell(self, *events: messages.ClusterEvent) -> None:
        """An action may lead straight back here. Its consequences then wait their turn."""
        membership = self._host.membership
        self.was_unloaded |= self._group_id in membership.state.unloaded
        batch = [messages.Observed(membership.state, membership.settled_at_s), *events]
        if self._groups.draining and not self.leader:
            batch.append(messages.Dismissed(for_good=True))
        is_nested = bool(self._actions)
        try:
            self._actions += self._failover.handle(batch, trio.current_time())
            while self._actions and not is_nested:
                self._carry_out(self._actions[0])
                self._actions.popleft()
        except Exception:
            self._host.log.internal_error(self.leader.record.name if self.leader else "meshd")
            if self.leader:
                self.leader.end()  # the next term starts from a clean state
            if not is_nested:
                self._actions.clear()
            self._not_before_s = trio.current_time() + SILENCE_S
        if self._failover.role is HostRole.GONE:
            self._nap.cancel()
        self._nap.deadline = min(self._nap.deadline, self._wake_at_s)

    def _carry_out(self, action: messages.ClusterAction) -> None:
        match action, self.leader:
            case messages.WriteRecord() as write, _:
                self._host.nursery.start_soon(self._write, write)
            case messages.GroupCreated() as created, _:
                self._created.send_nowait(created)
            case messages.StartLeading(record, loading), _:
                self._start_leading(record, loading)
            case messages.DiscardFiles(), _:
                self._groups.discard(self._group_id)
            case messages.StopLeading(), Leader() as leader:
                leader.end()
            case messages.FollowRecord(record), Leader() as leader:
                leader.follow(record)
            case messages.CopyFiles(deputy), Leader() as leader:
                leader.copy_files(deputy)
            case messages.CopyHeld() as held, Leader() as leader:
                leader.copy_held(held)
            case messages.Announce(text), Leader() as leader:
                self._host.log.log(leader.record.name, text)

    async def _write(self, order: messages.WriteRecord) -> None:
        if before := order.state.groups.get(order.name):
            self._predecessor = before.leader.name
        try:
            written = await self._host.membership.change(order.state, order.name, order.record)
        except EtcdAway as error:
            self.tell(
                messages.RecordWritten(False, str(error), not isinstance(error, WriteNotSent))
            )
        else:
            self.tell(messages.RecordWritten(written))

    def _start_leading(self, record: GroupRecord, loading: bool) -> None:
        groups, log = self._groups, self._host.log

        async def lead(leader: Leader) -> None:
            broke = True
            try:
                await leader.run(groups.files_lock(record.id), loading=loading)
                broke = False
            except* Error as errors:
                log.log(record.name, f"cannot lead it: {errors.exceptions[0]}")
            except* Exception:
                log.internal_error(record.name)
            finally:
                self.leader = None
                leader.ended.set()
            self.tell(messages.LeadingEnded(broke))

        if not loading:
            log.log(record.name, f"taking over from host {self._predecessor}")
        groups.fence_off(record.id, record.term)
        folder = groups.folder_of(record.id)
        self.leader = Leader(record, folder, self.tell, groups.readings, self._host)
        self._host.nursery.start_soon(lead, self.leader)
