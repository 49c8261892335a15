"""A group's jobs: who gets which items, what a loss costs, and what must be written.

A lease ends in one of three ways:

    reported   The items that its worker came to have ended. The others are queued again.
    lost       All are queued again. The one that the worker was at is charged with the loss.
    given up   Its epoch has ended. All are queued again, and none is charged.

A worker that is held up by one long item will begin no other of that lease. So the lease is *cut*
behind that item, and the rest go to others at once.
"""

import math
from collections import deque
from dataclasses import dataclass

from meshd.core.faults import Fault
from meshd.core.invariant import invariant
from meshd.core.jobs.job import LEASE_S, Job, Losses
from meshd.core.jobs.records import Ended, JobState, Outcomes, Submitted
from meshd.errors import Code, Error, InputError
from meshd.worker.leases import Failure, Lease, LeaseReport

MAX_JOBS = 1024  # of one group
MAX_KILLS = 8  # from outside, at one item
MAX_UNWRITTEN_BYTES = 64 << 20
BUDGET_S = 2 * LEASE_S
_MAX_WRITE_BYTES = 4 << 20
_OUTCOME_BYTES = 128  # what one costs in memory, beside its data

Write = tuple[Job, Submitted | Outcomes | Ended]


@dataclass(eq=False)
class OpenLease:
    job: Job
    lease: Lease
    rank: int
    began_s: float
    count: int  # less than the lease's own, once it is cut


