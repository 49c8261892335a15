"""What a job's journal holds. It is a stored format."""

from enum import StrEnum

from msgspec import Struct

from meshd.mailbox.tickets import OP_ITEM
from meshd.program.items import Ranges
from meshd.worker.leases import Failure, Keeping


class JobState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    DONE_WITH_FAILURES = "done-with-failures"
    CANCELLED = "cancelled"
    DEADLINE = "deadline"


class JobOptions(Struct, frozen=True):
    attempts: int = 3
    priority: int = 0
    op: int = OP_ITEM
    deadline_s: float | None = None
    keeping: Keeping = Keeping.COLLECT
    ranks: tuple[int, ...] = ()  # that may work on it; by default all
    setup: tuple[tuple[int, int], ...] = ()


class ItemLines(Struct, frozen=True, tag=True):
    """Some of the items of a job that lists them. They come before `Submitted`."""

    first: int
    lines: list[bytes]


class Submitted(Struct, frozen=True, tag=True):
    total: int
    ranges: Ranges | None  # unless it lists its items
    options: JobOptions
    depends_on: dict[str, str] = {}  # for `run --checkpoints`: digests of what must not change


class Outcomes(Struct, frozen=True, tag=True):
    """How consecutive items have ended, for good."""

    first: int
    count: int
    results: dict[int, bytes]  # as MessagePack, by index
    failures: dict[int, Failure]
    retried: int
    lease: int
    rank: int
    elapsed_s: float


class Ended(Struct, frozen=True, tag=True):
    """The job has ended early: it was cancelled, or has passed its deadline."""

    state: JobState
    reason: str | None
    elapsed_s: float


JobRecord = ItemLines | Submitted | Outcomes | Ended
