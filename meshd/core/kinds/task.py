"""What to publish for a program without `step`: client tasks first, then the policy's beats."""

import math
from dataclasses import dataclass

from meshd.core.actions import Keep, Reply, TaskResult, Ticket, WriteLog
from meshd.core.commits import Commit
from meshd.core.events import (
    Call,
    ClientRequest,
    Completed,
    Pushed,
    Ready,
    RunExport,
    RunSteps,
    RunTask,
)
from meshd.core.kinds.base import (
    Init,
    Kind,
    KindDependencies,
    Verdict,
    error_of,
    no_steps_to_advance,
)
from meshd.core.tickets import OpenTicket
from meshd.errors import InputError
from meshd.mailbox.tickets import OP_INIT, OP_TASK, TicketStatus
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy

_REST_AFTER_FAILED_BEAT_S = 1.0


@dataclass(frozen=True)
class _Beat:
    pass


_Purpose = Init | _Beat | RunTask | RunExport


class TaskKind(Kind):
    """It has no commits to go back to, or to move its ranks by. So its views outlive their
    workers, and stay on one host."""

    name = ProgramKind.TASK
    has_steps = False
    spans_hosts = False
    outlives_workers = True

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies)
        if dependencies.persistence.checkpoints and not dependencies.persistence.journal:
            program = self.spec.manifest.name
            raise InputError(f"--checkpoints needs a step program, and {program} has no `step`")
        self.policy = self.policy or Policy.ON_DEMAND
        self._inherited = self.origin.commit  # until the members have taken that view over
        self._initialised = False
        self._finished = False
        self._resting_until_s = math.inf  # or not resting at all
        self._pushed_in_init: list[Pushed] = []
        self.pipes.checkpointed = math.inf  # no later daemon pushes its records again

    @property
    def commit(self) -> Commit | None:
        return self._inherited

    @property
    def needs_clients(self) -> bool:
        return self.policy in (Policy.ON_DEMAND, Policy.JOB)

    @property
    def initialised(self) -> bool:
        return self._initialised

    @property
    def settled(self) -> bool:
        return self._initialised and not self.tickets.open and not self.queue

    @property
    def done(self) -> bool:
        return self._finished and self.settled and self.pipes.is_drained

    @property
    def wake_at_s(self) -> float:
        return min(self._beats.next_s, self._resting_until_s)

    def begin(self, view_bytes: int) -> None:
        self.live = True
        if self._inherited:
            self._initialised = True
        else:
            self.tickets.publish(Init(), Ticket.init())

    def suspend(self) -> None:
        self._initialised = False
        self._pushed_in_init.clear()
        super().suspend()

    def pushed(self, event: Pushed) -> None:
        """Only init may be run again."""
        if self._initialised:
            super().pushed(event)
        else:
            self._pushed_in_init.append(event)

    def abandon_calls(self) -> list[Call]:
        return self._open_calls() + super().abandon_calls()

    def _open_calls(self) -> list[Call]:
        return [it.call for it in self.tickets.purposes() if isinstance(it, RunTask | RunExport)]

    def submit(self, request: ClientRequest) -> None:
        if isinstance(request, RunSteps):
            raise no_steps_to_advance(self.spec.name)
        self.enqueue(request)

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        if not self._initialised and completion.status is TicketStatus.LOST:
            return Verdict.GO_ON  # its worker's exit starts everything again
        if not self._initialised and completion.status not in (
            TicketStatus.OK,
            TicketStatus.FINISHED,
        ):
            raise error_of(completion)
        self._finished |= completion.status is TicketStatus.FINISHED
        if ticket := self.tickets.complete(completion):
            self._close(ticket, now_s)
        return Verdict.GO_ON

    def _close(self, ticket: OpenTicket[_Purpose], now_s: float) -> None:
        completions = ticket.by_rank()
        errors = (
            error_of(r)
            for r in completions
            if r.status not in (TicketStatus.OK, TicketStatus.FINISHED)
        )
        error = next(errors, None)
        match ticket.purpose:
            case Init():
                self._initialised = True
                while self._pushed_in_init:
                    self.pushed(self._pushed_in_init.pop(0))
            case _Beat() if error and self._resting_until_s == math.inf and not self._finished:
                self.actions.append(WriteLog(f"a beat failed: {error}"))
                self._resting_until_s = now_s + _REST_AFTER_FAILED_BEAT_S
            case RunTask(call):
                result = TaskResult(completions[0].result, 0, completions[0].response)
                reply, outbox = Reply(call, error or result), self.pipes.outbox
                if outbox.released == outbox.last:
                    self.actions.append(reply)
                else:
                    self.durability.acknowledge(reply, 0, "the task has pushed its records")
            case RunExport(call):
                self.actions.append(Reply(call, error))

    def decide(self, now_s: float, running: bool) -> None:
        if now_s >= self._resting_until_s:
            self._resting_until_s = math.inf
        if not self._initialised:
            return
        if self._inherited:  # only now has the group loaded, so that a loss keeps the mailboxes
            self._inherited = None
            self.actions.append(Keep(None))
        while self.may_admit(running) and self._can_publish(self.queue[0]):
            request = self.queue.popleft()
            if isinstance(request, RunExport):
                self.tickets.publish(request, Ticket.export(request.folder))
            else:
                self.tickets.publish(request, Ticket.task(request.op, request.arg, request.data))

        running = running and not self._finished
        if self.policy is Policy.PERIODIC:
            if self._beats.take(now_s, running=running, ready=self._can_beat()):
                self._beat()
        elif self.policy is Policy.CONTINUOUS:
            while running and self._resting_until_s == math.inf and self._can_beat():
                self._beats.published += 1
                self._beat()

    def _can_publish(self, request: RunTask | RunExport) -> bool:
        """An export or an init has the view to itself."""
        if not self.tickets.open:
            return True
        return self.tickets.has_room() and not any(map(is_exclusive, (request, self._oldest())))

    def _oldest(self) -> _Purpose | None:
        return next((ticket.purpose for ticket in self.tickets.open.values()), None)

    def _can_beat(self) -> bool:
        manifest = self.spec.manifest
        if self.queue or is_exclusive(self._oldest()) or self.pipes.room <= 0:
            return False
        if manifest.in_flight == "batch" and _Beat() in self.tickets.purposes():
            return False
        return self.tickets.has_room(manifest.fanout)

    def _beat(self) -> None:
        manifest = self.spec.manifest
        for index in range(manifest.fanout):
            self.tickets.publish(_Beat(), Ticket(OP_TASK, index, add_view_u32=manifest.arg_offset))


def is_exclusive(purpose: _Purpose | None) -> bool:
    return isinstance(purpose, RunExport) or (
        isinstance(purpose, RunTask) and purpose.op == OP_INIT
    )