class JobQueue:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}  # whose submission is written
        self.leases: dict[int, OpenLease] = {}  # by serial number
        self.write_error: str | None = None
        self._open: list[Job] = []  # the most urgent first
        self._serial = 0
        self._unwritten: deque[Write] = deque()
        self._unwritten_bytes = 0
        self._writing = 0  # how many of those

    # Clients.

    def check_room(self) -> None:
        if len(self.jobs) + sum(type(it) is Submitted for _, it in self._unwritten) >= MAX_JOBS:
            raise Error(f"the group holds {MAX_JOBS} jobs; `meshd job forget` one", Code.BUSY)

    def submit(self, job: Job) -> None:
        self._write(job, job.submitted)

    def add(self, job: Job) -> None:
        """Its submission is on disk."""
        self.jobs[job.number] = job
        self._open = sorted(self.jobs.values(), key=lambda it: (-it.options.priority, it.number))
        self._drop_ended()

    def _drop_ended(self) -> None:
        self._open = [it for it in self._open if it.state is JobState.RUNNING and not it.is_closed]

    def end(self, job: Job, state: JobState, reason: str | None, now_s: float) -> None:
        if not job.is_closed:
            job.is_closed = True
            self._write(job, Ended(state, reason, job.elapsed_s(now_s)))
            self._drop_ended()

    def forget(self, job: Job, name: str) -> None:
        if job.state is JobState.RUNNING:
            raise InputError(f"job {name} is {job.state}: cancel it first", Code.WRONG_STATE)
        del self.jobs[job.number]

    # Deadlines.

    @property
    def wake_at_s(self) -> float:
        return min((job.deadline_at_s for job in self._open), default=math.inf)

    def end_overdue_jobs(self, now_s: float) -> None:
        for job in self._open:
            if now_s >= job.deadline_at_s:
                self.end(job, JobState.DEADLINE, None, now_s)

    # Leases.

    def next_job(self, rank: int) -> Job | None:
        """Results that wait for the disk hold all work back."""
        if self._unwritten_bytes >= MAX_UNWRITTEN_BYTES:
            return None
        fit = (job for job in self._open if job.queued and rank in (job.options.ranks or [rank]))
        return next(fit, None)

    def lease(self, job: Job, rank: int, workers: int, now_s: float, *, sets_up: bool) -> OpenLease:
        options, (first, count) = job.options, job.take(workers)
        self._serial += 1
        lease = Lease(
            self._serial, job.number, first, count, job.value_of(first), BUDGET_S, options.attempts,
            job.losses.get(first, Losses()).tries, options.op, options.keeping,
            options.setup if sets_up else (),
        )  # fmt: skip
        self.leases[lease.serial] = OpenLease(job, lease, rank, now_s, count)
        return self.leases[lease.serial]

    def cut(self, held: OpenLease, begun: int) -> None:
        """Its worker is at the last of the first `begun` items, and past its budget."""
        if 0 < begun < held.count:
            held.job.put_back(held.lease.first + begun, held.lease.first + held.count)
            held.job.paced(1, math.inf)
            held.count = begun

    def reported(self, held: OpenLease, report: LeaseReport, now_s: float) -> None:
        job, first, count = held.job, held.lease.first, min(report.count, held.count)
        self.give_up(held, but_for=count)
        job.paced(report.count, report.took_s)
        job.dupes += report.count - count
        job.losses.pop(first, None)
        results, failures = report.results, report.failures
        if count < report.count:
            results = {at: it for at, it in results.items() if at < first + count}
            failures = {at: it for at, it in failures.items() if at < first + count}
        self._end_items(held, first, count, results, failures, report.retried, now_s)

    def give_up(self, held: OpenLease, but_for: int = 0) -> None:
        del self.leases[held.lease.serial]
        held.job.put_back(held.lease.first + but_for, held.lease.first + held.count)

    def lost(self, held: OpenLease, begun: int, fault: Fault, now_s: float) -> None:
        """Its worker had begun so many items."""
        job, first = held.job, held.lease.first
        if not 0 < begun <= held.count:
            self.give_up(held)
            if held.lease.setup and fault.own and not begun:
                job.setup_failures += 1
                if job.setup_failures >= job.options.attempts:
                    self.end(job, JobState.CANCELLED, f"its setup failed: {fault}", now_s)
            return
        self.give_up(held, but_for=begun)
        job.put_back(first, index := first + begun - 1)
        losses = job.losses.setdefault(index, Losses())
        if fault.own:
            losses.tries += 1
        else:
            losses.kills += 1
        if losses.tries < job.options.attempts and losses.kills < MAX_KILLS:
            job.put_back(index, index + 1)  # as a lease of its own
            return
        tries = losses.tries + losses.kills
        failure = Failure(tries, _story_of(fault, job.losses.pop(index)))
        self._end_items(held, index, 1, {}, {index: failure}, int(tries > 1), now_s)

    @property
    def is_near_giving_up(self) -> bool:
        """Whether a few more kills could fail an item. `--chaos` then waits."""
        return any(it.kills >= MAX_KILLS // 4 for job in self._open for it in job.losses.values())

    def _end_items(
        self, held: OpenLease, first: int, count: int, results: dict[int, bytes],
        failures: dict[int, Failure], retried: int, now_s: float,
    ) -> None:  # fmt: skip
        if count and not (job := held.job).is_closed:
            serial, elapsed_s = held.lease.serial, job.elapsed_s(now_s)
            record = Outcomes(
                first, count, results, failures, retried, serial, held.rank, elapsed_s
            )
            self._write(job, record)

    # The disk. One write is open at a time, and whatever arrives meanwhile shares the next.

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def _write(self, job: Job, record: Submitted | Outcomes | Ended) -> None:
        self._unwritten.append((job, record))
        self._unwritten_bytes += _size_bytes(record)

    def begin_write(self) -> list[Write]:
        """Append these to their jobs' journals, sync them, and see that the deputy has them."""
        invariant(not self._writing, "one write of jobs is open at a time")
        writes, size_bytes = list[Write](), 0
        for write in self._unwritten:
            writes.append(write)
            if (size_bytes := size_bytes + _size_bytes(write[1])) >= _MAX_WRITE_BYTES:
                break
        self._writing = len(writes)
        return writes

    def end_write(self, error: str | None) -> list[Job]:
        """Returns the jobs that are refused. All else that failed is part of the next write."""
        self.write_error, count, self._writing = error, self._writing, 0
        if error:
            refused = [job for job, record in self._unwritten if isinstance(record, Submitted)]
            self._unwritten = deque(it for it in self._unwritten if it[0] not in refused)
            return refused
        for _ in range(count):
            job, record = self._unwritten.popleft()
            self._unwritten_bytes -= _size_bytes(record)
            if isinstance(record, Submitted):
                self.add(job)
            elif isinstance(record, Ended) or not job.has_lost_files:
                invariant(job.apply(record), "each item ends once")
        self._drop_ended()
        return []


def _size_bytes(record: Submitted | Outcomes | Ended) -> int:
    if not isinstance(record, Outcomes):
        return 0
    data_bytes = sum(map(len, record.results.values()))
    data_bytes += sum(len(failure.text) for failure in record.failures.values())
    return data_bytes + _OUTCOME_BYTES * (1 + len(record.results) + len(record.failures))


def _story_of(fault: Fault, losses: Losses) -> str:
    story = f"its worker {fault.what}"
    if losses.kills >= MAX_KILLS:
        story += f", {losses.kills} times at this item. Is the machine short of memory?"
    return f"{story}\n{fault.detail}" if fault.detail else story
