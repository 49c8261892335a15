"""What a group needs of a kind of program."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from meshd.core.actions import Action, Launch, Reply, WriteLog
from meshd.core.commits import Commit
from meshd.core.deadlock import find_abandoned_round
from meshd.core.durability import Durability
from meshd.core.events import (
    Call,
    ClientRequest,
    Completed,
    Exited,
    Held,
    Place,
    Pushed,
    RunExport,
    RunTask,
    RunTrial,
    Sample,
    Saved,
    ScriptEvent,
    Stuck,
)
from meshd.core.faults import Fault, Retries, RetryBudget
from meshd.core.journal import Progress
from meshd.core.kinds.beats import Beats
from meshd.core.origin import Origin, Persistence
from meshd.core.pipes.ends import PipeEnds
from meshd.core.status import ScriptStatus
from meshd.core.tickets import Tickets
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import TicketStatus
from meshd.program.kinds import ProgramKind
from meshd.program.spec import Spec
from meshd.relay.stall import WaitingCall

MAX_QUEUED_REQUESTS = 1024


@dataclass(frozen=True)
class KindDependencies:
    spec: Spec
    origin: Origin
    persistence: Persistence
    durability: Durability
    pipes: PipeEnds
    actions: list[Action]


@dataclass(frozen=True)
class Init:
    """The purpose of an epoch's first ticket, if the view is fresh."""


class Verdict(Enum):
    """What a completion means for the epoch."""

    GO_ON = auto()
    FAULT = auto()  # the member has failed
    ROLL_BACK = auto()  # a client has been refused, and what its request did must be undone


