"""The client tasks that a recovery must run again."""

from dataclasses import dataclass

from meshd.core.commits import Commit

MAX_ENTRIES = 65_536
MAX_DATA_BYTES = 256 << 20


@dataclass(frozen=True)
class Entry:
    serial: int
    step: int
    op: int
    arg: int
    data: bytes | None = None


@dataclass(frozen=True)
class Progress:
    """With a checkpoint that holds the tasks up to `trimmed`, this is all that was acknowledged."""

    step: int = 0
    trimmed: int = 0
    entries: tuple[Entry, ...] = ()


class Journal:
    def __init__(self, progress: Progress, commit: Commit | None) -> None:
        self.entries = {entry.serial: entry for entry in progress.entries}
        self._data_bytes = sum(len(entry.data or b"") for entry in progress.entries)
        self.trimmed = progress.trimmed
        self.serial = max([self.trimmed, commit.tasks if commit else 0, *self.entries])

    @property
    def full(self) -> bool:
        return len(self.entries) >= MAX_ENTRIES or self._data_bytes >= MAX_DATA_BYTES

    def add(self, step: int, op: int, arg: int, data: bytes | None) -> Entry:
        self._data_bytes += len(data or b"")
        self.serial += 1
        entry = self.entries[self.serial] = Entry(self.serial, step, op, arg, data)
        return entry

    def after(self, serial: int) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.serial > serial]

    def drop(self, serial: int) -> None:
        self._data_bytes -= len(self.entries.pop(serial).data or b"")

    def trim(self, serial: int) -> None:
        if serial > self.trimmed:
            for old in [old for old in self.entries if old <= serial]:
                self.drop(old)
            self.trimmed = serial
