"""What to publish for a step program.

A member's ring is a script that all members follow: init, then grants, with client tasks, commits
and exports between them. Whatever follows a grant therefore happens at the same step everywhere,
which is all that a hold is. A recovery goes back to the last commit and publishes the script
again from there, with each client task at its old step. `grants.py` keeps track of the steps.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from meshd.core import pacing
from meshd.core.actions import Reply, ReserveCommits, TaskResult, Ticket
from meshd.core.commit_tracker import CommitTracker
from meshd.core.commits import Commit, check_finished_together, unbalanced_pair
from meshd.core.deadlock import StallReports
from meshd.core.events import (
    Call,
    ClientRequest,
    Completed,
    Held,
    Ready,
    RunExport,
    RunSteps,
    RunTask,
    RunTrial,
    Sample,
    Saved,
    Stuck,
)
from meshd.core.faults import Fault
from meshd.core.invariant import invariant
from meshd.core.journal import Entry, Progress, TaskLog
from meshd.core.kinds.base import Init, Kind, KindDependencies, Verdict, error_of
from meshd.core.kinds.beats import batch_warning
from meshd.core.kinds.grants import Grants
from meshd.core.kinds.waiters import Waiters, holds
from meshd.core.tickets import OpenTicket
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import OP_INIT, OP_READINGS, OP_TASK, U32_MAX, TicketStatus
from meshd.program.manifest import Policy
from meshd.program.spec import MAX_STEPS
from meshd.worker.messages import ProgramKind

_CHEAP_COMMIT_BYTES = 1 << 20  # with a view this small, `advance` commits before it returns


@dataclass(frozen=True)
class _Grant:
    pass


@dataclass(frozen=True)
class _CommitOf:
    tasks: int


_Purpose = Init | _Grant | _CommitOf | Entry | RunExport


class StepKind(Kind):
    name = ProgramKind.STEP
    takes_readings = True

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies)
        origin = self.origin
        if self.policy is None or (origin.unattended and self.policy is Policy.ON_DEMAND):
            self.policy = Policy.CONTINUOUS
        if self.steps is None:
            self.steps = ready.default_steps
        self._commits = CommitTracker(origin, dependencies.persistence, self.actions)
        self._log = TaskLog(origin.progress, origin.commit)
        self._replay: deque[Entry] = deque()
        self._callers: dict[int, Call] = {}  # by serial, for tasks that have not ended
        self._stalls = StallReports(self.spec.size)

        horizon = max(origin.progress.step, origin.commit.step if origin.commit else 0)
        end = MAX_STEPS if self.steps is None else max(self.steps, horizon)
        self._grants = Grants(horizon, end, self.spec.size, self.actions)
        self._waiters = Waiters(self._grants, self._log.serial, self.durability, self.actions)
        self._published_tasks = 0
        self._finished = False
        self._cheap_commits = False
        self.warn(batch_warning(self.spec.manifest))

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
        return self.commit is not None and self.commit.step >= self._grants.end and self.settled

    @property
    def furthest_step(self) -> int:
        return self._grants.furthest

    @property
    def checkpoint_error(self) -> str | None:
        return self._commits.save_error

    @property
    def compared_steps(self) -> int:
        return self._commits.redo.compared_steps

    @property
    def beats(self) -> tuple[int, int]:
        if self.policy is Policy.CONTINUOUS:
            return -(-self._grants.horizon // self.spec.manifest.steps_per_task), 0
        return super().beats

    @property
    def wake_at_s(self) -> float:
        idle = not self.tickets.open  # while grants are completing, they wake us often enough
        commit_s = self._commits.due_s if idle and self._can_commit else math.inf
        return min(commit_s, self._commits.wake_at_s, self._beats.next_s)

    def uncommitted(self) -> Progress:
        ended = (e for e in self._log.uncommitted.values() if e.serial not in self._callers)
        return Progress(self.furthest_step, self.commit.tasks if self.commit else 0, tuple(ended))

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        step = min((sample.step for sample in samples), default=0)
        return step / self.spec.manifest.steps_per_task

    # Epochs.

    def begin(self, view_bytes: int) -> None:
        commit = self.commit
        self._cheap_commits = view_bytes <= _CHEAP_COMMIT_BYTES
        self._grants.begin(commit.step if commit else 0)
        self._commits.begin()
        self._published_tasks = commit.tasks if commit else 0
        self._replay = deque(self._log.uncommitted.values())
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
        for ticket in self.tickets.open.values():
            if isinstance(ticket.purpose, _CommitOf):
                self._commits.cut_off(ticket.purpose.tasks, ticket.by_rank())
        super().suspend()

    def blame_caller(self, fault: Fault) -> bool:
        entry = self.tickets.current(fault.rank)
        if not isinstance(entry, Entry) or entry.serial not in self._callers:
            return self.blame_export(fault.rank, Error(f"the export failed: {fault}"))
        self._withdraw(entry, Error(f"the task failed, and its effects were rolled back: {fault}"))
        return True

    def _withdraw(self, entry: Entry, error: Error) -> None:
        self._log.drop(entry.serial)
        self.actions.append(Reply(self._callers.pop(entry.serial), error))

    def blame_export(self, rank: int, error: Error) -> bool:
        export = self.tickets.current(rank)
        if not isinstance(export, RunExport):
            return False
        completions = self.tickets.drop(export).by_rank()
        self.actions.append(Reply(export.call, _refusal(completions) or error))
        return True

    def abandon_calls(self) -> list[Call]:
        calls = [*self._callers.values(), *self._waiters.abandon_calls()]
        for serial in self._callers:
            self._log.drop(serial)
        self._callers = {}
        return calls + self._commits.trial.abandon_calls() + super().abandon_calls()

    # Clients.

    def submit(self, request: ClientRequest) -> None:
        name = self.spec.name
        match request:
            case RunSteps() if self.policy is not Policy.ON_DEMAND:
                raise InputError(
                    f"{name} steps by itself ({self.policy}); `advance` is for on_demand programs",
                    Code.WRONG_STATE,
                )
            case RunSteps(call, steps):
                self._go(call, steps, None)
            case RunTask(call, op) if op == OP_TASK and self.policy is not Policy.CONTINUOUS:
                self._run_batch(call)
            case RunTask(_, op) if op == OP_INIT:
                raise InputError(f"{name} is a step program, so use `meshd reset {name}` for that")
            case _:
                self.enqueue(request)

    def _rest_of_batch(self) -> int:
        batch = self.spec.manifest.steps_per_task
        return batch - self._grants.goal % batch

    def _run_batch(self, call: Call) -> None:
        self._go(call, self._rest_of_batch(), self._grants.goal)

    def _go(self, call: Call, steps: int, batch_from: int | None) -> None:
        self._grants.ask_for(steps)
        self._waiters.await_goal(call, committed=self._cheap_commits, batch_from=batch_from)

    def await_fresh(self, call: Call) -> None:
        self._waiters.await_fresh(call)

    def run_trial(self, request: RunTrial) -> None:
        self._commits.trial.ask(request)

    def stop(self) -> None:
        self._grants.stop()
        self._waiters.refuse_past_goal(self.spec.name)
        self._commits.trial.decline()

    # Members.

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        if completion.status in (TicketStatus.RAISED, TicketStatus.LOST):
            return Verdict.FAULT
        may_refuse = isinstance(self.tickets.open[completion.ticket].purpose, Entry | RunExport)
        if completion.status is TicketStatus.REFUSED and not may_refuse:
            raise error_of(completion)
        ticket = self.tickets.complete(completion)
        return self._close(ticket, now_s) if ticket else Verdict.GO_ON

    def held(self, event: Held) -> None:
        self._grants.held(event)

    def stuck(self, event: Stuck) -> None:
        self._stalls.add(event.rank, event.stall)

    def find_deadlock(self, samples: Sequence[Sample]) -> tuple[int, str] | None:
        return self._stalls.find_deadlock(self.tickets)

    def _close(self, ticket: OpenTicket[_Purpose], now_s: float) -> Verdict:
        completions = ticket.by_rank()
        refusal = _refusal(completions)
        match ticket.purpose:
            case _Grant():
                check_finished_together(completions, self._grants.reached)
                self._grants.completed(completions[0].result, now_s)
            case _CommitOf(tasks):
                self._stalls.unbalanced = unbalanced_pair(completions)
                if not self._stalls.unbalanced:
                    self._accept_commit(tasks, completions, now_s)
            case Entry(serial) as entry if serial in self._callers:
                if refusal and any(one.status is not TicketStatus.REFUSED for one in completions):
                    self._withdraw(entry, refusal)
                    return Verdict.ROLL_BACK
                first = completions[0]
                self._answer(entry, refusal or TaskResult(first.result, entry.step, first.response))
                self._grants.task_ended(now_s)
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
        if not (commit := self._commits.accept(tasks, completions, self._grants.end, now_s)):
            return
        if commit.finished:
            self._finish()
        self.durability.commit = commit
        self._grants.pace.follow_commits(self._commits.spacing.next_s - now_s)
        self._log.committed(tasks)
        if not self._commits.saves:
            self._log.trim(tasks)

    def _answer(self, entry: Entry, outcome: TaskResult | Error) -> None:
        """A task that every member refused stays in the log too: it may have changed something."""
        reply = Reply(self._callers.pop(entry.serial), outcome)
        self._waiters.promised = self._grants.reached, entry.serial
        self.durability.add_task(entry)
        if entry.op == OP_READINGS and entry.data:  # no client has been promised anything
            self.actions.append(reply)
        else:
            self.durability.acknowledge(reply, self.furthest_step, "the task took effect")

    def _finish(self) -> None:
        self._finished = True
        self._grants.finish()

    # The disk.

    def saved(self, event: Saved, now_s: float) -> None:
        if commit := self._commits.saved(event, now_s):
            self._log.trim(event.oldest_tasks)
            self.durability.checkpointed(commit.tasks, event.oldest_tasks)
        elif event.error:
            self.durability.cannot_checkpoint(event.error)
            message = f"{self.spec.name}'s journal is full until a checkpoint works: {event.error}"
            while self._held_back:
                self.actions.append(Reply(self.queue.popleft().call, Error(message, Code.BUSY)))

    def files_lost(self) -> bool:
        self._commits.files_lost()
        return self._commits.saves

    @property
    def _held_back(self) -> bool:
        return bool(self.queue) and isinstance(self.queue[0], RunTask) and self._log.full

    @property
    def _awaited_tasks(self) -> int | None:
        """The tasks that clients are waiting to see in a checkpoint or, without those, a commit."""
        if self._held_back:
            return max(self._log.uncommitted, default=0)
        return self.durability.awaited_checkpoint

    # Deciding.

    def decide(self, now_s: float, running: bool) -> None:
        grants = self._grants
        if self.policy is Policy.PERIODIC:
            beating = running and self.initialised and grants.goal < grants.end
            if self._beats.take(now_s, running=beating, ready=grants.reached == grants.goal):
                grants.ask_for(self._rest_of_batch())
        if self.live:
            self._commits.trial.plan(self.commit, grants.end, now_s)
        while self._may_publish and self._publish_next(now_s, running):
            pass
        if (tasks := self._awaited_tasks) is not None and holds(self.commit, 0, tasks):
            self._commits.save(now_s, alone=self._held_back)
        self._commits.save_if_due(now_s, urgent=self._at_rest and self._winding_up(running))
        self._waiters.answer(self.commit)
        grants.check()

    @property
    def _may_publish(self) -> bool:
        """Ranks may leave an export at different rounds, and must not meet in the next ticket."""
        paused = self._grants.holding or self._stalls.unbalanced or self._commits.trial.is_over
        return (
            self.live
            and not (paused or self.tickets.has_open(RunExport))
            and self.tickets.has_room()
        )

    def _publish_next(self, now_s: float, running: bool) -> bool:
        grants, endless = self._grants, running and self.policy is Policy.CONTINUOUS
        has_request = bool(self.queue) and not self._replay and not self._held_back
        due = now_s + grants.open * grants.pace.length_s >= self._commits.due_s
        if self._commits.must_stop_at((grants.limit, self._published_tasks)) and self._dirty:
            if not self._can_commit:
                return False
            due = True
        elif has_request and self.initialised and grants.admits(now_s, endless=endless):
            if not (self._can_commit and now_s >= self._commits.due_s):
                self._admit(self.queue.popleft())
                return True
        elif self._request_hold(now_s, running, has_request):
            return False
        if self._can_commit and (due or self._needs_commit(running)):
            self.tickets.publish(_CommitOf(self._published_tasks), Ticket.commit(grants.limit))
        elif not self.initialised:
            return False
        elif self._replay and min(self._replay[0].step, grants.end) <= grants.limit:
            self._publish_task(self._replay.popleft())
        else:
            return self._publish_grant(now_s, endless)
        return True

    def _request_hold(self, now_s: float, running: bool, has_request: bool) -> bool:
        if self._replay or self.tickets.has_open(Entry):
            return False
        if has_request:
            return self._grants.request_hold(now_s)
        return not running and self._grants.request_hold(now_s, for_good=True)

    def _admit(self, request: RunTask | RunExport) -> None:
        self._grants.admitted()
        if isinstance(request, RunExport):
            self.tickets.publish(request, Ticket.export(request.folder))
        elif request.op == OP_TASK:
            self._run_batch(request.call)
        else:
            entry = self._log.add(self._grants.limit, request.op, request.arg, request.data)
            self._callers[entry.serial] = request.call
            self._publish_task(entry)

    def _publish_task(self, entry: Entry) -> None:
        invariant(entry.serial > self._published_tasks, "an epoch runs each task once, in order")
        self._published_tasks = entry.serial
        self.tickets.publish(entry, Ticket.task(entry.op, entry.arg, entry.data))

    def _publish_grant(self, now_s: float, endless: bool) -> bool:
        grants = self._grants
        target = grants.target(endless=endless)
        if self._replay:
            target = min(self._replay[0].step, grants.end)
        target = self._commits.bound(grants.limit, target)
        # The next commit may belong before this grant, and only one can be open.
        in_commit = grants.open and isinstance(self.tickets.purposes()[0], _CommitOf)
        if grants.limit >= target or grants.open >= pacing.GRANTS_AHEAD or in_commit:
            return False
        self.tickets.publish(_Grant(), Ticket.grant(grants.grant(target, now_s)))
        return True

    @property
    def _dirty(self) -> bool:
        last, position = self.commit, (self._grants.limit, self._published_tasks, self._finished)
        return last is None or (last.step, last.tasks, last.finished) != position

    @property
    def _can_commit(self) -> bool:
        return self._dirty and not self.tickets.has_open(_CommitOf) and self._may_publish

    @property
    def _at_rest(self) -> bool:
        idle = self.live and not self.tickets.open and not self._replay and not self._grants.holding
        return idle and self._grants.limit == self._grants.goal and not self._dirty

    def _winding_up(self, running: bool) -> bool:
        return self._grants.limit == (self._grants.end if running else self._grants.goal)

    def _needs_commit(self, running: bool) -> bool:
        """Whether somebody is waiting for a commit of what has been published."""
        if not self.initialised or self._winding_up(running):
            return True
        limit, awaited = self._grants.limit, self._waiters.awaited_commits()
        if (tasks := self._awaited_tasks) is not None:
            awaited.append((0, tasks))
        return any(
            step <= limit and tasks <= self._published_tasks and not holds(self.commit, step, tasks)
            for step, tasks in awaited
        )


def _refusal(completions: list[Completed]) -> Error | None:
    refused = (one for one in completions if one.status is TicketStatus.REFUSED)
    return next(map(error_of, refused), None)
