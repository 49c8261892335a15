"""What a group's core is told."""

from dataclasses import dataclass
from enum import Enum, auto

from meshd.core.pipe_records import Delivery, Receipt
from meshd.errors import Error
from meshd.mailbox.tickets import OP_READINGS, TicketStatus
from meshd.program.kinds import ProgramKind
from meshd.program.pushes import PushedRun
from meshd.relay.stall import Stall
from meshd.script.messages import FromRank
from meshd.worker.messages import Traffic
from meshd.worker.snapshot import Snapshot

Call = int  # names a waiting client; each gets exactly one `Reply`
Place = tuple[int, int]  # a rank and a node


# From clients.


class Milestone(Enum):
    LOADED = auto()  # init has run
    SETTLED = auto()  # nothing is in flight, and all of it is committed and saved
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
class SetRunning:
    """A user starts or stops the group. That outlasts the daemon."""

    call: Call
    running: bool


@dataclass(frozen=True)
class Pause:
    """meshd stops the group for reasons of its own, until `Resume` or the daemon's end."""

    call: Call


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class Confirm:
    """In a cluster: reply once the deputy has confirmed all that has happened so far."""

    call: Call


@dataclass(frozen=True)
class RunTrial:
    """See `trial.py`. It also ends a pause. The reply counts the steps that were run and thrown
    away, and its caller must then kill a worker. It is empty if there can be no trial."""

    call: Call
    length_s: float
    within_s: float = 0.0  # it starts after this time,
    within_share: float = 0.0  # or after this share of the steps that are left, if that is sooner


@dataclass(frozen=True)
class Interrupt:
    """A user has sent a script a signal. A second ends it at once."""

    signal: int
    has_reached_ranks: bool = False


@dataclass(frozen=True, slots=True)
class Warned:
    """Slurm has sent a script a signal. What follows from it is up to the script."""

    signal: int
    has_reached_ranks: bool


@dataclass(frozen=True)
class RunTask:
    call: Call
    op: int
    arg: int
    data: bytes | None = None  # makes it one of the runtime's ops: a request, input or readings


@dataclass(frozen=True)
class RunSteps:
    call: Call
    steps: int


@dataclass(frozen=True)
class RunExport:
    call: Call
    folder: str


# From workers. Nothing from an older epoch is passed on.


@dataclass(frozen=True)
class Ready:
    place: Place
    kind: ProgramKind
    view_bytes: int
    default_steps: int | None = None


@dataclass(frozen=True)
class LaunchFailed:
    place: Place
    status: TicketStatus
    text: str


@dataclass(frozen=True)
class Completed:
    rank: int
    ticket: int
    result: int
    status: TicketStatus
    text: str = ""
    snapshot: Snapshot | None = None
    cost_s: float = 0.0
    response: bytes | None = None
    traffic: Traffic = ((), ())  # with a snapshot


@dataclass(slots=True)
class Pushed:
    """By rank 0, in a ticket that it has not completed yet."""

    ticket: int
    step: int  # that of the last record
    runs: list[PushedRun]
    asks: bool  # it waits for `Allow`


@dataclass(frozen=True)
class Held:
    """None of these ranks has begun this step, or will before the hold ends."""

    ranks: tuple[int, ...]
    step: int


@dataclass(frozen=True)
class Stuck:
    rank: int
    stall: Stall


@dataclass(frozen=True)
class Counters:
    """What a script's rank has released, as the daemon reads it from the rank's page."""

    round: int
    sent: tuple[int, ...]  # bytes, by rank
    taken: tuple[int, ...]
    calls: int


@dataclass(frozen=True)
class Said:
    """A script's rank has sent a message."""

    rank: int
    message: FromRank
    counters: Counters


@dataclass(frozen=True)
class SnapshotLost:
    """One of its frozen copies has died."""

    number: int


@dataclass(frozen=True)
class Exited:
    place: Place
    status: int  # the exit status, or minus the signal
    last_output: str
    lost_host: str | None = None  # if it was its host that went
    counters: Counters | None = None  # of a script's rank


@dataclass(frozen=True)
class ProtocolViolation:
    """A worker wrote something that no sound worker would."""

    place: Place
    text: str


@dataclass(frozen=True)
class LineBroke:
    """The connection between two members on different hosts. What was on its way may be lost."""

    rank: int
    other: int


@dataclass(frozen=True)
class Moved:
    """Some ranks have been given other hosts, to even things out."""


# From other groups.


@dataclass(slots=True)
class Delivered:
    delivery: Delivery


@dataclass(slots=True)
class Receipted:
    receipt: Receipt


@dataclass(frozen=True)
class Wired:
    """Groups have come or gone, and whatever was on its way between them is lost."""

    producers: tuple[str, ...] | None  # that feed its inbox now, if that is news
    receipts: dict[str, Receipt | None]  # by consumer; None if that is not loaded


@dataclass(frozen=True)
class InFullCycle:
    """It is one of several groups, or the only one, that wait for room in each other's inboxes."""


@dataclass(frozen=True)
class Freeze:
    """A successor is given its records. Until `Resume`, none comes in and none leaves."""


# From the daemon itself.


@dataclass(frozen=True)
class Sample:
    """One member's gauges."""

    round: int
    step: int
    task_edges: tuple[int, ...]  # by node: rises as a task starts and ends, so it is odd during one
    counters: dict[str, int]
    metrics: dict[str, float]
    round_wait_s: float = 0.0  # asleep, waiting for other members, in this epoch
    marks: tuple[int, ...] = ()  # by node: which item or record it is at
    is_debugged: bool = False  # it is at a breakpoint, or a debugger is attached to it
    is_stale: bool = False  # its host has not been heard for a while


@dataclass(frozen=True)
class Sampled:
    members: tuple[Sample, ...]


@dataclass(frozen=True)
class Saved:
    """A `Save` has ended. Every checkpoint kept holds the client tasks up to `oldest_tasks`."""

    error: str | None
    oldest_tasks: int = 0


@dataclass(frozen=True)
class Appended:
    error: str | None = None


@dataclass(frozen=True)
class Replicated:
    error: str | None = None


@dataclass(frozen=True)
class FilesLost:
    """Somebody deleted the group's journal or checkpoints. Their folders have been made again."""


@dataclass(frozen=True)
class Abort:
    """The group cannot go on: an action could not be carried out, or it is being unloaded."""

    error: Error
    saves_commit: bool = False  # its last commit is written first, as after a program's failure


ClientRequest = RunTask | RunSteps | RunExport
Command = Await | SetRunning | Pause | Confirm | RunTrial | ClientRequest
WorkerEvent = (
    Ready
    | LaunchFailed
    | Completed
    | Pushed
    | Held
    | Stuck
    | Exited
    | ProtocolViolation
    | LineBroke
)
NewsOfWorkers = WorkerEvent | Sampled | Moved
DiskEvent = Saved | Appended | Replicated | FilesLost
ScriptEvent = Said | SnapshotLost | Interrupt | Warned
PipeEvent = Delivered | Receipted | Wired | InFullCycle | Freeze
Event = Command | Forget | Resume | NewsOfWorkers | ScriptEvent | PipeEvent | DiskEvent | Abort


def is_passive(request: ClientRequest) -> bool:
    """Whether a stopped group takes it too."""
    if isinstance(request, RunTask):
        return request.op == OP_READINGS and bool(request.data)
    return isinstance(request, RunExport)
