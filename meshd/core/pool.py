"""What to publish for a program without `step`: client tasks first, then the policy's beats."""

import math
from dataclasses import dataclass

from meshd.core.actions import Action, Log, Publish, Reply, TaskResult
from meshd.core.events import Advance, Call, ClientRequest, Completed, Export, Task
from meshd.core.origin import Origin
from meshd.core.tickets import Tickets
from meshd.core.work import Init, Work, error_of
from meshd.errors import Code, InputError
from meshd.mailbox.tickets import OP_INIT, OP_TASK, Status
from meshd.program.manifest import Policy
from meshd.program.spec import Spec

_REST_AFTER_FAILED_BEAT_S = 1.0


@dataclass(frozen=True)
class _Beat:
    pass


_Purpose = Init | _Beat | Task | Export


class Pool(Work):
    def __init__(self, spec: Spec, policy: Policy, origin: Origin, actions: list[Action]) -> None:
        super().__init__(spec, policy, actions)
        self.tickets: Tickets[_Purpose] = Tickets(spec.size, actions)
        self._inherits_view = origin.commit is not None
        self._initialised = False
        self._finished = False
        self._resting_until_s = math.inf  # or not resting at all

    @property
    def initialised(self) -> bool:
        return self._initialised

    @property
    def settled(self) -> bool:
        return self._initialised and not self.tickets.open and not self.queue

    @property
    def done(self) -> bool:
        return self._finished and self.settled

    @property
    def wake_at_s(self) -> float:
        return min(self._beats.next_s, self._resting_until_s)

    def begin(self, view_bytes: int) -> None:
        self.live = True
        self._initialised = self._inherits_view
        if not self._initialised:
            self.tickets.publish(Init(), Publish(OP_INIT))

    def suspend(self) -> None:
        self.live = self._initialised = False
        self.tickets = Tickets(self.spec.size, self.actions)

    def abandon_calls(self) -> list[Call]:
        calls = [p.call for p in self.tickets.purposes() if isinstance(p, Task | Export)]
        self.suspend()
        return calls + super().abandon_calls()

    def submit(self, request: ClientRequest) -> None:
        if isinstance(request, Advance):
            message = f"{self.spec.name} has no `step` to advance; send it a task instead"
            raise InputError(message, Code.WRONG_STATE)
        self.enqueue(request)

    def completed(self, completion: Completed, now_s: float) -> None:
        failed = completion.status not in (Status.OK, Status.FINISHED)
        if failed and not self._initialised:
            raise error_of(completion)
        self._finished |= completion.status is Status.FINISHED
        if not (ticket := self.tickets.complete(completion)):
            return
        completions = ticket.by_rank()
        errors = (error_of(r) for r in completions if r.status not in (Status.OK, Status.FINISHED))
        error = next(errors, None)
        match ticket.purpose:
            case Init():
                self._initialised = True
            case _Beat() if error and self._resting_until_s == math.inf and not self._finished:
                self.actions.append(Log(f"a beat failed: {error}"))
                self._resting_until_s = now_s + _REST_AFTER_FAILED_BEAT_S
            case Task(call):
                result = TaskResult(completions[0].result, 0, completions[0].response)
                self.actions.append(Reply(call, error or result))
            case Export(call):
                self.actions.append(Reply(call, error))

    def decide(self, now_s: float, running: bool) -> None:
        if now_s >= self._resting_until_s:
            self._resting_until_s = math.inf
        if not self._initialised:
            return
        while self.queue and self._can_publish(self.queue[0]):
            request = self.queue.popleft()
            if isinstance(request, Export):
                self.tickets.publish(request, Publish.export(request.folder))
            else:
                self.tickets.publish(request, Publish.task(request.op, request.arg, request.data))

        running = running and not self._finished
        if self.policy is Policy.PERIODIC:
            if self._beats.take(now_s, running=running, ready=self._can_beat()):
                self._beat()
        elif self.policy is Policy.CONTINUOUS:
            while running and self._resting_until_s == math.inf and self._can_beat():
                self._beats.published += 1
                self._beat()

    def _can_publish(self, request: Task | Export) -> bool:
        """An export or an init has the view to itself."""
        if not self.tickets.open:
            return True
        return self.tickets.has_room() and not any(map(_is_exclusive, (request, self._oldest())))

    def _oldest(self) -> _Purpose | None:
        return next((ticket.purpose for ticket in self.tickets.open.values()), None)

    def _can_beat(self) -> bool:
        manifest = self.spec.manifest
        if self.queue or _is_exclusive(self._oldest()):
            return False
        if manifest.in_flight == "batch" and _Beat() in self.tickets.purposes():
            return False
        return self.tickets.has_room(manifest.fanout)

    def _beat(self) -> None:
        manifest = self.spec.manifest
        for index in range(manifest.fanout):
            self.tickets.publish(_Beat(), Publish(OP_TASK, index, add_view_u32=manifest.arg_offset))


def _is_exclusive(purpose: _Purpose | None) -> bool:
    return isinstance(purpose, Export) or (isinstance(purpose, Task) and purpose.op == OP_INIT)
