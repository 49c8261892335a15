"""What to publish for a step program.

A member's ring is a script that all members follow: init, then grants, with client tasks, commits
and exports between them. Whatever follows a grant therefore happens at the same step everywhere,
which is all that a hold is. A recovery goes back to the last commit and publishes the script
again from there, with each client task at its old step.

    commit.step  <=  reached  <=  limit  <=  horizon  <=  goal  <=  end

`reached` is done and `limit` is granted, both in this epoch. `horizon` is the highest limit of any
epoch, and nothing new enters below it. `goal` is as far as the policy or a client has asked for.
"""

import math
from collections import deque
from dataclasses import dataclass

from meshd.core import pacing
from meshd.core.actions import Action, MakeBuffers, Publish, Reply, TaskResult
from meshd.core.commits import camps
from meshd.core.events import Advance, Call, ClientRequest, Completed, Export, Saved, Task
from meshd.core.faults import Fault
from meshd.core.journal import Entry, Journal, Progress
from meshd.core.ledger import CommitTracker
from meshd.core.origin import Origin
from meshd.core.tickets import Ticket, Tickets
from meshd.core.work import Init, Work, error_of
from meshd.errors import Code, Error, InputError, OutOfStep
from meshd.mailbox.tickets import OP_COMMIT, OP_INIT, OP_TASK, Status
from meshd.program.manifest import Policy
from meshd.program.spec import MAX_STEPS, Spec
from meshd.text import name_ranks

_CHEAP_COMMIT_BYTES = 1 << 20  # with a view this small, `advance` commits before it returns


@dataclass(frozen=True)
class _Grant:
    pass


@dataclass(frozen=True)
class _Commit:
    buffer: int
    tasks: int


@dataclass(frozen=True)
class _Waiter:
    call: Call
    step: int
    tasks: int = 0
    committed: bool = False  # wait for a commit to hold the step and the tasks
    batch_from: int | None = None  # the call is a task of op 0, which began at this step


_Purpose = Init | _Grant | _Commit | Entry | Export


