"""One host of a cluster, put together from its parts."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from meshd.cluster.dispatcher import ClusterDispatcher
from meshd.cluster.leading.dependencies import ClusterDependencies
from meshd.cluster.leading.groups import ClusterGroups
from meshd.cluster.logs import ClusterLogs
from meshd.cluster.membership.membership import Membership
from meshd.cluster.membership.store import Store
from meshd.cluster.network.interface import Network
from meshd.cluster.peers import Peers
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.cluster.ranks.peer_links import PeerLinks
from meshd.cluster.server import PeerServer
from meshd.core.cluster.state import HostRecord
from meshd.daemon.log import Log
from meshd.daemon.machine import Machine
from meshd.daemon.service import Daemon
from meshd.daemon.storage.disk import Folder


@dataclass(frozen=True)
class Site:
    """What a host brings."""

    me: HostRecord
    boot: str  # differs each time that the daemon starts
    folder: Folder
    store: Store
    network: Network
    machine: Machine


@asynccontextmanager
async def open_host(site: Site, daemon: Daemon, log: Log) -> AsyncIterator["ClusterHost"]:
    async with trio.open_nursery() as nursery:
        host = ClusterHost(site, daemon, log, nursery)
        try:
            yield host
        finally:
            nursery.cancel_scope.cancel()
            host.peers.close()


class ClusterHost:
    def __init__(self, site: Site, daemon: Daemon, log: Log, nursery: trio.Nursery) -> None:
        self.name = name = site.me.holder.name
        self.nursery = nursery
        self.membership = membership = Membership(
            site.store, site.me, site.boot, lambda text: log.log("meshd", text)
        )
        self.peers = peers = Peers(site.network, membership)
        peer_links, numbers = PeerLinks(name, site.network, peers, nursery), itertools.count()
        dependencies = ClusterDependencies(
            name, site.me.address, site.machine, site.folder, daemon.budget, daemon.spawner, log,
            nursery, peers, peer_links, lambda: f"{site.boot}-{next(numbers)}", daemon, membership,
        )  # fmt: skip
        hosted = HostedGroups(dependencies)
        self.groups = ClusterGroups(dependencies, hosted.end_terms_before)
        logs = ClusterLogs(log, site.boot, membership, peers)
        self.dispatcher = ClusterDispatcher(self.groups, logs)
        server = PeerServer(self.groups, hosted, self.dispatcher)
        nursery.start_soon(membership.run)
        nursery.start_soon(site.network.serve, server.serve, peer_links.answer_line)
        nursery.start_soon(self.groups.follow)
        if isinstance(log, Log):  # the simulator keeps none
            nursery.start_soon(logs.follow)

    async def drain(self) -> None:
        """Hand its groups over, and let the other hosts know at once."""
        await self.groups.drain()
        await self.membership.leave()
