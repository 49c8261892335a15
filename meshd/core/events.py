"""What the core is told."""

from dataclasses import dataclass
from enum import Enum, auto

from meshd.errors import Error
from meshd.mailbox.tickets import Status
from meshd.worker.messages import Snapshot

Call = int  # names a waiting client; each gets exactly one `Reply`
Place = tuple[int, int]  # a rank and a node


# From clients.


class Milestone(Enum):
    LOADED = auto()  # init has run
    SETTLED = auto()  # nothing is in flight, and all of it is committed
    ENDED = auto()  # done or failed
    FRESH = auto()  # the last commit holds everything acknowledged so far


@dataclass(frozen=True)
class Await:
    call: Call
    milestone: Milestone


@dataclass(frozen=True)
class Forget:
    """The client that was waiting for a milestone has gone."""

    call: Call


@dataclass(frozen=True)
class Switch:
    """Start or stop."""

    call: Call
    running: bool


@dataclass(frozen=True)
class Task:
    call: Call
    op: int
    arg: int
    data: bytes | None = None  # makes it one of the runtime's ops: a request, input or readings


@dataclass(frozen=True)
class Advance:
    call: Call
    steps: int


@dataclass(frozen=True)
class Export:
    call: Call
    folder: str


# From workers. Nothing from an older epoch is passed on.


@dataclass(frozen=True)
class Ready:
    place: Place
    has_step: bool
    view_bytes: int
    default_steps: int | None = None


@dataclass(frozen=True)
class LaunchFailed:
    place: Place
    status: Status
    text: str


@dataclass(frozen=True)
class Completed:
    rank: int
    ticket: int
    result: int
    status: Status
    text: str = ""
    snapshot: Snapshot | None = None
    cost_s: float = 0.0
    response: bytes | None = None


@dataclass(frozen=True)
class Exited:
    place: Place
    status: int  # the exit status, or minus the signal
    last_output: str
    lost_host: str | None = None  # if it was its host that went


@dataclass(frozen=True)
class ProtocolViolation:
    """It wrote something that no sound worker would."""

    place: Place
    text: str


# From the daemon itself.


@dataclass(frozen=True)
class Sample:
    """One member's gauges. `pulses` and `task_edges` are by node."""

    round: int
    step: int
    pulses: tuple[int, ...]
    task_edges: tuple[int, ...]  # rises as a task starts and as it ends, so it is odd during one
    counters: dict[str, int]
    metrics: dict[str, float]
    round_wait_s: float = 0.0


@dataclass(frozen=True)
class Sampled:
    members: tuple[Sample, ...]


@dataclass(frozen=True)
class Saved:
    """A `Save` has ended. Every checkpoint kept holds the client tasks up to `oldest_tasks`."""

    error: str | None
    oldest_tasks: int = 0


@dataclass(frozen=True)
class Abort:
    """The group cannot go on: an action could not be carried out, or it is being unloaded."""

    error: Error


ClientRequest = Task | Advance | Export
Command = Await | Forget | Switch | ClientRequest
Report = Ready | LaunchFailed | Completed | Exited | ProtocolViolation
Event = Command | Report | Sampled | Saved | Abort
