"""What a worker and its owner say to each other beside the ring: whatever does not fit a ticket.

The owner is the daemon, or the test harness. A worker serves one epoch, and only its
`Assignment` names that.
"""

import signal

from msgspec import Struct

from meshd.mailbox.view import Array, ViewCopy
from meshd.program.kinds import ProgramKind
from meshd.program.pushes import PushedRun
from meshd.program.spec import Spec
from meshd.relay.links import Geometry
from meshd.relay.stall import Stall
from meshd.relay.wire import Wiring
from meshd.worker.snapshot import Piece, Snapshot

# How many messages a member has sent to each rank in its epoch, and received from each.
Traffic = tuple[tuple[int, ...], tuple[int, ...]]


class LibraryImport(Struct, frozen=True):
    module: str
    environment: dict[str, str | None] = {}  # the variables that the program had set or removed


# To the worker.


class Assignment(Struct, frozen=True, tag=True):
    """Answers `Started`. It carries the descriptors of the control block, the view, the completion
    eventfd if `notify`, the commit store if `restore`, and then the links."""

    spec: Spec
    rank: int
    node: int
    epoch: int
    next_ticket: int
    reserved_bytes: int
    geometry: Geometry
    spin: bool
    cores: list[int]  # those to stay on
    notify: bool
    restore: Snapshot | None = None
    offsets: dict[str, int] = {}  # where the store has the pieces of `restore`, by digest
    counters: dict[str, int] = {}  # where they start, if not from `restore`
    check_inputs: bool = False
    has_terminal: bool = False
    wiring: Wiring | None = None  # if it has lines to other hosts
    is_cut_off: bool = False  # it has ranks on other hosts, and no lines


class Reserved(Struct, frozen=True, tag=True):
    """Answers `Reserve`."""

    refusal: str | None = None


class Room(Struct, frozen=True, tag=True):
    """Answers `Offer`, and carries the commit store's descriptor."""

    offsets: dict[str, int]  # by digest, for the pieces that nobody else has or will write


class Attachment(Struct, frozen=True, tag=True):
    """Answers `Fetch`."""

    data: bytes


class OtherView(Struct, frozen=True, tag=True):
    """Answers `ReadView`."""

    copy: ViewCopy | None
    refusal: str | None = None


class Allowance(Struct, frozen=True, tag=True):
    """Answers a `Pushed` that asks for it."""

    records: int  # after so many more, it asks again


class Typed(Struct, frozen=True, tag=True):
    """Answers `Debugging`."""

    line: str


ToWorker = Assignment | Reserved | Room | Attachment | OtherView | Allowance | Typed


# From the worker. Whatever explains a ticket is sent before that ticket completes.


class Started(Struct, frozen=True, tag=True):
    """The first message. The worker is its owner's child by now, and has run no user's code."""

    pid: int


class Reserve(Struct, frozen=True, tag=True):
    view_bytes: int


class Constructed(Struct, frozen=True, tag=True):
    kind: ProgramKind
    view_bytes: int
    arrays: tuple[Array, ...]
    default_steps: int | None = None


class Imported(Struct, frozen=True, tag=True):
    """What the program has imported since the last such message, in order."""

    libraries: list[LibraryImport]
    own: list[str]  # the modules that came from anywhere else


class Fetch(Struct, frozen=True, tag=True):
    """From the node that has taken a ticket with more to it: a folder, a request or input."""

    ticket: int


class ReadView(Struct, frozen=True, tag=True):
    group: str


class Response(Struct, frozen=True, tag=True):
    ticket: int
    data: bytes


class Pushed(Struct, frozen=True, tag=True):
    """From rank 0."""

    ticket: int
    step: int  # that of the last record
    runs: list[PushedRun]
    asks: bool  # it begins no other step without an `Allowance`


class Offer(Struct, frozen=True, tag=True):
    """Asks where to write the pieces that have changed since the member's last commit."""

    fixed: list[Piece]
    varying: list[Piece]  # in size, from one commit to the next


class Committed(Struct, frozen=True, tag=True):
    ticket: int
    snapshot: Snapshot
    cost_s: float
    contents: list[bytes] = []  # the pieces that have changed, if they were too small to offer
    traffic: Traffic = ((), ())


class Stalled(Struct, frozen=True, tag=True):
    """From a step program's member that has waited for a whole bound, in a call or at a hold."""

    stall: Stall


class Debugging(Struct, frozen=True, tag=True):
    """From a worker at a breakpoint."""

    text: bytes
    wish: int


class Trouble(Struct, frozen=True, tag=True):
    """Why a ticket did not end well or, with no ticket, why the launch did not."""

    ticket: int | None
    status: int
    text: str


FromWorker = (
    Started | Reserve | Constructed | Imported | Fetch | ReadView | Response | Offer | Committed
    | Pushed | Stalled | Debugging | Trouble
)  # fmt: skip


# To a fork server, which never answers.


class ForkWorker(Struct, frozen=True, tag=True):
    """Carries the worker's ends of its channel, its output pipe and its lifeline."""


class ForkServerFor(Struct, frozen=True, tag=True):
    """Makes a fork server for one program. Carries that server's end of its channel."""

    image: str
    sanitize: bool = False
    is_last: bool = False  # so the server that gets this exits


ToForkServer = ForkWorker | ForkServerFor | Imported


def name_exit(status: int) -> str:
    """An exit status in words. A negative one is minus the signal that ended the process."""
    if status >= 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by signal {-status} ({names.get(-status, 'real-time')})"
