"""What the core asks for."""

from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.events import Call, Place
from meshd.errors import Error
from meshd.mailbox.tickets import NO_LIMIT, OP_EXPORT


@dataclass(frozen=True)
class Launch:
    """Close the old epoch's mailboxes and links, and launch every place on fresh ones."""

    epoch: int
    commit: Commit | None
    counters: tuple[dict[str, int], ...] = ()  # by rank: where they start on a fresh view


@dataclass(frozen=True)
class Respawn:
    """Launch a new worker on the mailbox that a dead one has left."""

    place: Place


@dataclass(frozen=True)
class Kill:
    """`Exited` follows."""

    place: Place


@dataclass(frozen=True)
class MakeBuffers:
    """See that each member has `count` commit buffers as large as its view."""

    count: int


@dataclass(frozen=True)
class Publish:
    """Publish the next ticket on every member."""

    op: int
    arg: int = 0
    limit: int = NO_LIMIT
    add_view_u32: int | None = None  # add the word at this offset of the member's view to `arg`
    buffer: int | None = None  # lend this buffer first
    attachment: bytes | None = None  # for whichever node takes it

    @classmethod
    def task(cls, op: int, arg: int, data: bytes | None) -> "Publish":
        return cls(op, arg, NO_LIMIT if data is None else 0, attachment=data)

    @classmethod
    def export(cls, folder: str) -> "Publish":
        return cls(OP_EXPORT, limit=0, attachment=folder.encode(errors="surrogateescape"))


@dataclass(frozen=True)
class Save:
    """Write a checkpoint. `Saved` follows, and until then the commit's buffer stays as it is."""

    commit: Commit


@dataclass(frozen=True)
class Release:
    """Kill every worker and close the mailboxes. The last commit stays readable."""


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
class Log:
    text: str


Action = Launch | Respawn | Kill | MakeBuffers | Publish | Save | Release | Reply | Log
