"""The workers that this host runs for groups that other hosts lead."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import trio

from meshd import limits
from meshd.cluster.calls import Answer, OpenWorkers
from meshd.cluster.network.interface import ORPHANED_S, Connection
from meshd.cluster.network.reliable import ReliableConnection
from meshd.cluster.ranks import messages
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.cluster.ranks.export import HostedExport
from meshd.cluster.ranks.images import ImageCache
from meshd.cluster.ranks.scripts import HostedScript
from meshd.core import actions, events
from meshd.daemon.commit_store import CommitStore, Draft, Pin, pieces_of
from meshd.daemon.workers.inspection import Dump, dump_stacks
from meshd.daemon.workers.interface import Share
from meshd.daemon.workers.local import LocalWorkers, WorkerDependencies
from meshd.errors import Code, Error
from meshd.mailbox.tickets import TicketKind
from meshd.worker.snapshot import Piece, Snapshot

_SAMPLE_S = 0.05
_MAX_BACKLOG = 1000  # past this, samples and printed lines are dropped
_LINK_BYTES_PER_S = 100e6  # assumed, to space commits by what they cost to send


class HostedGroups:
    def __init__(
        self, host: HostDependencies, environment: Mapping[bytes, bytes] | None = None
    ) -> None:
        """A script's ranks get `environment`, if this host has one, in place of their caller's."""
        self._host = host
        self._environment = environment
        self._by_connection: dict[str, HostedWorkers] = {}
        self._images = ImageCache(host, lambda: {it.image for it in self._by_connection.values()})

    def workers_for(self, opening: OpenWorkers) -> "HostedWorkers":
        async def run(workers: HostedWorkers) -> None:
            try:
                await workers.run()
            finally:
                del self._by_connection[opening.connection_id]

        if opening.connection_id not in self._by_connection:
            if opening.received is not None:
                raise Error(f"host {self._host.name} no longer has those workers", Code.NOT_FOUND)
            workers = HostedWorkers(opening, self._host, self._images, self._environment)
            self._by_connection[opening.connection_id] = workers
            self._host.nursery.start_soon(run, workers)
        return self._by_connection[opening.connection_id]

    async def dump_stacks(self, group_id: str) -> dict[int, Dump]:
        found = (it for it in self._by_connection.values() if it.opening.group_id == group_id)
        return await dump_stacks({rank: pid for it in found for rank, pid in it.pids().items()})

    def end_terms_before(self, group_id: str, term: float) -> None:
        for workers in self._by_connection.values():
            if workers.opening.group_id == group_id and workers.opening.term < term:
                workers.scope.cancel()


class HostedWorkers:
    def __init__(
        self,
        opening: OpenWorkers,
        host: HostDependencies,
        images: ImageCache,
        environment: Mapping[bytes, bytes] | None,
    ) -> None:
        self._environment = environment
        self.opening = opening
        self.scope = trio.CancelScope()
        self.image: str | None = None  # its digest
        self._host = host
        self._images = images
        inbox, self._orders = trio.open_memory_channel[messages.ToHost](math.inf)
        self._leader = ReliableConnection[messages.ToHost](messages.ToHost, inbox.send_nowait)
        self._connection: Connection | None = None
        self._kept = Pin(CommitStore(host.budget))
        self._arriving = Draft(self._kept.store)  # the commit that the next epoch starts from
        self._workers: LocalWorkers | None = None
        self._script: HostedScript | None = None
        self._epoch_id = ""
        self._joining = False
        self._committing: set[int] = set()  # the ranks that have yet to complete the open commit
        self._snapshots: dict[int, Snapshot] = {}
        self._export: HostedExport | None = None
        self._nap = trio.CancelScope()

    def pids(self) -> dict[int, int]:
        workers = self._script.ranks if self._script else self._workers
        return workers.pids() if workers else {}

    async def answer(self, connection: Connection, their_count: int) -> None:
        self._leader.hang_up()
        self.scope.deadline = math.inf
        self._connection = connection
        try:
            await connection.send(msgspec.msgpack.encode(Answer(self._leader.received)))
            if not self.scope.cancel_called:
                await self._leader.talk(connection, their_count)
        except ExceptionGroup:  # a message may be lost, so the leader must not count on these
            self.scope.cancel()
            raise
        finally:
            if self._connection is connection:
                self.scope.deadline = trio.current_time() + ORPHANED_S

    async def run(self) -> None:
        try:
            with self.scope:
                try:
                    async with trio.open_nursery() as nursery:
                        while not isinstance(order := await self._next(), messages.EndWorkers):
                            await self._obey(order, nursery)
                        self.scope.cancel()
                except* Exception as errors:  # that fails the group, and never this host
                    self._leader.send(self._complaint(errors.exceptions[0]))
                while not isinstance(await self._next(), messages.EndWorkers):
                    pass
        finally:
            self.scope.cancel()
            self._leader.hang_up()
            self._end_export()
            if self._workers:
                await self._workers.aclose()
            if self._script:
                await self._script.ranks.aclose()
            self._arriving.discard()
            self._kept.release()

    async def _next(self) -> messages.ToHost:
        return await self._orders.receive()

    def _complaint(self, error: BaseException) -> messages.CannotGoOn:
        if isinstance(error, Error):
            return messages.CannotGoOn(error.code, str(error))
        if isinstance(error, OSError):
            return messages.CannotGoOn(Error.code, limits.explain(error))
        self._host.log.internal_error("meshd")
        return messages.CannotGoOn(Error.code, f"internal error: {error!r}")

    # Orders.

    async def _obey(self, order: messages.ToHost, nursery: trio.Nursery) -> None:
        if isinstance(order, messages.StartScript):
            self._start_script(order, nursery)
        elif self._script:
            self._script.obey(order)
        match order, self._workers:
            case messages.PiecePart() as part, _:
                part.write_to(self._arriving)
            case messages.StartEpoch() as start, _:
                await self._start_epoch(start, nursery)
            case messages.PublishTicket(publish), LocalWorkers() as workers:
                self._joining = False
                workers.carry_out(self._localised(publish, workers))
            case messages.KeepReported(), LocalWorkers() as workers:
                workers.keep(pieces_of(self._snapshots.values()))
            case messages.ReserveRoom(count), LocalWorkers() as workers:
                self._joining = False
                workers.carry_out(actions.ReserveCommits(count))
            case messages.HoldMembers(), LocalWorkers() as workers:
                workers.carry_out(actions.RequestHold())
                self._report(workers)
            case messages.ReleaseMembers(limit), LocalWorkers() as workers:
                workers.carry_out(actions.EndHold(limit))
            case messages.KillWorker(place), LocalWorkers() as workers:
                workers.carry_out(actions.Kill(place))
            case messages.RespawnWorker(place), LocalWorkers() as workers:
                workers.carry_out(actions.Respawn(place))
        self._nap.deadline = min(self._nap.deadline, trio.current_time() + _SAMPLE_S)

    async def _start_epoch(self, start: messages.StartEpoch, nursery: trio.Nursery) -> None:
        host, commit, self.image = self._host, start.order.commit, start.spec.image_digest
        folder = await self._images.get(self.image, self.opening.leader)
        if not self._workers:
            dependencies = WorkerDependencies(
                host.spawner, host.budget, host.machine.make_links, self._printed,
                look_up=lambda group: None,
            )  # fmt: skip
            spec = messages.as_hosted(start.spec, str(folder))
            self._workers = LocalWorkers(spec, self._kept, dependencies)
            nursery.start_soon(self._keep_reporting, self._workers)
        self._end_export()
        self._epoch_id, self._joining, self._snapshots = start.placement.epoch_id, True, {}
        share = self._share_of(start.placement)
        snapshots = [commit.snapshots[rank] for rank in share.ranks] if commit else []
        self._arriving.publish(self._kept, pieces_of(snapshots))
        self._workers.launch(start.order, share)

    def _share_of(self, placement: messages.Placement) -> Share:
        return self._host.peer_links.share_of(
            placement, lambda other: self._leader.send(messages.OutOfReach(other))
        )

    def _start_script(self, start: messages.StartScript, nursery: trio.Nursery) -> None:
        if self._environment is not None:
            command = msgspec.structs.replace(start.command, environment=dict(self._environment))
            start = msgspec.structs.replace(start, command=command)
        if not self._script:
            self._script = HostedScript(
                start, self._host, self._leader.send, lambda: self._leader.backlog < _MAX_BACKLOG
            )
            nursery.start_soon(self._script.serve)
        self._script.start_epoch(start, self._share_of(start.placement))

    def _localised(self, order: actions.Publish, workers: LocalWorkers) -> actions.Publish:
        ranks = [rank for rank in order.ranks if rank in workers.members]
        if order.ticket.kind is TicketKind.COMMIT:
            self._committing = set(ranks)
        elif order.ticket.kind is TicketKind.EXPORT:
            self._end_export()
            self._export = HostedExport(order.number, ranks)
            folder = os.fsencode(self._export.folder)
            return replace(order, ticket=replace(order.ticket, attachment=folder))
        return order

    def _end_export(self) -> None:
        if self._export:
            self._export.close()
            self._export = None

    # Reports.

    def _printed(self, rank: int, lines: list[str]) -> None:
        if self._leader.backlog < _MAX_BACKLOG:
            self._leader.send(messages.Printed(rank, lines))

    async def _keep_reporting(self, workers: LocalWorkers) -> None:
        while True:
            busy = self._joining or any(it.mailbox.open for it in workers.members.values())
            with trio.move_on_after(_SAMPLE_S if busy else math.inf) as self._nap:
                await trio.lowlevel.wait_readable(workers)
            self._report(workers)

    def _report(self, workers: LocalWorkers) -> None:
        reports = [it for event in workers.gather() if (it := self._report_of(event, workers))]
        if reports or self._leader.backlog < _MAX_BACKLOG:
            news = messages.News(self._epoch_id, reports, workers.samples(), workers.pids())
            self._leader.send(news)

    def _report_of(self, event: events.Event, workers: LocalWorkers) -> messages.EventReport | None:
        match event:
            case events.Ready():
                return messages.ReadyReport(event, workers.layouts[event.place[0]])
            case events.Completed(rank, snapshot=Snapshot() as snapshot):
                self._snapshots[rank] = snapshot
                self._committing.discard(rank)
                # One rank may be writing a piece for another, so none is sent before all are done.
                cost_s = event.cost_s if self._committing else event.cost_s + self._send_pieces()
                return messages.CompletedReport(replace(event, cost_s=cost_s))
            case events.Completed() if self._export and event.ticket == self._export.ticket:
                self._export.writing.discard(event.rank)
                if self._export.writing:
                    return messages.CompletedReport(event)
                self._host.nursery.start_soon(
                    self._send_export, self._export, event, self._epoch_id
                )
            case _:
                return messages.plain_report_of(event)
        return None

    def _send_pieces(self) -> float:
        """The leader has the last commit, and rank 0's replicated arrays. Returns the cost."""
        snapshots = self._snapshots.values()
        there = {it.piece_of(array) for it in snapshots for array in it.arrays if array.replicated}
        there.update(self._kept.pieces)
        pieces = [piece for piece in pieces_of(snapshots) if piece not in there]
        varying = {piece for snapshot in snapshots for piece in snapshot.varying_pieces}
        self._leader.send_each(self._parts(pieces, varying, self._epoch_id))
        return sum(piece.size_bytes for piece in pieces) / _LINK_BYTES_PER_S

    def _parts(
        self, pieces: list[Piece], varying: set[Piece], epoch_id: str
    ) -> Iterator[messages.PiecePart]:
        """They are in the epoch's draft, and so are gone once it ends."""

        def is_over() -> bool:
            return epoch_id != self._epoch_id or self.scope.cancel_called

        for piece in pieces:
            if is_over() or not self._workers:
                return
            chunks = self._workers.draft.chunks(piece)
            for part in messages.parts_of(epoch_id, piece, piece in varying, chunks):
                yield part
                if is_over():
                    return

    async def _send_export(
        self, export: HostedExport, last: events.Completed, epoch_id: str
    ) -> None:
        report = await export.report(last, self._host.machine.disk)
        self._leader.send(messages.News(epoch_id, [report], {}, {}))
