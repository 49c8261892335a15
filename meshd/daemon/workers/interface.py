"""What the daemon needs of workers, and of whatever starts them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from meshd.core.actions import WorkerAction
from meshd.core.events import Event, LineBroke, Sample
from meshd.daemon.workers.inspection import Dump
from meshd.program.spec import Spec
from meshd.relay.links import Links
from meshd.worker import messages
from meshd.worker.channel import Channel

OnLines = Callable[[LineBroke | None], None]  # None once they are all there


@dataclass(frozen=True)
class Share:
    """This host's part of a group that may span hosts."""

    ranks: Sequence[int]
    hosts: tuple[int, ...]  # a number for each rank's
    connect: Callable[[Links, OnLines], AbstractContextManager[object]]  # for an epoch


class WorkerSet(Protocol):
    """Some or all of a group's workers, on this host or on others. Its tables are by rank."""

    def carry_out(self, action: WorkerAction) -> None: ...

    def gather(self) -> list[Event]:
        """What has happened since the last call. It never waits."""

    def samples(self) -> dict[int, Sample]:
        """They are never older than the events that have been gathered."""

    def pids(self) -> dict[int, int]: ...
    def hosts(self) -> dict[int, str]: ...

    async def dump_stacks(self) -> dict[int, Dump]: ...

    async def aclose(self) -> None:
        """End the workers."""


class WorkerProcess(Protocol):
    """The daemon's ends of a process that has been asked for. None of them blocks."""

    channel: Channel[messages.FromWorker]
    output_fd: int

    def adopt(self, pid: int) -> int:
        """It has said that it has started. Returns a descriptor that is readable once it has
        ended, or raises ChildProcessError if it is gone already."""

    def has_debugger(self) -> bool: ...
    def kill(self) -> None: ...

    def close(self) -> int:
        """Returns its exit status, or minus the signal that ended it."""


class ProgramSpawner(Protocol):
    def spawn(self) -> WorkerProcess: ...

    def learn(self, imported: messages.Imported) -> None:
        """Later workers should find these libraries imported."""

    def close(self) -> None:
        """Give up whatever is kept warm. A later `spawn` starts over."""


class Spawner(Protocol):
    def for_program(self, spec: Spec) -> ProgramSpawner: ...


@runtime_checkable
class Subreaper(Protocol):
    """It reaps every child of the daemon that nobody has claimed."""

    def claim(self, pid: int) -> None:
        """Raises ChildProcessError if that is no child, or is gone already."""

    def reap(self, pid: int) -> int:
        """Its exit status, or minus its signal. One that has not ended yet is left as an orphan."""
