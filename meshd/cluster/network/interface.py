"""What a cluster needs of the network. `tcp.py` has the real one, and the simulator another."""

from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

from meshd.core.cluster.leadership import SILENCE_S
from meshd.errors import Error
from meshd.relay.frames import FrameRelay

MAX_FRAME_BYTES = 2**31 - 1
ORPHANED_S = 3 * SILENCE_S  # by then a leader has given a silent host up
CONNECT_S = 3.0
REDIAL_S = 0.05


class Unreachable(Error):
    """A connection could not be made, or has broken."""


class Connection(Protocol):
    """Frames in order, to and from a host of this cluster. It raises Unreachable once broken."""

    @property
    def idle(self) -> bool:
        """Whether it still seems open, with nothing to receive."""

    async def send(self, frame: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    def close(self) -> None: ...


class Transport(Protocol):
    """Carries one epoch's rounds to and from the other hosts."""

    async def use(self, connection: Connection, ranks: Collection[int]) -> None:
        """Exchange frames with the host of these ranks, until the connection breaks or another
        one to that host is used."""

    def close(self) -> None: ...


class Network(Protocol):
    async def serve(self, handle: Callable[[Connection], Awaitable[None]]) -> None: ...
    async def dial(self, address: str) -> Connection: ...
    def start_transport(self, frame_relay: FrameRelay) -> Transport: ...
