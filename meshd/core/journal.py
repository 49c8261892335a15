"""The client tasks that a recovery, or the next daemon, must run again."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.pipe_records import PipeRecords, Run, add_runs

MAX_ENTRIES = 65_536
MAX_DATA_BYTES = 256 << 20


@dataclass(frozen=True)
class Entry:
    serial: int
    step: int
    op: int
    arg: int
    data: bytes | None = None

    @property
    def data_bytes(self) -> int:
        return len(self.data or b"")


@dataclass(frozen=True)
class RecordedDigest:
    """Of a commit that may never have been saved. The next daemon compares its own with it."""

    step: int
    tasks: int
    digest: str


@dataclass(frozen=True)
class Batch:
    """What one write adds to a journal. It is the stored format of a journal's records."""

    after_task: int  # the serial number of the last task before these
    tasks: tuple[Entry, ...]
    step: int
    running: bool
    recorded: RecordedDigest | None = None
    pipes: PipeRecords | None = None


@dataclass(frozen=True)
class Progress:
    """With a checkpoint that holds the tasks up to `trimmed`, this is all that was acknowledged."""

    step: int = 0
    trimmed: int = 0
    entries: tuple[Entry, ...] = ()
    recorded: RecordedDigest | None = None
    pipes: PipeRecords | None = None

    def last_task(self, commit: Commit | None) -> int:
        serials = (entry.serial for entry in self.entries)
        return max([self.trimmed, commit.tasks if commit else 0, *serials])


def progress_of(batches: Iterable[Batch]) -> Progress:
    """What a journal says, even with batches missing from it."""
    entries: dict[int, Entry] = {}
    step, trimmed, recorded, state = 0, 0, None, None
    pushed, received = list[Run](), list[Run]()
    for batch in batches:
        while entries and next(reversed(entries)) > batch.after_task:
            entries.popitem()  # from a write that was reported as failed
        if batch.after_task > next(reversed(entries), trimmed):
            trimmed, entries = batch.after_task, {}
        entries |= {entry.serial: entry for entry in batch.tasks}
        step, recorded = batch.step, batch.recorded
        if batch.pipes:
            state = batch.pipes.state
            add_runs(pushed, batch.pipes.pushed, state.pushed)
            add_runs(received, batch.pipes.received, state.received)
    pipes = PipeRecords(state, tuple(pushed), tuple(received)) if state else None
    return Progress(step, trimmed, tuple(entries.values()), recorded, pipes)


class TaskLog:
    """It keeps the tasks that no commit holds yet, and counts all that the journal must keep."""

    def __init__(self, progress: Progress, commit: Commit | None) -> None:
        self.serial = progress.last_task(commit)
        self.uncommitted = {entry.serial: entry for entry in progress.entries}
        self._untrimmed = deque((entry.serial, entry.data_bytes) for entry in progress.entries)
        self._data_bytes = sum(entry.data_bytes for entry in progress.entries)
        self.committed(commit.tasks if commit else 0)

    @property
    def full(self) -> bool:
        return len(self._untrimmed) >= MAX_ENTRIES or self._data_bytes >= MAX_DATA_BYTES

    def add(self, step: int, op: int, arg: int, data: bytes | None) -> Entry:
        self.serial += 1
        entry = self.uncommitted[self.serial] = Entry(self.serial, step, op, arg, data)
        self._untrimmed.append((entry.serial, entry.data_bytes))
        self._data_bytes += entry.data_bytes
        return entry

    def drop(self, serial: int) -> None:
        """Of a task that was rolled back."""
        entry = self.uncommitted.pop(serial)
        self._untrimmed.remove((serial, entry.data_bytes))
        self._data_bytes -= entry.data_bytes

    def committed(self, serial: int) -> None:
        for old in [old for old in self.uncommitted if old <= serial]:
            del self.uncommitted[old]

    def trim(self, serial: int) -> None:
        """Nothing will go back to before this task any more."""
        while self._untrimmed and self._untrimmed[0][0] <= serial:
            self._data_bytes -= self._untrimmed.popleft()[1]
