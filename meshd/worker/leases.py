"""A lease is a run of a job's items that one worker is given, and its report says how they ended.

Items are known by their index in the job. Before each one, the worker leaves a *mark* in its
gauges, which tells the daemon which item it was at if it dies or hangs.
"""

from enum import StrEnum

from msgspec import Struct

from meshd.mailbox.tickets import OP_ITEM

MAX_RESULT_BYTES = 32 << 20
MAX_LEASE_ITEMS = 1 << 16
MARK_SHIFT = 20  # a mark is a lease's serial number, and below it the count of items begun
MARK_OF_RETRY = 1 << 56  # above both, further tries are counted, since each has its own deadline


class Keeping(StrEnum):
    """Which results a job keeps. It always keeps errors."""

    COLLECT = "collect"
    NONZERO = "nonzero"
    NONE = "none"


class Lease(Struct, frozen=True):
    serial: int
    job: int
    first: int
    count: int
    first_value: int | None  # of consecutive integers. Otherwise the items are `lines`
    budget_s: float  # after this time, the worker begins no other item
    attempts: int
    tries: int = 0  # that the first item has had already
    op: int = OP_ITEM
    keeping: Keeping = Keeping.COLLECT
    setup: tuple[tuple[int, int], ...] = ()  # tasks to run first, each an op and its argument
    lines: list[bytes] = []  # of JSON. There may be fewer than `count`


class Failure(Struct, frozen=True):
    tries: int
    text: str


class LeaseReport(Struct, frozen=True):
    count: int  # of the lease's first items, which have ended
    took_s: float
    results: dict[int, bytes]  # as MessagePack, by index
    failures: dict[int, Failure]
    retried: int  # how many of them had more than one try
