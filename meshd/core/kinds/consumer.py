"""What to publish for a program that has an inbox and no `step`.

It is a step program that stays at step 0. Its beats are tasks, and so are logged and run again.
"""

from collections.abc import Sequence

from meshd.core.events import ClientRequest, Ready, RunSteps, RunTask, Sample
from meshd.core.kinds.base import Kind, KindDependencies, no_steps_to_advance
from meshd.core.kinds.step import StepKind
from meshd.mailbox.tickets import OP_INIT, OP_TASK
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy


class ConsumerKind(StepKind):
    name = ProgramKind.CONSUMER
    has_steps = False

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies, ready)
        self.policy = self.policy or Policy.ON_DEMAND
        self._is_beat_due = False

    @property
    def needs_clients(self) -> bool:
        return self.policy is Policy.ON_DEMAND

    @property
    def beats(self) -> tuple[int, int]:
        return self._beats.published, self._beats.missed

    @property
    def restart_point(self) -> str:
        return "its last commit"

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        return Kind.tasks_done(self, samples)

    def find_deadlock(self, samples: Sequence[Sample]) -> tuple[int, str] | None:
        return Kind.find_deadlock(self, samples)

    def submit(self, request: ClientRequest) -> None:
        if isinstance(request, RunSteps):
            raise no_steps_to_advance(self.spec.name)
        if isinstance(request, RunTask) and request.op == OP_INIT:
            super().submit(request)  # which refuses it
        self.enqueue(request)

    def _beat(self, now_s: float, running: bool) -> None:
        running = running and self.initialised and not self._finished
        is_free = not self._grants.lacks_room and not self.queue and not self._has_open_beat
        if self.policy is Policy.PERIODIC:
            is_free = is_free and not self._is_beat_due
            self._is_beat_due |= self._beats.take(now_s, running=running, ready=is_free)
        elif self.policy is Policy.CONTINUOUS and running and is_free and not self._is_beat_due:
            self._is_beat_due = True
            self._beats.published += 1
        self._is_beat_due &= running

    @property
    def _has_open_beat(self) -> bool:
        purposes = [*self.tickets.purposes(), *self._tasks.replay]
        return any(getattr(purpose, "op", None) == OP_TASK for purpose in purposes)

    def _has_own_task(self, running: bool) -> bool:
        return self._is_beat_due or super()._has_own_task(running)

    def _take_own_task(self, now_s: float) -> tuple[int, int, bytes | None]:
        if not self._is_beat_due:
            return super()._take_own_task(now_s)
        self._is_beat_due = False
        return OP_TASK, 0, None
