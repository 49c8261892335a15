"""Notes what a script is about to do to files, so that a recovery can take it back.

Python's audit events tell of opening, creating, renaming and removing. They do not tell of writes,
so the files that `open` gives for appending note their own: a log may be shared with other
programs.
"""

import builtins
import io
import marshal
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import update_wrapper
from typing import Any
from zlib import crc32

from meshd.script.snapshot.entries import (
    AT_SNAPSHOT,
    SINCE,
    TO_FORGET,
    Change,
    Entry,
    journal_folder,
)

MAX_KEPT_BYTES = 8 << 30  # of copies, for one rank and snapshot
MAX_ENTRIES = 1_000_000
_HEAD_BYTES = 32
_NOT_FILES = b"/dev/", b"/proc/", b"/sys/"


class Journal:
    fd = -1

    def __init__(self) -> None:
        self.on_first_change: Callable[[], None] = lambda: None
        self.watched: weakref.WeakSet[io.FileIO] = weakref.WeakSet()  # they note going back
        self.appenders: weakref.WeakSet[io.FileIO] = weakref.WeakSet()  # they note their writes
        self._thread = threading.local()

    def begin(self, run_folder: bytes, snapshot: int, rank: int) -> None:
        self._folder = folder = journal_folder(run_folder, snapshot)
        self._run_folder, self._rank = run_folder, rank
        self._created: set[bytes] = set()  # what is at these paths is new, and needs no copy
        self._kept: set[bytes] = set()  # the files whose contents have been copied
        self._to_forget = os.path.join(folder, TO_FORGET)
        self._kept_bytes = self._entries = self._forgotten_bytes = 0
        self._is_irreversible = False
        with self.looking_away():
            old, self.fd = self.fd, _open_to_append(folder, rank, SINCE)
        if old >= 0:
            os.close(old)

    def install(self) -> dict[str, Callable[..., object]]:
        builtins.open = io.open = _Open(self)
        return self.handlers()

    def handlers(self) -> dict[str, Callable[..., object]]:
        """One for each audit event."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.truncate": lambda path, length: self._overwriting(path),
            "os.mkdir": lambda path, mode, folder: self._creating(_name_at(path, folder)),
            "os.symlink": lambda target, path, folder: self._creating(_name_at(path, folder)),
            "os.link": lambda target, path, _, folder: self._linking(_name_at(path, folder)),
            "os.remove": lambda path, folder: self._removing(_name_at(path, folder)),
            "os.rmdir": lambda path, folder: self._removing(_name_at(path, folder)),
            "os.rename": self._renaming,
            "sqlite3.connect": self._connecting,
        }
        return {event: self._unless_ours(handler) for event, handler in handlers.items()}

    def _unless_ours(self, handler: Callable[..., None]) -> Callable[..., None]:
        def handle(*arguments: Any) -> None:
            if not getattr(self._thread, "is_looking_away", False):
                # What cannot be looked at cannot be changed either, and the script will hear so.
                with self.looking_away(), suppress(OSError, ValueError, TypeError):
                    handler(*arguments)

        return handle

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        before = getattr(self._thread, "is_looking_away", False)
        self._thread.is_looking_away = True
        try:
            yield
        finally:
            self._thread.is_looking_away = before

    # Events.

    def _opening(self, path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, int) or flags & os.O_ACCMODE == os.O_RDONLY:
            return
        path = os.path.realpath(os.fsencode(path))
        notes_its_writes = getattr(self._thread, "opens_appender", False)
        if not os.path.exists(path):
            if flags & os.O_CREAT and notes_its_writes:
                self.note(Change.CREATED_TO_APPEND, path)
                self._have_all_forget(path)
            elif flags & os.O_CREAT:
                self._creating(path)
        elif flags & os.O_EXCL or notes_its_writes or not os.path.isfile(path):
            pass
        elif flags & os.O_APPEND and not flags & os.O_TRUNC:
            self.note(Change.EXTENDED, path, size=os.path.getsize(path))
        else:
            self._overwriting(path)

    def _connecting(self, database: Any) -> None:
        name = os.fsencode(database)
        if name.startswith(b"file:"):
            name = b"" if b"mode=ro" in name else name[5:].partition(b"?")[0]
        if name not in (b"", b":memory:"):
            for suffix in (b"", b"-journal", b"-wal", b"-shm"):
                self._overwriting(name + suffix)

    def before_unseen_write(self, path: Any) -> None:
        self._unless_ours(self._overwriting)(path)

    def _overwriting(self, path: Any) -> None:
        path = os.path.realpath(f"/proc/self/fd/{path}" if isinstance(path, int) else path)
        if not os.path.exists(path := os.fsencode(path)):
            self._creating(path)
        self._forget_as_told()
        is_covered = path in self._created or path in self._kept or not self._matters(path)
        if not is_covered and os.path.isfile(path) and os.access(path, os.W_OK):
            self._keep(Change.OVERWRITTEN, path)
            self._kept.add(path)

    def _creating(self, path: bytes) -> None:
        if not os.path.lexists(path):  # each time, since another rank may have removed it
            self.note(Change.CREATED, path)
            self._created.add(path)

    def _linking(self, path: bytes) -> None:
        self._creating(path)
        self._have_all_forget(path)

    def _removing(self, path: bytes) -> None:
        if not self._matters(path):
            return
        self._forget_as_told()
        self._kept.discard(path)
        is_new = path in self._created
        if stat.S_ISDIR(mode := os.lstat(path).st_mode):
            change = Change.REMOVED_NEW_FOLDER if is_new else Change.REMOVED_FOLDER
            self.note(change, path, size=stat.S_IMODE(mode))
        elif not is_new and (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            self._keep(Change.REMOVED, path)

    def _renaming(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        source, target = _name_at(source, source_folder), _name_at(target, target_folder)
        found = os.lstat(source)
        if os.path.lexists(target):
            self._removing(target)
        self._forget_as_told()
        is_folder = stat.S_ISDIR(found.st_mode)
        if source in self._created and not is_folder and not os.path.isdir(target):
            self.note(Change.CREATED, target)  # it is undone first, and then the removal is
            self._created.add(target)  # so that saving again and again keeps one copy
        else:
            self.note(Change.RENAMED, source, target, found.st_ino)
            for path in source, target:
                self._have_all_forget(path + b"/" if is_folder else path)

    # A path that one rank takes for new or copied may get an old file, when any rank renames or
    # links one, or lines from another program, once it is a log. Its next change then needs a copy.

    def _have_all_forget(self, path: bytes) -> None:
        """A folder's path ends with a slash."""
        if self._matters(path):
            with io.FileIO(self._to_forget, "a") as file:
                file.write(path + b"\0")

    def _forget_as_told(self) -> None:
        with suppress(FileNotFoundError), io.FileIO(self._to_forget) as file:
            file.seek(self._forgotten_bytes)
            for path in file.read().split(b"\0")[:-1]:
                self._forgotten_bytes += len(path) + 1
                for known in self._created, self._kept:
                    if path.endswith(b"/"):
                        known.clear()
                    known.discard(path)

    # Writing.

    def _matters(self, path: bytes) -> bool:
        is_a_device = path.startswith(_NOT_FILES) and not path.startswith(b"/dev/shm/")
        is_ours = path.startswith(self._run_folder) or b"/__pycache__" in path
        return not (is_a_device or is_ours or self._is_irreversible)

    def note(
        self, change: Change, path: bytes, other: bytes = b"", size: int = 0, length: int = 0,
        checksum: int = 0,
    ) -> None:  # fmt: skip
        if not self._matters(path):
            return
        if not self._entries:
            self.on_first_change()
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            change, other = Change.IRREVERSIBLE, b"more than %d changes came before" % MAX_ENTRIES
        self._is_irreversible = change is Change.IRREVERSIBLE
        write_entry(
            self.fd, Entry(time.monotonic_ns(), change, path, other, size, length, checksum)
        )

    def _keep(self, change: Change, path: bytes) -> None:
        try:
            self._kept_bytes += os.lstat(path).st_size
            if self._kept_bytes > MAX_KEPT_BYTES:
                raise OSError(0, f"copies of at most {MAX_KEPT_BYTES >> 30} GiB are kept")
            copy = keep_copy(path, self._folder, may_link=change is Change.REMOVED)
        except FileNotFoundError:
            return  # another rank has just removed it
        except OSError as error:
            change, copy = Change.IRREVERSIBLE, f"no copy was kept: {error.strerror}".encode()
        self.note(change, path, copy)

    def note_open_files(self, snapshot: int, files: list[tuple[Change, bytes, int]]) -> None:
        """For the snapshot that is being taken: these may be written to with no event."""
        folder = journal_folder(self._run_folder, snapshot)
        fd = _open_to_append(folder, self._rank, AT_SNAPSHOT)
        try:
            for change, path, size in files:
                copy = keep_copy(path, folder) if change is Change.OVERWRITTEN else b""
                write_entry(fd, Entry(0, change, path, copy, size))
        finally:
            os.close(fd)

    def watch(self, raw: io.FileIO) -> None:
        """Have a file tell of what no audit event does. It is referred to weakly, since scripts
        count on a dropped file being closed."""
        find: Callable[[], Any] = weakref.ref(raw)
        fd = raw.fileno()
        name = b"/proc/self/fd/%d" % fd

        def write(data: Any) -> int | None:
            if (file := find()) in self.appenders and not file.closed:
                view, size = memoryview(data).cast("B"), os.fstat(fd).st_size
                head, path = bytes(view[:_HEAD_BYTES]), os.readlink(name)
                self.note(Change.APPENDED, path, head, size, len(view), crc32(view))
            return io.FileIO.write(file, data)

        def fileno() -> int:
            if (file := find()) in self.appenders and not file.closed:
                self.appenders.discard(file)  # anybody may write to it now
                self.note(Change.EXTENDED, os.readlink(name), size=os.fstat(fd).st_size)
            return io.FileIO.fileno(file)

        def truncate(size: int | None = None) -> int:
            self.before_unseen_write(fd)
            return io.FileIO.truncate(find(), size)

        def seek(offset: int, whence: int = os.SEEK_SET) -> int:
            if (position := io.FileIO.seek(find(), offset, whence)) < os.fstat(fd).st_size:
                self.before_unseen_write(fd)
            return position

        if stat.S_ISREG(os.fstat(fd).st_mode):
            self.watched.add(raw)
            if "a" in raw.mode:
                self.appenders.add(raw)
                vars(raw).update(write=write, fileno=fileno, truncate=truncate)
            else:
                vars(raw).update(seek=seek, truncate=truncate)


