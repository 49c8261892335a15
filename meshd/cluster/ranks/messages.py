"""What a leader and a host of its ranks say to each other, on a `ReliableConnection`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meshd.cluster.calls import Files, PeerMessage
from meshd.core import actions, events
from meshd.daemon.commit_store import Draft
from meshd.daemon.scripts.environment import Meeting
from meshd.daemon.scripts.undo import Dated
from meshd.daemon.workers.member import ViewLayout
from meshd.mailbox.region import CHUNK_BYTES
from meshd.program.script import Command
from meshd.program.spec import Spec
from meshd.worker.snapshot import Piece


class Placement(Struct, frozen=True):
    epoch_id: str  # unique among all epochs of all groups
    hosts: tuple[str, ...]  # by rank

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank, its in enumerate(self.hosts) if its == host]

    @property
    def host_numbers(self) -> tuple[int, ...]:
        """By rank. Hosts count in the order of their first ranks."""
        return tuple(map(list(dict.fromkeys(self.hosts)).index, self.hosts))


class PiecePart(PeerMessage, frozen=True):
    """Some bytes of a commit, in either direction. They come before whatever names them."""

    epoch_id: str
    piece: Piece
    varies: bool
    at: int
    data: bytes

    def write_to(self, draft: Draft) -> None:
        draft.allot(self.piece, varies=self.varies)
        draft.write(self.piece, self.data, self.at)


def parts_of(
    epoch_id: str, piece: Piece, varies: bool, chunks: Iterable[bytes]
) -> Iterator[PiecePart]:
    for index, chunk in enumerate(chunks if piece.size_bytes else [b""]):
        yield PiecePart(epoch_id, piece, varies, index * CHUNK_BYTES, chunk)


# From the leader.


class StartEpoch(PeerMessage, frozen=True):
    spec: Spec
    order: actions.Launch
    placement: Placement


class PublishTicket(PeerMessage, frozen=True):
    order: actions.Publish


class HoldMembers(PeerMessage, frozen=True):
    pass


class ReleaseMembers(PeerMessage, frozen=True):
    limit: int


class KillWorker(PeerMessage, frozen=True):
    place: events.Place


class RespawnWorker(PeerMessage, frozen=True):
    place: events.Place


class ReserveRoom(PeerMessage, frozen=True):
    commits: int


class KeepReported(PeerMessage, frozen=True):
    """The last commit that the host has reported counts."""


class EndWorkers(PeerMessage, frozen=True):
    pass


class RankMessage(Struct, frozen=True):
    """One of `meshd.script.messages`."""

    name: str
    fields: Any


class StartScript(PeerMessage, frozen=True):
    spec: Spec
    command: Command
    order: actions.LaunchScript
    placement: Placement
    meeting: Meeting


class TellRank(PeerMessage, frozen=True):
    rank: int
    message: RankMessage


class NudgeRank(PeerMessage, frozen=True):
    rank: int
    op: int


class SettleSnapshot(PeerMessage, frozen=True):
    number: int
    is_kept: bool


class SignalRanks(PeerMessage, frozen=True):
    signal: int


class UndoChanges(PeerMessage, frozen=True):
    """It is this host's turn. A count of None says that all hosts are done."""

    count: int | None


ToHost = (
    PiecePart | StartEpoch | PublishTicket | HoldMembers | ReleaseMembers | KillWorker | ReserveRoom
    | RespawnWorker | KeepReported | EndWorkers
    | StartScript | TellRank | NudgeRank | SettleSnapshot | SignalRanks | UndoChanges
)  # fmt: skip


def as_hosted(spec: Spec, image: str = "") -> Spec:
    """Without the paths that only the leader has."""
    return replace(spec, image=image, options=replace(spec.options, trace_folder=None))


# To the leader.


class ReadyReport(PeerMessage, frozen=True):
    event: events.Ready
    layout: ViewLayout | None = None  # a script has none


class LaunchFailedReport(PeerMessage, frozen=True):
    event: events.LaunchFailed


class CompletedReport(PeerMessage, frozen=True):
    event: events.Completed
    exported: Files | None = None  # from the last of the host's ranks to end an export


class HeldReport(PeerMessage, frozen=True):
    event: events.Held


class StuckReport(PeerMessage, frozen=True):
    event: events.Stuck


class ExitedReport(PeerMessage, frozen=True):
    event: events.Exited


class ViolationReport(PeerMessage, frozen=True):
    event: events.ProtocolViolation


class LineReport(PeerMessage, frozen=True):
    event: events.LineBroke


class SaidReport(PeerMessage, frozen=True):
    rank: int
    said: RankMessage
    counters: events.Counters


EventReport = (
    ReadyReport | LaunchFailedReport | CompletedReport | HeldReport | StuckReport | ExitedReport
    | ViolationReport | LineReport | SaidReport
)  # fmt: skip
_PLAIN_REPORTS: dict[type, Callable[[Any], EventReport]] = {
    events.LaunchFailed: LaunchFailedReport,
    events.Completed: CompletedReport,
    events.Held: HeldReport,
    events.Stuck: StuckReport,
    events.Exited: ExitedReport,
    events.ProtocolViolation: ViolationReport,
    events.LineBroke: LineReport,
}


def plain_report_of(event: events.Event) -> EventReport | None:
    """For an event that needs nothing added."""
    return _PLAIN_REPORTS[type(event)](event) if type(event) in _PLAIN_REPORTS else None


class News(PeerMessage, frozen=True):
    """The samples are taken last, so they are never behind the reports."""

    epoch_id: str
    reports: list[EventReport]
    samples: dict[int, events.Sample]
    pids: dict[int, int]


class Printed(PeerMessage, frozen=True):
    rank: int
    lines: list[str]


class Wrote(PeerMessage, frozen=True):
    """A script's rank, to stdout or stderr."""

    rank: int
    stream: int
    data: bytes


class Logged(PeerMessage, frozen=True):
    text: str


class ChangesLeft(PeerMessage, frozen=True):
    """A script's changes to files, before the host's first turn. An empty list ends a turn."""

    epoch_id: str
    changes: list[Dated]


class CopyLost(PeerMessage, frozen=True):
    number: int  # of the snapshot


class CannotGoOn(PeerMessage, frozen=True):
    code: str
    text: str


class OutOfReach(PeerMessage, frozen=True):
    host: str


ToLeader = (
    PiecePart | News | Printed | Wrote | Logged | CopyLost | ChangesLeft | CannotGoOn | OutOfReach
)
