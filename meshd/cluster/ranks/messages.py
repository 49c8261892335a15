"""What a leader and a host of its ranks say to each other, on a `ReliableConnection`."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from meshd.cluster.calls import Files, PeerMessage
from meshd.core import actions, events
from meshd.daemon.commit_store import Draft
from meshd.daemon.workers.member import ViewLayout
from meshd.mailbox.region import CHUNK_BYTES
from meshd.program.spec import Spec
from meshd.worker.snapshot import Piece


class Placement(Struct, frozen=True):
    epoch_id: str  # unique among all epochs of all groups
    hosts: tuple[str, ...]  # by rank

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank, its in enumerate(self.hosts) if its == host]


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


ToHost = (
    PiecePart | StartEpoch | PublishTicket | HoldMembers | ReleaseMembers | KillWorker | ReserveRoom
    | RespawnWorker | KeepReported | EndWorkers
)  # fmt: skip


# To the leader.


class ReadyReport(PeerMessage, frozen=True):
    event: events.Ready
    layout: ViewLayout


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


EventReport = (
    ReadyReport | LaunchFailedReport | CompletedReport | HeldReport | StuckReport | ExitedReport
    | ViolationReport
)  # fmt: skip


class News(PeerMessage, frozen=True):
    """The samples are taken last, so they are never behind the reports."""

    epoch_id: str
    reports: list[EventReport]
    samples: dict[int, events.Sample]
    pids: dict[int, int]


class Printed(PeerMessage, frozen=True):
    rank: int
    lines: list[str]


class CannotGoOn(PeerMessage, frozen=True):
    code: str
    text: str


class OutOfReach(PeerMessage, frozen=True):
    host: str


ToLeader = PiecePart | News | Printed | CannotGoOn | OutOfReach
