"""Carrying an epoch's rounds and channels over TLS."""

import os
import select
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from queue import SimpleQueue

import trio

from meshd.cluster.network.connection import TlsConnection
from meshd.cluster.network.interface import Connection
from meshd.cluster.network.tls import TlsSocket
from meshd.relay.frames import Frame, FrameRelay


@dataclass
class _Route:
    tls: TlsSocket
    ranks: Collection[int]
    ended: trio.Event = field(default_factory=trio.Event)
    blocked: bool = False


class ThreadTransport:
    """A round must not wait for the daemon's loop, so one thread has all of an epoch's sockets."""

    def __init__(self, frame_relay: FrameRelay) -> None:
        self._frame_relay = frame_relay
        self._wake_fd = frame_relay.links.wake_fd
        self._new: SimpleQueue[_Route] = SimpleQueue()
        self._routes: dict[int, _Route] = {}
        self._poll = select.poll()
        self._poll.register(self._wake_fd, select.POLLIN)
        self._closing = False
        self._trio = trio.lowlevel.current_trio_token()
        self._thread = threading.Thread(target=self._run, name="meshd-transport", daemon=True)
        self._thread.start()

    async def use(self, connection: Connection, ranks: Collection[int]) -> None:
        if isinstance(connection, TlsConnection) and connection.tls and not self._closing:
            route, connection.tls = _Route(connection.tls, ranks), None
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
                    frames = self._frame_relay.collect()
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
            self._routes[fd := route.tls.socket.fileno()] = route
            self._poll.register(fd, select.POLLIN)
            self._tend(fd, self._frame_relay.recent(route.ranks), read=True)

    def _tend(self, fd: int, frames: list[Frame], *, read: bool) -> None:
        route = self._routes[fd]
        tls = route.tls
        frames = [frame for frame in frames if frame.is_for(route.ranks)]
        try:
            for frame in frames:
                tls.push(frame.data)
            if (frames or route.blocked) and route.blocked == tls.flush():
                route.blocked = not route.blocked
                self._poll.modify(fd, select.POLLIN | (select.POLLOUT if route.blocked else 0))
            if read:
                tls.fill()
                tls.decrypt()
        except OSError:
            self._drop(fd)
        while tls.frames:
            self._frame_relay.accept(tls.frames.popleft(), route.ranks)

    def _drop(self, fd: int) -> None:
        route = self._routes.pop(fd)
        self._poll.unregister(fd)
        route.tls.socket.close()
        self._trio.run_sync_soon(route.ended.set)
