"""A TLS connection to another host, under trio."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from meshd.cluster.network import Unreachable
from meshd.cluster.wire import Wire


@contextmanager
def as_unreachable(who: str) -> Iterator[None]:
    try:
        yield
    except (OSError, trio.ClosedResourceError, trio.TooSlowError) as error:
        raise Unreachable(f"cannot reach {who}: {str(error) or 'no answer in time'}") from None


class TlsConnection:
    def __init__(self, wire: Wire, who: str) -> None:
        self.wire: Wire | None = wire  # until it is closed, or a courier has it
        self._who = who

    def _own(self) -> Wire:
        if not self.wire:
            raise ConnectionError("the connection is closed")
        return self.wire

    @property
    def idle(self) -> bool:
        with suppress(OSError):
            (wire := self._own()).fill()
            wire.decrypt()
            return not wire.frames
        return False

    async def shake_hands(self) -> None:
        wire = self._own()
        while not wire.shake_hands():
            await self._flush(wire)
            await trio.lowlevel.wait_readable(wire.socket)
            wire.fill()
        await self._flush(wire)
        wire.decrypt()

    async def _flush(self, wire: Wire) -> None:
        while not wire.flush():
            await trio.lowlevel.wait_writable(wire.socket)

    async def send(self, frame: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        with as_unreachable(self._who):
            (wire := self._own()).push(frame)
            await self._flush(wire)

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        with as_unreachable(self._who):
            while not (wire := self._own()).frames:
                await trio.lowlevel.wait_readable(wire.socket)
                wire.fill()
                wire.decrypt()
            return bytes(wire.frames.popleft())

    def close(self) -> None:
        wire, self.wire = self.wire, None
        if wire:
            trio.lowlevel.notify_closing(wire.socket)
            wire.socket.close()
