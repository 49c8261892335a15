"""Takes back what a script's ranks did to files since a snapshot, newest change first.

Nothing is deleted: whatever has to go is *set aside*, in a folder that the user is told of. It
waits for the disk, and no rank may be running.
"""

import filecmp
import marshal
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from meshd.errors import Error
from meshd.script.snapshot.entries import AT_SNAPSHOT, SINCE, Change, Entry


class Undo:
    def __init__(self) -> None:
        self.aside: Path | None = None
        self._count = 0
        self._strangers: list[tuple[Path, Path]] = []  # each where it is now, and where it was

    def take_back(self, folder: Path) -> None:
        """`folder` has the journals."""
        since = sorted(_entries(folder, SINCE))
        for entry in since:
            if entry.change == Change.IRREVERSIBLE:
                raise Error(_cannot_undo(entry, entry.other.decode()))
        for entry in [*reversed(since), *_entries(folder, AT_SNAPSHOT)]:
            try:
                self._undo(entry, _path(entry.path), _path(entry.other))
            except OSError as error:
                raise Error(_cannot_undo(entry, error.strerror or str(error))) from None
        copies = (it.other for it in since if it.change in (Change.OVERWRITTEN, Change.REMOVED))
        for used in (*map(_path, copies), *folder.glob(f"*{SINCE.decode()}")):
            used.unlink(missing_ok=True)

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
        self.aside = self.aside or Path(tempfile.mkdtemp(prefix="meshd-set-aside-"))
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


def _cannot_undo(entry: Entry, reason: str) -> str:
    return (
        f"cannot recover: the script has changed {os.fsdecode(entry.path)} since its last "
        f"snapshot, and that cannot be undone ({reason})"
    )
