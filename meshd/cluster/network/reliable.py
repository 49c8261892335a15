"""Messages in order and exactly once, over any number of connections, one after another.

Each end counts what it has received, and keeps what the other has not counted.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio
from msgspec import msgpack

from meshd.cluster.network.interface import Connection, Unreachable

Incoming = TypeVar("Incoming")

_COUNT_BYTES = 8
_CONFIRM_EVERY = 16  # messages, when nothing travels the other way
_LARGE_BYTES = 64 << 10  # after such a message, other tasks get a turn


class ReliableConnection(Generic[Incoming]):
    def __init__(self, incoming: Any, hear: Callable[[Incoming], None]) -> None:
        self.received = 0
        self._decoder = msgpack.Decoder(incoming)
        self._hear = hear
        self._unsent: deque[Iterator[object]] = deque()
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = 0
        self._more = trio.Event()
        self._talking = trio.CancelScope()

    @property
    def backlog(self) -> int:
        return len(self._unsent) + len(self._unconfirmed)

    def send(self, message: object) -> None:
        self.send_each(iter([message]))

    def send_each(self, messages: Iterator[object]) -> None:
        """Each is made only when its turn has come, so they may add up to much memory."""
        self._unsent.append(messages)
        self._more.set()

    def drop_unsent(self) -> None:
        self._unsent.clear()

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
                if sent - self._confirmed < len(self._unconfirmed) or self._encode_next():
                    message, sent = self._unconfirmed[sent - self._confirmed], sent + 1
                elif self.received >= told + _CONFIRM_EVERY:
                    message = b""
                else:
                    self._more = trio.Event()
                    await self._more.wait()
                    continue
                told = self.received
                await connection.send(told.to_bytes(_COUNT_BYTES, "little") + message)
                if len(message) >= _LARGE_BYTES:
                    await trio.lowlevel.checkpoint()
        scope.cancel()

    def _encode_next(self) -> bool:
        while self._unsent:
            if (message := next(self._unsent[0], None)) is not None:
                self._unconfirmed.append(msgpack.encode(message))
                return True
            self._unsent.popleft()
        return False

    def _confirm(self, count: int) -> None:
        while self._confirmed < count:
            self._unconfirmed.popleft()
            self._confirmed += 1
