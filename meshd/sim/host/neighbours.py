"""Stand-ins for the groups at the far ends of a program's pipes. They outlive the daemon.

They are written apart from `core/pipes/`, so that they can tell when that is wrong.
"""

import trio

from meshd.core import actions, events
from meshd.core.pipe_records import Delivery, Receipt, Run
from meshd.daemon.bell import Bell
from meshd.daemon.driver import Driver
from meshd.daemon.plumbing import Plumbing
from meshd.sim.record import Sign
from meshd.sim.world.world import HostLife, World

PRODUCER = "stand-in"
_ROOM = 8
_BURST = 5
_SLOW_S = 0.03  # long enough for the producer to be brought to a hold
_SLOW_SHARE = 0.1


def record_with(number: int, size_bytes: int) -> bytes:
    return number.to_bytes(size_bytes, "little")


class Neighbours(Plumbing):
    """For one life of the daemon."""

    def __init__(self, world: World, life: HostLife) -> None:
        super().__init__()
        self._world = world
        self._life = life
        self._driver: Driver | None = None
        self._news = Bell()
        self._owed: set[str] = set()  # the consumers that have yet to send a receipt
        self._sent = self._room = 0

    def rewire(self, drivers: dict[str, Driver]) -> None:
        manifest = self._world.subject.spec.manifest
        driver = next((it for it in drivers.values() if it.opened.is_set()), None)
        if driver and manifest.has_pipes:
            record = self._world.record  # its journal may lack the last receipts, as a real one's
            self._sent = record.received_through = max(0, record.received_through - _BURST)
            self._driver = driver
            receipts = {name: self._receipt(name) for name in driver.group.pipes.outbox.feeds}
            driver.feed([events.Wired((PRODUCER,), dict(receipts))])
            if inbox := driver.group.pipes.inbox:
                self._take_receipt(inbox.receipt_for(PRODUCER))

    def post(self, sender: Driver, action: actions.PipeAction) -> None:
        if sender is self._driver and self._life.alive:
            if isinstance(action, actions.Deliver):
                self._take_delivery(action.consumer, action.delivery)
            elif isinstance(action, actions.SendReceipt):
                self._take_receipt(action.receipt)

    # As its consumers.

    def _receipt(self, consumer: str) -> Receipt:
        record = self._world.record
        through = max(record.delivered.get(consumer, ()), default=0)
        return Receipt(consumer, record.producer_id, through, _ROOM, None)

    def _take_delivery(self, consumer: str, delivery: Delivery) -> None:
        world, had = self._world, self._world.record.delivered.setdefault(consumer, {})
        if world.record.producer_id not in (None, delivery.id):
            world.end(Sign.BROKEN, "the producer came back as another")
        world.record.producer_id, newest = delivery.id, max(had, default=0)
        for run in delivery.runs:
            for number, data in enumerate(run.records(), run.first):
                if number <= newest and had.get(number) != data:
                    world.end(Sign.BROKEN, f"record {number} changed after it had left")
                had[number] = data
        self._owed.add(consumer)
        self._news.ring()

    # As its producer.

    def _take_receipt(self, receipt: Receipt) -> None:
        record = self._world.record
        record.received_through = max(record.received_through, receipt.through)
        self._sent, self._room = max(self._sent, receipt.through), receipt.room
        self._news.ring()

    def offer(self, through: int) -> None:
        """It has so many records to send."""
        self._world.record.offered = through
        self._news.ring()

    @property
    def _sendable(self) -> int:
        record = self._world.record
        on_their_way = self._sent - record.received_through
        return min(record.offered - self._sent, self._room - on_their_way, _BURST)

    async def run(self) -> None:
        world = self._world
        while True:
            while not self._driver or not (self._owed or self._sendable > 0):
                await self._news.wait()
            is_slow = world.plan.pace.jitter and world.chance() < _SLOW_SHARE
            await trio.sleep(_SLOW_S if is_slow else world.stretch(world.plan.pace.step_s))
            owed, self._owed = sorted(self._owed), set()
            self._driver.feed([events.Receipted(self._receipt(name)) for name in owed])
            if (count := self._sendable) > 0:
                self._send(self._driver, 1 + int(world.chance() * count))

    def _send(self, driver: Driver, count: int) -> None:
        if shape := driver.spec.manifest.inbox_shape:
            after, self._sent = self._sent, self._sent + count
            numbers = range(after + 1, self._sent + 1)
            data = b"".join(record_with(number, shape.record_bytes) for number in numbers)
            delivered, run = self._world.record.received_through, Run(after + 1, count, None, data)
            driver.feed([events.Delivered(Delivery(PRODUCER, PRODUCER, delivered, after, [run]))])
