"""What the parts that spread a group need of this host, and of the group's leader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import trio

from meshd.cluster.peers import Peers
from meshd.cluster.ranks.peer_links import PeerLinks
from meshd.core.cluster.messages import ClusterEvent
from meshd.core.cluster.state import GroupRecord
from meshd.daemon.driver import Reporter
from meshd.daemon.machine import Machine
from meshd.daemon.storage.disk import Folder
from meshd.daemon.workers.interface import Spawner
from meshd.mailbox.region import Budget


@dataclass(frozen=True)
class HostDependencies:
    name: str
    address: str
    machine: Machine
    folder: Folder
    budget: Budget
    spawner: Spawner
    log: Reporter
    nursery: trio.Nursery
    peers: Peers
    peer_links: PeerLinks
    new_id: Callable[[], str]


class Term(Protocol):
    record: GroupRecord
    is_replicated: bool

    def tell(self, event: ClusterEvent) -> None:
        """Once the term is over, this does nothing."""
