"""The real network: mutual TLS over TCP."""

import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from meshd.cluster.network.connection import TlsConnection, as_unreachable
from meshd.cluster.network.interface import CONNECT_S, Connection, Unreachable
from meshd.cluster.network.tls import TlsSocket
from meshd.cluster.network.transport import ThreadTransport
from meshd.control.tcp import split
from meshd.relay.frames import FrameRelay

MAX_STRANGERS = 64  # connections that have yet to show a certificate; one more drops the oldest


class TcpNetwork:
    def __init__(self, listener: socket.socket, server: ssl.SSLContext, client: ssl.SSLContext):
        self._listener = listener
        self._server, self._client = server, client
        self._strangers: dict[TlsConnection, None] = {}

    async def serve(self, handle: Callable[[Connection], Awaitable[None]]) -> None:
        async def greet(stream: trio.SocketStream) -> None:
            with suppress(Unreachable), as_unreachable("a peer"):
                sock = socket.socket(fileno=stream.socket.detach())
                connection = TlsConnection(
                    TlsSocket(sock, self._server, server_side=True), "a peer"
                )
                try:
                    await self._admit(connection)
                    await handle(connection)
                finally:
                    connection.close()

        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener))
        await trio.serve_listeners(greet, [listener])

    async def _admit(self, connection: TlsConnection) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            next(iter(self._strangers)).close()
        self._strangers[connection] = None
        try:
            with trio.fail_after(CONNECT_S):
                await connection.shake_hands()
        finally:
            del self._strangers[connection]

    async def dial(self, address: str) -> TlsConnection:
        with as_unreachable(address), trio.fail_after(CONNECT_S):
            stream = await trio.open_tcp_stream(*split(address, "--advertise"))
            sock = socket.socket(fileno=stream.socket.detach())
            connection = TlsConnection(TlsSocket(sock, self._client, server_side=False), address)
            try:
                await connection.shake_hands()
            except BaseException:
                connection.close()
                raise
            return connection

    def start_transport(self, frame_relay: FrameRelay) -> ThreadTransport:
        return ThreadTransport(frame_relay)
