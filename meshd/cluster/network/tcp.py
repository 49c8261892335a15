"""The real network. One port takes both the daemons' connections, by mutual TLS, and the lines."""

import os
import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

import trio

from meshd.cluster.network import certs
from meshd.cluster.network.connection import TlsConnection, as_unreachable
from meshd.cluster.network.interface import CONNECT_S, Connection, Line, LineId, Unreachable
from meshd.cluster.network.tls import TlsSocket
from meshd.control.tcp import split

MAX_STRANGERS = 256  # connections that have yet to say who they are; one more drops the oldest
_LINE = b"meshd line "  # no TLS handshake begins so
_OPENING_BYTES = 128
_ACCEPTED = b"!"


class _TcpLine:
    def __init__(self, sock: socket.socket, network: "TcpNetwork") -> None:
        """It has no limit on unacknowledged data, since its reader may compute for hours."""
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        self.fileno = sock.fileno
        self._socket = sock
        self._network = network

    def accept(self) -> None:
        with suppress(OSError):  # `wait_broken` will tell
            self._socket.send(_ACCEPTED, socket.MSG_NOSIGNAL)

    async def wait_broken(self) -> None:
        await self._network.wait_for_hang_up(self.fileno())

    def close(self) -> None:
        self._socket.close()


class TcpNetwork:
    def __init__(self, listener: socket.socket, tls_folder: Path, *, encrypts: bool = True) -> None:
        self.line_security = os.fsencode(tls_folder.absolute()), encrypts
        self._listener = listener
        self._server = certs.context(tls_folder, server_side=True)
        self._client = certs.context(tls_folder, server_side=False)
        self._strangers: dict[trio.CancelScope, None] = {}
        self._hang_ups = select.epoll()  # unlike trio's, it is deaf to the members' data
        self._broken: dict[int, trio.Event] = {}

    def close(self) -> None:
        self._hang_ups.close()

    async def serve(
        self, handle: Callable[[Connection], Awaitable[None]],
        handle_line: Callable[[Line, LineId], Awaitable[None]],
    ) -> None:  # fmt: skip
        async def greet(stream: trio.SocketStream) -> None:
            sock = socket.socket(fileno=stream.socket.detach())
            sock.setblocking(False)
            with sock, suppress(Unreachable), as_unreachable("a peer"):
                match await self._admit(sock):
                    case TlsConnection() as connection:
                        with closing(connection):
                            await handle(connection)
                    case LineId() as line_id:
                        await handle_line(_TcpLine(sock, self), line_id)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._tell_of_hang_ups)
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener))
            await trio.serve_listeners(greet, [listener])

    async def _admit(self, sock: socket.socket) -> TlsConnection | LineId | None:
        if len(self._strangers) >= MAX_STRANGERS:
            self._strangers.pop(oldest := next(iter(self._strangers)))
            oldest.cancel()
        with trio.move_on_after(CONNECT_S) as patience:
            self._strangers[patience] = None
            try:
                await trio.lowlevel.wait_readable(sock)
                if sock.recv(1, socket.MSG_PEEK) == _LINE[:1]:
                    return _line_id_in(await _receive(sock, _OPENING_BYTES))
                connection = TlsConnection(
                    TlsSocket(sock, self._server, server_side=True), "a peer"
                )
                await connection.shake_hands()
                return connection
            finally:
                self._strangers.pop(patience, None)
        return None

    async def dial(self, address: str) -> TlsConnection:
        with as_unreachable(address), trio.fail_after(CONNECT_S):
            sock = await _open_socket(address)
            try:
                connection = TlsConnection(
                    TlsSocket(sock, self._client, server_side=False), address
                )
                await connection.shake_hands()
            except BaseException:
                sock.close()
                raise
            return connection

    async def dial_line(self, address: str, line_id: LineId) -> Line:
        with as_unreachable(address), trio.fail_after(2 * CONNECT_S):
            sock = await _open_socket(address)
            try:
                opening = _LINE + " ".join(map(str, line_id)).encode()
                sock.send(opening.ljust(_OPENING_BYTES), socket.MSG_NOSIGNAL)
                if await _receive(sock, 1) != _ACCEPTED:
                    raise ConnectionError("it is no meshd")
                return _TcpLine(sock, self)
            except BaseException:
                sock.close()
                raise

    async def wait_for_hang_up(self, fd: int) -> None:
        self._broken[fd] = trio.Event()
        self._hang_ups.register(fd, select.EPOLLRDHUP | select.EPOLLONESHOT)
        try:
            await self._broken[fd].wait()
        finally:
            self._hang_ups.unregister(fd)
            del self._broken[fd]

    async def _tell_of_hang_ups(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._hang_ups)
            for fd, _ in self._hang_ups.poll(0):
                self._broken[fd].set()


async def _open_socket(address: str) -> socket.socket:
    stream = await trio.open_tcp_stream(*split(address, "--advertise"))
    (sock := socket.socket(fileno=stream.socket.detach())).setblocking(False)
    return sock


async def _receive(sock: socket.socket, count: int) -> bytes:
    """No more than that, since what follows is the members'."""
    data = b""
    while len(data) < count:
        await trio.lowlevel.wait_readable(sock)
        if not (more := sock.recv(count - len(data))):
            raise ConnectionError("the other end closed the connection")
        data += more
    return data


def _line_id_in(opening: bytes) -> LineId | None:
    with suppress(ValueError):
        epoch_id, source, target = opening.removeprefix(_LINE).decode().split()
        return LineId(epoch_id, int(source), int(target))
    return None
