from collections.abc import Callable
from mmap import mmap
from typing import Any, Final, Self, SupportsFloat, final

from numpy.typing import NDArray

RING_BYTES: Final[int]
RING_ENTRIES: Final[int]
NO_LIMIT: Final[int]
MAX_NODES: Final[int]
WARP_LANES: Final[int]
DOOR_BYTES: Final[int]

# How the turn of a collective or a transfer ended.
DONE: Final[int]
TIMED_OUT: Final[int]
CLOSED: Final[int]
MISMATCH: Final[int]
UNFIT: Final[int]
FILLED: Final[int]
RELEASED: Final[int]
FOLDED: Final[int]
FOUND: Final[int]

# Whether a step may begin.
GRANT_OVER: Final[int]
MAY_STEP: Final[int]
HELD: Final[int]

# Operations.
SUM: Final[int]
MIN: Final[int]
MAX: Final[int]
GATHER: Final[int]
BROADCAST: Final[int]
BARRIER: Final[int]
UNFOLDED: Final[int]  # a flag: gather the slots, and leave the folding to the caller
STAMP_ONLY: Final[int]  # a flag: only check that all ranks make this call

# The marks on a script's message that the shortcuts know.
MARKED_DTYPE: Final[int]
MARKED_AS_ROWS: Final[int]

# Up to these limits, each rank of a sum by messages sends its whole array to all the others.
MAX_SUMMED_BY_ALL_BYTES: Final[int]
MAX_SUMMED_BY_ALL_RANKS: Final[int]

_Bytes = bytes | bytearray | memoryview
_Geometry = tuple[int, int, int, bool]  # size, slot bytes, channel bytes, and whether it is relayed
_ByRank = tuple[int, ...]

def create_memfd(name: str, /) -> int:
    """Shared memory without a name. It is sealed against shrinking, and closes on exec."""

def open_pidfd(pid: int, /) -> int:
    """A descriptor that becomes readable when the process has ended."""

def become_subreaper() -> None:
    """From now on, a descendant whose parent ends becomes our child."""

def fork_orphan() -> int:
    """Like `os.fork`, but the copy is not our child, and Python's fork handlers do not run."""

def end_stack_on(signal: int, fd: int, /) -> None:
    """At that signal, write the frames of a `program.c` there, if it has any, and then a NUL."""

def loaded_libraries() -> list[str]: ...
def watch_audit_events(handlers: dict[str, Callable[..., object]], /) -> None:
    """Call `handlers[event]` at each audit event of a file, a thread or a process."""

def address_of(buffer: object, /) -> int: ...
def copy_runs(packed: _Bytes, address: int, runs: object, extent: int, unpacks: bool, /) -> None:
    """Fill `packed` from the elements at `address`, or empty it into them. `runs` has an int64
    offset and length for each stretch of one element. Nothing is checked."""

def fold_bytes(operation: int, dtype: int, left: _Bytes, right: _Bytes, /) -> bool:
    """Fold into `right`, as a round does. False, with nothing done, if C has no such fold."""

def flush_subnormals(on: bool, /) -> bool:
    """Set whether this thread treats subnormal inputs and results as zero. Returns what it did."""

def warp_sums(lanes: NDArray[Any], out: NDArray[Any], /) -> None:
    """Write the warp sum of each 32 float32 of `lanes` to `out`."""

def fold_into(operation: int, total: NDArray[Any], part: NDArray[Any], /) -> bool:
    """Fold as a round does. False, with nothing done, for a dtype that is left to numpy."""

def page_bytes(geometry: _Geometry, /) -> tuple[int, int]:
    """An exchange page's size, without its channels and with them."""

def sum_of_rows(rows: memoryview, row_bytes: int, first_row: int, /) -> tuple[int, int]:
    """Two u64. Over the blocks of an array, each adds up to the same however it is split."""

@final
class Publisher:
    """Formats a ring and publishes to it. It keeps no track of which tickets are open."""

    def __new__(
        cls, region: mmap, doors: mmap, rank: int, first_ticket: int, spin: bool, /
    ) -> Publisher: ...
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
    def hold(self) -> int:
        """Until `end_hold`, the node begins no step at or past the number returned."""
    def lower_limit(self, ticket: int, limit: int, /) -> None: ...
    def end_hold(self) -> None: ...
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
    def begin_step(self, step: int, /) -> int:
        """MAY_STEP, GRANT_OVER or HELD, for the ticket that was taken last."""
    def has_news(self) -> bool: ...
    def is_holding(self) -> bool: ...
    def closed(self) -> bool: ...

