"""A TLS connection to another host, under trio."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from meshd.cluster.network.interface import Unreachable
from meshd.cluster.network.tls import TlsSocket


@contextmanager
def as_unreachable(who: str) -> Iterator[None]:
    try:
        yield
    except (OSError, trio.ClosedResourceError, trio.TooSlowError) as error:
        unreachable = Unreachable(f"cannot reach {who}: {str(error) or 'no answer in time'}")
        unreachable.was_closed = isinstance(error, ConnectionError)
        raise unreachable from None


class TlsConnection:
    def __init__(self, tls: TlsSocket, who: str) -> None:
        self.tls: TlsSocket | None = tls  # until it is closed
        self._who = who

    def _own(self) -> TlsSocket:
        if not self.tls:
            raise ConnectionError("the connection is closed")
        return self.tls

    @property
    def own_ip(self) -> str:
        return str(self._own().socket.getsockname()[0])

    @property
    def idle(self) -> bool:
        with suppress(OSError):
            (tls := self._own()).fill()
            tls.decrypt()
            return not tls.frames
        return False

    async def shake_hands(self) -> None:
        tls = self._own()
        while not tls.shake_hands():
            await self._flush(tls)
            await trio.lowlevel.wait_readable(tls.socket)
            tls.fill()
        await self._flush(tls)
        tls.decrypt()

    async def _flush(self, tls: TlsSocket) -> None:
        while not tls.flush():
            await trio.lowlevel.wait_writable(tls.socket)

    async def send(self, frame: bytes) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        with as_unreachable(self._who):
            (tls := self._own()).push(frame)
            await self._flush(tls)

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        with as_unreachable(self._who):
            while not (tls := self._own()).frames:
                await trio.lowlevel.wait_readable(tls.socket)
                tls.fill()
                tls.decrypt()
            return bytes(tls.frames.popleft())

    def close(self) -> None:
        tls, self.tls = self.tls, None
        if tls:
            trio.lowlevel.notify_closing(tls.socket)
            tls.socket.close()
