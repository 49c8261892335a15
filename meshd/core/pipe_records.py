"""What a journal holds of a group's pipes, which is a stored format, and what groups send."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct


class Run(Struct, frozen=True, array_like=True):
    """Records of one size with consecutive numbers, end to end."""

    first: int
    count: int
    peer: str | None  # in an outbox their consumer, or None for all; in an inbox their producer
    data: bytes

    @property
    def last(self) -> int:
        return self.first + self.count - 1

    @property
    def record_bytes(self) -> int:
        return len(self.data) // self.count

    def part(self, after: int, through: int) -> "Run":
        """Its records between these numbers, of which there must be one."""
        start, end = max(0, after + 1 - self.first), min(self.count, through + 1 - self.first)
        if end - start == self.count:
            return self
        size = self.record_bytes
        return Run(self.first + start, end - start, self.peer, self.data[start * size : end * size])

    def records(self) -> list[bytes]:
        size = self.record_bytes
        return [self.data[index * size : (index + 1) * size] for index in range(self.count)]


class PipePosition(Struct, frozen=True, omit_defaults=True):
    """How many records a group had pushed and consumed, as of a commit."""

    pushed: int = 0
    consumed: int = 0
    unwritten: tuple[Run, ...] = ()  # in a checkpoint: those pushed that its journal may lack


class PipeState(Struct, frozen=True):
    id: str  # tells the group from others that have had its name
    start: PipePosition  # of its fresh view
    pushed: int
    kept_after: int  # the outbox has no use for records up to this one
    delivered: dict[str, int]  # by consumer: its inbox has had all that was for it, up to here
    received: int
    consumed: int
    sources: dict[str, tuple[str, int]]  # by producer: its id, and the last of its records here


class PipeRecords(Struct, frozen=True):
    state: PipeState
    pushed: tuple[Run, ...] = ()
    received: tuple[Run, ...] = ()


def add_runs(runs: list[Run], newer: Iterable[Run], through: int) -> None:
    """Keep `runs` free of gaps, and of records past `through`. What is older than a gap is lost."""
    for run in newer:
        _cut(runs, run.first - 1)
        if runs and runs[-1].last + 1 != run.first:
            runs.clear()
        runs.append(run)
    _cut(runs, through)


def _cut(runs: list[Run], through: int) -> None:
    while runs and runs[-1].first > through:
        runs.pop()
    if runs:
        runs[-1] = runs[-1].part(0, through)


@dataclass(slots=True)
class Delivery:
    """From a producer: all of its records for one consumer that follow number `after`."""

    producer: str
    id: str
    delivered: int  # by earlier receipts, which may have been another consumer's of that name
    after: int
    runs: list[Run]


@dataclass(slots=True)
class Receipt:
    """From a consumer."""

    consumer: str
    id: str | None  # the producer's, if it has had any of its records
    through: int  # it has those up to this number, through any crash
    room: int  # for how many more
    record_bytes: int | None  # None if it takes any size
