"""The leader's end of the workers that one other host runs for its group."""

import signal
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import msgspec
import trio

from meshd.cluster.calls import Files, GetStacks, OpenWorkers
from meshd.cluster.network.interface import REDIAL_S, Unreachable
from meshd.cluster.network.reliable import ReliableConnection
from meshd.cluster.peers import Deposed, exchange, result_of
from meshd.cluster.ranks import messages
from meshd.cluster.ranks.dependencies import HostDependencies, Term
from meshd.cluster.ranks.landing import Landing
from meshd.core import actions, events
from meshd.core.cluster.leadership import SILENCE_S
from meshd.core.cluster.messages import Dismissed, HostSilent
from meshd.core.commits import Commit
from meshd.daemon.commit_store import pieces_of
from meshd.daemon.workers.inspection import Dump
from meshd.daemon.workers.local import LocalWorkers
from meshd.errors import Code, Error, InternalError, error_for
from meshd.mailbox.tickets import TicketStatus
from meshd.program.spec import Spec
from meshd.worker.snapshot import Piece, Snapshot

_FAREWELL_S = 2.0  # how long we try to tell the host that its workers should end
_STACKS_S = 4.0
_STALE_S = 0.25


class RemoteWorkers:
    def __init__(
        self, name: str, spec: Spec, local: LocalWorkers, on_news: Callable[[], None], term: Term,
        host: HostDependencies,
    ) -> None:  # fmt: skip
        """`name` is the other host. Its ranks' commits and output join those of `local`."""
        self.ended = False
        self._name = name
        self._spec = spec
        self._local = local
        self._on_news = on_news
        self._term = term
        self._host = host
        self._connection = ReliableConnection[messages.ToLeader](messages.ToLeader, self._hear)
        self._scope = trio.CancelScope()
        self._epoch_id = ""
        self._ranks: list[int] = []
        self._pieces_there: set[Piece] = set()
        self._news: list[events.Event] = []
        self._samples: dict[int, events.Sample] = {}
        self._pids: dict[int, int] = {}
        self._heard_s = 0.0
        self.landing: Landing | None = None  # one export is open at a time
        host.nursery.start_soon(self._stay_connected)

    # Actions.

    def launch(self, order: actions.Launch, placement: messages.Placement) -> None:
        commit = order.commit
        round, step = (commit.round, commit.step) if commit else (0, 0)
        edges = (0,) * self._spec.manifest.nodes
        counters = [snapshot.counters for snapshot in commit.snapshots] if commit else None
        self._begin(
            placement,
            lambda rank: events.Sample(round, step, edges, counters[rank] if counters else {}, {}),
        )
        snapshots = self._its_snapshots(commit)
        missing = [piece for piece in pieces_of(snapshots) if piece not in self._pieces_there]
        varying = {piece for snapshot in snapshots for piece in snapshot.varying_pieces}
        self._pieces_there = set(pieces_of(snapshots))
        self._connection.send_each(self._parts(missing, varying))
        self._connection.send(messages.StartEpoch(self._spec, order, placement))

    def _begin(
        self, placement: messages.Placement, first_sample: Callable[[int], events.Sample]
    ) -> None:
        self._epoch_id, self._ranks = placement.epoch_id, placement.ranks_on(self._name)
        self._news, self._pids = [], {}
        self._samples = {rank: first_sample(rank) for rank in self._ranks}

    def _its_snapshots(self, commit: Commit | None) -> list[Snapshot]:
        return [commit.snapshots[rank] for rank in self._ranks] if commit else []

    def _parts(self, pieces: list[Piece], varying: set[Piece]) -> Iterator[messages.PiecePart]:
        """They stay in the store meanwhile: the next commit needs this host, or follows `end`."""
        for piece in pieces:
            chunks = self._local.kept.store.chunks(piece)
            yield from messages.parts_of(self._epoch_id, piece, piece in varying, chunks)

    def carry_out(self, action: actions.WorkerAction) -> None:
        send = self._connection.send
        match action:
            case _ if self.ended:
                pass
            case actions.Publish(_, _, ranks) if any(rank in ranks for rank in self._ranks):
                send(messages.PublishTicket(action))
            case actions.RequestHold():
                send(messages.HoldMembers())
            case actions.EndHold(limit):
                send(messages.ReleaseMembers(limit))
            case actions.Keep(commit):
                self._pieces_there = set(pieces_of(self._its_snapshots(commit)))
                send(messages.KeepReported())
            case actions.ReserveCommits(count):
                send(messages.ReserveRoom(count))
            case actions.Kill(place) if place[0] in self._ranks:
                send(messages.KillWorker(place))
            case actions.Respawn(place) if place[0] in self._ranks:
                send(messages.RespawnWorker(place))
            case actions.Release():
                self.end()

    def end(self) -> None:
        if not self.ended:
            self.ended, self._pids = True, {}
            self._connection.drop_unsent()
            self._connection.send(messages.EndWorkers())
            self._scope.deadline = trio.current_time() + _FAREWELL_S

    def lose(self) -> None:
        if not self.ended:
            self.end()
            self._news += (
                events.Exited((rank, node), -signal.SIGKILL, "", self._name)
                for rank in self._ranks
                for node in range(self._spec.manifest.nodes)
            )

    async def aclose(self) -> None:
        self.end()

    # Events.

    def gather(self) -> list[events.Event]:
        news, self._news = self._news, []
        return news

    def samples(self) -> dict[int, events.Sample]:
        """A host sends them often while its ranks work, so old ones say nothing about those."""
        if trio.current_time() > self._heard_s + _STALE_S:
            return {rank: replace(it, is_stale=True) for rank, it in self._samples.items()}
        return self._samples

    def pids(self) -> dict[int, int]:
        return self._pids

    async def dump_stacks(self) -> dict[int, Dump]:
        with trio.move_on_after(_STACKS_S), suppress(Error):
            answer = await self._host.peers.call(self._name, GetStacks(self._term.record.id))
            return msgspec.convert(answer, dict[int, Dump])
        return dict.fromkeys(self._ranks, Dump(trouble=f"is out of reach, on host {self._name}"))

    def hosts(self) -> dict[int, str]:
        return dict.fromkeys(self._ranks, self._name)

    def _hear(self, message: messages.ToLeader) -> None:
        self._heard_s = trio.current_time()
        match message:
            case _ if self.ended:
                pass
            case messages.Printed(rank, lines):
                self._local.on_lines(rank, lines)
            case messages.OutOfReach(other):
                self._term.tell(HostSilent(other, self._name))
            case messages.Logged(text):
                self._host.log.log(self._spec.name, f"on host {self._name}: {text}")
            case messages.CannotGoOn(code, text):
                error = error_for(Code(code), f"on host {self._name}: {text}")
                self._news.append(events.Abort(error))
            case messages.PiecePart(epoch_id) if epoch_id == self._epoch_id:
                message.write_to(self._local.draft)
            case messages.News(epoch_id, reports, samples, pids) if epoch_id == self._epoch_id:
                self._samples |= samples
                self._pids |= pids
                for report in reports:
                    self._take(report)
        if self._news:
            self._on_news()

    def _take(self, report: messages.EventReport) -> None:
        if isinstance(report, messages.SaidReport):
            raise InternalError("a program's worker has spoken as a script's rank")
        event: events.Event = report.event
        match report:
            case messages.ReadyReport(ready, layout) if layout:
                self._local.layouts[ready.place[0]] = layout
            case messages.LaunchFailedReport(failed):
                event = replace(failed, text=f"on host {self._name}: {failed.text}")
            case messages.CompletedReport(completed, exported) if exported:
                self._host.nursery.start_soon(
                    self._land_export, completed, exported, self._epoch_id
                )
                return
        self._news.append(event)

    async def _land_export(self, event: events.Completed, exported: Files, epoch_id: str) -> None:
        """No ticket follows an open export, so this completion may be late."""
        try:
            if self.landing:
                await self.landing.land(self._name, exported, self._host.machine.disk)
        except Error as error:
            event = replace(event, status=TicketStatus.REFUSED, text=str(error))
        if epoch_id == self._epoch_id and not self.ended:
            self._news.append(event)
            self._on_news()

    # The connection.

    async def _stay_connected(self) -> None:
        with self._scope:
            try:
                await self._redial_for_ever()
            except* Deposed:
                self._term.tell(Dismissed())
            except* Error:  # the host has restarted, or has given us up
                self.lose()
            except* Exception as errors:
                self._host.log.internal_error(self._spec.name)
                self._news.append(events.Abort(InternalError(f"internal error: {errors!r}")))
        if self._news:
            self._on_news()

    async def _redial_for_ever(self) -> None:
        host, record, reliable = self._host, self._term.record, self._connection
        opening = partial(OpenWorkers, host.new_id(), record.id, record.term, host.name)
        was_open, heard_s = False, trio.current_time()
        while True:
            with (
                suppress(Unreachable),
                host.peers.directory.relying_on(self._name),
                closing(await host.peers.dial(self._name)) as connection,
            ):
                answer = await exchange(
                    connection, opening(reliable.received if was_open else None)
                )
                their_count, was_open = result_of(answer), True
                await reliable.talk(connection, their_count)
                heard_s = trio.current_time()
            if trio.current_time() > heard_s + SILENCE_S and not self.ended:
                heard_s = trio.current_time()
                self._term.tell(HostSilent(self._name))
            await trio.sleep(REDIAL_S)
