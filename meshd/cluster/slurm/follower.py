"""A task of a job step other than task 0. It prints nothing unless task 0 is lost."""

import os
import shutil
import signal
import socket
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import trio
from msgspec import msgpack

from meshd import slurm
from meshd.cluster.calls import JoinStep
from meshd.cluster.identity import this_host
from meshd.cluster.network.interface import REDIAL_S, Connection, Unreachable
from meshd.cluster.network.tcp import TcpNetwork
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.cluster.ranks.server import RankServer
from meshd.cluster.slurm import meeting
from meshd.cluster.slurm.meeting import BEAT_S, Beat, Farewell, NodeList
from meshd.cluster.slurm.node import listen, open_node
from meshd.core.cluster.state import HostId
from meshd.daemon.driver import Reporter
from meshd.daemon.machine import Machine
from meshd.errors import Error
from meshd.limits import raise_descriptor_limit

_FROM_LEADER = msgpack.Decoder(NodeList | Beat | Farewell)


async def follow(
    step: slurm.JobStep, log: Reporter, environment: Mapping[bytes, bytes] | None, *, encrypts: bool
) -> str | None:
    """Until task 0 says that the run is over. Returns what became of task 0 if it never does."""
    raise_descriptor_limit()
    folder = meeting.folder_of(step)
    for number in (signal.SIGINT, *slurm.SIGNALS):  # task 0 gets them too, and decides
        signal.signal(number, lambda number, frame: None)
    with listen() if step.is_first_on_node else socket.socket() as listener:
        with trio.move_on_after(meeting.MEETING_S) as patience:
            addresses = await meeting.await_addresses(folder)
        if patience.cancelled_caught:
            raise Error(
                f"node {step.node} has not seen {folder} within {meeting.MEETING_S:g} s; set "
                f"${meeting.FOLDER_VARIABLE} to a folder that all nodes share"
            )
        with closing(TcpNetwork(listener, folder, encrypts=encrypts)) as network:
            joined = await _introduction(step, network, addresses, listener.getsockname()[1])
            return await _Follower(step, joined, network, folder, log, environment).run()


async def _introduction(
    step: slurm.JobStep, network: TcpNetwork, addresses: list[str], port: int
) -> JoinStep:
    """The address by which we reach task 0 shows by which of ours it can reach us."""
    troubles = []
    for address in addresses * 3:
        try:
            with closing(await network.dial(address)) as connection:
                own_address = f"{connection.own_ip}:{port}"
        except Unreachable as error:
            troubles.append(str(error))
            continue
        host = this_host(HostId(step.node, ""), own_address) if step.is_first_on_node else None
        return JoinStep(step.task, step.node, sorted(os.sched_getaffinity(0)), address, host)
    causes = "; ".join(dict.fromkeys(troubles))
    raise Error(f"node {step.node} cannot connect to task 0 of the job step: {causes}")


class _Follower:
    def __init__(
        self,
        step: slurm.JobStep,
        joined: JoinStep,
        network: TcpNetwork,
        folder: Path,
        log: Reporter,
        environment: Mapping[bytes, bytes] | None,
    ) -> None:
        self._step = step
        self._joined = joined
        self._network = network
        self._folder = folder
        self._log = log
        self._environment = environment
        self._runs_ranks = False
        self._pulse = meeting.Pulse()

    async def run(self) -> str | None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stay_in_touch, nursery)
            while not (fate := self._pulse.miss_a_beat()):
                await trio.sleep(BEAT_S)
            nursery.cancel_scope.cancel()
        if fate:
            shutil.rmtree(self._folder, ignore_errors=True)
        return fate

    async def _stay_in_touch(self, nursery: trio.Nursery) -> None:
        while not nursery.cancel_scope.cancel_called:
            with (
                suppress(Unreachable),
                closing(await self._network.dial(self._joined.leaders_address)) as connection,
            ):
                try:
                    await self._converse(connection, nursery)
                except Unreachable as error:
                    self._pulse.has_hung_up = error.was_closed
            await trio.sleep(REDIAL_S)

    async def _converse(self, connection: Connection, nursery: trio.Nursery) -> None:
        await connection.send(msgpack.encode(self._joined))
        while True:
            match _FROM_LEADER.decode(await connection.receive()):
                case NodeList() as node_list if self._joined.host and not self._runs_ranks:
                    self._runs_ranks = True
                    nursery.start_soon(self._run_ranks, node_list)
                case Beat():
                    self._pulse.beat()
                    await connection.send(msgpack.encode(Beat()))
                case Farewell():
                    nursery.cancel_scope.cancel()

    async def _run_ranks(self, node_list: NodeList) -> None:
        name, network = self._step.node, self._network
        machine = Machine(warms_up=node_list.warms_up)
        async with open_node(
            name, node_list.hosts, node_list.cpus, network, machine, self._log
        ) as host:
            server = RankServer(host, HostedGroups(host, self._environment), lambda: ())
            await network.serve(server.serve, host.peer_links.answer_line)
