"""One node of a job step, put together from the parts that a host of a cluster has."""

import itertools
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from meshd.cluster.network.interface import Network
from meshd.cluster.peers import Peers
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.cluster.ranks.peer_links import PeerLinks
from meshd.core.cluster.state import HostRecord
from meshd.daemon.driver import Reporter
from meshd.daemon.machine import Machine
from meshd.limits import LISTEN_BACKLOG
from meshd.program.scratch import Scratch


class _FixedHosts:
    """Slurm adds no node to a step, and the step ends if one leaves."""

    def __init__(self, hosts: dict[str, HostRecord]) -> None:
        self._hosts = hosts

    @contextmanager
    def relying_on(self, name: str) -> Iterator[HostRecord]:
        yield self._hosts[name]


def listen() -> socket.socket:
    return socket.create_server(("", 0), backlog=LISTEN_BACKLOG)


@asynccontextmanager
async def open_node(
    name: str, hosts: dict[str, HostRecord], cpus: list[int], network: Network, machine: Machine,
    log: Reporter,
) -> AsyncIterator[HostDependencies]:  # fmt: skip
    """Its ranks may use `cpus`, which Slurm has given to all the node's tasks together."""
    os.sched_setaffinity(0, cpus)
    peers, boot, numbers = (
        Peers(network, _FixedHosts(hosts)),
        os.urandom(8).hex(),
        itertools.count(),
    )
    with Scratch() as folder:
        async with machine.open_spawner() as spawner, trio.open_nursery() as nursery:
            try:
                yield HostDependencies(
                    name, hosts[name].address, machine, folder, machine.budget(None), spawner, log,
                    nursery, peers, PeerLinks(name, network, peers, nursery),
                    new_id=lambda: f"{boot}-{next(numbers)}",
                )  # fmt: skip
            finally:
                nursery.cancel_scope.cancel()
                peers.close()
