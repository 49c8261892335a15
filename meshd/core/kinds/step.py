"""What to publish for a step program.

A member's ring is a script that all members follow: init, then grants, with client tasks, commits
and exports between them. Whatever follows a grant therefore happens at the same step everywhere,
which is all that a hold is. A recovery goes back to the last commit and publishes the script
again from there, with each client task at its old step. `grants.py` keeps track of the steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    Pushed,
    Ready,
    RunExport,
    RunSteps,
    RunTask,
    RunTrial,
    Sample,
    Saved,
    Stuck,
)
from meshd.core.faults import Fault, RetryBudget
from meshd.core.journal import Entry, Progress
from meshd.core.kinds.base import Init, Kind, KindDependencies, Verdict, error_of
from meshd.core.kinds.beats import batch_warning
from meshd.core.kinds.grants import Grants
from meshd.core.kinds.piping import Piping
from meshd.core.kinds.tasks_at_holds import TasksAtHolds
from meshd.core.kinds.waiters import Waiters, holds
from meshd.core.tickets import OpenTicket
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import OP_INIT, OP_RECORDS, OP_TASK, U32_MAX, TicketStatus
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
        self._commits = CommitTracker(
            origin, dependencies.persistence, self.durability, self.actions
        )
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

    @property
    def beats(self) -> tuple[int, int]:
        if self.policy is Policy.CONTINUOUS:
            return -(-self._grants.horizon // self.spec.manifest.steps_per_task), 0
        return super().beats

    @property
    def wake_at_s(self) -> float:
        idle = not self.tickets.open  # while grants are completing, they wake us often enough
        commit_s = self._commits.due_s if idle and self._can_commit else math.inf
        return min(commit_s, self._commits.wake_at_s, self._beats.next_s, self._piping.wake_at_s)

    def uncommitted(self) -> Progress:
        step = max(self.furthest_step, self._piping.newest_step)
        return Progress(step, self.commit.tasks if self.commit else 0, self._tasks.ended())

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        step = min((sample.step for sample in samples), default=0)
        return step / self.spec.manifest.steps_per_task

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
            if isinstance(ticket.purpose, _CommitOf):
                self._commits.cut_off(ticket.purpose.tasks, ticket.by_rank())
        super().suspend()

    def blame_caller(self, fault: Fault) -> bool:
        entry = self.tickets.current(fault.rank)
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
            if isinstance(oldest.purpose, _Grant):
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
            case _Grant():
                check_finished_together(completions, self._grants.reached)
                self._grants.completed(completions[0].result, now_s)
            case _CommitOf(tasks):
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
        pushes = self._piping.count_pushes(number, entry.serial, in_steps=False)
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

    # The disk.

    def saved(self, event: Saved, now_s: float) -> None:
        if commit := self._commits.saved(event, now_s):
            self._log.trim(event.oldest_tasks)
            self.pipes.checkpointed = commit.pipes.pushed
            self.durability.checkpointed(commit.tasks, event.oldest_tasks)
        elif event.error:
            self.durability.cannot_checkpoint(event.error)
            message = f"{self.spec.name}'s journal is full until a checkpoint works: {event.error}"
            while self.queue and self._held_back:
                self.actions.append(Reply(self.queue.popleft().call, Error(message, Code.BUSY)))

    def files_lost(self) -> bool:
        self._commits.files_lost()
        return self._commits.saves

    @property
    def _held_back(self) -> bool:
        if not self._log.full:
            return False
        return isinstance(self.queue[0], RunTask) if self.queue else self._has_own_task(True)

    @property
    def _awaited_tasks(self) -> int | None:
        """The tasks that clients are waiting to see in a checkpoint or, without those, a commit."""
        if self._held_back:
            return max(self._log.uncommitted, default=0)
        return self.durability.awaited_checkpoint

    # Deciding.

    def decide(self, now_s: float, running: bool) -> None:
        grants, has_pipes = self._grants, self.pipes.is_used
        if has_pipes and self.live:
            self._piping.allow_steps(now_s)
        self._beat(now_s, running)
        if self.live:
            self._commits.trial.plan(self.commit, grants.end, now_s)
        while self._may_publish and self._publish_next(now_s, running):
            pass
        if (tasks := self._awaited_tasks) is not None and holds(self.commit, 0, tasks):
            self._commits.save(now_s, alone=self._held_back)
        self._commits.save_if_due(now_s, urgent=self._at_rest and self._winding_up(running))
        self._waiters.answer(self.commit)
        if has_pipes:
            self._piping.look_for_deadlock(running=running and not self._finished)
        grants.check()

    def _beat(self, now_s: float, running: bool) -> None:
        if self.policy is Policy.PERIODIC:
            grants = self._grants
            beating = running and self.initialised and grants.goal < grants.end
            if self._beats.take(now_s, running=beating, ready=grants.reached == grants.goal):
                grants.ask_for(self._rest_of_batch())

    def _has_own_task(self, running: bool) -> bool:
        """One that no client has sent."""
        is_over = self._grants.limit >= self._grants.end
        return running and not is_over and self._piping.batch_size() > 0

    def _take_own_task(self, now_s: float) -> tuple[int, int, bytes | None]:
        return OP_RECORDS, *self._piping.take_batch(now_s)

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
        grants, replay = self._grants, self._tasks.replay
        endless = running and self.has_steps and self.policy is Policy.CONTINUOUS
        is_own = self._has_own_task(running) and not self._log.full
        is_clients = bool(self.queue) and not self._held_back and not self.pipes.is_overfull
        has_request = (is_own or is_clients) and not replay
        due = now_s + grants.open * grants.pace.length_s >= self._commits.due_s
        if self._commits.must_stop_at((grants.limit, self._tasks.published)) and self._dirty:
            if not self._can_commit:
                return False
            due = True
        elif has_request and self.initialised and grants.admits(now_s, endless=endless):
            if not (self._can_commit and now_s >= self._commits.due_s):
                self._admit(None if is_own else self.queue.popleft(), now_s)
                return True
        elif self._request_hold(now_s, running, has_request):
            return False
        if self._can_commit and (due or self._needs_commit(running)):
            self.tickets.publish(_CommitOf(self._tasks.published), Ticket.commit(grants.limit))
        elif not self.initialised:
            return False
        elif replay and min(replay[0].step, grants.end) <= grants.limit:
            self._publish_task(replay.popleft())
        else:
            return self._publish_grant(now_s, endless)
        return True

    def _request_hold(self, now_s: float, running: bool, has_request: bool) -> bool:
        if self._tasks.replay or self.tickets.has_open(Entry):
            return False
        if has_request:
            return self._grants.request_hold(now_s)
        return not running and self._grants.request_hold(now_s, for_good=True)

    def _admit(self, request: RunTask | RunExport | None, now_s: float) -> None:
        self._grants.admitted()
        if request is None:
            self._publish_task(
                self._tasks.add(None, self._grants.limit, *self._take_own_task(now_s))
            )
        elif isinstance(request, RunExport):
            self.tickets.publish(request, Ticket.export(request.folder))
        elif request.op == OP_TASK and self.has_steps:
            self._run_batch(request.call)
        else:
            task = request.op, request.arg, request.data
            self._publish_task(self._tasks.add(request.call, self._grants.limit, *task))

    def _publish_task(self, entry: Entry) -> None:
        self._tasks.publishing(entry)
        self.tickets.publish(entry, Ticket.task(entry.op, entry.arg, entry.data))

    def _publish_grant(self, now_s: float, endless: bool) -> bool:
        grants = self._grants
        target = grants.target(endless=endless)
        if self._tasks.replay:
            target = min(self._tasks.replay[0].step, grants.end)
        target = self._commits.bound(grants.limit, target)
        # The next commit may belong before this grant, and only one can be open.
        in_commit = grants.open and isinstance(self.tickets.purposes()[0], _CommitOf)
        if grants.limit >= target or grants.open >= pacing.GRANTS_AHEAD or in_commit:
            return False
        self.tickets.publish(_Grant(), Ticket.grant(grants.grant(target, now_s)))
        return True

    @property
    def _dirty(self) -> bool:
        last, position = self.commit, (self._grants.limit, self._tasks.published, self._finished)
        return last is None or (last.step, last.tasks, last.finished) != position

    @property
    def _can_commit(self) -> bool:
        return self._dirty and not self.tickets.has_open(_CommitOf) and self._may_publish

    @property
    def _at_rest(self) -> bool:
        idle = (
            self.live
            and not self.tickets.open
            and not self._tasks.replay
            and not self._grants.holding
        )
        return idle and self._grants.limit == self._grants.goal and not self._dirty

    def _winding_up(self, running: bool) -> bool:
        return self._grants.limit == (self._grants.end if running else self._grants.goal)

    def _needs_commit(self, running: bool) -> bool:
        """Whether somebody is waiting for a commit of what has been published."""
        if not self.initialised or self._winding_up(running) or self._piping.wants_commit:
            return True
        if (replay := self._tasks.replay) and replay[0].op == OP_RECORDS:
            # If it fails again, other code can take over from here, with nothing to push again.
            return self._tasks.is_new(replay[0]) and replay[0].step <= self._grants.limit
        limit, awaited = self._grants.limit, self._waiters.awaited_commits()
        if (tasks := self._awaited_tasks) is not None:
            awaited.append((0, tasks))
        return any(
            step <= limit and tasks <= self._tasks.published and not holds(self.commit, step, tasks)
            for step, tasks in awaited
        )


def _may_refuse(purpose: _Purpose) -> bool:
    return isinstance(purpose, RunExport) or (
        isinstance(purpose, Entry) and purpose.op != OP_RECORDS
    )


def _refusal(completions: list[Completed]) -> Error | None:
    refused = (one for one in completions if one.status is TicketStatus.REFUSED)
    return next(map(error_of, refused), None)
