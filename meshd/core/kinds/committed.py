"""What a program with commits has done so far, and what each completed ticket adds to that.

`step.py` decides which ticket comes next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshd.core.actions import Reply, ReserveCommits, TaskResult, Ticket
from meshd.core.commit_tracker import CommitTracker
from meshd.core.commits import Commit, check_finished_together, unbalanced_pair
from meshd.core.deadlock import StallReports
from meshd.core.events import (
    Call,
    Completed,
    Held,
    Pushed,
    Ready,
    RunExport,
    Sample,
    Stuck,
)
from meshd.core.faults import Fault, RetryBudget
from meshd.core.journal import Entry, Progress
from meshd.core.kinds.base import Init, Kind, KindDependencies, Verdict, error_of
from meshd.core.kinds.grants import Grants
from meshd.core.kinds.piping import Piping
from meshd.core.kinds.tasks_at_holds import TasksAtHolds
from meshd.core.kinds.waiters import Waiters
from meshd.core.tickets import OpenTicket
from meshd.errors import Error
from meshd.mailbox.tickets import OP_RECORDS, U32_MAX, TicketStatus
from meshd.program.spec import MAX_STEPS
from meshd.relay.stall import WaitingCall

_CHEAP_COMMIT_BYTES = 1 << 20  # with a view this small, `advance` commits before it returns


@dataclass(frozen=True)
class Grant:
    pass


@dataclass(frozen=True)
class CommitOf:
    tasks: int


_Purpose = Init | Grant | CommitOf | Entry | RunExport


class CommittedKind(Kind):
    takes_readings = True

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies)
        origin = self.origin
        if self.steps is None:
            self.steps = ready.default_steps
        self._commits = CommitTracker(
            origin, dependencies.persistence, self.durability, self.actions,
            self.spec.options.checkpoint_every,
        )  # fmt: skip
        self._tasks = TasksAtHolds(origin, self.durability, self.actions)
        self._log = self._tasks.log
        self._stalls = StallReports(self.spec.size)

        horizon = max(origin.progress.step, origin.commit.step if origin.commit else 0)
        end = MAX_STEPS if self.steps is None else max(self.steps, horizon)
        self._grants = Grants(horizon, end, self.spec.size, self.actions)
        self._waiters = Waiters(self._grants, self._log.serial, self.durability, self.actions)
        self._piping = Piping(self.pipes, self._grants, self._waiters.promised, self.actions)
        self._finished = False
        self._cheap_commits = False

    # What the group reads.

    @property
    def commit(self) -> Commit | None:
        return self._commits.last

    @property
    def initialised(self) -> bool:
        return self._commits.last is not None

    @property
    def settled(self) -> bool:
        return self._at_rest and not self.queue and self._commits.all_saved

    @property
    def done(self) -> bool:
        is_at_end = self.commit is not None and self.commit.step >= self._grants.end
        return is_at_end and self.settled and self.pipes.is_drained

    @property
    def stuck_behind(self) -> list[str]:
        return self._piping.stuck_behind

    @property
    def furthest_step(self) -> int:
        return self._grants.furthest

    @property
    def checkpoint_error(self) -> str | None:
        return self._commits.save_error

    @property
    def compared_steps(self) -> int:
        return self._commits.redo.compared_steps

    def uncommitted(self) -> Progress:
        step = max(self.furthest_step, self._piping.newest_step)
        return Progress(step, self.commit.tasks if self.commit else 0, self._tasks.ended())

    def leading_to_failure(self) -> Progress:
        tasks = self.commit.tasks if self.commit else 0
        return Progress(self._grants.horizon, tasks, self._tasks.abandoned)

    def waits(self) -> dict[int, list[WaitingCall]]:
        return self._stalls.calls()

    def save_after_failure(self, now_s: float) -> bool:
        self._commits.save_if_due(now_s, urgent=True)
        return not self._commits.all_saved

    @property
    def _dirty(self) -> bool:
        last, position = self.commit, (self._grants.limit, self._tasks.published, self._finished)
        return last is None or (last.step, last.tasks, last.finished) != position

    @property
    def _at_rest(self) -> bool:
        idle = (
            self.live
            and not self.tickets.open
            and not self._tasks.replay
            and not self._grants.holding
        )
        return idle and self._grants.limit == self._grants.goal and not self._dirty

    # Epochs.

    def begin(self, view_bytes: int) -> None:
        commit = self.commit
        self._cheap_commits = view_bytes <= _CHEAP_COMMIT_BYTES
        self._grants.begin(commit.step if commit else 0)
        self._commits.begin()
        self._tasks.begin(commit)
        self._piping.begin(commit)
        self._finished = False
        self.actions.append(ReserveCommits(self._commits.copies))
        if commit is None:
            self.tickets.publish(Init(), Ticket.init())
        elif commit.finished:
            self._finish()
        self.live = True

    def suspend(self) -> None:
        exports = [purpose for purpose in self.tickets.purposes() if isinstance(purpose, RunExport)]
        self.queue.extendleft(reversed(exports))
        self._stalls = StallReports(self.spec.size)
        self._piping.begin(self.commit)
        for ticket in self.tickets.open.values():
            if isinstance(ticket.purpose, CommitOf):
                self._commits.cut_off(ticket.purpose.tasks, ticket.by_rank())
        super().suspend()

    def blame_caller(self, fault: Fault) -> bool:
        entry = self.tickets.current(fault.rank)
        if isinstance(entry, Grant):
            self._commits.step_failed(fault.step)
        if not isinstance(entry, Entry) or not self._tasks.has_caller(entry):
            return self.blame_export(fault.rank, Error(f"the export failed: {fault}"))
        error = Error(f"the task failed, and its effects were rolled back: {fault}")
        self._tasks.withdraw(entry, error)
        return True

    def blame_export(self, rank: int, error: Error) -> bool:
        export = self.tickets.current(rank)
        if not isinstance(export, RunExport):
            return False
        completions = self.tickets.drop(export).by_rank()
        self.actions.append(Reply(export.call, _refusal(completions) or error))
        return True

    def abandon_calls(self) -> list[Call]:
        calls = self._tasks.abandon_calls() + self._waiters.abandon_calls()
        return calls + self._commits.trial.abandon_calls() + super().abandon_calls()

    # Members.

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        if completion.status in (TicketStatus.RAISED, TicketStatus.LOST):
            return Verdict.FAULT
        purpose = self.tickets.open[completion.ticket].purpose
        if completion.status is TicketStatus.REFUSED and not _may_refuse(purpose):
            raise error_of(completion)
        if not (ticket := self.tickets.complete(completion)):
            return Verdict.GO_ON
        if (verdict := self._close(completion.ticket, ticket, now_s)) is Verdict.GO_ON:
            self._count_pushes_of_steps()
        return verdict

    def pushed(self, event: Pushed) -> None:
        self._piping.stage(event)
        self._count_pushes_of_steps()

    def _count_pushes_of_steps(self) -> None:
        if self._piping.has_staged and self.tickets.open:
            number, oldest = next(iter(self.tickets.open.items()))
            if isinstance(oldest.purpose, Grant):
                self._piping.count_pushes(number, self._tasks.closed, in_steps=True)

    def held(self, event: Held) -> None:
        self._grants.held(event)

    def stuck(self, event: Stuck) -> None:
        self._stalls.add(event.rank, event.stall)

    def find_deadlock(self, samples: Sequence[Sample]) -> tuple[int, str] | None:
        return self._stalls.find_deadlock(self.tickets)

    def _close(self, number: int, ticket: OpenTicket[_Purpose], now_s: float) -> Verdict:
        completions = ticket.by_rank()
        refusal = _refusal(completions)
        match ticket.purpose:
            case Grant():
                check_finished_together(completions, self._grants.reached)
                self._grants.completed(completions[0].result, now_s)
            case CommitOf(tasks):
                self._stalls.unbalanced = unbalanced_pair(completions)
                if not self._stalls.unbalanced:
                    self._piping.count_pushes(number, tasks, in_steps=False)
                    self._accept_commit(tasks, completions, now_s)
            case Entry() as entry:
                is_split = refusal and any(
                    it.status is not TicketStatus.REFUSED for it in completions
                )
                if refusal and is_split and self._tasks.is_new(entry):
                    self._tasks.withdraw(entry, refusal)
                    return Verdict.ROLL_BACK
                self._close_task(number, entry, completions[0], refusal, now_s)
            case RunExport(call) if sum(one.result for one in completions) & U32_MAX:
                left_over = Error("the export failed: it sent a message that was never received")
                self.actions.append(Reply(call, refusal or left_over))
                return Verdict.ROLL_BACK
            case RunExport(call):
                self.actions.append(Reply(call, refusal))
        if all(one.status is TicketStatus.FINISHED for one in completions):
            self._finish()
        return Verdict.GO_ON

    def _accept_commit(self, tasks: int, completions: list[Completed], now_s: float) -> None:
        pipes, end = self._piping.position, self._grants.end
        if not (commit := self._commits.accept(tasks, completions, pipes, end, now_s)):
            return
        while self._commits.warnings:
            self.warn(self._commits.warnings.pop(0))
        self._piping.committed(commit)
        if commit.finished:
            self._finish()
        self.durability.commit = commit
        self._grants.pace.follow_commits(self._commits.spacing.next_s - now_s)
        self._log.committed(tasks)
        if not self._commits.saves:
            self._log.trim(tasks)

    def _close_task(
        self, number: int, entry: Entry, first: Completed, refusal: Error | None, now_s: float
    ) -> None:
        is_new, call, self._tasks.closed = self._tasks.is_new(entry), None, entry.serial
        if entry.op == OP_RECORDS and first.result < entry.arg:  # the program has finished
            entry = replace(entry, arg=first.result)
        if is_new:
            call, self._waiters.promised = self._tasks.end(entry), (entry.step, entry.serial)
            self._grants.task_ended(now_s)
        try:
            pushes = self._piping.count_pushes(number, entry.serial, in_steps=False)
        except Error as error:
            self.actions += [] if call is None else [Reply(call, error)]
            raise
        if entry.op == OP_RECORDS:
            self._piping.consumed(entry.arg, pushes, now_s, is_new=is_new)
        if call is not None:
            outcome = refusal or TaskResult(first.result, entry.step, first.response)
            self._tasks.answer(call, entry, outcome, self.furthest_step)
        elif is_new:
            self.retries = RetryBudget()  # it has come further than ever, though not by a step

    def _finish(self) -> None:
        self._finished = True
        self._grants.finish()


def _may_refuse(purpose: _Purpose) -> bool:
    return isinstance(purpose, RunExport) or (
        isinstance(purpose, Entry) and purpose.op != OP_RECORDS
    )


def _refusal(completions: list[Completed]) -> Error | None:
    refused = (one for one in completions if one.status is TicketStatus.REFUSED)
    return next(map(error_of, refused), None)