class Kind(ABC):
    """A method that is given a client's request raises to refuse it. Any other one raises to fail
    the group. The defaults suit a kind without commits."""

    name: ClassVar[ProgramKind | None] = None
    has_steps: ClassVar[bool] = True
    spans_hosts: ClassVar[bool] = True
    takes_readings: ClassVar[bool] = False  # other groups' views reach it as tasks
    members_wait: ClassVar[bool] = True  # for each other, so that a slow one is late
    outlives_workers: ClassVar[bool] = False  # a new worker takes over a dead one's mailbox

    def __init__(self, dependencies: KindDependencies) -> None:
        self.spec = spec = dependencies.spec
        self.actions = dependencies.actions
        self.origin = dependencies.origin
        self.durability = dependencies.durability
        self.pipes = dependencies.pipes
        self.policy = spec.manifest.policy
        self.steps = spec.steps
        self.warning: str | None = None  # the latest
        self.live = False  # every member has joined the current epoch
        self.queue: deque[RunTask | RunExport] = deque()
        self.tickets: Tickets[Any] = Tickets(spec.size, self.actions)
        self.retries: Retries = RetryBudget()
        self._beats = Beats(spec.manifest.hz or 1)

    def warn(self, warning: str | None) -> None:
        if warning:
            self.warning = warning
            self.actions.append(WriteLog(warning))

    # What the group reads.

    @property
    @abstractmethod
    def initialised(self) -> bool: ...

    @property
    @abstractmethod
    def settled(self) -> bool: ...

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @property
    def needs_clients(self) -> bool:
        """Whether it has nothing to do unless it is asked."""
        return False

    @property
    def is_ending(self) -> bool:
        """Whether it is past being recovered."""
        return False

    @property
    def wake_at_s(self) -> float:
        return math.inf

    @property
    def commit(self) -> Commit | None:
        """What a launch starts from."""
        return self.origin.commit

    @property
    def furthest_step(self) -> int:
        return self.origin.progress.step

    @property
    def checkpoint_error(self) -> str | None:
        return None

    @property
    def compared_steps(self) -> int:
        """How many were run again after a recovery, and led to the same bits."""
        return 0

    @property
    def beats(self) -> tuple[int, int]:
        """How many were published, and how many missed."""
        return self._beats.published, self._beats.missed

    @property
    def restart_point(self) -> str:
        return f"step {self.commit.step if self.commit else 0}"

    def progress(self, samples: Sequence[Sample]) -> tuple[int, int | None]:
        """Its step and its committed step, as its status gives them."""
        committed = self.commit.step if self.commit else None
        sampled = min((sample.step for sample in samples), default=0)
        return max(sampled, committed or 0), committed

    def script_status(self, has_failed: bool) -> ScriptStatus | None:
        return None

    def uncommitted(self) -> Progress:
        """What was acknowledged beyond `commit`, which a successor must run again."""
        return self.origin.progress

    def leading_to_failure(self) -> Progress:
        """The same for a group that has failed, with the tasks that were under way."""
        return self.origin.progress

    def waits(self) -> dict[int, list[WaitingCall]]:
        """The calls in which each rank has last reported a stall. It may have left them since."""
        return {}

    def tasks_done(self, samples: Sequence[Sample]) -> float:
        return sum(edges // 2 for edges in samples[0].task_edges) if samples else 0

    # Epochs.

    def launch(self, epoch: int) -> Action:
        return Launch(epoch, self.commit, self.origin.counters, not self.spans_hosts)

    @abstractmethod
    def begin(self, view_bytes: int) -> None:
        """Every member has joined a new epoch."""

    def suspend(self) -> None:
        """The epoch is over, and its open tickets with it."""
        self.live = False
        self.tickets = Tickets(self.spec.size, self.actions)

    @abstractmethod
    def completed(self, completion: Completed, now_s: float) -> Verdict: ...

    @abstractmethod
    def decide(self, now_s: float, running: bool) -> None:
        """Publish whatever is due."""

    def pushed(self, event: Pushed) -> None:
        """Nothing is ever run again, so they count at once."""
        self.pipes.push(event.runs, self.pipes.outbox.last, 0)

    @property
    def stuck_behind(self) -> list[str]:
        """If it cannot consume the records that it has: the full inboxes that it feeds."""
        return []

    def held(self, event: Held) -> None:  # noqa: B027
        """Only a kind that requests holds hears of them."""

    def stuck(self, event: Stuck) -> None:  # noqa: B027
        """Only a kind whose members report their stalls does."""

    def sampled(self, members: Sequence[Sample], now_s: float) -> dict[Place, str]:
        """Returns the workers that should be killed, each with the reason."""
        return {}

    def lost(self, place: Place, fault: Fault) -> bool:
        """A worker has left its mailbox to the next. Returns whether that may start at once."""
        return False

    def joined(self, place: Place) -> None:  # noqa: B027
        """A worker has constructed the program."""

    def heard(self, event: ScriptEvent, now_s: float) -> bool:
        """Returns whether the launch that is under way has to be made again."""
        return False

    def takes_exit(self, event: Exited, now_s: float) -> bool:
        """Whether that is one of its workers' ways to end, as opposed to a loss."""
        return False

    def find_deadlock(self, samples: Sequence[Sample]) -> tuple[int, str] | None:
        """One of the ranks that will wait for ever, and the story."""
        return find_abandoned_round(samples, self.tickets.owed) if samples else None

    def blame_caller(self, fault: Fault) -> bool:
        """If a client's request caused the fault, fail that request instead of trying it again."""
        return False

    def blame_export(self, rank: int, error: Error) -> bool:
        """If the rank is in an export, fail that export."""
        return False

    # Clients.

    @abstractmethod
    def submit(self, request: ClientRequest) -> None: ...

    def enqueue(self, request: RunTask | RunExport) -> None:
        if len(self.queue) >= MAX_QUEUED_REQUESTS:
            message = f"{self.spec.name} has {MAX_QUEUED_REQUESTS} requests queued; try again later"
            raise Error(message, Code.BUSY)
        self.queue.append(request)

    def may_admit(self, running: bool) -> bool:
        """Whether the next request has room for what it may push. A group that is being stopped
        refuses those that have none, since it could not come to rest."""
        while self.queue and isinstance(self.queue[0], RunTask) and self.pipes.is_overfull:
            if running:
                return False
            text = f"{self.spec.name} was stopped while the task waited for room for its records"
            self.actions.append(Reply(self.queue.popleft().call, Error(text, Code.BUSY)))
        return bool(self.queue)

    def await_fresh(self, call: Call) -> None:
        """Reply once a reader would see everything that has been acknowledged."""
        self.actions.append(Reply(call))

    def run_trial(self, request: RunTrial) -> None:
        self.actions.append(Reply(request.call))

    def stop(self) -> None:  # noqa: B027
        """Start nothing more than is under way."""

    def abandon_calls(self) -> list[Call]:
        """Give up, and name the clients that will get no reply from here."""
        self.suspend()
        calls = [request.call for request in self.queue]
        self.queue.clear()
        return calls

    # The disk.

    def saved(self, event: Saved, now_s: float) -> None:  # noqa: B027
        """Only a kind that asks for saves hears of them."""

    def save_after_failure(self, now_s: float) -> bool:
        """Returns whether its last commit is still on its way to the disk."""
        return False

    def files_lost(self) -> bool:
        """Its checkpoints have been deleted. Returns whether it will save another."""
        return False


class UnknownKind(Kind):
    """Stands in until a worker has said which kind the program is. It publishes nothing."""

    initialised = settled = done = False

    def begin(self, view_bytes: int) -> None:
        pass

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        return Verdict.GO_ON

    def decide(self, now_s: float, running: bool) -> None:
        pass

    def submit(self, request: ClientRequest) -> None:
        raise still_starting(self.spec.name)


def still_starting(name: str) -> Error:
    return InputError(f"{name} is still starting; try again shortly", Code.WRONG_STATE)


def no_steps_to_advance(name: str) -> Error:
    return InputError(f"{name} has no `step` to advance; send it a task instead", Code.WRONG_STATE)


def error_of(completion: Completed) -> Error:
    if completion.status is TicketStatus.REFUSED:
        return InputError(completion.text)
    if completion.status is TicketStatus.RAISED:
        return Error(f"rank {completion.rank} raised an exception:\n{completion.text}")
    return Error(completion.text or f"rank {completion.rank} lost the task")
