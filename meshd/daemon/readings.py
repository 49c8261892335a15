"""`reads`, for step programs: other groups' views reach them as a task, at a hold.

A program without steps asks when it likes, so nothing here concerns it.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import trio
from msgspec import msgpack

from meshd.core import events
from meshd.core.status import State
from meshd.daemon.driver import Driver, DriverDependencies
from meshd.errors import Error, InputError
from meshd.mailbox.tickets import OP_READINGS
from meshd.mailbox.view import MAX_COPY_BYTES, ViewCopy
from meshd.text import name_bytes

_SUPPLY_S = 0.1  # how often a running group is given the views that it reads


def _wants_readings(driver: Driver) -> bool:
    group = driver.group
    over = driver.closed or group.state in (State.DONE, State.FAILED)
    return (
        bool(group.spec.manifest.reads)
        and not over
        and (group.kind.takes_readings or group.state is State.STARTING)
    )


class ReadingsSupply:
    def __init__(self, shared: DriverDependencies) -> None:
        self._shared = shared
        self._supplied: WeakKeyDictionary[Driver, dict[str, ViewCopy]] = WeakKeyDictionary()
        self._followed: set[Driver] = set()

    def follow(self, drivers: Collection[Driver]) -> None:
        """These are now all the groups that there are."""
        read = {name for driver in drivers for name in driver.spec.manifest.reads}
        for driver in drivers:
            driver.views.has_readers = driver.spec.name in read
            if driver not in self._followed and _wants_readings(driver):
                self._followed.add(driver)
                self._shared.nursery.start_soon(self._keep_supplied, driver)

    async def supply(self, driver: Driver) -> None:
        if not driver.group.kind.takes_readings or not _wants_readings(driver):
            return
        names = driver.spec.manifest.reads
        copies = {name: copy for name in names if (copy := self._shared.look_up(name))}
        if sum(len(copy.data) for copy in copies.values()) > MAX_COPY_BYTES:
            raise InputError(f"`reads` may cover at most {name_bytes(MAX_COPY_BYTES)} of views")
        if copies != self._supplied.get(driver):
            data = msgpack.encode(copies)
            await driver.ask(lambda call: events.RunTask(call, OP_READINGS, 0, data))
            self._supplied[driver] = copies

    async def _keep_supplied(self, driver: Driver) -> None:
        complaint = None
        while _wants_readings(driver):
            try:
                if driver.group.state is State.RUNNING:
                    await self.supply(driver)
                    complaint = None
            except Error as error:
                if complaint != (complaint := str(error)) and _wants_readings(driver):
                    text = f"going on with old readings: {error}"
                    self._shared.reporter.log(driver.spec.name, text)
            await trio.sleep(_SUPPLY_S)
        self._followed.remove(driver)