@final
class Exchange:
    """One member's end of the rounds and channels. With a bound of 0 it never waits."""

    def __new__(
        cls,
        pages: list[mmap],
        doors: mmap,
        geometry: _Geometry,
        rank: int,
        epoch: int,
        page_fd: int,
        relay_fd: int,
        max_inbox_bytes: int,
        bound_s: float,
        spin: bool,
        /,
    ) -> Exchange: ...
    def run(self, operation: int, root: int, step: int, x: object, out: object, /) -> int:
        """Start a collective. UNFIT, with nothing sent, unless both are plain arrays that match."""
    def quick_allreduce(self, owner: object, /) -> Any:
        """A stand-in for `owner.allreduce` that runs a small sum itself, at `owner._step`."""
    def resume(self) -> int:
        """Go on with the collective or transfer that is under way."""
    def begin(self, operation: int, root: int, step: int, x: object, out: object, /) -> bool:
        """Like `run`, but leaves every action to `act`. False for UNFIT."""
    def act(self) -> int:
        """Take the next action. TIMED_OUT, at once, if there is none to take."""
    def missing(self) -> int:
        """A rank whose slot for this round has not arrived, or -1."""
    def round(self) -> int:
        """The last round released."""
    def stamp(self, rank: int, /) -> tuple[int, int, int, int, int, int, int, tuple[int, ...], int]:
        """Epoch, step, round, operation, root, dtype, ndim, first dimensions and shape hash."""
    def transfer(
        self, step: int, context: int, tag: int, x: object, to: int, source: int, out: object, /
    ) -> int:
        """Start a send, a receive or both; a rank of -1 is nobody. UNFIT, with nothing sent, for a
        bad tag or arrays that are not plain. FOUND unless `out` fits the message."""
    def begin_transfer(
        self, step: int, context: int, tag: int, x: object, to: int, source: int, out: object, /
    ) -> bool: ...
    def trade(self, step: int, context: int, tag: int, xs: list[Any], outs: list[Any], /) -> int:
        """A transfer with each rank, all at once. In these lists by rank, None stands for no send
        or no receive."""
    def begin_trade(
        self, step: int, context: int, tag: int, xs: list[Any], outs: list[Any], /
    ) -> bool: ...
    def found(self) -> tuple[int, int, tuple[int, ...]]:
        """After FOUND: the message's source, dtype and shape."""
    def accept(self, out: NDArray[Any] | None, /) -> None:
        """After FOUND: where the message goes. With None it stays, and only the send goes on."""
    def set_phase(self, phase: int, /) -> None:
        """A message matches only a receive of the same phase."""
    def await_ticket(self, node: Any, bounded: bool, /) -> int:
        """Wait, emptying the channels meanwhile. DONE only means that something has changed."""
    def await_hold_end(self, node: Any, /) -> int: ...
    def can_act(self) -> bool: ...
    def connect(self, poll_fd: int, knock_fd: int, hosts: list[int], lines: list[Any], /) -> None:
        """Give it a wire. `relay/wire.py` makes the arguments."""
    def note_ready(self, rank: int, /) -> None:
        """For a line that has no socket: it has bytes, or room for some."""
    def can_drain(self) -> bool: ...
    def drain(self) -> bool:
        """Empty the incoming channels as a wait does. Returns whether there was anything."""
    def place(self) -> tuple[int, _Geometry]:
        """Our rank, and the group's geometry."""
    def stall(self) -> tuple[_ByRank, _ByRank] | None:
        """The sums of the counters that we have released to each rank, and of those that we have
        seen from each. None if, with those, there is something that we can do."""
    def letters(self) -> list[tuple[int, int, int, int, int]]:
        """Source, phase, step, context and tag of each source's oldest messages not received."""
    def inbox_is_full(self) -> bool: ...
    def message_counts(self) -> tuple[_ByRank, _ByRank]:
        """How many were sent to each rank, and received from each. Empty if all are zero."""

