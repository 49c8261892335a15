"""What to publish for a step program.

Every member gets the same tickets in the same order: init, then grants, with client tasks, commits
and exports between them. Whatever follows a grant therefore happens at the same step everywhere,
which is all that a hold is. A recovery goes back to the last commit and publishes the tickets
again from there, with each client task at its old step. `grants.py` keeps track of the steps,
and `committed.py` of what has been done.
"""

import math
from collections.abc import Sequence

from meshd.core import pacing
from meshd.core.actions import Reply, Ticket
from meshd.core.events import (
    Call,
    ClientRequest,
    Ready,
    RunExport,
    RunSteps,
    RunTask,
    RunTrial,
    Sample,
    Saved,
)
from meshd.core.journal import Entry
from meshd.core.kinds.base import KindDependencies
from meshd.core.kinds.beats import batch_warning
from meshd.core.kinds.committed import CommitOf, CommittedKind, Grant
from meshd.core.kinds.waiters import holds
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import OP_INIT, OP_RECORDS, OP_TASK
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy


class StepKind(CommittedKind):
    name = ProgramKind.STEP

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies, ready)
        if self.has_steps:
            if self.policy is None or (self.origin.unattended and self.policy is Policy.ON_DEMAND):
                self.policy = Policy.CONTINUOUS
            self.warn(batch_warning(self.spec.manifest))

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

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        step = min((sample.step for sample in samples), default=0)
        return step / self.spec.manifest.steps_per_task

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
        if self._commits.is_owed:
            self._commits.save(now_s)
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
        is_clients = self.may_admit(running) and not self._held_back
        has_request = (is_own or is_clients) and not replay
        due = now_s + grants.ahead_s >= self._commits.due_s
        must_stop = self._commits.must_stop_at((grants.limit, self._tasks.published))
        if (must_stop or self._is_before_retried_records) and self._dirty:
            if not self._can_commit:
                return False
            due = True
        elif has_request and self.initialised and grants.admits(now_s, endless=endless):
            # An export takes the ranks' histories from a commit, which must be of the same step.
            is_export = not is_own and isinstance(self.queue[0], RunExport)
            due |= is_export
            if not (self._can_commit and (is_export or now_s >= self._commits.due_s)):
                self._admit(None if is_own else self.queue.popleft(), now_s)
                return self.has_steps or bool(self.queue)  # the rest can wait for its end
        elif self._request_hold(now_s, running, has_request):
            return False
        if self._can_commit and (due or self._needs_commit(running)):
            self.tickets.publish(CommitOf(self._tasks.published), Ticket.commit(grants.limit))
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
        in_commit = grants.open and isinstance(self.tickets.purposes()[0], CommitOf)
        if grants.limit >= target or grants.open >= pacing.GRANTS_AHEAD or in_commit:
            return False
        self.tickets.publish(Grant(), Ticket.grant(grants.grant(target, now_s)))
        return True

    @property
    def _can_commit(self) -> bool:
        is_free = not self.tickets.has_open(CommitOf) and not self._commits.is_owed
        return self._dirty and is_free and self._may_publish

    def _winding_up(self, running: bool) -> bool:
        return self._grants.limit == (self._grants.end if running else self._grants.goal)

    @property
    def _is_before_retried_records(self) -> bool:
        """If they fail again, other code can take over from a commit here and repeat no push."""
        if not (replay := self._tasks.replay) or replay[0].op != OP_RECORDS:
            return False
        return self._tasks.is_new(replay[0]) and replay[0].step <= self._grants.limit

    def _needs_commit(self, running: bool) -> bool:
        """Whether somebody is waiting for a commit of what has been published."""
        if not self.initialised or self._winding_up(running) or self._piping.wants_commit:
            return True
        if (replay := self._tasks.replay) and replay[0].op == OP_RECORDS:
            return False
        limit, awaited = self._grants.limit, self._waiters.awaited_commits()
        if (tasks := self._awaited_tasks) is not None:
            awaited.append((0, tasks))
        return any(
            step <= limit and tasks <= self._tasks.published and not holds(self.commit, step, tasks)
            for step, tasks in awaited
        )
