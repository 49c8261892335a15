"""What one host's `Failover` for one group is told, and what it asks for."""

from dataclasses import dataclass

from meshd.core.cluster.state import ClusterState, GroupRecord, HostId

# Events.


@dataclass(frozen=True)
class Observed:
    """etcd has changed, or this host has joined."""

    state: ClusterState
    settled_at_s: float  # until then, hosts that seem gone may only be slow to join again


@dataclass(frozen=True)
class CreateGroup:
    """A client of this host loads a new group. `GroupCreated` answers."""

    record: GroupRecord


@dataclass(frozen=True)
class RecordWritten:
    """Answers `WriteRecord`, after an `Observed` that shows its effect."""

    written: bool
    error: str | None = None  # etcd did not answer
    was_sent: bool = True  # so after an error, the write may still take effect


@dataclass(frozen=True)
class LeadingEnded:
    """Answers `StopLeading`, or comes unasked if the group's files could not be opened."""

    broke: bool = False


@dataclass(frozen=True)
class Dismissed:
    """Another host knows of a later term, or this daemon is shutting down."""

    for_good: bool = False


@dataclass(frozen=True)
class Emptied:
    """There is no group to lead: its load failed, or was cut short."""


@dataclass(frozen=True)
class Pinned:
    """Whether all ranks must be on the leader's host."""

    on_one_host: bool
    may_move: bool = True  # to even things out. A script's would lose their snapshot


@dataclass(frozen=True)
class Sized:
    """How many ranks need a host. During a resize that is the larger of the two sizes."""

    size: int


@dataclass(frozen=True)
class HostSilent:
    """etcd hears this host, and one of the group's hosts does not."""

    host: str
    seen_from: str = ""  # by default, the leader


@dataclass(frozen=True)
class CopyWanted:
    """`CopyHeld` answers. The numbers rise."""

    number: int


@dataclass(frozen=True)
class FilesCopied:
    """Answers `CopyFiles`."""

    error: str | None = None


LeaderEvent = Emptied | Pinned | Sized | HostSilent | CopyWanted | FilesCopied
ClusterEvent = Observed | CreateGroup | RecordWritten | LeadingEnded | Dismissed | LeaderEvent


# Actions.


@dataclass(frozen=True)
class WriteRecord:
    """Write or delete the group's record, unless it has changed since `state`."""

    state: ClusterState
    name: str
    record: GroupRecord | None


@dataclass(frozen=True)
class GroupCreated:
    written: bool
    error: str | None = None


@dataclass(frozen=True)
class StartLeading:
    """Open the group's files, and run it."""

    record: GroupRecord
    loading: bool


@dataclass(frozen=True)
class StopLeading:
    pass


@dataclass(frozen=True)
class FollowRecord:
    """The record has changed within this term. Ranks that it has moved are lost."""

    record: GroupRecord


@dataclass(frozen=True)
class CopyFiles:
    deputy: HostId


@dataclass(frozen=True)
class CopyHeld:
    """The deputy that etcd names has the files, as they were when this number was wanted."""

    number: int
    error: str | None = None


@dataclass(frozen=True)
class DiscardFiles:
    """The group has been unloaded."""


@dataclass(frozen=True)
class Announce:
    text: str


ClusterAction = (
    WriteRecord | GroupCreated | StartLeading | StopLeading | FollowRecord | CopyFiles | CopyHeld
    | DiscardFiles | Announce
)  # fmt: skip
