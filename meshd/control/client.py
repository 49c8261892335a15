"""The blocking client."""

import socket as sockets
import threading
from typing import Any, Self

from meshd.control import wire
from meshd.control.address import SocketPath, short_address, socket_path, unreachable
from meshd.control.calls import Calls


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

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