class Lockstep(Work):
    def __init__(
        self, spec: Spec, policy: Policy, steps: int | None, origin: Origin, actions: list[Action]
    ) -> None:
        super().__init__(spec, policy, actions)
        self.ledger = CommitTracker(origin, actions)
        self.tickets: Tickets[_Purpose] = Tickets(spec.size, actions)
        self._journal = Journal(origin.progress, origin.commit)
        self._replay: deque[Entry] = deque()
        self._callers: dict[int, Call] = {}  # by serial, for tasks not yet acknowledged
        self._waiters: list[_Waiter] = []
        self._grant = pacing.GrantSize()

        start = max(origin.progress.step, origin.commit.step if origin.commit else 0)
        self._reached = self._limit = 0
        self._horizon = self._goal = self._furthest = self._promised_step = start
        self._end = (
            MAX_STEPS if steps is None else max(steps, origin.commit.step if origin.commit else 0)
        )
        self._published_tasks = 0
        self._promised_tasks = self._journal.serial
        self._finished = False
        self._cheap_commits = False

    # What the group reads.

    @property
    def initialised(self) -> bool:
        return self.ledger.last is not None

    @property
    def settled(self) -> bool:
        return self._at_rest and not self.queue and self.ledger.all_saved

    @property
    def done(self) -> bool:
        return self.ledger.last is not None and self.ledger.last.step >= self._end and self.settled

    @property
    def beats(self) -> tuple[int, int]:
        if self.policy is Policy.CONTINUOUS:
            return -(-self._horizon // self.spec.manifest.steps_per_task), 0
        return super().beats

    @property
    def wake_at_s(self) -> float:
        # While grants are completing, they wake us often enough.
        idle = not self.tickets.open
        commit_s = self.ledger.commits.next_s if idle and self._can_commit else math.inf
        return min(commit_s, self.ledger.next_save_s, self._beats.next_s)

    def progress(self) -> Progress:
        acknowledged = (e for e in self._journal.entries.values() if e.serial not in self._callers)
        return Progress(self._furthest, self._journal.trimmed, tuple(acknowledged))

    # Epochs.

    def begin(self, view_bytes: int) -> None:
        commit = self.ledger.last
        self._cheap_commits = view_bytes <= _CHEAP_COMMIT_BYTES
        self._reached = self._limit = commit.step if commit else 0
        self._published_tasks = commit.tasks if commit else 0
        self._replay = deque(self._journal.after(self._published_tasks))
        self._finished = False
        self.actions.append(MakeBuffers(self.ledger.buffers))
        if commit is None:
            self.tickets.publish(Init(), Publish(OP_INIT))
        elif commit.finished:
            self._finish()
        self.live = True

    def suspend(self) -> None:
        exports = [purpose for purpose in self.tickets.purposes() if isinstance(purpose, Export)]
        self.queue.extendleft(reversed(exports))
        self.tickets = Tickets(self.spec.size, self.actions)
        self.live = False

    def blame_caller(self, fault: Fault) -> bool:
        """If a client's request was running, fail that instead of trying it again."""
        entry = self.tickets.current(fault.rank)
        if not isinstance(entry, Entry) or entry.serial not in self._callers:
            return self.blame_export(fault.rank, Error(f"the export failed: {fault}"))
        self._journal.drop(entry.serial)
        error = Error(f"the task failed, and its effects were rolled back: {fault}")
        self.actions.append(Reply(self._callers.pop(entry.serial), error))
        return True

    def blame_export(self, rank: int, error: Error) -> bool:
        export = self.tickets.current(rank)
        if not isinstance(export, Export):
            return False
        completions = self.tickets.drop(export).by_rank()
        self.actions.append(Reply(export.call, _refusal(completions) or error))
        return True

    def abandon_calls(self) -> list[Call]:
        self.suspend()
        calls = [*self._callers.values(), *(waiter.call for waiter in self._waiters)]
        for serial in self._callers:
            self._journal.drop(serial)
        self._callers, self._waiters = {}, []
        return calls + super().abandon_calls()

    # Clients.

    def submit(self, request: ClientRequest) -> None:
        name = self.spec.name
        match request:
            case Advance() if self.policy is not Policy.ON_DEMAND:
                raise InputError(
                    f"{name} steps by itself ({self.policy}); `advance` is for on_demand programs",
                    Code.WRONG_STATE,
                )
            case Advance(call, steps):
                self._go(call, steps, None)
            case Task(call, op) if op == OP_TASK:
                self._go(call, self._rest_of_batch(), self._goal)
            case Task(_, op) if op == OP_INIT:
                raise InputError(f"{name} is a step program, so use `meshd reset {name}` for that")
            case Task() if self._journal.full:
                raise Error(f"{name} has too many tasks that no checkpoint holds yet", Code.BUSY)
            case _:
                self.enqueue(request)

    def _rest_of_batch(self) -> int:
        batch = self.spec.manifest.steps_per_task
        return batch - self._goal % batch

    def _go(self, call: Call, steps: int, batch_from: int | None) -> None:
        self._goal = min(self._end, self._goal + steps)
        self._waiters.append(_Waiter(call, self._goal, 0, self._cheap_commits, batch_from))

    def await_fresh(self, call: Call) -> None:
        self._waiters.append(_Waiter(call, self._promised_step, self._promised_tasks, True))

    def stop(self) -> None:
        self._goal = self._horizon
        for waiter in [waiter for waiter in self._waiters if waiter.step > self._goal]:
            self._waiters.remove(waiter)
            error = Error(
                f"{self.spec.name} was stopped at step {self._goal}, before {waiter.step}"
            )
            self.actions.append(Reply(waiter.call, error))

    # Members.

    def completed(self, completion: Completed, now_s: float) -> None:
        purpose = self.tickets.open[completion.ticket].purpose
        if completion.status is Status.REFUSED and not isinstance(purpose, Entry | Export):
            raise error_of(completion)
        if ticket := self.tickets.complete(completion):
            self._close(ticket, now_s)

    def _close(self, ticket: Ticket[_Purpose], now_s: float) -> None:
        completions = ticket.by_rank()
        refusal = _refusal(completions)
        match ticket.purpose:
            case _Grant():
                _check_finished_together(completions, self._reached)
                self._reached += completions[0].result
                self._furthest = max(self._furthest, self._reached)
                self._grant.finished(completions[0].result, now_s)
            case _Commit(buffer, tasks):
                if self.ledger.accept(buffer, tasks, completions, now_s).finished:
                    self._finish()
                if not self.ledger.durable:
                    self._journal.trim(tasks)
            case Entry(serial, step) if serial in self._callers:
                self._promised_step, self._promised_tasks = self._reached, serial
                outcome = refusal or TaskResult(
                    completions[0].result, step, completions[0].response
                )
                self.actions.append(Reply(self._callers.pop(serial), outcome))
            case Export(call):
                self.actions.append(Reply(call, refusal))
        if all(one.status is Status.FINISHED for one in completions):
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._limit = self._horizon = self._goal = self._end = self._reached

    def saved(self, event: Saved, now_s: float) -> None:
        self.ledger.saved(event, now_s)
        self._journal.trim(event.oldest_tasks)

    # Deciding.

    def decide(self, now_s: float, running: bool) -> None:
        if self.policy is Policy.PERIODIC:
            beating = running and self.initialised and self._goal < self._end
            if self._beats.take(now_s, running=beating, ready=self._reached == self._goal):
                self._goal = min(self._end, self._goal + self._rest_of_batch())
        while self.live and self.tickets.has_room() and self._publish_next(now_s, running):
            pass
        self.ledger.save_if_due(now_s, urgent=self._at_rest and self._winding_up(running))
        for waiter in [waiter for waiter in self._waiters if self._satisfies(waiter)]:
            self._waiters.remove(waiter)
            step = min(waiter.step, self._end)
            self._promised_step = max(self._promised_step, step)
            batch_from = waiter.batch_from
            result = None if batch_from is None else TaskResult(max(0, step - batch_from), step)
            self.actions.append(Reply(waiter.call, result))

    def _publish_next(self, now_s: float, running: bool) -> bool:
        if self._exporting:  # ranks may leave it at different rounds, and must not meet in the next
            return False
        if self._can_commit and (
            now_s >= self.ledger.commits.next_s or self._needs_commit(running)
        ):
            commit = _Commit(self.ledger.free_buffer(), self._published_tasks)
            self.tickets.publish(commit, Publish(OP_COMMIT, 0, self._limit, buffer=commit.buffer))
        elif not self.initialised:
            return False
        elif self._replay and min(self._replay[0].step, self._end) <= self._limit:
            self._publish_task(self._replay.popleft())
        elif self.queue and not self._replay and self._limit == self._horizon:
            request = self.queue.popleft()
            if isinstance(request, Export):
                self.tickets.publish(request, Publish.export(request.folder))
            else:
                entry = self._journal.add(self._limit, request.op, request.arg, request.data)
                self._callers[entry.serial] = request.call
                self._publish_task(entry)
        else:
            return self._publish_grant(now_s, running)
        return True

    def _publish_task(self, entry: Entry) -> None:
        self._published_tasks = entry.serial
        self.tickets.publish(entry, Publish.task(entry.op, entry.arg, entry.data))

    def _publish_grant(self, now_s: float, running: bool) -> bool:
        if self._replay:
            target = self._replay[0].step
        elif self._limit < self._horizon:
            target = self._horizon
        else:
            target = self._end if running and self.policy is Policy.CONTINUOUS else self._goal
        ahead = sum(isinstance(purpose, _Grant) for purpose in self.tickets.purposes())
        if self._limit >= min(target, self._end) or ahead >= pacing.GRANTS_AHEAD:
            return False
        if not ahead:
            self._grant.started(now_s)
        self._limit = min(target, self._end, self._limit + self._grant.steps)
        self._horizon = max(self._horizon, self._limit)
        self._goal = max(self._goal, self._limit)
        self.tickets.publish(_Grant(), Publish(OP_TASK, 0, self._limit))
        return True

    @property
    def _exporting(self) -> bool:
        return any(isinstance(purpose, Export) for purpose in self.tickets.purposes())

    @property
    def _dirty(self) -> bool:
        last = self.ledger.last
        position = (self._limit, self._published_tasks, self._finished)
        return last is None or (last.step, last.tasks, last.finished) != position

    @property
    def _can_commit(self) -> bool:
        committing = any(isinstance(purpose, _Commit) for purpose in self.tickets.purposes())
        return self.live and self._dirty and not committing and self.tickets.has_room()

    @property
    def _at_rest(self) -> bool:
        idle = self.live and not self.tickets.open and not self._replay
        return idle and self._limit == self._goal and not self._dirty

    def _winding_up(self, running: bool) -> bool:
        return self._limit == (self._end if running else self._goal)

    def _needs_commit(self, running: bool) -> bool:
        """Whether somebody is waiting for a commit of what has been published."""
        return (
            not self.initialised
            or self._winding_up(running)
            or any(
                waiter.committed
                and self._covers(waiter, self._limit, self._published_tasks)
                and not self._satisfies(waiter)
                for waiter in self._waiters
            )
        )

    def _satisfies(self, waiter: _Waiter) -> bool:
        if not waiter.committed:
            return self._covers(waiter, self._reached, 0)
        last = self.ledger.last
        return last is not None and self._covers(waiter, last.step, last.tasks)

    def _covers(self, waiter: _Waiter, step: int, tasks: int) -> bool:
        return step >= min(waiter.step, self._end) and tasks >= waiter.tasks


def _refusal(completions: list[Completed]) -> Error | None:
    return next(
        (error_of(one) for one in completions if one.status is Status.REFUSED),
        None,
    )


def _check_finished_together(completions: list[Completed], first_step: int) -> None:
    endings = camps((one.status is Status.FINISHED, one.result) for one in completions)
    if len(endings) > 1:
        stories = (
            f"{name_ranks(ranks)} {'finished at' if finished else 'ran on to'} {first_step + steps}"
            for (finished, steps), ranks in endings.items()
        )
        raise OutOfStep(
            f"all members must call ctx.finish() in the same step: {'; '.join(stories)}"
        )
