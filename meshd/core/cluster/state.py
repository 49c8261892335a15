"""What etcd holds, and the decisions that follow from it alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import xxhash
from msgspec import Struct

VERSION = 1  # of the records
PROTOCOL = 4  # of what hosts say to each other


class Build(Struct, frozen=True):
    """What a result may depend on, beside the program."""

    numpy: str
    cpu: tuple[str, ...]

    def differences(self, other: "Build") -> list[str]:
        found = []
        if self.numpy != other.numpy:
            found.append(f"numpy is {self.numpy}, not {other.numpy}")
        if features := sorted(set(self.cpu) ^ set(other.cpu)):
            found.append(f"CPU features differ in {', '.join(features)}")
        return found


class HostId(Struct, frozen=True):
    """A host with its files. One that restarts without --state is another holder."""

    name: str
    disk: str


class HostRecord(Struct, frozen=True):
    holder: HostId
    address: str
    build: Build
    version: int
    protocol: int = 1
    libraries: tuple[tuple[str, str], ...] = ()  # that only some programs use, with versions

    def differences(self, other: "HostRecord") -> list[str]:
        """Why the two cannot share a group."""
        found = self.build.differences(other.build)
        if self.protocol != other.protocol:
            found.append(f"meshd speaks protocol {self.protocol}, not {other.protocol}")
        return found

    def other_libraries(self, other: "HostRecord") -> list[str]:
        ours, theirs = dict(self.libraries), dict(other.libraries)
        return [
            f"{name} is {ours.get(name, 'missing')}, not {theirs.get(name, 'missing')}"
            for name in sorted(ours | theirs)
            if ours.get(name) != theirs.get(name)
        ]


class GroupRecord(Struct, frozen=True):
    name: str
    id: str  # tells it from earlier groups of that name
    term: int  # rises with each new leader
    leader: HostId
    deputy: HostId | None  # has all that was ever acknowledged
    placement: tuple[str, ...]  # each rank's host
    build: Build
    version: int

    @property
    def job_id_prefix(self) -> int:
        """What the ids of its jobs begin with, so that any host knows whose a job is."""
        return xxhash.xxh3_64_intdigest(self.id.encode()) % 10**10


@dataclass(frozen=True)
class ClusterState:
    """etcd's contents at one revision."""

    revision: int = 0
    cluster: str = ""  # tells this etcd's cluster from any other
    hosts: dict[str, HostRecord] = field(default_factory=dict)
    groups: dict[str, GroupRecord] = field(default_factory=dict)
    revisions: dict[str, int] = field(default_factory=dict)  # by key
    unloaded: frozenset[str] = frozenset()  # the ids of recently unloaded groups

    @cached_property
    def by_id(self) -> dict[str, GroupRecord]:
        return {group.id: group for group in self.groups.values()}

    def has(self, holder: HostId | None) -> bool:
        return any(host.holder == holder for host in self.hosts.values())

    @cached_property
    def members_by_host(self) -> Counter[str]:
        return Counter(host for group in self.groups.values() for host in group.placement)

    def fit_for(self, build: Build) -> list[str]:
        """The hosts that would give this build's bits, the least busy first."""
        busy = self.members_by_host
        hosts = self.hosts.items()
        alike = (name for name, it in hosts if (it.build, it.protocol) == (build, PROTOCOL))
        return sorted(alike, key=lambda name: (busy[name], name))

    def passes_to(self, group: GroupRecord) -> HostId | None:
        """Who should lead it."""
        fit = [self.hosts[name].holder for name in self.fit_for(group.build)]
        return next((holder for holder in (group.leader, group.deputy) if holder in fit), None)


def place_ranks(before: Sequence[str | None], leader: str, hosts: Sequence[str]) -> tuple[str, ...]:
    """Ranks stay where they can, and the others even things out. Rank 0 is with the leader."""
    kept = [leader, *(host if host in (leader, *hosts) else None for host in before[1:])]
    load, placement = Counter(kept), []
    for host in kept:
        if host is None:
            load[host := min((leader, *hosts), key=load.__getitem__)] += 1
        placement.append(host)
    return tuple(placement)


def even_out(placement: Sequence[str], hosts: Sequence[str]) -> tuple[str, ...]:
    """With as few moves as leave no host two ranks ahead of another. Rank 0 stays."""
    moved, load = list(placement), Counter(dict.fromkeys(hosts, 0))
    load.update(placement)
    while load[busiest := max(load, key=load.__getitem__)] > min(load.values()) + 1:
        idlest = min(load, key=load.__getitem__)
        moved[max(rank for rank, host in enumerate(moved) if host == busiest)] = idlest
        load.update({busiest: -1, idlest: 1})
    return tuple(moved)
