"""What to publish for a step program.

A member's ring is a script that all members follow: init, then grants, with client tasks, commits
and exports between them. Whatever follows a grant therefore happens at the same step everywhere,
which is all that a hold is. A recovery goes back to the last commit and publishes the script
again from there, with each client task at its old step.

    commit.step  <=  reached  <=  limit  <=  horizon  <=  goal

`reached` is done and `limit` is granted, both in this epoch. `horizon` is the highest limit of any
epoch, and no new task runs below it. `goal` is as far as the policy or a client has asked for.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from meshd.core import pacing
from meshd.core.actions import Reply, ReserveCommits, TaskResult, Ticket
from meshd.core.commit_tracker import CommitTracker
from meshd.core.commits import Commit, check_finished_together
from meshd.core.events import (
    Call,
    ClientRequest,
    Completed,
    Ready,
    RunExport,
    RunSteps,
    RunTask,
    Sample,
    Saved,
)
from meshd.core.faults import Fault
from meshd.core.invariant import invariant
from meshd.core.journal import Entry, Progress, TaskLog
from meshd.core.kinds.base import Init, Kind, KindDependencies, Verdict, error_of
from meshd.core.tickets import OpenTicket
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import OP_INIT, OP_READINGS, OP_TASK, TicketStatus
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


@dataclass(frozen=True)
class _Waiter:
    call: Call
    step: int
    tasks: int = 0
    committed: bool = False  # wait for a commit to hold the step and the tasks
    observes: bool = False  # it only reads, so its reply waits for no journal
    batch_from: int | None = None  # the call is a task of op 0, which began at this step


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
        self._waiters: list[_Waiter] = []
        self._grant = pacing.GrantSize()

        committed = origin.commit.step if origin.commit else 0
        self._reached = self._limit = 0
        self._horizon = self._goal = max(origin.progress.step, committed)
        self._furthest = self._promised_step = self._horizon
        self._end = MAX_STEPS if self.steps is None else max(self.steps, self._horizon)
        self._published_tasks = 0
        self._promised_tasks = self._log.serial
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
        return self.commit is not None and self.commit.step >= self._end and self.settled

    @property
    def furthest_step(self) -> int:
        return self._furthest

    @property
    def checkpoint_error(self) -> str | None:
        return self._commits.save_error

    @property
    def beats(self) -> tuple[int, int]:
        if self.policy is Policy.CONTINUOUS:
            return -(-self._horizon // self.spec.manifest.steps_per_task), 0
        return super().beats

    @property
    def wake_at_s(self) -> float:
        idle = not self.tickets.open  # while grants are completing, they wake us often enough
        commit_s = self._commits.spacing.next_s if idle and self._can_commit else math.inf
        return min(commit_s, self._commits.wake_at_s, self._beats.next_s)

    def uncommitted(self) -> Progress:
        ended = (e for e in self._log.uncommitted.values() if e.serial not in self._callers)
        return Progress(self._furthest, self.commit.tasks if self.commit else 0, tuple(ended))

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        step = min((sample.step for sample in samples), default=0)
        return step / self.spec.manifest.steps_per_task

    # Epochs.

    def begin(self, view_bytes: int) -> None:
        commit = self.commit
        self._cheap_commits = view_bytes <= _CHEAP_COMMIT_BYTES
        self._reached = self._limit = commit.step if commit else 0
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
        calls = [*self._callers.values(), *(waiter.call for waiter in self._waiters)]
        for serial in self._callers:
            self._log.drop(serial)
        self._callers, self._waiters = {}, []
        return calls + super().abandon_calls()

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
            case RunTask(call, op) if op == OP_TASK:
                self._go(call, self._rest_of_batch(), self._goal)
            case RunTask(_, op) if op == OP_INIT:
                raise InputError(f"{name} is a step program, so use `meshd reset {name}` for that")
            case _:
                self.enqueue(request)

    def _rest_of_batch(self) -> int:
        batch = self.spec.manifest.steps_per_task
        return batch - self._goal % batch

    def _go(self, call: Call, steps: int, batch_from: int | None) -> None:
        self._goal = max(self._goal, min(self._end, self._goal + steps))
        waiter = _Waiter(call, self._goal, committed=self._cheap_commits, batch_from=batch_from)
        self._waiters.append(waiter)

    def await_fresh(self, call: Call) -> None:
        step, tasks = self._promised_step, self._promised_tasks
        self._waiters.append(_Waiter(call, step, tasks, committed=True, observes=True))

    def stop(self) -> None:
        self._goal = self._horizon
        for waiter in [waiter for waiter in self._waiters if waiter.step > self._goal]:
            self._waiters.remove(waiter)
            message = f"{self.spec.name} was stopped at step {self._goal}, before {waiter.step}"
            self.actions.append(Reply(waiter.call, Error(message)))

    # Members.

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        if completion.status in (TicketStatus.RAISED, TicketStatus.LOST):
            return Verdict.FAULT
        may_refuse = isinstance(self.tickets.open[completion.ticket].purpose, Entry | RunExport)
        if completion.status is TicketStatus.REFUSED and not may_refuse:
            raise error_of(completion)
        ticket = self.tickets.complete(completion)
        return self._close(ticket, now_s) if ticket else Verdict.GO_ON

    def _close(self, ticket: OpenTicket[_Purpose], now_s: float) -> Verdict:
        completions = ticket.by_rank()
        refusal = _refusal(completions)
        match ticket.purpose:
            case _Grant():
                check_finished_together(completions, self._reached)
                self._reached += completions[0].result
                self._furthest = max(self._furthest, self._reached)
                self._grant.finished(completions[0].result, now_s)
            case _CommitOf(tasks):
                if self._commits.accept(tasks, completions, now_s).finished:
                    self._finish()
                self._log.committed(tasks)
                if not self._commits.saves:
                    self._log.trim(tasks)
            case Entry(serial) as entry if serial in self._callers:
                if refusal and any(one.status is not TicketStatus.REFUSED for one in completions):
                    self._withdraw(entry, refusal)
                    return Verdict.ROLL_BACK
                first = completions[0]
                self._answer(entry, refusal or TaskResult(first.result, entry.step, first.response))
            case RunExport(call):
                self.actions.append(Reply(call, refusal))
        if all(one.status is TicketStatus.FINISHED for one in completions):
            self._finish()
        return Verdict.GO_ON

    def _answer(self, entry: Entry, outcome: TaskResult | Error) -> None:
        """A task that every member refused stays in the log too: it may have changed something."""
        reply = Reply(self._callers.pop(entry.serial), outcome)
        self._promised_step, self._promised_tasks = self._reached, entry.serial
        self.durability.add_task(entry)
        if entry.op == OP_READINGS and entry.data:  # no client has been promised anything
            self.actions.append(reply)
        else:
            self.durability.acknowledge(reply, self._furthest, "the task took effect")

    def _finish(self) -> None:
        self._finished = True
        self._limit = self._horizon = self._goal = self._end = self._reached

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
        if self.policy is Policy.PERIODIC:
            beating = running and self.initialised and self._goal < self._end
            if self._beats.take(now_s, running=beating, ready=self._reached == self._goal):
                self._goal = min(self._end, self._goal + self._rest_of_batch())
        while self.live and self.tickets.has_room() and self._publish_next(now_s, running):
            pass
        if (tasks := self._awaited_tasks) is not None and self._has_committed(0, tasks):
            self._commits.save(now_s, alone=self._held_back)
        self._commits.save_if_due(now_s, urgent=self._at_rest and self._winding_up(running))
        for waiter in [waiter for waiter in self._waiters if self._satisfies(waiter)]:
            self._waiters.remove(waiter)
            self._answer_waiter(waiter)
        in_order = self._reached <= self._limit <= self._horizon <= self._goal
        invariant(in_order, "reached <= limit <= horizon <= goal")

    def _answer_waiter(self, waiter: _Waiter) -> None:
        step, first = min(waiter.step, self._end), waiter.batch_from
        self._promised_step = max(self._promised_step, step)
        reply = Reply(
            waiter.call, None if first is None else TaskResult(max(0, step - first), step)
        )
        if waiter.observes:
            self.actions.append(reply)
        else:
            self.durability.acknowledge(reply, self._furthest, f"it has reached step {step}")

    def _publish_next(self, now_s: float, running: bool) -> bool:
        if self._exporting:  # ranks may leave it at different rounds, and must not meet in the next
            return False
        due = now_s + self._grants_ahead * pacing.GRANT_S >= self._commits.spacing.next_s
        if self._can_commit and (due or self._needs_commit(running)):
            self.tickets.publish(_CommitOf(self._published_tasks), Ticket.commit(self._limit))
        elif not self.initialised:
            return False
        elif self._replay and min(self._replay[0].step, self._end) <= self._limit:
            self._publish_task(self._replay.popleft())
        elif (
            self.queue and not self._replay and self._limit == self._horizon and not self._held_back
        ):
            self._admit(self.queue.popleft())
        else:
            return self._publish_grant(now_s, running)
        return True

    def _admit(self, request: RunTask | RunExport) -> None:
        if isinstance(request, RunExport):
            self.tickets.publish(request, Ticket.export(request.folder))
        else:
            entry = self._log.add(self._limit, request.op, request.arg, request.data)
            self._callers[entry.serial] = request.call
            self._publish_task(entry)

    def _publish_task(self, entry: Entry) -> None:
        invariant(entry.serial > self._published_tasks, "an epoch runs each task once, in order")
        self._published_tasks = entry.serial
        self.tickets.publish(entry, Ticket.task(entry.op, entry.arg, entry.data))

    def _publish_grant(self, now_s: float, running: bool) -> bool:
        if self._replay:
            target = self._replay[0].step
        elif self._limit < self._horizon:
            target = self._horizon
        else:
            target = self._end if running and self.policy is Policy.CONTINUOUS else self._goal
        ahead, purposes = self._grants_ahead, self.tickets.purposes()
        # The next commit may belong before this grant, and only one can be open.
        in_commit = ahead and isinstance(purposes[0], _CommitOf)
        if self._limit >= min(target, self._end) or ahead >= pacing.GRANTS_AHEAD or in_commit:
            return False
        if not ahead:
            self._grant.started(now_s)
        self._limit = min(target, self._end, self._limit + self._grant.steps)
        self._horizon = max(self._horizon, self._limit)
        self._goal = max(self._goal, self._limit)
        self.tickets.publish(_Grant(), Ticket.grant(self._limit))
        return True

    @property
    def _grants_ahead(self) -> int:
        return sum(isinstance(purpose, _Grant) for purpose in self.tickets.purposes())

    @property
    def _exporting(self) -> bool:
        return any(isinstance(purpose, RunExport) for purpose in self.tickets.purposes())

    @property
    def _dirty(self) -> bool:
        last, position = self.commit, (self._limit, self._published_tasks, self._finished)
        return last is None or (last.step, last.tasks, last.finished) != position

    @property
    def _can_commit(self) -> bool:
        committing = any(isinstance(purpose, _CommitOf) for purpose in self.tickets.purposes())
        return self.live and self._dirty and not committing and self.tickets.has_room()

    @property
    def _at_rest(self) -> bool:
        idle = self.live and not self.tickets.open and not self._replay
        return idle and self._limit == self._goal and not self._dirty

    def _winding_up(self, running: bool) -> bool:
        return self._limit == (self._end if running else self._goal)

    def _needs_commit(self, running: bool) -> bool:
        """Whether somebody is waiting for a commit of what has been published."""
        if not self.initialised or self._winding_up(running):
            return True
        awaited = [(waiter.step, waiter.tasks) for waiter in self._waiters if waiter.committed]
        if (tasks := self._awaited_tasks) is not None:
            awaited.append((0, tasks))
        return any(
            min(step, self._end) <= self._limit
            and tasks <= self._published_tasks
            and not self._has_committed(step, tasks)
            for step, tasks in awaited
        )

    def _has_committed(self, step: int, tasks: int) -> bool:
        last = self.commit
        return last is not None and last.step >= min(step, self._end) and last.tasks >= tasks

    def _satisfies(self, waiter: _Waiter) -> bool:
        if waiter.committed:
            return self._has_committed(waiter.step, waiter.tasks)
        return self._reached >= min(waiter.step, self._end)


def _refusal(completions: list[Completed]) -> Error | None:
    refused = (one for one in completions if one.status is TicketStatus.REFUSED)
    return next(map(error_of, refused), None)
