"""What a group's core asks for."""

from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.events import Call, Place
from meshd.core.journal import Batch
from meshd.core.pipe_records import Delivery, Receipt
from meshd.errors import Error
from meshd.mailbox.tickets import (
    NO_LIMIT,
    OP_COMMIT,
    OP_EXPORT,
    OP_INIT,
    OP_TASK,
    TicketKind,
    kind_of,
)
from meshd.program.script import Outcome
from meshd.script.messages import Fork, GoOn

# Workers.


@dataclass(frozen=True)
class Launch:
    """End every worker of the old epoch. Once they are gone, start new ones on fresh memory."""

    epoch: int
    commit: Commit | None
    counters: tuple[dict[str, int], ...] = ()  # by rank: where they start on a fresh view
    on_one_host: bool = False


@dataclass(frozen=True)
class Respawn:
    """Start a new worker on the mailbox that a dead one has left."""

    place: Place


@dataclass(frozen=True)
class Kill:
    """`Exited` follows."""

    place: Place


@dataclass(frozen=True)
class Release:
    """Kill every worker and close the mailboxes. The last commit stays readable."""


@dataclass(slots=True)
class Ticket:
    op: int
    arg: int = 0
    limit: int = NO_LIMIT
    attachment: bytes | None = None  # for whichever node takes it
    add_view_u32: int | None = None  # add the word at this offset of the member's view to `arg`

    @property
    def kind(self) -> TicketKind:
        return kind_of(self.op, self.limit)

    @classmethod
    def init(cls) -> "Ticket":
        return cls(OP_INIT)

    @classmethod
    def grant(cls, limit: int) -> "Ticket":
        return cls(OP_TASK, limit=limit)

    @classmethod
    def task(cls, op: int, arg: int, data: bytes | None) -> "Ticket":
        return cls(op, arg, NO_LIMIT if data is None else 0, data)

    @classmethod
    def commit(cls, step: int) -> "Ticket":
        return cls(OP_COMMIT, limit=step)

    @classmethod
    def export(cls, folder: str) -> "Ticket":
        return cls(OP_EXPORT, limit=0, attachment=folder.encode(errors="surrogateescape"))


@dataclass(slots=True)
class Publish:
    """Each of the ranks answers with a `Completed` that has this number."""

    number: int
    ticket: Ticket
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class RequestHold:
    """Let no member begin another step. `Held` follows for every rank, and no ticket meanwhile."""


@dataclass(frozen=True)
class EndHold:
    """No open grant goes past this limit. The members may go on."""

    limit: int


@dataclass(slots=True)
class Allow:
    """Answers rank 0, which has asked how many more records it may push."""

    records: int


# Other groups.


@dataclass(slots=True)
class Deliver:
    consumer: str
    delivery: Delivery


@dataclass(slots=True)
class SendReceipt:
    producer: str
    receipt: Receipt


@dataclass(frozen=True)
class StuckBehindInboxes:
    """It cannot consume until other groups do, so it may be part of a deadlock."""


# Scripts.


@dataclass(frozen=True)
class LaunchScript:
    """End every rank and every other snapshot, undo what was done since this one, and wake it."""

    snapshot: int  # 0 is the top of the script
    ranks: tuple[int, ...]  # the others had ended by then


@dataclass(frozen=True)
class Nudge:
    """Publish a ticket, unless the rank has yet to take one like it."""

    rank: int
    op: int


@dataclass(frozen=True)
class Tell:
    rank: int
    message: GoOn | Fork


@dataclass(frozen=True)
class KeepSnapshot:
    """It replaces the last one."""

    number: int


@dataclass(frozen=True)
class DropSnapshot:
    number: int


@dataclass(frozen=True)
class Signal:
    """Pass it on to every rank."""

    signal: int


@dataclass(frozen=True)
class Conclude:
    outcome: Outcome


# The commit store.


@dataclass(frozen=True)
class ReserveCommits:
    """Set memory aside for this many commits."""

    count: int


@dataclass(frozen=True)
class Keep:
    """This commit replaces the last one, whose memory can be used again."""

    commit: Commit | None


# The disk, and the second host.


@dataclass(frozen=True)
class Save:
    """Write a checkpoint. `Saved` follows."""

    commit: Commit
    alone: bool = False  # remove every older checkpoint, so that the journal can be emptied


@dataclass(frozen=True)
class Append:
    """Add a batch to the journal, and sync it. `Appended` follows."""

    batch: Batch


@dataclass(frozen=True)
class Replicate:
    """Bring the deputy's copy of the group's files up to date. `Replicated` follows."""


@dataclass(frozen=True)
class WriteJobs:
    """The group's `JobQueue` has something for the disk."""


# Clients.


@dataclass(frozen=True)
class TaskResult:
    result: int
    step: int
    response: bytes | None = None


@dataclass(frozen=True)
class Reply:
    call: Call
    outcome: TaskResult | Error | None = None


@dataclass(frozen=True)
class WriteLog:
    text: str


ScriptAction = LaunchScript | Nudge | Tell | KeepSnapshot | DropSnapshot | Signal | Conclude
WorkerAction = (
    Launch | Respawn | Kill | Release | Publish | RequestHold | EndHold | ReserveCommits | Keep
    | Allow | ScriptAction
)  # fmt: skip
PipeAction = Deliver | SendReceipt | StuckBehindInboxes
Action = WorkerAction | PipeAction | Save | Append | Replicate | WriteJobs | Reply | WriteLog
