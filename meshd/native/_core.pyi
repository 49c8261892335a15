from mmap import mmap
from typing import Any, Final, final

from numpy.typing import NDArray

RING_BYTES: Final[int]
RING_ENTRIES: Final[int]
NO_LIMIT: Final[int]
MAX_NODES: Final[int]
WARP_LANES: Final[int]

# How a collective's turn ended.
DONE: Final[int]
TIMED_OUT: Final[int]
CLOSED: Final[int]
MISMATCH: Final[int]
UNFIT: Final[int]
FILLED: Final[int]
RELEASED: Final[int]
FOLDED: Final[int]

# Operations.
SUM: Final[int]
MIN: Final[int]
MAX: Final[int]
GATHER: Final[int]
BROADCAST: Final[int]
BARRIER: Final[int]
UNFOLDED: Final[int]  # a flag: gather the slots, and leave the folding to the caller

def create_memfd(name: str, /) -> int:
    """Shared memory without a name. It is sealed against shrinking, and closes on exec."""

def open_pidfd(pid: int, /) -> int:
    """A descriptor that becomes readable when the process has ended."""

def become_subreaper() -> None:
    """From now on, a descendant whose parent ends becomes our child."""

def flush_subnormals(on: bool, /) -> bool:
    """Set whether this thread treats subnormal inputs and results as zero. Returns what it did."""

def warp_sums(lanes: NDArray[Any], out: NDArray[Any], /) -> None:
    """Write the warp sum of each 32 float32 of `lanes` to `out`."""

def page_bytes(size: int, slot_bytes: int, /) -> int: ...

@final
class Publisher:
    """Formats a ring and publishes to it. It keeps no track of which tickets are open."""

    def __new__(cls, region: mmap, first_ticket: int, spin: bool, /) -> Publisher: ...
    def publish(self, op: int, arg: int, limit: int, /) -> None: ...
    def next_ticket(self) -> int: ...
    def collect(self, ticket: int, timeout_s: float, /) -> tuple[int, int] | None:
        """The ticket's result and status, if it completes in time."""
    def call(self, op: int, arg: int, /) -> int | None:
        """Publish, and give the result if it is OK and comes before we would have to sleep."""
    def claimant(self, ticket: int, /) -> int | None: ...
    def edges(self, index: int, /) -> int:
        """How often a node has taken or completed a ticket. It is odd while it holds one."""
    def forget_node(self, index: int, /) -> None:
        """Stop relying on a node that has died to look for tickets."""
    def close(self) -> None: ...

@final
class Node:
    """Takes tickets from a ring, each as (number, op, arg, limit)."""

    def __new__(
        cls, region: mmap, index: int, next_ticket: int, completion_fd: int, spin: bool, /
    ) -> Node: ...
    def claim(self) -> tuple[int, int, int, int] | None:
        """The next ticket, if there is one now."""
    def take(self) -> tuple[int, int, int, int] | None:
        """Wait for the next ticket. None once the ring is closed."""
    def complete(self, ticket: int, result: int, status: int, /) -> None: ...
    def closed(self) -> bool: ...

@final
class Exchange:
    """One member's end of the rounds. With a bound of 0 it never waits."""

    def __new__(
        cls,
        pages: list[mmap],
        slot_bytes: int,
        rank: int,
        epoch: int,
        relay_fd: int,
        bound_s: float,
        spin: bool,
        /,
    ) -> Exchange: ...
    def run(self, operation: int, root: int, step: int, x: object, out: object, /) -> int:
        """Start a collective. UNFIT, with nothing sent, unless both are plain arrays that match."""
    def resume(self) -> int:
        """Go on with the collective that TIMED_OUT."""
    def begin(self, operation: int, root: int, step: int, x: object, out: object, /) -> bool:
        """Like `run`, but leaves every action to `act`. False for UNFIT."""
    def act(self) -> int:
        """Take the collective's next action. TIMED_OUT, at once, if a slot is missing."""
    def missing(self) -> int:
        """A rank whose slot for this round has not arrived, or -1."""
    def round(self) -> int:
        """The last round released."""
    def stamp(self, rank: int, /) -> tuple[int, int, int, int, int, int, int, tuple[int, ...], int]:
        """Epoch, step, round, operation, root, dtype, ndim, first dimensions and shape hash."""

@final
class Relay:
    """Formats a group's pages and delivers their rounds, by hand or on a thread."""

    def __new__(
        cls, pages: list[mmap | None], slot_bytes: int, round: int, wake_fd: int, /
    ) -> Relay:
        """A rank on another host has no page."""
    def due(self, source: int, /) -> bool: ...
    def copy(self, source: int, /) -> int:
        """Returns the bytes that each other member was sent."""
    def forward(self, source: int, /) -> None: ...
    def next_slot(self, source: int, /) -> bytes:
        """What `copy` would copy."""
    def put(self, source: int, slot: bytes | memoryview, /) -> bool:
        """`copy`, for another host's `next_slot`. False unless it is of the source's next round."""
    def released(self, rank: int, /) -> int:
        """The last round that a rank claims to have released."""
    def slept_s(self, rank: int, /) -> float:
        """How long a rank claims to have slept, waiting for others' rounds."""
    def start(self) -> None: ...
    def close(self) -> None:
        """Stop the thread, and end every wait on these pages."""

@final
class Compiled:
    """A shared library that was built against meshd.h. It takes the descriptor over."""

    def __new__(
        cls,
        library_fd: int,
        rank: int,
        size: int,
        exchange: object,
        step_word: memoryview,
        counters: memoryview,
        /,
    ) -> Compiled: ...
    def call(self, host: object, function: str, first: int = 0, second: int = 0, /) -> int:
        """`step` runs until the step given, and keeps the step word and the first counter."""
