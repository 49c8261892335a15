"""The trio client."""

import socket as sockets
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any, Self

import trio

from meshd.control import streams, wire
from meshd.control.address import SocketPath, short_address, socket_path, unreachable
from meshd.control.calls import Calls
from meshd.errors import Code, Error

_MAX_IDLE_CONNECTIONS = 8
_CLEARING_S = 5.0
_BACKLOG_WAIT_S, _BACKLOG_RETRY_S = 60.0, 0.02


class AsyncClient(Calls[Coroutine[Any, Any, dict[str, Any]]]):
    """It has the methods of `Client`, to be awaited. Any number of tasks may call at once, and any
    call may be cancelled.

    Each call in flight has a connection to itself, so the client needs no background task, and a
    cancelled `wait` is one that the daemon forgets.
    """

    def __init__(self, socket: SocketPath = None) -> None:
        self._idle: list[trio.SocketStream] = []
        self._path = socket_path(socket)

    async def _connect(self) -> trio.SocketStream:
        """Not `trio.open_unix_socket`, which takes a full backlog for a connection."""
        deadline_s = trio.current_time() + _BACKLOG_WAIT_S
        while True:
            with sockets.socket(sockets.AF_UNIX) as sock:
                sock.setblocking(False)
                try:
                    with short_address(self._path) as address:
                        sock.connect(address)
                    return trio.SocketStream(trio.socket.socket(fileno=sock.detach()))
                except BlockingIOError:
                    pass
                except OSError as error:
                    raise unreachable(self._path, error) from None
            if trio.current_time() > deadline_s:
                raise Error(
                    f"the daemon at {self._path} has accepted no connection for "
                    f"{_BACKLOG_WAIT_S:.0f} s", Code.BUSY,
                )  # fmt: skip
            await trio.sleep(_BACKLOG_RETRY_S)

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

    async def map(
        self, name: str, items: streams.Items, *, attempts: int = 3, priority: int = 0
    ) -> AsyncIterator[Any]:
        """The items' results, in order. An item that has failed raises `meshd.Error`."""
        jobs, options = deque[str](), {"attempts": attempts, "priority": priority}
        try:
            async for result in _Running(self, streams.mapped(name, items, options, jobs)):
                yield result
        finally:
            with trio.move_on_after(_CLEARING_S, shield=True):
                for call in streams.clearing(jobs):
                    with suppress(Error):
                        await self._call(call.method, **call.params)

    def follow(self, name: str, after: int = 0) -> AsyncIterator[tuple[int, bytes]]:
        """Each record that the group pushes, with its number, until the group is done."""
        return _Running(self, streams.followed(name, after))

    def watch(self, name: str | None = None) -> AsyncIterator[dict[str, Any]]:
        """A group's status, at first and whenever its state, its faults or its metrics change."""
        return _Running(self, streams.watched(name))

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


class _Running(AsyncIterator[Any]):
    """Unlike a generator, it needs no closing, and goes on after a wait that was cancelled."""

    def __init__(self, client: AsyncClient, stream: streams.Stream) -> None:
        self._client = client
        self._stream = stream
        self._call: streams.Call | None = None

    async def __anext__(self) -> Any:
        while True:
            call = self._call
            result = await self._client._call(call.method, **call.params) if call else None
            self._call = None
            try:
                value = self._stream.send(result)
            except StopIteration:
                raise StopAsyncIteration from None
            if type(value) is not streams.Call:
                return value
            self._call = value

    async def aclose(self) -> None:
        self._stream.close()
        await trio.lowlevel.checkpoint()
