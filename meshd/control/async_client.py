"""The trio client."""

from collections.abc import Coroutine
from typing import Any, Self

import trio

from meshd.control import wire
from meshd.control.address import SocketPath, short_address, socket_path, unreachable
from meshd.control.calls import Calls

_MAX_IDLE_CONNECTIONS = 8


class AsyncClient(Calls[Coroutine[Any, Any, dict[str, Any]]]):
    """Any number of tasks may call at once, and any call may be cancelled.

    Each call in flight has a connection to itself, so the client needs no background task, and a
    cancelled `wait` is one that the daemon forgets.
    """

    def __init__(self, socket: SocketPath = None) -> None:
        self._idle: list[trio.SocketStream] = []
        self._path = socket_path(socket)

    async def _connect(self) -> trio.SocketStream:
        try:
            with short_address(self._path) as address:
                return await trio.open_unix_socket(address)
        except OSError as error:
            raise unreachable(self._path, error) from None

    async def _call(self, method: str, **params: Any) -> dict[str, Any]:
        data, replies = wire.request(method, params), wire.reply_reader()
        stream = self._idle.pop() if self._idle else await self._connect()
        try:
            await stream.send_all(data)
            while (frame := next(replies, None)) is None:
                if not (chunk := await stream.receive_some(wire.CHUNK_BYTES)):
                    raise trio.BrokenResourceError
                replies.feed(chunk)
        except BaseException as error:
            stream.socket.close()
            if isinstance(error, trio.BrokenResourceError):
                self._close_idle()  # they lead to the same dead daemon
                raise wire.hung_up() from None
            raise
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(stream)
        else:
            stream.socket.close()
        return wire.result_of(method, frame)

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    __del__ = _close_idle

    async def aclose(self) -> None:
        self._close_idle()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
