"""What a worker and its owner say to each other beside the ring: whatever does not fit a ticket."""

import signal

from msgspec import Struct

from meshd.mailbox.view import Array, ViewCopy
from meshd.program.curves import SavedCurve
from meshd.program.spec import Spec


class Snapshot(Struct, frozen=True):
    """All of one member's commit except the view's bytes."""

    step: int
    round: int
    finished: bool
    reads_steps: bool
    view_bytes: int
    arrays: tuple[Array, ...]
    digests: dict[str, str]
    counters: dict[str, int]
    curves: dict[str, SavedCurve]
    readings: dict[str, ViewCopy] = {}


# To the worker.


class Launch(Struct, frozen=True, tag=True):
    """Join a group. Carries the descriptors of the control block, the view, the completion
    eventfd if `notify`, the commit buffer if `restore`, and then the links."""

    spec: Spec
    rank: int
    node: int
    epoch: int
    next_ticket: int
    reserved_bytes: int
    slot_bytes: int
    spin: bool
    cores: list[int]  # those to stay on
    notify: bool
    restore: Snapshot | None
    counters: dict[str, int]  # where they start, if not from `restore`
    relaunch: bool


class Reserved(Struct, frozen=True, tag=True):
    """Answers `Reserve`."""

    refusal: str | None = None


class Lend(Struct, frozen=True, tag=True):
    """Goes before a commit ticket, and carries the descriptor of the buffer to fill."""


class Attachment(Struct, frozen=True, tag=True):
    """Answers `Fetch`."""

    data: bytes


class Copied(Struct, frozen=True, tag=True):
    """Answers `Read`."""

    copy: ViewCopy | None
    refusal: str | None = None


ToWorker = Launch | Reserved | Lend | Attachment | Copied


# From the worker. Whatever explains a ticket is sent before that ticket completes.


class Reserve(Struct, frozen=True, tag=True):
    epoch: int
    view_bytes: int


class Fetch(Struct, frozen=True, tag=True):
    """From the node that has taken a ticket with more to it: a folder, a request or input."""

    epoch: int
    ticket: int


class Read(Struct, frozen=True, tag=True):
    epoch: int
    group: str


class Response(Struct, frozen=True, tag=True):
    epoch: int
    ticket: int
    data: bytes


class Ready(Struct, frozen=True, tag=True):
    epoch: int
    has_step: bool
    view_bytes: int
    arrays: tuple[Array, ...]
    default_steps: int | None = None


class Committed(Struct, frozen=True, tag=True):
    epoch: int
    ticket: int
    snapshot: Snapshot
    cost_s: float


class Trouble(Struct, frozen=True, tag=True):
    """Why a ticket did not end well or, with no ticket, why the launch did not."""

    epoch: int
    ticket: int | None
    status: int
    text: str


FromWorker = Reserve | Fetch | Read | Response | Ready | Committed | Trouble


def name_exit(status: int) -> str:
    """A worker's last message of all: its exit status, or minus the signal that ended it."""
    if status >= 0:
        return f"exited with status {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by signal {-status} ({names.get(-status, 'real-time')})"
