"""Task 0 of a job step. It runs the daemon, and the other nodes run ranks for it."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field, replace

import msgspec
import trio
from msgspec import msgpack

from meshd.cluster.calls import JoinStep
from meshd.cluster.identity import this_host
from meshd.cluster.network.interface import Connection, Line, LineId, Unreachable
from meshd.cluster.network.tcp import TcpNetwork
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.cluster.ranks.server import RankServer, read_opening
from meshd.cluster.ranks.spread import SpreadWorkers
from meshd.cluster.slurm import meeting
from meshd.cluster.slurm.meeting import BEAT_S, Beat, Farewell, NodeList
from meshd.cluster.slurm.node import listen, open_node
from meshd.core import events
from meshd.core.cluster.messages import ClusterEvent, HostSilent
from meshd.core.cluster.state import VERSION, GroupRecord, HostId, HostRecord
from meshd.daemon.driver import Reporter
from meshd.daemon.scripts.ranks import ScriptRanks
from meshd.daemon.service import Daemon, Options, open_daemon
from meshd.daemon.workers.local import LocalWorkers
from meshd.errors import Error
from meshd.limits import raise_descriptor_limit
from meshd.program.spec import Spec
from meshd.slurm import JobStep

_FAREWELL_S = 5.0


@dataclass
class _Follower:
    joined: JoinStep
    connection: Connection | None = None
    pulse: meeting.Pulse = field(default_factory=meeting.Pulse)


class _OtherNodes:
    """What the job step adds to task 0's daemon."""

    is_replicated = False
    job_id_prefix = 1

    def __init__(
        self, record: GroupRecord, host: HostDependencies, fail: Callable[[str], None]
    ) -> None:
        self.record = record
        self._host = host
        self._fail = fail
        self._spreads: list[SpreadWorkers] = []

    def specs(self) -> list[Spec]:
        return [spread.spec for spread in self._spreads]

    def spread(
        self, spec: Spec, local: LocalWorkers, ranks: ScriptRanks | None,
        on_news: Callable[[], None],
    ) -> SpreadWorkers:  # fmt: skip
        self._spreads.append(SpreadWorkers(spec, local, ranks, on_news, self, self._host))
        return self._spreads[-1]

    def tell(self, event: ClusterEvent) -> None:
        if isinstance(event, HostSilent):
            self._fail(f"node {event.seen_from or self._host.name} cannot reach node {event.host}")

    def keep_to_this_node(self) -> None:
        """For the export of a run that has lost a node."""
        self.record = msgspec.structs.replace(self.record, placement=(self._host.name,))

    async def replicate(self) -> None:
        """Its files are on the shared file system already."""

    def look_up(self, name: str) -> None:
        """A run has one group."""


