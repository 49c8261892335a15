"""Takes back what a script's ranks did to files since a snapshot, newest change first.

Nothing is deleted: whatever has to go is *set aside*, in a folder that the user is told of. No
rank may be running meanwhile.
"""

import filecmp
import marshal
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from meshd.daemon.storage.disk import Disk
from meshd.errors import Error
from meshd.script.snapshot.entries import AT_SNAPSHOT, SINCE, Change, Entry

ASIDE_PREFIX = "meshd-set-aside-"


class Dated(NamedTuple):
    """What another host needs to know of a change."""

    time_ns: int  # by the wall clock, or 0 if it is from before the snapshot
    change: int
    path: bytes
    size: int


# Across hosts: it is given this host's changes, and a function that undoes so many more of them.
# It returns once all hosts have undone theirs.
InTurns = Callable[[list[Dated], Callable[[int], Awaitable[None]]], Awaitable[None]]


class Undo:
    def __init__(self) -> None:
        self.aside: Path | None = None
        self._count = 0
        self._is_under_way = False
        self._due: deque[Entry] = deque()
        self._used: list[Path] = []  # journals and copies
        self._strangers: list[tuple[Path, Path]] = []  # each where it is now, and where it was

    async def run(self, folder: Path, disk: Disk, in_turns: InTurns | None) -> Path | None:
        """`folder` has the journals. If this is cancelled, the next call goes on from where it was.
        Returns the folder for what is set aside, the first time that it is used."""
        before, has_journals = self.aside, any(folder.glob("*"))
        changes = await disk.offload(partial(self._list_changes, folder)) if has_journals else []
        if in_turns:
            await in_turns(changes, lambda count: disk.offload(partial(self._take_back, count)))
        elif changes:
            await disk.offload(partial(self._take_back, len(changes)))
        if has_journals:
            await disk.offload(self._finish)
        return None if before else self.aside

    def _list_changes(self, folder: Path) -> list[Dated]:
        """Those that are still to be undone, newest first."""
        if not self._is_under_way:
            since = sorted(_entries(folder, SINCE))
            for entry in since:
                if entry.change == Change.IRREVERSIBLE:
                    raise Error(_cannot_undo(entry, entry.other.decode()))
            self._due = deque([*reversed(since), *_entries(folder, AT_SNAPSHOT)])
            kinds = Change.OVERWRITTEN, Change.REMOVED
            copies = (_path(it.other) for it in since if it.change in kinds)
            self._used = [*copies, *folder.glob(f"*{SINCE.decode()}")]
            self._is_under_way = True
        boot_ns = time.time_ns() - time.monotonic_ns()
        return [
            Dated(it.time_ns and boot_ns + it.time_ns, it.change, it.path, it.size)
            for it in self._due
        ]

    def _take_back(self, count: int) -> None:
        """The next of those."""
        for _ in range(count):
            entry = self._due.popleft()
            try:
                self._undo(entry, _path(entry.path), _path(entry.other))
            except OSError as error:
                raise Error(_cannot_undo(entry, error.strerror or str(error))) from None

    def _finish(self) -> None:
        self._is_under_way = False
        while self._used:
            self._used.pop().unlink(missing_ok=True)

    def _undo(self, entry: Entry, path: Path, other: Path) -> None:
        exists = os.path.lexists(path)
        match entry.change:
            case Change.CREATED if exists:
                self._remove(path)
            case Change.CREATED_TO_APPEND if exists and not path.stat().st_size:
                path.unlink()
            case Change.OVERWRITTEN if not exists or not _have_same_bytes(path, other):
                if exists:
                    shutil.copyfile(path, self._place_aside(path))
                shutil.copyfile(other, path)  # in place, since the snapshot may have it open
            case Change.EXTENDED if exists and path.stat().st_size > entry.size:
                self._cut(path, entry.size, path.stat().st_size - entry.size)
            case Change.APPENDED if exists:
                self._take_back_append(entry, path)
            case Change.RENAMED if not exists and os.path.lexists(other):
                other.rename(path)
            case Change.REMOVED if not exists:
                shutil.move(other, path)
            case Change.REMOVED_FOLDER if not exists:
                path.mkdir(entry.size)
            case Change.REMOVED_NEW_FOLDER if not exists and path.parent.is_dir():
                path.mkdir(entry.size)

    def _remove(self, path: Path) -> None:
        if path.is_symlink() or not path.is_dir():
            shutil.move(path, self._place_aside(path))
            return
        for stranger in list(path.iterdir()):  # native code or another program has put it there
            shutil.move(stranger, aside := self._place_aside(stranger))
            self._strangers.append((aside, stranger))
        path.rmdir()

    def _take_back_append(self, entry: Entry, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(entry.size)
            tail = file.read()
        at = tail.find(entry.other)
        while at >= 0 and crc32(tail[at : at + entry.length]) != entry.checksum:
            if len(tail) - at < entry.length:  # the kill cut the write short
                break
            at = tail.find(entry.other, at + 1)
        if at >= 0 and entry.length:
            self._cut(path, entry.size + at, entry.length)

    def _cut(self, path: Path, start: int, length: int) -> None:
        cuts = self._folder() / f"cut-from-{path.name[:200]}"
        with path.open("r+b") as file, cuts.open("ab") as aside:
            file.seek(start)
            for at in range(0, length, 1 << 20):
                aside.write(file.read(min(1 << 20, length - at)))
            rest = file.read()
            file.seek(start)
            file.write(rest)
            file.truncate()

    def return_strangers(self, *, at_the_end: bool) -> None:
        """Put back the files that were in a folder that was undone, unless the redo has made
        them."""
        for aside, path in list(self._strangers):
            if at_the_end or path.parent.is_dir():
                self._strangers.remove((aside, path))
                with suppress(OSError):  # it stays aside
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if not os.path.lexists(path):
                        shutil.move(aside, path)

    def _folder(self) -> Path:
        self.aside = self.aside or Path(tempfile.mkdtemp(prefix=ASIDE_PREFIX))
        self.aside.mkdir(0o700, exist_ok=True)
        return self.aside

    def _place_aside(self, path: Path) -> Path:
        self._count += 1
        return self._folder() / f"{self._count}-{path.name[:200]}"


def _path(name: bytes) -> Path:
    return Path(os.fsdecode(name))


def _have_same_bytes(one: Path, other: Path) -> bool:
    filecmp.clear_cache()
    return filecmp.cmp(one, other, shallow=False)


def _entries(folder: Path, suffix: bytes) -> Iterator[Entry]:
    for path in sorted(folder.glob(f"*{suffix.decode()}")):
        with path.open("rb") as file, suppress(EOFError):
            while True:
                yield Entry(*marshal.load(file))


def paths_noted_in(folder: Path) -> set[bytes]:
    entries = [*_entries(folder, SINCE), *_entries(folder, AT_SNAPSHOT)]
    return {it.path for it in entries} | {it.other for it in entries if it.change == Change.RENAMED}


def _cannot_undo(entry: Entry, reason: str) -> str:
    return (
        f"cannot recover: the script has changed {os.fsdecode(entry.path)} since its last "
        f"snapshot, and that cannot be undone ({reason})"
    )
