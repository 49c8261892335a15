"""What clients can ask about the jobs of all of a daemon's groups."""

from dataclasses import dataclass

import trio

from meshd.core import events
from meshd.core.jobs.job import Job
from meshd.core.jobs.records import JobState
from meshd.core.status import State
from meshd.daemon.entry import GroupEntry
from meshd.daemon.job_reports import JobStatus, Row, index_of_result, read_page, status_of
from meshd.daemon.jobs import JobRequest, no_such_job
from meshd.daemon.registry import GroupRegistry
from meshd.errors import Code, Error, InputError, has_failed
from meshd.program.items import is_endless
from meshd.program.manifest import Policy
from meshd.worker.leases import Keeping


@dataclass(frozen=True)
class ResultsPage:
    results: list[Row]
    next: int | None  # where the next page starts, unless there can be none
    state: JobState


class JobService:
    def __init__(self, registry: GroupRegistry, id_prefix: int) -> None:
        """A job's id is `id_prefix`, a dot and its number."""
        self._registry = registry
        self._id_prefix = id_prefix
        self._last_number = 0

    async def _all_opened(self) -> list[GroupEntry]:
        """A daemon that has just started may still be reading its jobs."""
        for entry in list(self._registry.entries.values()):
            await entry.driver.opened.wait()
        return list(self._registry.entries.values())

    async def find(self, job_id: str) -> tuple[GroupEntry, Job]:
        for entry in await self._all_opened():
            for job in entry.jobs.queue.jobs.values():
                if self._id_of(job) == job_id:
                    return entry, job
        raise no_such_job(job_id)

    def _id_of(self, job: Job) -> str:
        return f"{self._id_prefix}.{job.number}"

    def status(self, entry: GroupEntry, job: Job) -> JobStatus:
        name, now_s = entry.driver.spec.name, trio.current_time()
        return status_of(job, self._id_of(job), name, entry.jobs.queue, now_s)

    async def statuses(self) -> list[JobStatus]:
        found = [
            (it, job) for it in await self._all_opened() for job in it.jobs.queue.jobs.values()
        ]
        return [self.status(*pair) for pair in sorted(found, key=lambda pair: pair[1].number)]

    async def submit(self, entry: GroupEntry, request: JobRequest) -> JobStatus:
        _check(entry, request)
        numbers = [it.jobs.folder.last_number for it in await self._all_opened()]
        self._last_number = max([self._last_number, *numbers]) + 1
        return self.status(entry, await entry.jobs.submit(self._last_number, request))

    async def cancel(self, job_id: str) -> JobStatus:
        entry, job = await self.find(job_id)
        await entry.jobs.cancel(job, job_id)
        return self.status(entry, job)

    async def forget(self, job_id: str) -> None:
        entry, job = await self.find(job_id)
        await entry.jobs.forget(job, job_id)

    async def wait(self, job_id: str) -> JobStatus:
        entry, job = await self.find(job_id)
        await _await_progress(entry, job, job.total)
        return self.status(entry, job)

    async def results(
        self,
        job_id: str,
        start: int,
        count: int,
        *,
        wait: bool,
        skip: int = 0,
        origins: bool = False,
    ) -> ResultsPage:
        """With `wait`, the page has no gaps, and is empty only if the job keeps no such result.
        With `skip`, it starts at the first result after so many, and not at `start`."""
        entry, job = await self.find(job_id)
        disk = self._registry.home.disk
        if skip:
            start = await index_of_result(job, entry.jobs.file_of(job, job_id), disk, skip)
        if wait:
            await _await_progress(entry, job, start)
        state, file = job.state, entry.jobs.file_of(job, job_id)
        end = job.ended_up_to(start) if wait and state is JobState.RUNNING else job.total
        rows, end = await read_page(job, file, disk, start, end, count, origins=origins)
        if not entry.driver.group.error:
            await entry.driver.ask(events.Confirm)  # what a client has seen, no takeover may undo
        return ResultsPage(rows, end if end < job.total else None, state)


async def _await_progress(entry: GroupEntry, job: Job, index: int) -> None:
    """Until that item has ended, or the job has."""

    def has_come() -> bool:
        return job.state is not JobState.RUNNING or job.ended_up_to(index) > index

    def cannot_come() -> bool:
        at_an_end = entry.driver.group.state in (State.FAILED, State.DONE)
        return at_an_end and not entry.driver.closed and not entry.jobs.queue.has_unwritten

    await entry.jobs.until(lambda: has_come() or cannot_come())
    if not has_come():
        group = entry.driver.group
        cause = f"has failed: {group.error}" if group.error else "has finished"
        raise Error(f"the job cannot go on, because {group.spec.name} {cause}")


def _check(entry: GroupEntry, request: JobRequest) -> None:
    spec, options = entry.driver.spec, request.options
    if spec.manifest.policy is not Policy.JOB:
        message = f'{spec.name} takes no jobs: its program.toml lacks `policy = "job"`'
        raise InputError(message, Code.WRONG_STATE)
    if entry.driver.group.error:
        raise has_failed(spec.name)
    if outside := [rank for rank in options.ranks if rank >= spec.size]:
        raise InputError(f"{spec.name} has ranks 0 to {spec.size - 1}, not {outside[0]}")
    if request.ranges is None and spec.manifest.job_base is not None:
        raise InputError("a program with `job_base` takes a count or a set, and no list of items")
    if is_endless(request.ranges) and options.keeping is Keeping.COLLECT:
        raise InputError("endless items cannot all be collected; ask for results nonzero or none")