class _Open:
    """Stands in for `open`. A function would become a method where a class refers to it."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._open = journal, io.open
        update_wrapper(self, io.open)

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: Any = "r", *more: Any, **options: Any) -> Any:
        adds = isinstance(mode, str) and ("a" in mode or not {"r", "+"} & set(mode))
        if not adds or isinstance(file, int):
            return self._open(file, mode, *more, **options)
        self._journal._thread.opens_appender = "a" in mode
        try:
            opened = self._open(file, mode, *more, **options)
        finally:
            self._journal._thread.opens_appender = False
        buffer: Any = getattr(opened, "buffer", opened)
        self._journal.watch(getattr(buffer, "raw", buffer))
        return opened


def _name_at(path: Any, folder_fd: int | None) -> bytes:
    """Its folder is resolved, and its last part is not."""
    base = b"/proc/self/fd/%d" % folder_fd if folder_fd is not None and folder_fd >= 0 else b""
    folder, name = os.path.split(os.path.join(base, os.fsencode(path)).rstrip(b"/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _open_to_append(folder: bytes, rank: int, suffix: bytes) -> int:
    os.makedirs(folder, 0o700, exist_ok=True)
    path = os.path.join(folder, b"%d%s" % (rank, suffix))
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def write_entry(fd: int, entry: Entry) -> None:
    os.write(fd, marshal.dumps((entry.time_ns, int(entry.change), *entry[2:]), 4))


def keep_copy(path: bytes, folder: bytes, *, may_link: bool = False) -> bytes:
    import shutil

    copy = os.path.join(folder, os.urandom(8).hex().encode())
    with suppress(OSError):  # it may be on another file system
        if may_link:
            os.link(path, copy, follow_symlinks=False)
            return copy
    shutil.copy2(path, copy, follow_symlinks=False)
    return copy


journal = Journal()
