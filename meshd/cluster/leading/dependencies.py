"""What the parts that lead groups need of this host."""

from dataclasses import dataclass

from meshd.cluster.membership.membership import Membership
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.daemon.log import Log
from meshd.daemon.service import Daemon


@dataclass(frozen=True)
class ClusterDependencies(HostDependencies):
    log: Log
    daemon: Daemon  # it lends its catalog, and holds no group itself
    membership: Membership