class StepLeader:
    def __init__(self, step: JobStep, size: int, *, encrypts: bool) -> None:
        self.has_opened = False
        self.has_stragglers = False  # tasks that did not end when they were told to
        self._step = step
        self._size = size
        self._encrypts = encrypts
        self._followers: dict[int, _Follower] = {}
        self._changed = trio.Event()
        self._hosts: dict[str, HostRecord] = {}  # once all tasks have joined
        self._warms_up = False
        self._host: HostDependencies | None = None
        self._server: RankServer | None = None
        self._others: _OtherNodes | None = None
        self._daemon: Daemon | None = None
        self._loss: str | None = None
        self._is_over = False

    @asynccontextmanager
    async def open_daemon(self, reporter: Reporter, options: Options) -> AsyncIterator[Daemon]:
        async with self._gathered() as network:
            me = self._hosts[self._step.node]
            self._compare_nodes(me, reporter)
            name, cpus = me.holder.name, self._cpus_on(me.holder.name)
            async with open_node(
                name, self._hosts, cpus, network, options.machine, reporter
            ) as host:
                record = GroupRecord(
                    "", "run", 1, me.holder, None, self._placement(), me.build, VERSION
                )
                self._host, self._others = host, _OtherNodes(record, host, self._lose)
                self._server = RankServer(host, HostedGroups(host), self._others.specs)
                self._warms_up = options.machine.warms_up
                self._ring()
                options = replace(
                    options, budget=host.budget, spawner=host.spawner, other_hosts=self._others
                )
                async with open_daemon(reporter, options) as self._daemon:
                    yield self._daemon

    async def dismiss(self) -> None:
        """For a command that has failed before it needed the others. They are waiting."""
        with suppress(Error):
            async with self._gathered():
                pass

    # Meeting.

    @asynccontextmanager
    async def _gathered(self) -> AsyncIterator[TcpNetwork]:
        self.has_opened, folder = True, meeting.folder_of(self._step)
        raise_descriptor_limit()
        with (
            meeting.private_folder(folder),
            listen() as listener,
            closing(TcpNetwork(listener, folder, encrypts=self._encrypts)) as network,
        ):
            meeting.publish_addresses(folder, self._step, port := listener.getsockname()[1])
            async with trio.open_nursery() as nursery:
                nursery.start_soon(network.serve, self._answer, self._answer_line)
                nursery.start_soon(self._count_beats)
                failure = None
                try:
                    await self._await_followers(port)
                    yield network
                except Exception as error:  # the followers need the nursery to hear the farewell
                    failure = error
                await self._say_farewell()
                nursery.cancel_scope.cancel()
            if failure:
                raise failure

    async def _await_followers(self, port: int) -> None:
        step = self._step
        with trio.move_on_after(meeting.MEETING_S):
            while len(self._followers) < step.tasks - 1 and not self._loss:
                await self._changed.wait()
        if missing := sorted(set(range(1, step.tasks)) - self._followers.keys()):
            self._loss = self._loss or (
                f"task {missing[0]} of the job step has not joined within {meeting.MEETING_S:g} s. "
                f"Every node must be able to read {meeting.folder_of(step)} (or set "
                f"${meeting.FOLDER_VARIABLE}), and to connect to node {step.node}"
            )
            raise Error(self._loss)
        joins = [it.joined for it in self._followers.values() if it.joined.host]
        address = joins[0].leaders_address if joins else f"127.0.0.1:{port}"
        self._hosts = {it.node: it.host for it in joins if it.host}
        self._hosts[step.node] = this_host(HostId(step.node, ""), address)

    def _compare_nodes(self, me: HostRecord, reporter: Reporter) -> None:
        for name, host in sorted(self._hosts.items()):
            if host.protocol != me.protocol:
                raise Error(f"node {name} has another version of meshd than node {me.holder.name}")
            if found := host.differences(me) + host.other_libraries(me):
                reporter.log(
                    "meshd",
                    f"warning: node {name} is not like node {me.holder.name}: its "
                    f"{'; '.join(found)}. The result may depend on which nodes Slurm chooses",
                )

    def _placement(self) -> tuple[str, ...]:
        """With as many ranks as tasks, each rank is where the task of its number is."""
        nodes = [self._step.node, *(it.joined.node for _, it in sorted(self._followers.items()))]
        return tuple(nodes[rank * len(nodes) // self._size] for rank in range(self._size))

    def _cpus_on(self, node: str) -> list[int]:
        joins = (it.joined for it in self._followers.values())
        own = os.sched_getaffinity(0) if node == self._step.node else set()
        return sorted(own.union(*(it.cpus for it in joins if it.node == node)))

    def _ring(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    # Connections.

    async def _answer(self, connection: Connection) -> None:
        opening = await read_opening(connection)
        if isinstance(opening, JoinStep):
            await self._stay_in_touch(connection, opening)
        elif opening and self._server:
            await self._server.serve(connection, opening)

    async def _answer_line(self, line: Line, line_id: LineId) -> None:
        if self._host:
            await self._host.peer_links.answer_line(line, line_id)

    async def _stay_in_touch(self, connection: Connection, joined: JoinStep) -> None:
        follower = self._followers.setdefault(joined.task, _Follower(joined))
        follower.connection, has_roster = connection, False
        self._ring()
        try:
            while not self._is_over:
                changed = self._changed
                if self._host and not has_roster:
                    node_list = NodeList(self._hosts, self._cpus_on(joined.node), self._warms_up)
                    await connection.send(msgpack.encode(node_list))
                    has_roster = True
                await connection.send(msgpack.encode(Beat()))
                await connection.receive()
                follower.pulse.beat()
                with trio.move_on_after(BEAT_S):
                    await changed.wait()
            await connection.send(msgpack.encode(Farewell()))
            while True:
                await connection.receive()
        except Unreachable as error:
            if follower.connection is connection:
                follower.pulse.has_hung_up = error.was_closed
                self._ring()

    async def _count_beats(self) -> None:
        while not self._is_over:
            await trio.sleep(BEAT_S)
            for task, it in self._followers.items():
                if fate := it.pulse.miss_a_beat():
                    self._lose(f"task {task} of the job step, on node {it.joined.node}, {fate}")

    # Ending.

    def _lose(self, text: str) -> None:
        """This is called at every beat from then on, so it also reaches a group that loads late."""
        self._loss = self._loss or text
        self._ring()
        if self._others:
            self._others.keep_to_this_node()
        for entry in self._daemon.registry.entries.values() if self._daemon else ():
            if not entry.driver.closed:
                entry.driver.feed([events.Abort(Error(self._loss), saves_commit=True)])

    async def _say_farewell(self) -> None:
        self._is_over = True
        self._ring()
        if self._loss:
            meeting.signal_step(self._step, "CONT")  # a stopped task would keep the step alive
        with trio.move_on_after(_FAREWELL_S, shield=True):
            while not all(it.pulse.has_hung_up for it in self._followers.values()):
                await self._changed.wait()
            return
        self.has_stragglers = True
