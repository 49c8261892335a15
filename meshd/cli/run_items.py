"""`meshd run --items`: one job, on a daemon of its own."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import trio
import xxhash

from meshd import limits
from meshd.cli.job_text import RowWriter, job_text
from meshd.cli.output import complain
from meshd.cli.run import Run
from meshd.cli.show import Result, show
from meshd.core import events
from meshd.core.jobs.job import Job
from meshd.core.jobs.records import JobOptions, JobState
from meshd.core.status import State
from meshd.daemon.chaos import Chaos
from meshd.daemon.entry import GroupEntry
from meshd.daemon.job_reports import MAX_PAGE_ROWS
from meshd.daemon.job_service import ResultsPage
from meshd.daemon.jobs import JobRequest
from meshd.daemon.service import Daemon
from meshd.daemon.storage.disk import PARTIAL, ClaimedFolder, Disk
from meshd.daemon.storage.job_files import JobFolder
from meshd.errors import Code, Error, InputError
from meshd.program.items import is_endless, names_a_file, parse_set, read_item_file
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.values import restore_rows

RESULTS = "results.jsonl"
_SPOOL = ".results"  # in --out, which is likelier to have room than the temporary folder
_SHOWN_ROWS = 10


@dataclass
class RunItems(Run):
    items: str = ""
    attempts: int = 3
    _items_digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)

    async def _run(self, daemon: Daemon) -> int:
        ranges = None if names_a_file(self.items) else parse_set(self.items)
        if is_endless(ranges):
            raise InputError("--items must have an end; endless ones are for `meshd job submit`")
        with ExitStack() as stack:
            folder = self._claim_folder(stack)
            name = (await daemon.load(self.request, job_folder=folder, paused=True)).name
            entry = daemon.registry.entry(name)
            if entry.driver.spec.manifest.policy is not Policy.JOB:
                raise InputError(f'--items is for programs with `policy = "job"`, unlike {name}')
            self._items_digest.update(repr(ranges).encode())
            request = JobRequest(
                ranges, () if ranges is not None else self._lines(), JobOptions(self.attempts),
                partial(self._digests, entry.driver.spec),
            )  # fmt: skip
            job = await self._resume(entry, request) or await self._submit(daemon, name, request)
            return await self._see_through(daemon, entry, job)

    def _claim_folder(self, stack: ExitStack) -> JobFolder | None:
        path = self.checkpoints or (self.out and self.out / _SPOOL)
        if not path:
            return None
        try:
            complaint = f"another meshd is using {self.checkpoints or self.out}"
            stack.callback(ClaimedFolder(path, Disk(), complaint, 0o777).close)
        except OSError as error:
            raise InputError(f"cannot write to {path}: {limits.explain(error)}") from None
        folder = JobFolder(path / "job", Disk(), is_durable=self.checkpoints is not None)
        if not self.checkpoints:
            folder.remove()  # which a run that was killed has left
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        return folder

    def _lines(self) -> Iterator[bytes]:
        for line in read_item_file(Path(self.items)):
            self._items_digest.update(line + b"\n")
            yield line

    def _digests(self, spec: Spec) -> dict[str, str]:
        return {"--items": self._items_digest.hexdigest(), **spec.fingerprint()}

    async def _resume(self, entry: GroupEntry, request: JobRequest) -> Job | None:
        if not (job := next(iter(entry.jobs.queue.jobs.values()), None)):
            return None
        if job.ending and job.ending.reason:
            raise Error(f"{job.ending.reason}; give --checkpoints another folder")
        await trio.to_thread.run_sync(lambda: sum(1 for _ in request.lines))
        was, now = job.submitted.depends_on, request.depends_on()
        if changed := [key for key in was | now if was.get(key) != now.get(key)]:
            raise InputError(
                f"{self.checkpoints} belongs to another run: {', '.join(changed[:10])} changed\n"
                "Run as before, or give --checkpoints another folder. Every file in a program's "
                "folder counts as the program, so keep logs elsewhere.",
                Code.WRONG_STATE,
            )
        complain(f"resuming: {job.done + job.failed:,} of {job.total:,} items have ended")
        if job.failed:
            complain(f"{job.failed:,} of those have failed, and only a new job tries them again")
        return job

    async def _submit(self, daemon: Daemon, name: str, request: JobRequest) -> Job:
        return (await daemon.jobs.find((await daemon.submit(name, request)).job))[1]

    async def _see_through(self, daemon: Daemon, entry: GroupEntry, job: Job) -> int:
        driver, error = entry.driver, None
        chaos = self._make_chaos(driver)
        driver.feed([events.Resume()])
        async with trio.open_nursery() as nursery:
            if sys.stderr.isatty():
                from meshd.cli.progress import ITEM_RATE_PERIOD_S, keep_drawing, reading_of_job

                status = partial(_status, daemon, entry, job)
                nursery.start_soon(
                    keep_drawing,
                    lambda: reading_of_job(status()),
                    self._terminal.lock,
                    ITEM_RATE_PERIOD_S,
                )
            if chaos:
                await chaos.begin()
                nursery.start_soon(chaos.run)
            await entry.jobs.until(lambda: _is_over(entry, job))
            nursery.cancel_scope.cancel()
        if job.state is JobState.RUNNING and (trouble := entry.jobs.queue.write_error):
            error = Error(trouble)
        rows = await self._write_results(daemon, entry, job)
        error = error or await self._export(daemon, driver)
        self._show(_status(daemon, entry, job), rows, chaos)
        if error:
            complain(f"{driver.spec.name} failed: {error}")
        elif self._signal and job.state is JobState.RUNNING:
            advice = (
                "the same command goes on" if self.checkpoints else "--checkpoints resumes a job"
            )
            complain(f"interrupted, so some items have no result; {advice}")
            return 128 + self._signal
        return int(error is not None or job.state is not JobState.DONE)

    async def _write_results(self, daemon: Daemon, entry: GroupEntry, job: Job) -> list[str]:
        """Returns the first few lines, if there is no --out for them."""
        writer, job_id = RowWriter(), daemon.jobs.status(entry, job).job
        if not self.out:
            return writer.lines((await _page(daemon, job_id, 0, _SHOWN_ROWS)).results)
        try:
            with Disk().replacing(self.out / RESULTS, self.out / PARTIAL) as file:
                start: int | None = 0
                while start is not None:
                    page = await _page(daemon, job_id, start, MAX_PAGE_ROWS)
                    file.write("".join(f"{line}\n" for line in writer.lines(page.results)).encode())
                    start = page.next
        except OSError as error:
            raise Error(f"cannot write to {self.out}: {limits.explain(error)}") from None
        writer.warn()
        return []

    def _show(self, status: Result, rows: list[str], chaos: Chaos | None) -> None:
        lines = [job_text(status, status["name"]), *(f"  {row[:200]}" for row in rows)]
        if self.out:
            lines.append(f"  the results are in {self.out / RESULTS}")
        elif status["done"] + status["failed"] > len(rows):
            lines.append(f"  with --out DIR, all results go to DIR/{RESULTS}")
        show(status | ({"chaos": chaos.tally()} if chaos else {}), "\n".join(lines), self.as_json)


def _status(daemon: Daemon, entry: GroupEntry, job: Job) -> Result:
    return dict(msgspec.to_builtins(daemon.jobs.status(entry, job)))


def _is_over(entry: GroupEntry, job: Job) -> bool:
    queue = entry.jobs.queue
    rests = entry.driver.group.state in (State.STOPPED, State.DONE, State.FAILED)
    is_cut_short = bool(queue.write_error) or (rests and not queue.has_unwritten)
    return job.state is not JobState.RUNNING or is_cut_short


async def _page(daemon: Daemon, job_id: str, start: int, count: int) -> ResultsPage:
    page = await daemon.jobs.results(job_id, start, count, wait=False)
    restore_rows(page.results)
    return page
