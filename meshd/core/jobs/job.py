"""One job. Each of its items is, at any time, in exactly one of these places:

    queued  ->  leased  ->  being written  ->  ended
                leased  ->  queued, if its worker did not come to it or was lost

Clients are told only of what has been written.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from meshd.core.jobs.records import Ended, JobState, Outcomes, Submitted
from meshd.mailbox.tickets import U32_MAX
from meshd.program.items import is_endless
from meshd.worker.leases import MAX_LEASE_ITEMS, Failure

LEASE_S = 0.1  # long enough for the daemon to cost little, short enough to have little to redo
MAX_FAILURES_SHOWN = 50
_MAX_GROWTH = 8


@dataclass
class Losses:
    """Of workers, while they were at one item."""

    tries: int = 0  # crashes, exits and deadlines
    kills: int = 0  # from outside, which may have nothing to do with the item


class Job:
    def __init__(self, number: int, submitted: Submitted, now_s: float) -> None:
        self.number = number
        self.submitted = submitted
        self.options = submitted.options
        self.total = submitted.total
        self.is_closed = False  # it is to end early, which may not be written yet
        self.has_lost_files = False  # so no further outcome counts, or it could seem whole
        self.losses: dict[int, Losses] = {}  # by index, of items that have not ended
        self.setup_failures = 0
        self.dupes = 0
        self.queued = self.total
        self._queue = [(0, self.total)] if self.total else []  # a heap of starts and ends
        self._lease_items = 1
        self._began_s = now_s
        sizes = (end - start for start, end in submitted.ranges or ())
        self._range_starts = [0, *accumulate(sizes)]  # as indices

        # What has been written.
        self.done = self.failed = self.kept = self.retried = 0
        self.done_by_rank: Counter[int] = Counter()
        self.failures: dict[int, Failure] = {}  # the first few
        self.ending: Ended | None = None
        self._ended: list[int] = []  # the starts and ends of stretches of items, in order
        self._elapsed_s = 0.0

    # What clients are told.

    @property
    def state(self) -> JobState:
        if self.done + self.failed == self.total:
            return JobState.DONE_WITH_FAILURES if self.failed else JobState.DONE
        return self.ending.state if self.ending else JobState.RUNNING

    @property
    def is_endless(self) -> bool:
        return is_endless(self.submitted.ranges)

    def elapsed_s(self, now_s: float) -> float:
        """Time without a daemon does not count."""
        return now_s - self._began_s if self.state is JobState.RUNNING else self._elapsed_s

    def ended_up_to(self, index: int) -> int:
        """The first item from this one on that has not ended."""
        at = bisect_right(self._ended, index)
        return self._ended[at] if at % 2 else index

    def value_of(self, index: int) -> int | None:
        """None if the job lists its items."""
        if not (ranges := self.submitted.ranges):
            return None
        at = bisect_right(self._range_starts, index) - 1
        return ranges[at][0] + index - self._range_starts[at]

    def apply(self, record: Outcomes | Ended) -> bool:
        """It has been written. Returns whether it counts: an item's first outcome stays."""
        if isinstance(record, Ended):
            self.ending, self.is_closed = self.ending or record, True
        elif self._mark_ended(record.first, record.first + record.count):
            self.failed += len(record.failures)
            self.done += (done := record.count - len(record.failures))
            self.done_by_rank[record.rank] += done
            self.kept += len(record.results)
            self.retried += record.retried
            if record.failures:
                in_order = sorted((self.failures | record.failures).items(), key=lambda it: it[0])
                self.failures = dict(in_order[:MAX_FAILURES_SHOWN])
        else:
            return False
        self._elapsed_s = record.elapsed_s
        return True

    def _mark_ended(self, start: int, end: int) -> bool:
        edges, at = self._ended, bisect_right(self._ended, start)
        if at % 2 or bisect_left(edges, end) != at or end > self.total:
            return False
        joins_left, joins_right = at > 0 and edges[at - 1] == start, end in edges[at : at + 1]
        new_edges = ([] if joins_left else [start]) + ([] if joins_right else [end])
        edges[at - joins_left : at + joins_right] = new_edges
        return True

    def resume(self, now_s: float) -> None:
        """All that an earlier daemon wrote has been applied."""
        edges, self._queue, self.queued = [0, *self._ended, self.total], [], 0
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            self.put_back(start, end)
        self._began_s = now_s - self._elapsed_s

    # Its queue.

    @property
    def deadline_at_s(self) -> float:
        is_over = self.is_closed or self.state is not JobState.RUNNING
        if self.options.deadline_s is None or is_over:
            return math.inf
        return self._began_s + self.options.deadline_s

    @property
    def next_index(self) -> int:
        return self._queue[0][0]

    def take(self, workers: int) -> tuple[int, int]:
        """The next lease's first item and count. The lowest go first, so retries do too."""
        start, end = heapq.heappop(self._queue)
        # Towards the end leases shrink, so that all workers finish together.
        count = min(end - start, self._lease_items, math.ceil(self.queued / (2 * workers)))
        if (value := self.value_of(start)) is not None:
            range_end = self._range_starts[bisect_right(self._range_starts, start)]
            count = min(count, range_end - start, (value | U32_MAX) + 1 - value)
        self.queued -= end - start
        self.put_back(start + count, end)
        return start, count

    def put_back(self, start: int, end: int) -> None:
        if start < end:
            heapq.heappush(self._queue, (start, end))
            self.queued += end - start

    def paced(self, count: int, took_s: float) -> None:
        """So many items took so long. The next lease should take `LEASE_S`."""
        fitting = count * LEASE_S / max(took_s, 1e-6)
        most = max(self._lease_items, count * _MAX_GROWTH)
        self._lease_items = int(max(1, min(fitting, most, MAX_LEASE_ITEMS)))
