"""What a host can ask of another. A connection starts with an `Opening`."""

from typing import Any

from msgspec import Struct

from meshd.core.cluster.state import HostId, HostRecord
from meshd.program.manifest import FeedShape

Files = dict[str, bytes]  # by relative path
Tail = tuple[int, bytes]  # an offset, and all of a file from there on


class PeerMessage(Struct, frozen=True, tag=True):
    pass


# Each of these gets an `Answer`, and the connection can then be used again.


class ForwardedCall(PeerMessage, frozen=True):
    """A client's call, for the group's leader."""

    group: str
    method: str
    params: dict[str, Any]
    program: Files | None = None  # for an upgrade: the folder, as the client's host has it


class GetImage(PeerMessage, frozen=True):
    digest: str


class GetView(PeerMessage, frozen=True):
    group: str


class GetStacks(PeerMessage, frozen=True):
    """Of the ranks that the host runs for another's group."""

    group_id: str


class GetPipeFacts(PeerMessage, frozen=True):
    group: str


class GetLog(PeerMessage, frozen=True):
    boot: str  # of the daemon that `after` is a position of
    after: int
    waits: bool


class FolderChanges(Struct, frozen=True):
    names: list[bytes]  # every file that the folder should have
    tails: dict[bytes, Tail]  # of those that have changed


class UpdateCopy(PeerMessage, frozen=True):
    """To a deputy. The answer says whether its copy of the group's folder is up to date now."""

    group_id: str
    term: int
    deputy: HostId
    changes: FolderChanges


class Answer(Struct, frozen=True):
    result: Any = None
    error: tuple[str, str] | None = None  # a code and a message
    deposed: bool = False  # one of the two does not lead that group


# These take the connection over.


class OpenWorkers(PeerMessage, frozen=True):
    """From a leader to a host of its ranks. The answer is the count that the host has received."""

    connection_id: str
    group_id: str
    term: int
    leader: str
    received: int | None  # None the first time


class OpenPipe(PeerMessage, frozen=True):
    """From a producer's leader to its consumer's. The answer is the first receipt."""

    producer: str
    feed: FeedShape


class OpenWatch(PeerMessage, frozen=True):
    """It stays idle. Its end says that the two hosts may have lost each other."""


class JoinStep(PeerMessage, frozen=True):
    """From a task of a Slurm job step to task 0."""

    task: int
    node: str
    cpus: list[int]
    leaders_address: str  # the one that has worked
    host: HostRecord | None  # if it is the first task on its node


PeerCall = ForwardedCall | GetImage | GetView | GetStacks | GetPipeFacts | GetLog | UpdateCopy
Opening = PeerCall | OpenWorkers | OpenPipe | OpenWatch | JoinStep
