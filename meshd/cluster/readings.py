"""`reads` in a cluster: the views of other groups, wherever those are led."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import trio

from meshd.cluster import messages
from meshd.cluster.directory import LEASE_S
from meshd.cluster.records import GroupRecord
from meshd.errors import Error, InputError
from meshd.mailbox.view import ViewCopy

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster
    from meshd.cluster.lead import Lead

_FETCH_S = 0.1
_LOOK_S = 1.0  # for whether an upgrade has brought `reads`


class Readings:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._copies: dict[str, ViewCopy | str] = {}  # or why it was refused; by the group's id

    def view_of(self, name: str) -> ViewCopy | None:
        if (lead := self._cluster.lead_of(name)) and lead.dispatcher:
            for seat in lead.dispatcher.seats():
                seat.driver.views.has_readers = True
            return lead.dispatcher.daemon.view_of(name)
        record = self._cluster.directory.census.groups.get(name)
        copy = self._copies.get(record.id) if record else None
        if isinstance(copy, str):
            raise InputError(copy)
        return copy

    async def fetch(self, names: Iterable[str]) -> None:
        """A copy that cannot be had stays as it was."""
        cluster = self._cluster
        for name in sorted(set(names)):
            if (record := cluster.directory.census.groups.get(name)) and not cluster.lead_of(name):
                with suppress(Error), trio.move_on_after(LEASE_S):
                    await self._fetch(record)

    async def _fetch(self, record: GroupRecord) -> None:
        try:
            copy = await self._cluster.peers.call(record.leader.name, messages.GetView(record.name))
        except InputError as refusal:
            self._copies[record.id] = str(refusal)
        else:
            if copy:
                self._copies[record.id] = msgspec.convert(copy, ViewCopy)

    def forget(self, group_id: str) -> None:
        self._copies.pop(group_id, None)

    async def keep_fresh(self, lead: "Lead") -> None:
        while not lead.ended.is_set():
            await self.fetch(lead.reads)
            with trio.move_on_after(_FETCH_S if lead.reads or lead.loading else _LOOK_S):
                await lead.ended.wait()
