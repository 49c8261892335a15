"""Messages between a leader and an outpost: in order and exactly once, over any number of
connections. Each end counts what it has received, and keeps what the other has not counted."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio
from msgspec import msgpack

from meshd.cluster.network import Connection, Unreachable

Incoming = TypeVar("Incoming")

_COUNT_BYTES = 8


class Line(Generic[Incoming]):
    def __init__(self, incoming: Any, hear: Callable[[Incoming], None]) -> None:
        self.received = 0
        self._decoder = msgpack.Decoder(incoming)
        self._hear = hear
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = 0
        self._more = trio.Event()
        self._talking = trio.CancelScope()

    @property
    def backlog(self) -> int:
        return len(self._unconfirmed)

    def send(self, message: object) -> None:
        self._unconfirmed.append(msgpack.encode(message))
        self._more.set()

    def hang_up(self) -> None:
        self._talking.cancel()

    async def talk(self, connection: Connection, their_count: int) -> None:
        """Until the connection breaks, or `hang_up`."""
        self._confirm(their_count)
        async with trio.open_nursery() as nursery:
            self._talking = scope = nursery.cancel_scope
            nursery.start_soon(self._speak, connection, scope)
            with suppress(Unreachable):
                while (frame := await connection.receive()) and not scope.cancel_called:
                    self._confirm(int.from_bytes(frame[:_COUNT_BYTES], "little"))
                    if message := memoryview(frame)[_COUNT_BYTES:]:
                        self.received += 1
                        self._more.set()
                        self._hear(self._decoder.decode(message))
            scope.cancel()

    async def _speak(self, connection: Connection, scope: trio.CancelScope) -> None:
        sent, told = self._confirmed, self.received
        with suppress(Unreachable):
            while True:
                if sent - self._confirmed < len(self._unconfirmed):
                    message, sent = self._unconfirmed[sent - self._confirmed], sent + 1
                elif self.received >= told + 16:
                    message = b""  # only the count, so that a one-sided talk does not pile up
                else:
                    self._more = trio.Event()
                    await self._more.wait()
                    continue
                told = self.received
                await connection.send(told.to_bytes(_COUNT_BYTES, "little") + message)
        scope.cancel()

    def _confirm(self, count: int) -> None:
        while self._confirmed < count:
            self._unconfirmed.popleft()
            self._confirmed += 1
