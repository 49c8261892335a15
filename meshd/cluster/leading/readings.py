"""`reads` in a cluster: the views of other groups, wherever those are led."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
import trio

from meshd.cluster.calls import GetView
from meshd.cluster.leading.dependencies import ClusterDependencies
from meshd.cluster.membership.membership import LEASE_S
from meshd.core.cluster.state import GroupRecord
from meshd.daemon.service import Daemon
from meshd.errors import Error, InputError
from meshd.mailbox.view import ViewCopy


class ClusterReadings:
    def __init__(
        self, host: ClusterDependencies, daemon_of: Callable[[str], Daemon | None]
    ) -> None:
        """`daemon_of` knows the groups that this host leads."""
        self._host = host
        self._daemon_of = daemon_of
        self._copies: dict[str, ViewCopy | str] = {}  # or why it was refused; by the group's id

    def view_of(self, name: str) -> ViewCopy | None:
        if daemon := self._daemon_of(name):
            for entry in daemon.registry.entries.values():
                entry.driver.views.has_readers = True
            return daemon.view_of(name)
        record = self._host.membership.state.groups.get(name)
        copy = self._copies.get(record.id) if record else None
        if isinstance(copy, str):
            raise InputError(copy)
        return copy

    async def fetch(self, names: Iterable[str]) -> None:
        """A copy that cannot be had stays as it was."""
        for name in sorted(set(names)):
            record = self._host.membership.state.groups.get(name)
            if record and not self._daemon_of(name):
                with suppress(Error), trio.move_on_after(LEASE_S):
                    await self._fetch(record)

    async def _fetch(self, record: GroupRecord) -> None:
        try:
            copy = await self._host.peers.call(record.leader.name, GetView(record.name))
        except InputError as refusal:
            self._copies[record.id] = str(refusal)
        else:
            if copy:
                self._copies[record.id] = msgspec.convert(copy, ViewCopy)

    def forget(self, group_id: str) -> None:
        self._copies.pop(group_id, None)
