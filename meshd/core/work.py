"""What a group needs of whatever decides its tickets."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any

from meshd.core.actions import Action
from meshd.core.beats import Beats
from meshd.core.events import Call, ClientRequest, Completed, Export, Task
from meshd.core.tickets import Tickets
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import Status
from meshd.program.manifest import Policy
from meshd.program.spec import Spec

MAX_QUEUED_REQUESTS = 1024


@dataclass(frozen=True)
class Init:
    """The purpose of an epoch's first ticket, if the view is fresh."""


class Work(ABC):
    """`submit` raises to refuse the request. `completed` raises to fail the group."""

    tickets: Tickets[Any]

    def __init__(self, spec: Spec, policy: Policy, actions: list[Action]) -> None:
        self.spec = spec
        self.policy = policy
        self.actions = actions
        self.live = False  # every member has joined the current epoch
        self.queue: deque[Task | Export] = deque()
        self._beats = Beats(spec.manifest.hz or 1)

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
    def beats(self) -> tuple[int, int]:
        """How many were published, and how many missed."""
        return self._beats.published, self._beats.missed

    @property
    @abstractmethod
    def wake_at_s(self) -> float: ...

    @abstractmethod
    def begin(self, view_bytes: int) -> None:
        """Every member has joined a new epoch."""

    @abstractmethod
    def suspend(self) -> None:
        """The epoch is over, and its open tickets with it."""

    @abstractmethod
    def submit(self, request: ClientRequest) -> None: ...

    @abstractmethod
    def completed(self, completion: Completed, now_s: float) -> None: ...

    @abstractmethod
    def decide(self, now_s: float, running: bool) -> None:
        """Publish whatever is due."""

    def enqueue(self, request: Task | Export) -> None:
        if len(self.queue) >= MAX_QUEUED_REQUESTS:
            message = f"{self.spec.name} has {MAX_QUEUED_REQUESTS} requests queued; try again later"
            raise Error(message, Code.BUSY)
        self.queue.append(request)

    def abandon_calls(self) -> list[Call]:
        """Give up, and name the clients that will get no reply from here."""
        calls = [request.call for request in self.queue]
        self.queue.clear()
        return calls


def error_of(completion: Completed) -> Error:
    if completion.status is Status.REFUSED:
        return InputError(completion.text)
    if completion.status is Status.RAISED:
        return Error(f"rank {completion.rank} raised an exception:\n{completion.text}")
    return Error(completion.text or f"rank {completion.rank} lost the task")
