"""A group's jobs on disk: a folder for each, with a journal of its items and their outcomes.

Results stay there. Memory has only an index, with one entry for each lease.
"""

import shutil
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import msgpack

from meshd.core.jobs.job import Job
from meshd.core.jobs.records import (
    Ended,
    ItemLines,
    JobOptions,
    JobRecord,
    JobState,
    Outcomes,
    Submitted,
)
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.segments import Location, Segments
from meshd.errors import Error

VERSION = 1
_FORGOTTEN = ".forgotten"  # the highest such file stays, so that no job's number is used again
_LINES_BYTES = 128 << 10
_WRITE_BYTES = 4 << 20
_decode = msgpack.Decoder[JobRecord](JobRecord).decode


class _Index:
    """Records in the order of their first items."""

    def __init__(self) -> None:
        self.firsts, self.counts = array("Q"), array("I")
        self._segments, self._offsets = array("I"), array("I")

    def add(self, first: int, count: int, location: Location) -> None:
        at = bisect_right(self.firsts, first)
        self.firsts.insert(at, first)
        self.counts.insert(at, count)
        self._segments.insert(at, location.segment)
        self._offsets.insert(at, location.offset)

    def onwards(self, index: int) -> Iterator[Location]:
        """From the record that may have this item."""
        for at in range(max(0, bisect_right(self.firsts, index) - 1), len(self.firsts)):
            yield Location(self._segments[at], self._offsets[at])


class JobFile:
    """Its methods wait for the disk, and raise OSError."""

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        self.outcomes = _Index()  # the counts are of results
        self._lines = _Index()
        self._last_lines = ItemLines(0, [])

    def write_items(self, lines: Iterable[bytes]) -> int:
        """Returns their count."""
        records, size_bytes, total = list[ItemLines](), 0, 0
        for chunk in _chunks_of(lines):
            records.append(ItemLines(total, chunk))
            total, size_bytes = total + len(chunk), size_bytes + _LINES_BYTES
            if size_bytes >= _WRITE_BYTES:
                self._write_lines(records)
                records, size_bytes = [], 0
        if records:
            self._write_lines(records)
        return total

    def _write_lines(self, records: list[ItemLines]) -> None:
        for record, location in zip(records, self.segments.append(records), strict=True):
            self.note(record, location)

    def note(self, record: JobRecord, location: Location) -> None:
        """The record counts, so readers should find it."""
        if isinstance(record, ItemLines):
            self._lines.add(record.first, len(record.lines), location)
        elif isinstance(record, Outcomes) and (record.results or record.failures):
            self.outcomes.add(record.first, len(record.results), location)

    def lines(self, first: int, count: int) -> list[bytes]:
        """At least one item, and no more than one record has."""
        found = self._last_lines
        if not 0 <= first - found.first < len(found.lines):
            location = next(self._lines.onwards(first), None)
            record = _decode(self.segments.body_at(location)) if location else None
            if not isinstance(record, ItemLines) or not 0 <= first - record.first < len(
                record.lines
            ):
                raise Error(f"item {first} is missing from {self.segments.folder}")
            found = self._last_lines = record
        return found.lines[first - found.first : first - found.first + count]

    def outcomes_at(self, location: Location) -> Outcomes:
        if not isinstance(record := _decode(self.segments.body_at(location)), Outcomes):
            raise Error(f"{self.segments.folder} is damaged")
        return record

    def read(self, number: int, now_s: float, warn: Callable[[str], None]) -> Job | None:
        """None if its submission was cut short."""
        job, has_outcomes = None, False
        for location, body in self.segments.read(VERSION, warn):
            record = _decode(body)
            if isinstance(record, ItemLines):
                self.note(record, location)
            elif isinstance(record, Submitted):
                job = job or Job(number, record, now_s)
            elif job and job.apply(record):
                self.note(record, location)
            has_outcomes |= isinstance(record, Outcomes)
        if job:
            job.resume(now_s)
        elif has_outcomes:
            warn(reason := f"the start of the job in {self.segments.folder} is missing or damaged")
            job = Job(number, Submitted(1, None, JobOptions()), now_s)
            job.apply(Ended(JobState.CANCELLED, reason, 0.0))
        return job


def _chunks_of(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk, size_bytes = [], 0
    for line in lines:
        chunk.append(line)
        if (size_bytes := size_bytes + len(line) + 2) >= _LINES_BYTES:
            yield chunk
            chunk, size_bytes = [], 0
    if chunk:
        yield chunk


class JobFolder:
    """Its methods wait for the disk, and raise OSError."""

    def __init__(self, path: Path, disk: Disk, *, is_durable: bool) -> None:
        self.path = path
        self.last_number = 0
        self._disk = disk
        self._is_durable = is_durable

    def file_of(self, number: int) -> JobFile:
        return JobFile(Segments(self.path / str(number), self._disk, is_durable=self._is_durable))

    def read(self, now_s: float, warn: Callable[[str], None]) -> list[tuple[Job, JobFile]]:
        """Also clears away what a submission or a `forget` that was cut short has left."""
        found, listed = [], self.path.iterdir() if self.path.is_dir() else ()
        numbers = {path: int(path.stem) for path in listed if path.stem.isdecimal()}
        self.last_number = max([self.last_number, *numbers.values()])  # even if reading fails
        for path, number in numbers.items():
            if path.is_dir():
                file = self.file_of(number)
                is_forgotten = path.with_suffix(_FORGOTTEN).exists()
                if not is_forgotten and (job := file.read(number, now_s, warn)):
                    found.append((job, file))
                else:
                    shutil.rmtree(path, ignore_errors=True)
        return sorted(found, key=lambda pair: pair[0].number)

    def forget(self, number: int) -> None:
        """It works on a full disk too, since an empty file needs no block."""
        if self._is_durable and self.path.is_dir():
            (self.path / f"{number}{_FORGOTTEN}").touch()
            self._disk.sync(self.path)
        shutil.rmtree(self.path / str(number), ignore_errors=True)
        marks = sorted(self.path.glob(f"*{_FORGOTTEN}"), key=lambda mark: int(mark.stem))
        for mark in marks[:-1]:
            if not mark.with_suffix("").exists():
                mark.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
