"""What a cluster needs of the network. `tcp.py` has the real one, and the simulator another."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from meshd.core.cluster.leadership import SILENCE_S
from meshd.errors import Error

MAX_FRAME_BYTES = 2**31 - 1
ORPHANED_S = 3 * SILENCE_S  # by then a leader has given a silent host up
CONNECT_S = 3.0
REDIAL_S = 0.05


class Unreachable(Error):
    """A connection could not be made, or has broken."""

    was_closed = False  # by the other end, which did not just fall silent


class Connection(Protocol):
    """Frames in order, to and from a host of this cluster. It raises Unreachable once broken."""

    @property
    def idle(self) -> bool:
        """Whether it still seems open, with nothing to receive."""

    async def send(self, frame: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    def close(self) -> None: ...


class LineId(NamedTuple):
    epoch_id: str
    source: int  # the rank on the host that dials
    target: int


class Line(Protocol):
    """A daemon's hold on a connection between two members. It never reads or writes their bytes."""

    def accept(self) -> None: ...
    async def wait_broken(self) -> None: ...
    def close(self) -> None: ...


class Network(Protocol):
    line_security: tuple[bytes, bool]  # the folder of certificates, and whether to encrypt

    async def serve(
        self, handle: Callable[[Connection], Awaitable[None]],
        handle_line: Callable[[Line, LineId], Awaitable[None]],
    ) -> None: ...  # fmt: skip
    async def dial(self, address: str) -> Connection: ...

    async def dial_line(self, address: str, line_id: LineId) -> Line:
        """Returns once the other host has accepted it."""
