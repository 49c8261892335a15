"""`reads`, for step programs: other groups' views reach them as a task, at a hold.

A program without steps asks when it likes, so nothing here concerns it.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import trio
from msgspec import msgpack

from meshd.core import events
from meshd.core.status import State
from meshd.daemon.host import Facilities, Host
from meshd.errors import Error, InputError
from meshd.mailbox.tickets import OP_READINGS
from meshd.mailbox.view import MAX_COPY_BYTES, ViewCopy
from meshd.text import name_bytes

_SUPPLY_S = 0.1  # how often a running group is given the views that it reads


def _wants_readings(host: Host) -> bool:
    group = host.group
    over = host.closed or group.state in (State.DONE, State.FAILED)
    return (
        bool(group.spec.manifest.reads)
        and not over
        and (group.has_step or group.state is State.STARTING)
    )


class Readings:
    def __init__(self, shared: Facilities) -> None:
        self._shared = shared
        self._supplied: WeakKeyDictionary[Host, dict[str, ViewCopy]] = WeakKeyDictionary()
        self._followed: set[Host] = set()

    def follow(self, hosts: Collection[Host]) -> None:
        """These are now all the groups that there are."""
        read = {name for host in hosts for name in host.group.spec.manifest.reads}
        for host in hosts:
            host.views.has_readers = host.group.spec.name in read
            if host not in self._followed and _wants_readings(host):
                self._followed.add(host)
                self._shared.nursery.start_soon(self._keep_supplied, host)

    async def supply(self, host: Host) -> None:
        if not host.group.has_step or not _wants_readings(host):
            return
        names = host.group.spec.manifest.reads
        copies = {name: copy for name in names if (copy := self._shared.look_up(name))}
        if sum(len(copy.data) for copy in copies.values()) > MAX_COPY_BYTES:
            raise InputError(f"`reads` may cover at most {name_bytes(MAX_COPY_BYTES)} of views")
        if copies != self._supplied.get(host):
            await host.ask(lambda call: events.Task(call, OP_READINGS, 0, msgpack.encode(copies)))
            self._supplied[host] = copies

    async def _keep_supplied(self, host: Host) -> None:
        complaint = None
        while _wants_readings(host):
            try:
                if host.group.state is State.RUNNING:
                    await self.supply(host)
                    complaint = None
            except Error as error:
                if complaint != (complaint := str(error)) and _wants_readings(host):
                    text = f"going on with old readings: {error}"
                    self._shared.reporter.log(host.group.spec.name, text)
            await trio.sleep(_SUPPLY_S)
        self._followed.remove(host)
