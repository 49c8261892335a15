"""What daemons say to each other. A connection starts with an `Opening`."""

from typing import Any

from msgspec import Struct

from meshd.cluster.records import HostId
from meshd.core import actions, events
from meshd.mailbox.view import Array
from meshd.program.spec import Spec

Files = dict[str, bytes]  # by relative path


class Message(Struct, frozen=True, tag=True):
    pass


# Calls. Each gets an `Answer`, and the connection can then be used again.


class Ask(Message, frozen=True):
    """A client's call, for the group's leader."""

    group: str
    method: str
    params: dict[str, Any]
    program: Files | None = None  # for an upgrade: the folder, as the client's host has it


class GetImage(Message, frozen=True):
    digest: str


class GetView(Message, frozen=True):
    group: str


class Copy(Message, frozen=True):
    """To a deputy: make your copy of the group's folder have exactly `names`."""

    group_id: str
    term: int
    deputy: HostId
    names: list[str]
    changed: Files


class Answer(Struct, frozen=True):
    result: Any = None
    error: tuple[str, str] | None = None  # a code and a message
    deposed: bool = False  # one of the two does not lead that group


# These take the connection over.


class OpenLine(Message, frozen=True):
    """From a leader to a host of its ranks. The answer is the count that the host has received."""

    line_id: str
    group_id: str
    term: int
    leader: str
    received: int | None  # None for a new line


class OpenRounds(Message, frozen=True):
    epoch_id: str
    host: str


Call = Ask | GetImage | GetView | Copy
Opening = Call | OpenLine | OpenRounds


# On a line, from the leader.


class Placing(Struct, frozen=True):
    epoch_id: str  # unique among all epochs of all groups
    hosts: tuple[str, ...]  # by rank

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank, its in enumerate(self.hosts) if its == host]


class Launch(Message, frozen=True):
    spec: Spec
    order: actions.Launch
    placing: Placing
    views: dict[int, bytes]  # of the order's commit, by rank


class MakeBuffers(Message, frozen=True):
    count: int


class Publish(Message, frozen=True):
    order: actions.Publish


class Kill(Message, frozen=True):
    place: events.Place


class Dismiss(Message, frozen=True):
    pass


Order = Launch | MakeBuffers | Publish | Kill | Dismiss


# On a line, from the outpost.


class Ready(Message, frozen=True):
    event: events.Ready
    arrays: tuple[Array, ...]


class LaunchFailed(Message, frozen=True):
    event: events.LaunchFailed


class Completed(Message, frozen=True):
    event: events.Completed
    view: tuple[int, bytes] | None = None  # a commit's buffer, and what it was filled with
    exported: Files = {}  # from the last of the host's ranks to end an export


class Exited(Message, frozen=True):
    event: events.Exited


class ProtocolViolation(Message, frozen=True):
    event: events.ProtocolViolation


Report = Ready | LaunchFailed | Completed | Exited | ProtocolViolation


class News(Message, frozen=True):
    """The samples are taken last, so they are never behind the reports."""

    epoch_id: str
    reports: list[Report]
    samples: dict[int, events.Sample]
    pids: dict[int, int]


class Printed(Message, frozen=True):
    rank: int
    lines: list[str]


class Failed(Message, frozen=True):
    code: str
    text: str


class OutOfReach(Message, frozen=True):
    host: str


Dispatch = News | Printed | Failed | OutOfReach
