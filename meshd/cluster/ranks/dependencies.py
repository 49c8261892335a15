"""What the parts that spread a group need of this host, and of the group's leader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import trio

from meshd.cluster.membership.membership import Membership
from meshd.cluster.peers import Peers
from meshd.cluster.ranks.peer_links import PeerLinks
from meshd.core.cluster.messages import ClusterEvent
from meshd.core.cluster.state import GroupRecord
from meshd.daemon.log import Log
from meshd.daemon.machine import Machine
from meshd.daemon.service import Daemon
from meshd.daemon.storage.disk import Folder


@dataclass(frozen=True)
class HostDependencies:
    name: str
    machine: Machine
    folder: Folder
    daemon: Daemon  # it lends its catalog, budget and spawner, and holds no group itself
    log: Log
    nursery: trio.Nursery
    membership: Membership
    peers: Peers
    peer_links: PeerLinks
    new_id: Callable[[], str]


class Term(Protocol):
    record: GroupRecord

    def tell(self, event: ClusterEvent) -> None:
        """Once the term is over, this does nothing."""
