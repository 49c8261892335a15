"""A model of etcd: keys with revisions, and leases."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import trio

from meshd.cluster.membership.store import CALL_S, EtcdAway, Value
from meshd.sim.cluster.network import Switch

Result = TypeVar("Result")

_ONE_WAY_S = 0.0005
_TICK_S = 0.5


class ModelEtcd:
    def __init__(self) -> None:
        self.revision = 1
        self.values: dict[str, Value] = {}
        self.away_until_s = 0.0
        self.changed = trio.Event()
        self.leases: dict[int, tuple[float, int]] = {}  # each one's last renewal, and its TTL
        self.lease_ids = itertools.count(1)
        self._leased: dict[str, int] = {}

    async def expire_leases(self) -> None:
        """After a restart, etcd gives each lease its whole time again."""
        while True:
            await trio.sleep(_TICK_S)
            for lease, (renewed_s, ttl_s) in list(self.leases.items()):
                if trio.current_time() > max(renewed_s, self.away_until_s) + ttl_s:
                    self.revoke(lease)

    def revoke(self, lease: int) -> None:
        self.leases.pop(lease, None)
        for key in [key for key, its in self._leased.items() if its == lease]:
            self.write(key, None, 0)

    def write(self, key: str, data: bytes | None, lease: int) -> None:
        self.revision += 1
        self._leased[key] = lease
        if data is None:
            self.values.pop(key, None)
        else:
            self.values[key] = Value(data, self.revision)
        self.changed.set()
        self.changed = trio.Event()


class SimulatedStore:
    """etcd, as one host reaches it. A request can take effect and its answer be lost."""

    def __init__(self, etcd: ModelEtcd, switch: Switch, host: str) -> None:
        self._etcd = etcd
        self._switch = switch
        self._host = host

    async def _travel(self) -> None:
        await trio.sleep(_ONE_WAY_S)
        if trio.current_time() < self._etcd.away_until_s:
            raise EtcdAway("etcd is away")
        if not self._switch.joins(self._host):
            await trio.sleep(CALL_S)
            raise EtcdAway("etcd is out of reach")

    async def _call(self, act: Callable[[], Result]) -> Result:
        await self._travel()
        result = act()
        await self._travel()
        return result

    async def read(self, prefix: str) -> tuple[int, dict[str, Value]]:
        def act() -> tuple[int, dict[str, Value]]:
            values = sorted(self._etcd.values.items())
            return self._etcd.revision, {key: it for key, it in values if key.startswith(prefix)}

        return await self._call(act)

    async def await_change(self, prefix: str, revision: int) -> None:
        if self._etcd.revision == revision:
            await self._etcd.changed.wait()

    async def swap(self, key: str, revision: int, data: bytes | None, lease: int = 0) -> bool:
        def act() -> bool:
            if lease and lease not in self._etcd.leases:
                raise EtcdAway("requested lease not found")
            if unchanged := self._etcd.values.get(key, Value(b"", 0)).revision == revision:
                self._etcd.write(key, data, lease)
            return unchanged

        return await self._call(act)

    async def grant(self, ttl_s: int) -> int:
        lease = next(self._etcd.lease_ids)
        await self._call(lambda: self._etcd.leases.update({lease: (trio.current_time(), ttl_s)}))
        return lease

    async def renew(self, lease: int) -> bool:
        def act() -> bool:
            if known := self._etcd.leases.get(lease):
                self._etcd.leases[lease] = trio.current_time(), known[1]
            return bool(known)

        return await self._call(act)

    async def revoke(self, lease: int) -> None:
        await self._call(lambda: self._etcd.revoke(lease))
