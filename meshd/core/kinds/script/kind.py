"""A script runs by itself. It is told only when to pause, to fork, to choose and to end.

A rank that is killed is recovered. One that raises, aborts or exits with a status fails the script:
it prints its traceback first, and the others then get a moment to say what they have to say.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from signal import SIGALRM, SIGPIPE, SIGPROF, SIGVTALRM
from typing import NoReturn

from meshd.core import events
from meshd.core.actions import (
    Action,
    Conclude,
    LaunchScript,
    Nudge,
    Release,
    Reply,
    Signal,
    TaskResult,
    Tell,
    WriteLog,
)
from meshd.core.events import Counters
from meshd.core.kinds.base import Kind, KindDependencies, Verdict
from meshd.core.kinds.script.retries import ScriptRetries
from meshd.core.kinds.script.snapshots import Snapshots
from meshd.core.kinds.script.standings import Standings
from meshd.core.status import ScriptStatus
from meshd.errors import Code, Error, InputError
from meshd.program.kinds import ProgramKind
from meshd.program.script import Outcome
from meshd.relay.stall import WaitingCall
from meshd.script import messages
from meshd.worker.messages import name_exit

_OWN_GRACE_S = 5.0  # for the rank that has failed, or for all after a signal, to exit
_OTHERS_GRACE_S = 1.0
_MAX_WARNINGS = 8
_SCRIPTS_OWN_SIGNALS = SIGALRM, SIGVTALRM, SIGPROF, SIGPIPE  # a rank that dies of one has failed


@dataclass
class _Ending:
    """The script has failed, and is being wound up."""

    status: int
    text: str
    deadline_s: float
    speaker: int | None = None  # the rank that is printing its traceback
    first: int | None = None  # the rank that said first that it is failing
    is_mismatch: bool = False  # so `text` is only its reason
    is_interrupted: bool = False
    said: set[str] = field(default_factory=set)
    queue: list[tuple[int, str]] = field(default_factory=list)  # ranks that wait to print theirs


class ScriptKind(Kind):
    name = ProgramKind.SCRIPT

    def __init__(self, dependencies: KindDependencies) -> None:
        super().__init__(dependencies)
        options, size = self.spec.script, self.spec.size
        self.retries = ScriptRetries(size)
        self._outcome = self.origin.outcome
        self._snapshots = Snapshots(size, self.actions, enabled=bool(options and options.snapshots))
        self._standings = Standings(size)
        self._ending: _Ending | None = None
        self._starters: frozenset[int] = frozenset()  # the ranks of the epoch
        self._has_begun = False
        self._lost_snapshot = False
        self._trial: events.Call | None = None
        self._differing_lines: set[str] = set()
        self._last_signal = 0
        self._warning_signals = options.warning_signals if options else ()
        self._warned_s: dict[int, float] = {}  # when each of those last came
        self._now_s = 0.0

    # What the group reads.

    initialised = True

    @property
    def settled(self) -> bool:
        return self.done

    @property
    def done(self) -> bool:
        return self._outcome == Outcome(0)

    @property
    def is_ending(self) -> bool:
        return bool(self._ending or self._outcome)

    @property
    def wake_at_s(self) -> float:
        if self._ending:
            return self._ending.deadline_s
        return self._snapshots.wake_at_s if self.live and not self._outcome else math.inf

    @property
    def restart_point(self) -> str:
        obstacle = self._snapshots.obstacle
        why = f" (no later snapshot could be taken, because {obstacle})" if obstacle else ""
        if kept := self._snapshots.kept:
            return f"the snapshot of {self._now_s - kept.taken_s:.1f} s ago{why}"
        if self._lost_snapshot:
            return (
                "the top of the script, since its snapshot is lost too; what it wrote before stays"
            )
        return f"the top of the script{why}"

    def progress(self, samples: Sequence[events.Sample]) -> tuple[int, int | None]:
        kept = self._snapshots.kept
        return max((sample.step for sample in samples), default=0), kept.calls if kept else None

    def script_status(self, has_failed: bool) -> ScriptStatus:
        snapshots, exit_status = self._snapshots, None
        if self._outcome:
            exit_status = self._outcome.exit_status
        elif has_failed:
            exit_status = 128 + self._last_signal if self._last_signal else 1
        kept = snapshots.kept if exit_status is None else None
        age_s = round(self._now_s - kept.taken_s, 2) if kept else None
        return ScriptStatus(exit_status, snapshots.count, age_s, snapshots.obstacle)

    def waits(self) -> dict[int, list[WaitingCall]]:
        return {
            rank: [WaitingCall(text, where, stall.in_collective) for text, where in stall.calls]
            for rank, stall in self._standings.stalls.items()
        }

    # Epochs.

    def launch(self, epoch: int) -> Action:
        kept = self._snapshots.kept
        self._starters = kept.ranks if kept else frozenset(range(self.spec.size))
        if self._outcome:
            self._starters = frozenset()
        self._lost_snapshot = False
        return LaunchScript(kept.number if kept else 0, tuple(sorted(self._starters)))

    def begin(self, view_bytes: int) -> None:
        if self._outcome and self._outcome.error:
            raise Error(self._outcome.error)
        self.live, self._has_begun, self._last_signal = True, False, 0
        size = self.spec.size
        self._standings = Standings(size)
        for rank in set(range(size)) - self._starters:
            self._standings.ended[rank] = Counters(0, (0,) * size, (0,) * size, 0)
        self.actions += (Tell(rank, messages.GoOn()) for rank in sorted(self._starters))
        if kept := self._snapshots.kept:  # it knows nothing of the warnings that came after it
            self.actions += (
                Signal(it) for it, at_s in self._warned_s.items() if at_s > kept.taken_s
            )

    def suspend(self) -> None:
        super().suspend()
        self._snapshots.suspend()

    def completed(self, completion: events.Completed, now_s: float) -> Verdict:
        return Verdict.GO_ON

    def find_deadlock(self, samples: Sequence[events.Sample]) -> None:
        """`decide` does."""

    def takes_exit(self, event: events.Exited, now_s: float) -> bool:
        rank, status, self._now_s = event.place[0], event.status, now_s
        if -status in self._warning_signals:
            self._warned_s[-status] = now_s
        elif status < 0 and not self._ending and -status not in _SCRIPTS_OWN_SIGNALS:
            self._last_signal = -status
            return False
        if self.live and event.counters:
            self._standings.stalls.pop(rank, None)
            self._standings.ended[rank] = event.counters
        if status and not self._ending:
            text = f"rank {rank} {name_exit(status)}"
            self._end(_Ending(status if status > 0 else 128 - status, text, now_s, rank), now_s)
        if self._ending and self._ending.speaker == rank:
            grace_s = math.inf if self._warned_s else _OTHERS_GRACE_S  # they may be saving
            self._ending.speaker, self._ending.deadline_s = None, now_s + grace_s
        return True

    def heard(self, event: events.ScriptEvent, now_s: float) -> bool:
        self._now_s = now_s
        match event:
            case events.Said(rank, message, counters) if self.live:
                self._hear_rank(rank, message, counters, now_s)
            case events.SnapshotLost(number) if self._snapshots.lost(number, now_s):
                self._lost_snapshot = True
                return not self.live
            case events.Interrupt(signal, has_reached_ranks):
                self._interrupt(signal, has_reached_ranks, now_s)
            case events.Warned(signal, has_reached_ranks):
                self._warned_s[signal] = now_s
                self.actions += [] if has_reached_ranks else [Signal(signal)]
        return False

    def _hear_rank(
        self, rank: int, message: messages.FromRank, counters: Counters, now_s: float
    ) -> None:
        snapshots, standings = self._snapshots, self._standings
        self._start_pacing(now_s)
        match message:
            case messages.Paused(by_its_wish):
                snapshots.paused(rank, counters, by_its_wish, now_s)
            case messages.Blocked(obstacle):
                snapshots.blocked(rank, obstacle, now_s)
            case messages.Forked():
                snapshots.forked(rank, message)
            case messages.Changed():
                snapshots.changed()
            case messages.Stalled():
                standings.stalls[rank], standings.histories[rank] = message, message.history
                snapshots.stalled(rank, now_s)
            case messages.Moving():
                standings.stalls.pop(rank, None)
            case messages.Ending(history):
                standings.histories[rank] = history
            case messages.Mismatched(reason) if not self._ending:
                self._end(_Ending(1, reason, now_s + _OTHERS_GRACE_S, is_mismatch=True), now_s)
            case messages.Failing():
                self._failing(rank, message, now_s)
            case messages.Differed(where):
                self._warn_of_difference(rank, where)
            case messages.Unchecked() if self._trial is not None and not self._ending:
                self.actions.append(Reply(self._trial, TaskResult(counters.calls, counters.calls)))
                self._trial = None
            case messages.Unchecked():
                self.actions.append(Tell(rank, messages.GoOn()))

    def _warn_of_difference(self, rank: int, where: str) -> None:
        """It is no failure, since a message may hold a time that changes no result."""
        if where not in self._differing_lines and len(self._differing_lines) < _MAX_WARNINGS:
            self._differing_lines.add(where)
            self.actions.append(
                WriteLog(
                    f"warning: {where}: after a recovery, rank {rank} sent other data here than "
                    "the first time. Unless that data only reports a time, the result depends on "
                    "the clock, on unseeded random numbers or on something outside the script"
                )
            )

    def _start_pacing(self, now_s: float) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._snapshots.begin(self._standings.ended, now_s)

    # Ends.

    def _end(self, ending: _Ending, now_s: float) -> None:
        self._ending = ending
        self._snapshots.disable(now_s)

    def _failing(self, rank: int, report: messages.Failing, now_s: float) -> None:
        if not self._ending:
            text = f"rank {rank} {report.summary}"
            self._end(_Ending(report.status, text, now_s, first=rank), now_s)
        self._standings.stalls.pop(rank, None)
        if self._ending and report.aborts and self._ending.first == rank:
            self._conclude(report.status, self._ending.text)  # its excepthook may have called that
        if self._ending:
            self._ending.queue.append((rank, report.summary))

    def _interrupt(self, signal: int, has_reached_ranks: bool, now_s: float) -> None:
        if self._ending:
            self._ending.deadline_s = now_s
        elif not self._outcome:
            deadline_s = now_s + _OWN_GRACE_S
            self._end(_Ending(128 + signal, "interrupted", deadline_s, is_interrupted=True), now_s)
            self.actions += [] if has_reached_ranks else [Signal(signal)]

    def _wind_up(self, ending: _Ending, now_s: float) -> None:
        standings = self._standings
        while ending.queue and ending.speaker is None:
            rank, summary = ending.queue.pop(0)
            is_news = summary not in ending.said and not ending.is_interrupted
            self.actions.append(Tell(rank, messages.GoOn(is_news)))
            if is_news:
                ending.speaker = rank
                if not ending.said:
                    ending.deadline_s = now_s + _OWN_GRACE_S
                ending.said.add(summary)
        is_quiet = standings.all_wait_or_have_ended and not ending.is_interrupted
        if ending.is_mismatch:  # a rank's last report may be from before it saw the others' calls
            is_quiet = is_quiet and standings.nothing_moves
        is_over = is_quiet or len(standings.ended) == self.spec.size
        if is_over or not self.live or now_s >= ending.deadline_s:
            text = standings.mismatch(ending.text) if ending.is_mismatch else ending.text
            self._conclude(ending.status, text)

    def _conclude(self, status: int, text: str) -> NoReturn:
        self._outcome = Outcome(status, text)
        self.actions.append(Conclude(self._outcome))
        raise Error(text)

    def decide(self, now_s: float, running: bool) -> None:
        self._now_s, standings = now_s, self._standings
        if self._ending:
            self._wind_up(self._ending, now_s)
        elif not self.live or self._outcome:
            return
        elif len(standings.ended) == self.spec.size:
            if standings.ended_out_of_step():
                self._conclude(1, standings.mismatch("they ended after different ones"))
            self._outcome = Outcome(0)
            self.actions += Conclude(self._outcome), Release()
        else:
            self._start_pacing(now_s)
            if standings.nothing_moves:
                self._let_choose_or_fail()
            self._snapshots.decide(now_s)

    def _let_choose_or_fail(self) -> None:
        choosers = self._standings.take_choosers()
        self.actions += (Nudge(rank, messages.OP_CHOOSE) for rank in choosers)
        if not choosers and (story := self._standings.deadlock()):
            self._conclude(1, story)

    # Clients.

    def submit(self, request: events.ClientRequest) -> None:
        raise is_a_script(self.spec.name, "it takes no tasks, and has nothing to export")

    def run_trial(self, request: events.RunTrial) -> None:
        """A script's trial is all of it. It is over when a rank would end with little compared."""
        self._trial = request.call

    def abandon_calls(self) -> list[events.Call]:
        calls, self._trial = [] if self._trial is None else [self._trial], None
        return calls + super().abandon_calls()

    def stop(self) -> None:
        raise is_a_script(self.spec.name, "it cannot be stopped; `meshd unload` ends it")


def is_a_script(name: str, consequence: str) -> Error:
    return InputError(f"{name} is a script, so {consequence}", Code.WRONG_STATE)
