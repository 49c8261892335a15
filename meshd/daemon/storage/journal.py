"""A group's journal: the batches that its core has asked to append.

A batch names the last task before it, so a reader notices any that are missing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import msgpack

from meshd.core.journal import Batch, Progress, progress_of
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.segments import Segments
from meshd.errors import Error

VERSION = 2  # it added pipes, and only a batch with those has it


@dataclass
class _Highest:
    """The numbers that a segment may hold, or that nobody needs any more."""

    task: int = 0
    pushed: int = 0
    received: int = 0


class Journal:
    """Its methods wait for the disk, and raise OSError. Call one at a time."""

    def __init__(self, folder: Path, disk: Disk) -> None:
        self.folder = folder
        self._segments = Segments(folder, disk)
        self._highest: dict[int, _Highest] = {}  # by segment
        self._newest_sound: int | None = None  # it has the group's step, so it must stay
        self._needless = _Highest()

    def read(self, warn: Callable[[str], None]) -> tuple[Progress, bool]:
        """Returns what was acknowledged, and whether the group was running."""
        batches = []
        for location, body in self._segments.read(VERSION, warn):
            batches.append(batch := msgpack.decode(body, type=Batch))
            self._note(location.segment, batch)
        if not batches:
            raise Error(f"its journal is missing from {self.folder}, or is damaged throughout")
        return progress_of(batches), batches[-1].running

    def _note(self, segment: int, batch: Batch) -> None:
        highest, self._newest_sound = self._highest.setdefault(segment, _Highest()), segment
        highest.task = max([highest.task, *(entry.serial for entry in batch.tasks)])
        if pipes := batch.pipes:
            highest.pushed = max([highest.pushed, *(run.last for run in pipes.pushed)])
            highest.received = max([highest.received, *(run.last for run in pipes.received)])
            self._needless.pushed = pipes.state.kept_after
            self._needless.received = pipes.state.consumed

    def append(self, batch: Batch) -> None:
        (location,) = self._segments.append([batch], VERSION if batch.pipes else 1)
        self._note(location.segment, batch)
        if not location.offset:
            self.trim(self._needless.task)

    def trim(self, serial: int) -> None:
        """Every checkpoint holds the tasks up to this one."""
        needless, self._needless.task = self._needless, serial
        for segment in list(self._segments.paths):
            if segment == self._newest_sound:
                break
            its = self._highest.get(segment, _Highest())
            has_records = its.pushed > needless.pushed or its.received > needless.received
            if its.task <= serial and not has_records:
                self._highest.pop(segment, None)
                self._segments.remove(segment)

    @property
    def intact(self) -> bool:
        """Unlike the others, this may be asked at any time."""
        return self._segments.intact

    def start_over(self) -> None:
        """After files were deleted. What is left still counts as far as it has no gap."""
        self._segments.start_over()
        self._newest_sound = None
