"""The ranks that this host runs for a group that another host leads."""

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec
import trio

from meshd.cluster import messages
from meshd.cluster.export import Export
from meshd.cluster.line import Line
from meshd.cluster.network import ORPHANED_S, Connection
from meshd.cluster.shared_crew import SharedCrew
from meshd.core import events
from meshd.daemon.buffers import Buffers
from meshd.daemon.crew import Supplies
from meshd.errors import Error
from meshd.mailbox.region import write_from
from meshd.mailbox.tickets import OP_EXPORT

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

_SAMPLE_S = 0.05
_MAX_BACKLOG = 1000  # past this, samples and printed lines are dropped


class _OutpostCrew(SharedCrew):
    line: Line[messages.Order]

    def out_of_reach(self, host: str) -> None:
        self.line.send(messages.OutOfReach(host))


class Outpost:
    def __init__(self, cluster: "Cluster", opening: messages.OpenLine) -> None:
        self.opening = opening
        self.scope = trio.CancelScope()
        self.image_digest: str | None = None
        self._cluster = cluster
        self._inbox, self._orders = trio.open_memory_channel[messages.Order](math.inf)
        self._line = Line[messages.Order](messages.Order, self._inbox.send_nowait)
        self._buffers = Buffers(cluster.budget)
        self._crew: _OutpostCrew | None = None
        self._published = 0
        self._lent: dict[int, int] = {}  # the buffers of commits, by ticket
        self._export: Export | None = None
        self._joining = False
        self._connection: Connection | None = None
        self._nap = trio.CancelScope()

    async def answer(self, connection: Connection, their_count: int) -> None:
        line = self._line
        line.hang_up()
        self.scope.deadline = math.inf
        self._connection = connection
        try:
            await connection.send(msgspec.msgpack.encode(messages.Answer(line.received)))
            if not self.scope.cancel_called:
                await line.talk(connection, their_count)
        finally:
            if self._connection is connection:
                self.scope.deadline = trio.current_time() + ORPHANED_S

    async def run(self) -> None:
        failed = False
        try:
            with self.scope:
                async with trio.open_nursery() as nursery:
                    async for order in self._orders:
                        if isinstance(order, messages.Dismiss):
                            break
                        try:
                            if not failed:
                                await self._obey(order, nursery)
                        except Exception as error:  # it fails the group, and never this host
                            failed, ours = True, isinstance(error, Error | OSError)
                            code = error.code if isinstance(error, Error) else Error.code
                            self._line.send(
                                messages.Failed(code, str(error) if ours else repr(error))
                            )
                        self._nap.deadline = min(
                            self._nap.deadline, trio.current_time() + _SAMPLE_S
                        )
                    nursery.cancel_scope.cancel()
        finally:
            self.scope.cancel()
            self._line.hang_up()
            if self._crew:
                self._crew.close()
            self._buffers.close()
            self._end_export()

    async def _obey(self, order: messages.Order, nursery: trio.Nursery) -> None:
        match order, self._crew:
            case messages.Launch() as launch, None:
                self._crew = await self._hire(launch)
                nursery.start_soon(self._keep_reporting, self._crew)
                self._launch(self._crew, launch)
            case messages.Launch() as launch, _OutpostCrew() as crew:
                self._launch(crew, launch)
            case messages.MakeBuffers(count), _OutpostCrew() as crew:
                self._joining = False
                crew.make_buffers(count)
            case messages.Kill(place), _OutpostCrew() as crew:
                crew.kill(place)
            case messages.Publish(ticket), _OutpostCrew() as crew:
                if ticket.buffer is not None:
                    self._lent = {self._published: ticket.buffer}  # one commit is open at a time
                if ticket.op == OP_EXPORT and ticket.attachment:
                    self._end_export()
                    self._export = Export(self._published, crew.ranks)
                    ticket = replace(ticket, attachment=os.fsencode(self._export.folder))
                self._published += 1
                crew.publish(ticket)

    async def _hire(self, launch: messages.Launch) -> _OutpostCrew:
        cluster, self.image_digest = self._cluster, launch.spec.image_digest
        image = await cluster.images.get(launch.spec, self.opening.leader)
        supplies = Supplies(
            cluster.machine,
            cluster.budget,
            cluster.spares,
            self._buffers,
            self._printed,
            lambda _: None,
        )
        crew = _OutpostCrew(
            cluster, msgspec.structs.replace(launch.spec, image=str(image)), supplies
        )
        crew.line = self._line
        return crew

    def _launch(self, crew: _OutpostCrew, launch: messages.Launch) -> None:
        self._report(crew)  # an exit must be heard of, whichever epoch it fell in
        self._end_export()
        self._published, self._lent, self._joining = 0, {}, True
        if commit := launch.order.commit:
            for rank, view in launch.views.items():
                write_from(self._buffers.make(commit.buffer, rank, len(view)).fd, memoryview(view))
        crew.launch_share(launch.order, launch.placing)
        self._cluster.spares.refill()

    def _printed(self, rank: int, lines: list[str]) -> None:
        if self._line.backlog < _MAX_BACKLOG:
            self._line.send(messages.Printed(rank, lines))

    async def _keep_reporting(self, crew: _OutpostCrew) -> None:
        while True:
            busy = self._joining or any(mailbox.open for mailbox in crew.mailboxes.values())
            with trio.move_on_after(_SAMPLE_S if busy else math.inf) as self._nap:
                await trio.lowlevel.wait_readable(crew)
            self._report(crew)

    def _report(self, crew: _OutpostCrew) -> None:
        reports = [report for event in crew.gather() if (report := self._wrap(crew, event))]
        if reports or self._line.backlog < _MAX_BACKLOG:
            news = messages.News(crew.placing.epoch_id, reports, crew.samples(), crew.pids())
            self._line.send(news)

    def _wrap(self, crew: _OutpostCrew, event: events.Event) -> messages.Report | None:
        match event:
            case events.Ready():
                return messages.Ready(event, crew.arrays[event.place[0]])
            case events.Completed(rank, ticket, snapshot=saved) if saved and ticket in self._lent:
                view = self._buffers.get(self._lent[ticket], rank).read(0, saved.view_bytes)
                return messages.Completed(event, (self._lent[ticket], bytes(view)))
            case events.Completed() if self._export and event.ticket == self._export.ticket:
                self._export.writing.discard(event.rank)
                if self._export.writing:
                    return messages.Completed(event)
                sending = self._export, event, crew.placing.epoch_id
                self._cluster.nursery.start_soon(self._send_export, *sending)
            case events.Completed():
                return messages.Completed(event)
            case events.LaunchFailed():
                return messages.LaunchFailed(event)
            case events.Exited():
                return messages.Exited(event)
            case events.ProtocolViolation():
                return messages.ProtocolViolation(event)
        return None

    async def _send_export(self, export: Export, last: events.Completed, epoch_id: str) -> None:
        report = await export.report(last, self._cluster.machine)
        self._line.send(messages.News(epoch_id, [report], {}, {}))

    def _end_export(self) -> None:
        if self._export:
            self._export.close()
            self._export = None
