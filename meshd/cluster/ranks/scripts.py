"""A script's ranks on another host: the leader's end, and that host's.

Each host keeps the frozen copies of its own ranks, and undoes their changes to files.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
import trio

from meshd.cluster.ranks import messages
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.cluster.ranks.remote import RemoteWorkers
from meshd.cluster.ranks.undo_order import turns
from meshd.core import actions, events
from meshd.daemon.scripts.console import Streams
from meshd.daemon.scripts.environment import Meeting
from meshd.daemon.scripts.ranks import ScriptDependencies, ScriptRanks
from meshd.daemon.scripts.undo import Dated
from meshd.daemon.workers.interface import Share, Subreaper
from meshd.errors import Error
from meshd.script import messages as of_ranks

_SAMPLE_S = 0.05


def _wrapped(message: Any) -> messages.RankMessage:
    return messages.RankMessage(type(message).__name__, message)


def _unwrapped(it: messages.RankMessage) -> Any:
    return msgspec.convert(it.fields, getattr(of_ranks, it.name))


class RemoteRanks(RemoteWorkers):
    here: ScriptRanks  # the leader's own, whose screens they share
    _snapshots: frozenset[int] = frozenset()  # of which that host may have copies

    def launch_script(
        self, order: actions.LaunchScript, placement: messages.Placement, meeting: Meeting
    ) -> None:
        lost = [event for event in self._news if isinstance(event, events.SnapshotLost)]
        self._begin(placement, lambda rank: events.Sample(0, 0, (0,), {}, {}))
        self._news += lost
        self._answers, self.answers = trio.open_memory_channel[list[Dated]](math.inf)
        start = messages.StartScript(self._spec, self.here.command(), order, placement, meeting)
        self._connection.send(start)

    def carry_out(self, action: actions.WorkerAction) -> None:
        send = self._connection.send
        match action:
            case _ if self.ended:
                pass
            case actions.Tell(rank, message) if rank in self._ranks:
                if isinstance(message, of_ranks.Fork):
                    self._snapshots |= {message.number}
                send(messages.TellRank(rank, _wrapped(message)))
            case actions.Nudge(rank, op) if rank in self._ranks:
                send(messages.NudgeRank(rank, op))
            case actions.KeepSnapshot(number):
                self._snapshots = frozenset({number})
                send(messages.SettleSnapshot(number, is_kept=True))
            case actions.DropSnapshot(number):
                self._snapshots -= {number}
                send(messages.SettleSnapshot(number, is_kept=False))
            case actions.Signal(number):
                send(messages.SignalRanks(number))
            case _:
                super().carry_out(action)

    def undo(self, count: int | None) -> None:
        self._connection.send(messages.UndoChanges(count))

    def lose(self) -> None:
        if not self.ended:
            self._news += map(events.SnapshotLost, sorted(self._snapshots))
        super().lose()

    def _hear(self, message: messages.ToLeader) -> None:
        if isinstance(message, messages.Wrote):
            self.here.printing.show(message.rank, message.stream, message.data)
            self._on_news()
        elif isinstance(message, messages.ChangesLeft) and message.epoch_id == self._epoch_id:
            self._answers.send_nowait(message.changes)
        elif isinstance(message, messages.CopyLost) and not self.ended:
            self._news.append(events.SnapshotLost(message.number))
        super()._hear(message)

    def _take(self, report: messages.EventReport) -> None:
        if isinstance(report, messages.SaidReport):
            self._news.append(events.Said(report.rank, _unwrapped(report.said), report.counters))
        else:
            super()._take(report)


async def undo_in_turns(
    others: list[RemoteRanks], own: list[Dated], undo_own: Callable[[int], Awaitable[None]]
) -> None:
    lists = [own, *[await other.answers.receive() for other in others]]
    for host, count in turns(lists):
        if host:
            others[host - 1].undo(count)
            await others[host - 1].answers.receive()
        else:
            await undo_own(count)
    for other in others:
        other.undo(None)


class _FarScreen:
    due_s = math.inf

    def __init__(self, stream: int, send: Callable[[object], None]) -> None:
        self._stream = stream
        self._send = send

    def show(self, rank: int, data: bytes, now_s: float) -> None:
        self._send(messages.Wrote(rank, self._stream, data))

    def flush(self, now_s: float) -> None:
        pass


class HostedScript:
    def __init__(
        self, start: messages.StartScript, host: HostDependencies, send: Callable[[object], None],
        has_room: Callable[[], bool],
    ) -> None:  # fmt: skip
        """While the way to the leader has no room, the ranks' output waits."""
        if not isinstance(spawner := host.spawner, Subreaper):
            raise Error("a script needs real processes")
        self._send = send
        self._has_room = has_room
        self._epoch_id = ""
        streams = Streams(_FarScreen(0, send), _FarScreen(1, send))
        dependencies = ScriptDependencies(
            host.machine, host.budget, spawner, streams,
            False, lambda text: send(messages.Logged(text)), self._report,
            command=lambda: start.command, wait_for_room=self._wait_for_room,
        )  # fmt: skip
        self.ranks = ScriptRanks(messages.as_hosted(start.spec), dependencies)

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.ranks.serve)
            while True:
                await trio.sleep(_SAMPLE_S)
                if self._has_room():
                    self._report(always=True)

    async def _wait_for_room(self) -> None:
        while not self._has_room():
            await trio.sleep(_SAMPLE_S)

    def start_epoch(self, start: messages.StartScript, share: Share) -> None:
        self._epoch_id = start.placement.epoch_id
        self._turns, given = trio.open_memory_channel[int | None](math.inf)

        async def in_turns(changes: list[Dated], undo: Callable[[int], Awaitable[None]]) -> None:
            self._send(messages.ChangesLeft(start.placement.epoch_id, changes))
            while (count := await given.receive()) is not None:
                await undo(count)
                self._send(messages.ChangesLeft(start.placement.epoch_id, []))

        self.ranks.launch(start.order, share, start.meeting, in_turns)

    def obey(self, order: messages.ToHost) -> None:
        carry_out = self.ranks.carry_out
        match order:
            case messages.TellRank(rank, message):
                carry_out(actions.Tell(rank, _unwrapped(message)))
            case messages.NudgeRank(rank, op):
                carry_out(actions.Nudge(rank, op))
            case messages.SettleSnapshot(number, is_kept):
                carry_out((actions.KeepSnapshot if is_kept else actions.DropSnapshot)(number))
            case messages.UndoChanges(count):
                self._turns.send_nowait(count)
            case messages.SignalRanks(number):
                carry_out(actions.Signal(number))
            case messages.KillWorker(place):
                carry_out(actions.Kill(place))

    def _report(self, *, always: bool = False) -> None:
        reports: list[messages.EventReport] = []
        for event in self.ranks.gather():
            match event:
                case events.Said(rank, message, counters):
                    reports.append(messages.SaidReport(rank, _wrapped(message), counters))
                case events.Ready():
                    reports.append(messages.ReadyReport(event))
                case events.SnapshotLost(number):
                    self._send(messages.CopyLost(number))
                case events.Abort(error):
                    self._send(messages.CannotGoOn(error.code, str(error)))
                case _ if report := messages.plain_report_of(event):
                    reports.append(report)
        if reports or always:
            news = partial(messages.News, self._epoch_id, reports)
            self._send(news(self.ranks.samples(), self.ranks.pids()))
