"""What the core asks for."""

from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.events import Call, Place
from meshd.errors import Error
from meshd.mailbox.tickets import NO_LIMIT


@dataclass(frozen=True)
class Launch:
    """Close the old epoch's mailboxes and links, and launch every place on fresh ones."""

    epoch: int
    commit: Commit | None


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
    folder: str | None = None  # where an export goes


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


@dataclass(frozen=True)
class Reply:
    call: Call
    outcome: TaskResult | Error | None = None


@dataclass(frozen=True)
class Log:
    text: str


Action = Launch | Respawn | Kill | MakeBuffers | Publish | Save | Release | Reply | Log
