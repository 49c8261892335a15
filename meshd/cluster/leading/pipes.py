"""A group's pipes to the groups of other leaders. A producer dials each of its consumers.

A connection promises nothing: `core/pipes` numbers the records, and sends them again on the next.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import msgspec
import trio
from msgspec import Struct, msgpack

from meshd.cluster import calls
from meshd.cluster.leading.dependencies import ClusterDependencies
from meshd.cluster.network.interface import Connection, Unreachable
from meshd.cluster.peers import exchange, result_of
from meshd.core import actions, events
from meshd.core.cluster.state import GroupRecord
from meshd.core.pipe_records import Delivery, Receipt
from meshd.core.pipes.topology import find_deadlock, misfit
from meshd.daemon.driver import Driver
from meshd.daemon.plumbing import Plumbing
from meshd.errors import Code, Error, InputError
from meshd.program.manifest import FeedShape, Manifest

_REDIAL_S = 0.2
_LOOK_FOR_DEADLOCK_S = 0.5
_ASKING_S = 2.0


class PipeFacts(Struct, frozen=True):
    manifest: Manifest
    stuck_behind: list[str]
    is_in_full_cycle: bool
    consumed: int
    waiting_records: int


async def ask_about_pipes_of(host: ClusterDependencies, group: GroupRecord) -> PipeFacts | None:
    """None if its leader is out of reach."""
    with trio.move_on_after(_ASKING_S), suppress(Error):
        answer = await host.peers.call(group.leader.name, calls.GetPipeFacts(group.name))
        return msgspec.convert(answer, PipeFacts)
    return None


async def ask_about_pipes(host: ClusterDependencies) -> dict[str, PipeFacts]:
    """Of every group whose leader is in reach."""
    found: dict[str, PipeFacts] = {}

    async def ask(group: GroupRecord) -> None:
        if facts := await ask_about_pipes_of(host, group):
            found[group.name] = facts

    async with trio.open_nursery() as nursery:
        for group in host.membership.state.groups.values():
            nursery.start_soon(ask, group)
    return found


class FarPipes(Plumbing):
    def __init__(self, name: str, host: ClusterDependencies) -> None:
        super().__init__()
        self._name = name
        self._host = host
        self._rewired = trio.Event()
        self._is_stuck = trio.Event()
        self._failed_behind: list[str] = []  # so that the rest of its cycle fails too
        self._to_consumers: dict[str, trio.MemorySendChannel[object]] = {}
        self._to_producers: dict[str, trio.MemorySendChannel[object]] = {}

    @property
    def _driver(self) -> Driver | None:
        return self._wired.get(self._name)

    def facts_of(self, driver: Driver) -> PipeFacts:
        pipes, stuck_behind = driver.group.pipes, driver.group.stuck_behind or self._failed_behind
        consumed = pipes.inbox.consumed if pipes.inbox else 0
        return PipeFacts(
            driver.spec.manifest,
            stuck_behind,
            pipes.is_in_full_cycle,
            consumed,
            pipes.waiting_records,
        )

    def rewire(self, drivers: dict[str, Driver]) -> None:
        self._to_consumers, self._to_producers, self._failed_behind = {}, {}, []
        self._rewired.set()
        self._rewired = trio.Event()
        super().rewire(drivers)

    def post(self, sender: Driver, action: actions.PipeAction) -> None:
        super().post(sender, action)
        match action:
            case _ if sender is not self._driver:
                pass
            case actions.Deliver(consumer, delivery) if consumer in self._to_consumers:
                self._to_consumers[consumer].send_nowait(delivery)
            case actions.SendReceipt(producer, receipt) if producer in self._to_producers:
                self._to_producers[producer].send_nowait(receipt)
            case actions.StuckBehindInboxes():
                self._is_stuck.set()

    async def run(self) -> None:
        """For as long as the term."""
        try:
            while True:
                async with trio.open_nursery() as nursery:
                    if driver := self._driver:
                        nursery.start_soon(self._watch_for_deadlock, driver)
                        for feed in driver.spec.manifest.feed_shapes:
                            if feed.consumer != self._name:
                                nursery.start_soon(self._feed, driver, feed)
                    await self._rewired.wait()
                    nursery.cancel_scope.cancel()
        finally:
            self._wired = {}
            self._rewired.set()

    # As a producer.

    async def _feed(self, driver: Driver, feed: FeedShape) -> None:
        host, complaint = self._host, ""
        while True:
            if not (record := host.membership.state.groups.get(feed.consumer)):
                await host.membership.changed()
                continue
            try:
                with (
                    host.membership.relying_on(record.leader.name),
                    closing(await host.peers.dial(record.leader.name)) as connection,
                ):
                    await self._deliver_on(connection, driver, feed)
            except InputError as refusal:
                if refusal.code is not Code.NOT_FOUND and str(refusal) != complaint:
                    host.log.log(self._name, complaint := str(refusal))
            except Error:
                pass
            await trio.sleep(_REDIAL_S)

    async def _deliver_on(self, connection: Connection, driver: Driver, feed: FeedShape) -> None:
        mine, rewired = self._to_consumers, self._rewired
        first = result_of(await exchange(connection, calls.OpenPipe(self._name, feed)))
        mine[feed.consumer], deliveries = trio.open_memory_channel[object](math.inf)
        try:
            driver.feed([events.Wired(None, {feed.consumer: msgspec.convert(first, Receipt)})])
            await _talk(
                connection, deliveries, rewired.wait,
                lambda frame: driver.feed([events.Receipted(msgpack.decode(frame, type=Receipt))]),
            )  # fmt: skip
        finally:
            del mine[feed.consumer]
            driver.feed([events.Wired(None, {feed.consumer: None})])

    # As a consumer.

    async def take_records(
        self, connection: Connection, opening: calls.OpenPipe, of: Driver
    ) -> None:
        """It raises only before it has answered."""
        name, mine, rewired = opening.producer, self._to_producers, self._rewired
        if reason := misfit(name, opening.feed, of.spec.manifest):
            raise InputError(reason)
        if of is not self._driver or not (inbox := of.group.pipes.inbox):
            raise InputError(f"{self._name} is still starting", Code.NOT_FOUND)

        def count_producers() -> None:
            own = [producer for producer, _ in self._pipes]
            if not rewired.is_set():
                of.feed([events.Wired(tuple(sorted([*own, *mine])), {})])

        def hear(frame: bytes) -> None:
            if mine.get(name) is to_producer and not rewired.is_set():
                of.feed([events.Delivered(msgpack.decode(frame, type=Delivery))])

        to_producer, receipts = trio.open_memory_channel[object](math.inf)
        mine[name] = to_producer
        count_producers()
        try:
            with suppress(Unreachable):
                await connection.send(msgpack.encode(calls.Answer(inbox.receipt_for(name))))
                await _talk(connection, receipts, rewired.wait, hear)
        finally:
            if mine.get(name) is to_producer:
                del mine[name]
                count_producers()

    # Cycles of full inboxes.

    async def _watch_for_deadlock(self, driver: Driver) -> None:
        """Hosts answer at different moments, so a cycle counts once two looks agree."""
        before = None
        while True:
            if not driver.group.stuck_behind:
                self._is_stuck = trio.Event()
                await self._is_stuck.wait()
            await trio.sleep(_LOOK_FOR_DEADLOCK_S)
            facts = await ask_about_pipes(self._host) if driver.group.stuck_behind else {}
            found = find_deadlock({name: it.stuck_behind for name, it in facts.items()})
            names, story = found or ([], "")
            now = {name: facts[name].consumed for name in names}
            if self._name in names and now == before:
                if all(facts[name].is_in_full_cycle for name in names):
                    self._failed_behind = driver.group.stuck_behind
                    driver.feed([events.Abort(Error(story))])
                else:
                    driver.feed([events.InFullCycle()])
            before = now


async def _talk(
    connection: Connection, outgoing: trio.MemoryReceiveChannel[object],
    until: Callable[[], Awaitable[None]], hear: Callable[[bytes], None],
) -> None:  # fmt: skip
    async def speak() -> None:
        with suppress(Unreachable):
            async for message in outgoing:
                await connection.send(msgpack.encode(message))
        nursery.cancel_scope.cancel()

    async def listen() -> None:
        with suppress(Unreachable):
            while True:
                hear(await connection.receive())
                await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(speak)
        nursery.start_soon(listen)
        await until()
        nursery.cancel_scope.cancel()