class Memory:
    """Exports memory that something else owns, as a buffer of bytes."""

    def _point_at(self, owner: object, address: int, size: int, readonly: bool, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Endpoint:
    """A script's end of the rounds and channels. Its peers are ranks of the whole group."""

    calls: Final[int]
    round_outcome: Final[int]  # of the last collective: DONE, MISMATCH, or TIMED_OUT meanwhile
    round_bytes: Final[int]
    round_dtype: Final[int]
    deferred_count: Final[int]
    is_quiet: bool  # the shortcuts do nothing unless this is set

    def join(
        self,
        pages: list[mmap],
        doors: mmap,
        geometry: _Geometry,
        rank: int,
        page_fd: int,
        relay_fd: int,
        node: Node,
        calls_gauge: memoryview,
        /,
    ) -> None:
        """Again after a snapshot has woken. Whatever was under way then goes on."""
    def enter(self, counts: bool, /) -> bool:
        """Begin a call. Returns whether a ticket waits."""
    def send(self, to: int, context: int, tag: int, marks: int, data: _Bytes, /) -> bool:
        """Returns whether it is over. Until it is, no other may go to that rank."""
    def accept(self, source: int, into: _Bytes, /) -> bool:
        """After FOUND: where the message goes. Returns whether all of it is there."""
    def begin_round(
        self, stamp: int, operation: int, dtype: int, x: _Bytes, out: _Bytes, /
    ) -> None: ...
    def advance(self, last_round: int | None, /) -> list[tuple[int, ...]]:
        """Take every action that can be taken. Returns (RELEASED, to) for a send that is over,
        (FILLED, source) for a receive, and (FOUND, source, context, tag, marks, bytes) for each
        message that is yet to be accepted. With a `last_round`, it releases nothing more."""
    def has_reached(self, last_round: int, sent: _ByRank, /) -> bool:
        """Whether it has folded that round, has read this much from each rank, and lends
        nothing."""
    def wait(self, bound_s: float, heeds_tickets: bool, /) -> int:
        """Until anything has changed since the last `advance`. One thread at a time may wait."""
    def poke(self) -> None:
        """End another thread's wait."""
    def stall(self) -> tuple[_ByRank, _ByRank, _ByRank] | None:
        """As `Exchange.stall` for the channels, and then each rank's round as it sees that. None if
        anything has changed since the last `advance`."""
    def connect(self, poll_fd: int, knock_fd: int, hosts: list[int], lines: list[Any], /) -> None:
        """As `Exchange.connect`, after `join`."""
    def is_flushed(self) -> bool:
        """Whether the system has all that it has released to other hosts."""

    # Shortcuts. `ranks` are a communicator's, and `...` stands for no send or no receive.

    def swap(
        self,
        ranks: _ByRank,
        context: int,
        x: object,
        to: object,
        send_tag: object,
        out: object,
        source: object,
        receive_tag: object,
        chain: int,
        /,
    ) -> int:
        """DONE; RELEASED if it has only sent; UNFIT if it has done nothing. A collective gives the
        marks of its `chain`, and may send to all the others with a `to` of None."""
    def defer(
        self,
        ranks: _ByRank,
        context: int,
        out: object,
        source: object,
        tag: object,
        task: object,
        /,
    ) -> bool:
        """Take a receive on. Any shortcut may complete it, and sets the task's `done`, `tag` and
        `size`."""
    def serve_deferred(self, task: object, /) -> bool:
        """Returns whether that one is done now."""
    def hand_over(self) -> list[Any]:
        """Give up the deferred receives. Returns their tasks, oldest first."""
    def reduce_among(
        self,
        ranks: _ByRank,
        context: int,
        tag: int,
        chain: int,
        operation: int,
        x: object,
        out: object,
        /,
    ) -> int:
        """An allreduce in which each sends to all. It returns what `swap` does."""
    def reduce(self, stamp: int, operation: int, x: object, out: object, /) -> int:
        """In place if `x` is `...`. Returns `round_outcome`, or UNFIT if it has done nothing."""
    def send_bytes(
        self, ranks: _ByRank, to: object, context: int, tag: object, marks: int, data: object, /
    ) -> bool:
        """To all the others if `to` is None."""
    def receive_bytes(
        self, ranks: _ByRank, source: object, context: int, tag: object, marks: int, /
    ) -> bytes | None: ...

@final
class Relay:
    """Formats a group's pages and delivers their rounds and messages, by hand or on a thread."""

    def __new__(
        cls,
        pages: list[mmap],
        page_fds: list[int],
        doors: mmap,
        geometry: _Geometry,
        round: int,
        wake_fd: int,
        knock_fd: int,
        /,
    ) -> Relay:
        """With a `knock_fd`, its thread only wakes the members whose wires have news."""
    def due(self, source: int, /) -> bool: ...
    def copy(self, source: int, /) -> int:
        """Returns the bytes that each other member was sent."""
    def forward(self, source: int, /) -> None: ...
    def released(self, rank: int, /) -> int:
        """The last round that a rank claims to have released."""
    def slept_s(self, rank: int, /) -> tuple[float, float]:
        """How long a rank claims to have slept waiting for others: before, and in this sleep."""
    def flows_due(self, source: int, /) -> tuple[int, ...]:
        """The ranks towards which its channel counters have changed. Each change is told once."""
    def copy_flow(self, source: int, target: int, /) -> int:
        """Returns the number of new bytes."""
    def forward_flow(self, source: int, target: int, /) -> None: ...
    def flow_counters(self, rank: int, /) -> tuple[_ByRank, _ByRank]:
        """How many bytes it claims to have sent to each rank, and to have taken from each."""
    def open_channels(self) -> int:
        """How many have memory here. Raises OSError if the system refused the relay one."""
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
    def call(
        self,
        host: object,
        function: str,
        first: int = 0,
        second: int = 0,
        node: object = None,
        slot: int = 0,
        /,
    ) -> int:
        """`step` runs one step, and more up to the one given while `node` allows it. It keeps the
        step word and the first counter."""

MAX_EVEN_POINTS: Final[int]
MAX_HISTORY_POINTS: Final[int]

class Curve:
    """A metric's points. `gauge` gets the latest value. A `began_s` of NaN gives no times."""

    def __new__(cls, gauge: memoryview[float], began_s: float, history_points: int, /) -> Curve: ...
    def add(self, step: int, value: SupportsFloat, /) -> bool:
        """Returns whether the value is finite."""
    def add_many(self, steps: bytes, values: bytes, /) -> None: ...
    def save(self) -> tuple[Any, ...]:
        """The arguments of `restore_even` as a tuple, and then those of `restore_history`."""
    def restore_even(self, steps: bytes, values: bytes, seen: int, stride: int, /) -> None: ...
    def restore_history(self, *saved: Any) -> None: ...
