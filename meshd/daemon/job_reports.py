"""A job as its clients see it: its status, and pages of its results."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec import msgpack

from meshd import limits
from meshd.core.jobs.job import Job
from meshd.core.jobs.queue import JobQueue
from meshd.core.jobs.records import JobState, Outcomes
from meshd.daemon.storage.disk import Disk, Result
from meshd.daemon.storage.job_files import JobFile
from meshd.errors import Error
from meshd.values import to_wire

MAX_PAGE_ROWS = 10_000
_PAGE_BYTES = 4 << 20
_PAGE_RECORDS = 1024

Row = dict[str, Any]


@dataclass(frozen=True)
class JobStatus:
    job: str
    name: str  # its group's
    state: JobState
    priority: int
    items: int | None  # None if they are endless
    done: int
    failed: int
    leased: int
    queued: int | None
    kept: int  # of the results
    retried: int
    dupes: int
    mode: str
    elapsed_ms: int
    rate: float
    done_by_rank: list[int]
    leases: list[dict[str, int]]
    options: dict[str, Any]
    failures: list[dict[str, Any]]
    error: str | None


def status_of(job: Job, job_id: str, group: str, queue: JobQueue, now_s: float) -> JobStatus:
    is_running, ended = job.state is JobState.RUNNING, job.done + job.failed
    elapsed_s, options = job.elapsed_s(now_s), job.options
    queued = job.queued if is_running else 0
    return JobStatus(
        job=job_id,
        name=group,
        state=job.state,
        priority=job.options.priority,
        items=None if job.is_endless else job.total,
        done=job.done,
        failed=job.failed,
        leased=job.total - ended - queued if is_running else 0,
        queued=None if job.is_endless and is_running else queued,
        kept=job.kept,
        retried=job.retried,
        dupes=job.dupes,
        mode=job.options.keeping,
        elapsed_ms=round(elapsed_s * 1000),
        rate=round(ended / elapsed_s, 1) if elapsed_s else 0.0,
        done_by_rank=[job.done_by_rank[k] for k in range(max(job.done_by_rank, default=-1) + 1)],
        leases=[
            {"lease": serial, "rank": it.rank, "first": it.lease.first, "count": it.count}
            for serial, it in queue.leases.items()
            if it.job is job
        ],
        options={
            "op": options.op,
            "attempts": options.attempts,
            "deadline": options.deadline_s,
            "members": options.ranks,
            "setup": options.setup,
        },
        failures=[
            {"index": at, "item": job.value_of(at), "tries": it.tries, "error": it.text[-1000:]}
            for at, it in job.failures.items()
        ],
        error=job.ending.reason if job.ending else queue.write_error if is_running else None,
    )


async def read_page(
    job: Job, file: JobFile, disk: Disk, start: int, end: int, count: int, *, origins: bool = False
) -> tuple[list[Row], int]:
    """Up to `count` rows of the items from `start` to `end` that have ended, and the index that
    the next page starts at. With `origins`, each row tells its lease and its rank."""
    locations = list(islice(file.outcomes.onwards(start), _PAGE_RECORDS + 1))

    def read() -> tuple[list[Row], int]:
        rows, size_bytes = list[Row](), 0
        for number, location in enumerate(locations):
            record = file.outcomes_at(location)
            if record.first >= end:
                break
            if number == _PAGE_RECORDS:
                return rows, record.first
            for index, row, row_bytes in _rows_of(job, file, record, start):
                if len(rows) == count or size_bytes >= _PAGE_BYTES:
                    return rows, index
                rows.append(row | {"lease": record.lease, "rank": record.rank} if origins else row)
                size_bytes += row_bytes
        return rows, end

    return await _read(disk, read)


async def _read(disk: Disk, read: Callable[[], Result]) -> Result:
    try:
        return await disk.offload(read)
    except OSError as error:
        reason = f"{error.filename}: {limits.explain(error)}"
    except (msgspec.DecodeError, RecursionError) as error:
        reason = f"a worker sent nonsense: {error}"
    raise Error(f"the job's results cannot be read: {reason}")


def _rows_of(
    job: Job, file: JobFile, record: Outcomes, start: int
) -> Iterator[tuple[int, Row, int]]:
    first_value, results = job.value_of(record.first), record.results
    for index in sorted([*results, *record.failures]):
        if index < start:
            continue
        if first_value is None:
            (line,) = file.lines(index, 1)
            item, size_bytes = to_wire(json.loads(line)), len(line)
        else:
            item, size_bytes = first_value + index - record.first, 0
        if (packed := results.get(index)) is None:
            text = record.failures[index].text
            yield index, {"item": item, "error": text}, size_bytes + len(text)
        else:
            yield index, {"item": item, "result": msgpack.decode(packed)}, size_bytes + len(packed)


async def index_of_result(job: Job, file: JobFile, disk: Disk, skip: int) -> int:
    """That of the first result after so many."""
    for first, count in zip(file.outcomes.firsts, file.outcomes.counts, strict=True):
        if skip < count:
            location = next(file.outcomes.onwards(first))
            return sorted((await _read(disk, partial(file.outcomes_at, location))).results)[skip]
        skip -= count
    return job.total
