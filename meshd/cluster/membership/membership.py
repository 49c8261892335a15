"""This host's membership, and what it knows of the cluster."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec
import trio

from meshd.cluster.membership.store import EtcdAway, Store, Value
from meshd.cluster.network.interface import Unreachable
from meshd.core.cluster.state import VERSION, ClusterState, GroupRecord, HostRecord
from meshd.daemon.bell import Bell
from meshd.errors import Error

Record = TypeVar("Record", HostRecord, GroupRecord)

LEASE_S = 4
_RENEW_S = 0.8
_SETTLE_S = 2 * _RENEW_S
_SETTLE_AFTER_DOUBT_S = 2.5  # etcd expires leases a little after it has come back
_WITNESSED_S = 60  # how long etcd tells of an unload
_UNLOADED = "/meshd/unloaded/"
_RETRY_S = 0.25
_PREFIX, _ID, _HOSTS, _GROUPS = "/meshd/", "/meshd/id", "/meshd/hosts/", "/meshd/groups/"


class Membership:
    def __init__(self, store: Store, me: HostRecord, boot: str, log: Callable[[str], None]) -> None:
        self.me = me
        self.state = ClusterState()
        self.trouble: str | None = "etcd has not been reached yet"
        self._store = store
        self._boot = boot
        self._log = log
        self._told: set[str] = set()  # the troubles of this outage that the log has had
        self._lease = 0
        self._renewed_s = self._joined_s = self._doubted_s = -math.inf
        self._changed = Bell()
        self._relying: dict[trio.CancelScope, HostRecord] = {}

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stay_a_member)
            while True:
                with suppress(EtcdAway):
                    await self.refresh()
                    before = self.state
                    await self._store.await_change(_PREFIX, before.revision)
                    await self.refresh()
                    if self.state is not before:
                        continue
                await trio.sleep(_RETRY_S)

    async def leave(self) -> None:
        """So that the others need not wait for the lease to run out."""
        if self._lease:
            with suppress(EtcdAway):
                await self._store.revoke(self._lease)

    # Reading.

    async def changed(self, timeout_s: float = math.inf) -> None:
        with trio.move_on_after(timeout_s):
            await self._changed.wait()

    async def refresh(self) -> ClusterState:
        known = self.state
        revision, values = await self._store.read(_PREFIX)
        if _ID not in values and not known.cluster:
            await self._store.swap(_ID, 0, self._boot.encode())
            revision, values = await self._store.read(_PREFIX)
        cluster = values[_ID].data.hex() if _ID in values else ""
        if not cluster or revision < known.revision or known.cluster not in ("", cluster):
            raise EtcdAway(
                "etcd has lost what it held, or is another one; bring back the right one, or "
                "restart the daemons to begin afresh"
            )
        if revision > self.state.revision:
            hosts, groups = _parse(values, _HOSTS, HostRecord), _parse(values, _GROUPS, GroupRecord)
            before = self.state
            self.state = ClusterState(
                revision, cluster, hosts, groups, {k: v.revision for k, v in values.items()},
                frozenset(it.removeprefix(_UNLOADED) for it in values if it.startswith(_UNLOADED)),
            )  # fmt: skip
            self._announce(before)
            for scope, host in self._relying.items():
                if hosts.get(host.holder.name) != host:
                    scope.cancel()
            self._changed.ring()
        return self.state

    @property
    def in_doubt(self) -> bool:
        """Whether our lease may have run out, and others have taken our place."""
        return trio.current_time() > self._renewed_s + LEASE_S - _RENEW_S

    @property
    def settled_at_s(self) -> float:
        """Hosts that lost their leases together come back one by one. So one that has just joined,
        or has itself been out of touch with etcd, does not yet take the others for gone."""
        doubted_s = trio.current_time() if self.in_doubt else self._doubted_s
        return max(self._joined_s + _SETTLE_S, doubted_s + _SETTLE_AFTER_DOUBT_S)

    async def refresh_if_in_doubt(self) -> None:
        """A host that has been paused or cut off looks again before it answers anybody."""
        if self.in_doubt:
            with suppress(EtcdAway):
                await self.refresh()

    @contextmanager
    def relying_on(self, name: str) -> Iterator[HostRecord]:
        """The block ends with Unreachable if the host leaves the cluster."""
        if host := self.state.hosts.get(name):
            with trio.CancelScope() as scope:
                self._relying[scope] = host
                try:
                    yield host
                    return
                finally:
                    del self._relying[scope]
        raise Unreachable(f"host {name} has left the cluster")

    def _announce(self, before: ClusterState) -> None:
        for name in sorted(before.hosts.keys() - self.state.hosts.keys()):
            self._log(f"host {name} has left")
        for name, host in self.state.hosts.items():
            if before.hosts.get(name) != host:
                text = f"host {name} has joined"
                if differences := host.differences(self.me):
                    text += f", but shares no group with this one: its {'; '.join(differences)}"
                elif differences := host.other_libraries(self.me):
                    text += f", and its {'; '.join(differences)}"
                self._log(text)

    # Writing.

    async def change(self, state: ClusterState, name: str, record: GroupRecord | None) -> bool:
        """Write or delete a group's record, unless it has changed since `state`."""
        key, data = _GROUPS + name, msgspec.json.encode(record) if record else None
        if not record and (gone := state.groups.get(name)):
            # A record may also go because etcd was restored. Only this lets hosts delete files.
            await self._store.swap(
                _UNLOADED + gone.id, 0, b"1", await self._store.grant(_WITNESSED_S)
            )
        done = await self._store.swap(key, state.revisions.get(key, 0), data)
        await self.refresh()
        return done

    async def _stay_a_member(self) -> None:
        taken_since_s = math.inf
        while True:
            try:
                asked_s = trio.current_time()
                if not (self._lease and await self._store.renew(self._lease)):
                    self._lease = 0
                    if not await self._join():
                        taken_since_s = min(taken_since_s, asked_s)
                        if asked_s > taken_since_s + 3 * LEASE_S:
                            name = self.me.holder.name
                            raise Error(f"another daemon is host {name}; choose another --host")
                        raise EtcdAway("this host's name is taken until an earlier lease runs out")
                if self.in_doubt and self._renewed_s > -math.inf:
                    self._doubted_s = trio.current_time()
                self._renewed_s, taken_since_s = asked_s, math.inf
                self._note(None)
            except EtcdAway as error:
                self._note(str(error))
            await trio.sleep(_RETRY_S if self.trouble else _RENEW_S)

    async def _join(self) -> bool:
        state, holder = await self.refresh(), self.me.holder
        if holder.name in state.hosts and not state.has(holder):
            return False
        key, lease = _HOSTS + holder.name, await self._store.grant(LEASE_S)
        data = msgspec.json.encode(self.me)
        self._joined_s = trio.current_time()  # now, since the watch may hear of it before we do
        if await self._store.swap(key, state.revisions.get(key, 0), data, lease):
            self._lease, self._joined_s = lease, trio.current_time()
            await self.refresh()
        return bool(self._lease)

    def _note(self, trouble: str | None) -> None:
        if trouble != self.trouble and trouble not in self._told:
            self._log(f"waiting: {trouble}" if trouble else "in touch with etcd")
        self.trouble, self._told = trouble, {*list(self._told)[:16], trouble} if trouble else set()


def _parse(values: dict[str, Value], prefix: str, kind: type[Record]) -> dict[str, Record]:
    records = {}
    for key, value in values.items():
        if key.startswith(prefix):
            try:
                if (version := msgspec.json.decode(value.data)["version"]) != VERSION:
                    raise ValueError(f"it has version {version}, and this meshd reads {VERSION}")
                records[key.removeprefix(prefix)] = msgspec.json.decode(value.data, type=kind)
            except (ValueError, LookupError, TypeError) as error:
                raise EtcdAway(f"cannot read {key} in etcd: {error}") from None
    return records
