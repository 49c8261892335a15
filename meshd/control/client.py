"""The blocking client."""

import socket as sockets
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from meshd.control import streams, wire
from meshd.control.address import SocketPath, short_address, socket_path, unreachable
from meshd.control.calls import Calls
from meshd.errors import Error


class Client(Calls[dict[str, Any]]):
    """Connects on first use, and again after a lost connection. Threads take turns.

    With `timeout`, a call raises TimeoutError after that many seconds of silence.
    """

    def __init__(self, socket: SocketPath = None, *, timeout: float | None = None) -> None:
        self._socket: sockets.socket | None = None
        self._path = socket_path(socket)
        self._timeout_s = timeout
        self._turn = threading.Lock()

    def _connect(self) -> sockets.socket:
        self._socket = sock = sockets.socket(sockets.AF_UNIX)
        self._replies = wire.reply_reader()
        try:
            with short_address(self._path) as address:
                sock.connect(address)
        except OSError as error:
            raise unreachable(self._path, error) from None
        sock.settimeout(self._timeout_s)
        return sock

    def _call(self, method: str, **params: Any) -> dict[str, Any]:
        data = wire.request(method, params)
        with self._turn:
            try:
                frame = self._exchange(self._socket or self._connect(), data)
            except BaseException as error:
                self.close()  # a late reply must not be taken for the next call's
                if isinstance(error, ConnectionError):
                    raise wire.hung_up() from None
                raise
        return wire.result_of(method, frame)

    def _exchange(self, sock: sockets.socket, data: bytes) -> Any:
        sock.sendall(data, sockets.MSG_NOSIGNAL)
        while (frame := next(self._replies, None)) is None:
            if not (chunk := sock.recv(wire.CHUNK_BYTES)):
                raise wire.hung_up()
            self._replies.feed(chunk)
        return frame

    def map(
        self, name: str, items: streams.Items, *, attempts: int = 3, priority: int = 0
    ) -> Iterator[Any]:
        """The items' results, in order. An item that has failed raises `meshd.Error`."""
        jobs, options = deque[str](), {"attempts": attempts, "priority": priority}
        try:
            yield from self._run(streams.mapped(name, items, options, jobs))
        finally:
            for call in streams.clearing(jobs):
                with suppress(Error, TimeoutError):
                    self._call(call.method, **call.params)

    def follow(self, name: str, after: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each record that the group pushes, with its number, until the group is done."""
        return self._run(streams.followed(name, after))

    def watch(self, name: str | None = None) -> Iterator[dict[str, Any]]:
        """A group's status, at first and whenever its state, its faults or its metrics change."""
        return self._run(streams.watched(name))

    def _run(self, stream: streams.Stream) -> Iterator[Any]:
        """On a connection of its own, so that its waits hold up no other thread's calls."""
        result = None
        with Client(self._path, timeout=self._timeout_s) as own, suppress(StopIteration):
            while True:
                if type(value := stream.send(result)) is streams.Call:
                    result = own._call(value.method, **value.params)
                else:
                    yield value

    def close(self) -> None:
        """Close the connection. A later call makes a new one."""
        if self._socket:
            self._socket.close()
            self._socket = None

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
