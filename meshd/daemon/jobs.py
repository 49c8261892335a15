"""One group's jobs, from its load to its unload. It carries out what `core/jobs/` decides."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import trio
from msgspec import msgpack
from msgspec.structs import replace

from meshd import limits
from meshd.core.jobs.job import Job
from meshd.core.jobs.queue import JobQueue, Write
from meshd.core.jobs.records import JobOptions, JobState, Submitted
from meshd.daemon.bell import Bell
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.job_files import JobFile, JobFolder
from meshd.daemon.storage.segments import Location
from meshd.errors import Code, Error, InputError
from meshd.program.items import Ranges
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.worker.leases import Lease

_RETRY_S = 1.0


@dataclass(frozen=True)
class JobRequest:
    ranges: Ranges | None
    lines: Iterable[bytes] = ()  # without ranges. They are read in a thread
    options: JobOptions = JobOptions()  # noqa: RUF009 (it is frozen)
    depends_on: Callable[[], dict[str, str]] = dict  # asked once the lines have been read


@dataclass(frozen=True)
class JobDependencies:
    disk: Disk
    nursery: trio.Nursery
    log: Callable[[str], None]
    replicate: Callable[[], Awaitable[None]] | None


class Jobs:
    def __init__(self, folder: JobFolder, dependencies: JobDependencies) -> None:
        self.queue = JobQueue()
        self.folder = folder
        self.changed = Bell()
        self.on_change: Callable[[], None] = lambda: None  # the group may have more to do
        self._files: dict[int, JobFile] = {}
        self._dependencies = dependencies
        self._offload = dependencies.disk.offload
        self._refusals: dict[Job, str] = {}
        self._is_writing = False
        self._using_disk = trio.Lock()
        self._farewell: Error | None = None

    async def open(self) -> None:
        """Take up what an earlier daemon has left."""
        warnings = list[str]()
        try:
            read = partial(self.folder.read, trio.current_time(), warnings.append)
            for job, file in await self._offload(read):
                self._files[job.number] = file
                self.queue.add(job)
        finally:
            for warning in warnings:
                self._dependencies.log(warning)

    async def remove(self, farewell: Error) -> None:
        self._farewell = farewell
        self.changed.ring()
        if self._files or self.folder.last_number or self.folder.path.exists():
            async with self._using_disk:
                await self._offload(self.folder.remove)

    # Clients.

    def file_of(self, job: Job, name: str) -> JobFile:
        if self.queue.jobs.get(job.number) is not job:
            raise no_such_job(name)
        return self._files[job.number]

    def check_that_they_fit(self, spec: Spec) -> None:
        """Raises if the group's successor could never finish one of them."""
        for job in self.queue.jobs.values():
            if job.state is not JobState.RUNNING:
                continue
            advice = "wait for it, or cancel it; `meshd jobs` lists it"
            if spec.manifest.policy is not Policy.JOB:
                raise InputError(f"the new code takes no jobs, and one is running; {advice}")
            if min(job.options.ranks, default=0) >= spec.size:
                raise InputError(f"a running job is only for ranks that would be gone; {advice}")

    async def submit(self, number: int, request: JobRequest) -> Job:
        self.queue.check_room()
        self.folder.last_number = max(self.folder.last_number, number)
        file = self._files[number] = self.folder.file_of(number)
        try:
            total = sum(end - start for start, end in request.ranges or ())
            if request.ranges is None:
                total = await self._offload(partial(self._write_items, file, request.lines))
            submitted = Submitted(total, request.ranges, request.options, request.depends_on())
            self.queue.submit(job := Job(number, submitted, trio.current_time()))
            self.write()
            await self.until(lambda: number in self.queue.jobs or job in self._refusals)
            if refusal := self._refusals.pop(job, None):
                raise Error(f"the job was not taken: {refusal}")
        except Error:
            with suppress(Error):
                await self._discard(number)
            raise
        return job

    def _write_items(self, file: JobFile, lines: Iterable[bytes]) -> int:
        try:
            return file.write_items(lines)
        except OSError as error:
            raise Error(self._cannot_write(error)) from None

    async def cancel(self, job: Job, name: str) -> None:
        if job.state is not JobState.RUNNING:
            raise InputError(f"job {name} is {job.state} already", Code.WRONG_STATE)
        self.queue.end(job, JobState.CANCELLED, None, trio.current_time())
        self.write()
        await self.until(lambda: job.state is not JobState.RUNNING or bool(self.queue.write_error))
        if job.state is JobState.RUNNING:
            raise Error(
                f"the job has stopped, but a crash would undo that: {self.queue.write_error}"
            )

    async def forget(self, job: Job, name: str) -> None:
        self.queue.forget(job, name)
        await self._discard(job.number)
        if self._dependencies.replicate:
            await self._dependencies.replicate()

    async def _discard(self, number: int) -> None:
        try:
            async with self._using_disk:
                del self._files[number]
                await self._offload(partial(self.folder.forget, number))
        except OSError as error:
            raise Error(self._cannot_write(error)) from None

    async def until(self, condition: Callable[[], bool]) -> None:
        while not self._farewell and not condition():
            await self.changed.wait()
        if self._farewell:
            raise self._farewell.copy()

    # For the group's driver.

    def with_items(self, attachment: bytes) -> bytes:
        """A lease with its items, if its job lists them. They are few, and mostly in the cache."""
        lease = msgpack.decode(attachment, type=Lease)
        if lease.first_value is not None:
            return attachment
        try:
            lines = self._files[lease.job].lines(lease.first, lease.count)
        except (OSError, Error) as error:
            self._give_up(self.queue.jobs[lease.job], f"its items cannot be read: {error}")
            return attachment
        return msgpack.encode(replace(lease, lines=lines))

    def _give_up(self, job: Job, reason: str) -> None:
        if not job.is_closed:
            self._dependencies.log(f"a job is cancelled, because {reason}")
            self.queue.end(job, JobState.CANCELLED, reason, trio.current_time())
            self.write()

    # Writing.

    def write(self) -> None:
        """The queue has something for the disk."""
        if not self._is_writing:
            self._is_writing = True
            self._dependencies.nursery.start_soon(self._keep_writing)

    async def _keep_writing(self) -> None:
        queue = self.queue
        while queue.has_unwritten and not self._farewell:
            writes, was_sound = queue.begin_write(), queue.write_error is None
            locations, error = await self._try_to_write(writes)
            self._refusals |= dict.fromkeys(queue.end_write(error), error or "")
            for (job, record), location in zip(writes, locations, strict=False):
                if location and (file := self._files.get(job.number)):
                    file.note(record, location)
            self.changed.ring()
            self.on_change()
            if error and queue.has_unwritten:
                if was_sound:
                    self._dependencies.log(f"{error}; results wait in memory, and work stops")
                await trio.sleep(_RETRY_S)
        self._is_writing = False

    async def _try_to_write(self, writes: list[Write]) -> tuple[list[Location | None], str | None]:
        deleted = list[Job]()
        try:
            async with self._using_disk:
                locations = await self._offload(lambda: list(self._append(writes, deleted)))
            if self._dependencies.replicate:
                await self._dependencies.replicate()
        except OSError as error:
            return [], self._cannot_write(error)
        except Error as error:
            return [], str(error)
        finally:
            for job in deleted:
                job.has_lost_files = True
                self._give_up(job, f"its files were deleted from {self.folder.path}")
        return locations, None

    def _append(self, writes: list[Write], deleted: list[Job]) -> Iterator[Location | None]:
        for job, its_writes in groupby(writes, key=lambda write: write[0]):
            records = [record for _, record in its_writes]
            if self._farewell or not (file := self._files.get(job.number)):
                yield from [None] * len(records)
                continue
            if not file.segments.seems_intact:
                deleted.append(job)
                file.segments.start_over()
                file.segments.append([job.submitted])
            yield from file.segments.append(records)

    def _cannot_write(self, error: OSError) -> str:
        return f"cannot write to {self.folder.path}: {limits.explain(error)}"


def no_such_job(name: str) -> Error:
    return InputError(f"no job {name[:80]}; `meshd jobs` lists them", Code.NOT_FOUND)
