"""The real network: mutual TLS over TCP."""

import os
import select
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import trio

from meshd.cluster.network import Connection, Unreachable
from meshd.cluster.wire import Wire
from meshd.relay.frames import Carrier

MAX_STRANGERS = 64  # connections that have yet to show a certificate; one more drops the oldest
_CONNECT_S = 3.0


@contextmanager
def _as_unreachable(who: str) -> Iterator[None]:
    try:
        yield
    except (OSError, trio.ClosedResourceError, trio.TooSlowError) as error:
        raise Unreachable(f"cannot reach {who}: {error or 'no answer in time'}") from None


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
        with _as_unreachable(self._who):
            (wire := self._own()).push(frame)
            await self._flush(wire)

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        with _as_unreachable(self._who):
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


class TcpNetwork:
    def __init__(self, listener: socket.socket, server: ssl.SSLContext, client: ssl.SSLContext):
        self._listener = listener
        self._server, self._client = server, client
        self._strangers: dict[TlsConnection, None] = {}

    async def serve(self, handle: Callable[[Connection], Awaitable[None]]) -> None:
        async def greet(stream: trio.SocketStream) -> None:
            with suppress(Unreachable), _as_unreachable("a peer"):
                sock = socket.socket(fileno=stream.socket.detach())
                connection = TlsConnection(Wire(sock, self._server, server_side=True), "a peer")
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
            with trio.fail_after(_CONNECT_S):
                await connection.shake_hands()
        finally:
            del self._strangers[connection]

    async def dial(self, address: str) -> TlsConnection:
        host, _, port = address.rpartition(":")
        with _as_unreachable(address), trio.fail_after(_CONNECT_S):
            stream = await trio.open_tcp_stream(host.strip("[]"), int(port))
            sock = socket.socket(fileno=stream.socket.detach())
            connection = TlsConnection(Wire(sock, self._client, server_side=False), address)
            try:
                await connection.shake_hands()
            except BaseException:
                connection.close()
                raise
            return connection

    def start_courier(self, carrier: Carrier) -> "ThreadCourier":
        return ThreadCourier(carrier)


@dataclass
class _Route:
    wire: Wire
    ranks: Collection[int]
    ended: trio.Event = field(default_factory=trio.Event)
    blocked: bool = False


class ThreadCourier:
    """A round must not wait for the daemon's loop, so one thread has all of an epoch's sockets."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self._wake_fd = carrier.links.wake_fd
        self._new: SimpleQueue[_Route] = SimpleQueue()
        self._routes: dict[int, _Route] = {}
        self._poll = select.poll()
        self._poll.register(self._wake_fd, select.POLLIN)
        self._closing = False
        self._trio = trio.lowlevel.current_trio_token()
        self._thread = threading.Thread(target=self._run, name="meshd-courier", daemon=True)
        self._thread.start()

    async def use(self, connection: Connection, ranks: Collection[int]) -> None:
        if isinstance(connection, TlsConnection) and connection.wire and not self._closing:
            route, connection.wire = _Route(connection.wire, ranks), None
            self._new.put(route)
            os.eventfd_write(self._wake_fd, 1)
            await route.ended.wait()

    def close(self) -> None:
        self._closing = True
        os.eventfd_write(self._wake_fd, 1)
        self._thread.join()
        self._adopt()
        for fd in list(self._routes):
            self._drop(fd)

    def _run(self) -> None:
        while not self._closing:
            for fd, _ in self._poll.poll():
                if fd == self._wake_fd:
                    os.eventfd_read(fd)
                    frames = self._carrier.collect()
                    for other in list(self._routes) if frames else ():
                        self._tend(other, frames, read=False)
                    self._adopt()
                elif fd in self._routes:
                    self._tend(fd, [], read=True)

    def _adopt(self) -> None:
        while not self._new.empty():
            route = self._new.get()
            for fd in [fd for fd, old in self._routes.items() if old.ranks == route.ranks]:
                self._drop(fd)
            self._routes[fd := route.wire.socket.fileno()] = route
            self._poll.register(fd, select.POLLIN)
            self._tend(fd, self._carrier.recent(), read=True)

    def _tend(self, fd: int, frames: list[bytes], *, read: bool) -> None:
        route = self._routes[fd]
        wire = route.wire
        try:
            for frame in frames:
                wire.push(frame)
            if (frames or route.blocked) and route.blocked == wire.flush():
                route.blocked = not route.blocked
                self._poll.modify(fd, select.POLLIN | select.POLLOUT * route.blocked)
            if read:
                wire.fill()
                wire.decrypt()
        except OSError:
            self._drop(fd)
        while wire.frames:
            self._carrier.accept(wire.frames.popleft(), route.ranks)

    def _drop(self, fd: int) -> None:
        route = self._routes.pop(fd)
        self._poll.unregister(fd)
        route.wire.socket.close()
        self._trio.run_sync_soon(route.ended.set)
