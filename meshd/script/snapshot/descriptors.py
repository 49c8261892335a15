"""What a fork shares with its parent and does not copy: open files, pipes, sockets and mappings."""

import fcntl
import io
import os
import select
import socket
import stat
import termios
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from meshd import native
from meshd.script.snapshot.changes import journal
from meshd.script.snapshot.entries import Change

MAX_COPIED_BYTES = 256 << 20  # of what can be written in place, at each snapshot
_DELETED = b" (deleted)"
_OUR_MEMORY = b"/memfd:meshd "


class Obstacle(Exception):
    """A snapshot taken now would wake wrongly."""


class _File(NamedTuple):
    fd: int
    path: bytes | None  # None if it has no name
    inode: int
    offset: int
    contents: bytes | None  # of one without a name, if it can be written


class Descriptors:
    """The process's, as they are at one moment."""

    def __init__(self, ours: Iterable[int], streams: dict[int, int]) -> None:
        """`streams` has the inodes of the daemon's pipes, each with its standard descriptor."""
        self.written: list[tuple[Change, bytes, int]] = []  # for the daemon to put back
        self._streams: dict[int, int] = {}
        self._files: list[_File] = []
        self._sockets: list[int] = []
        self._pipes: defaultdict[int, list[int]] = defaultdict(list)  # by inode
        self._memory: list[tuple[memoryview, bytes]] = []
        self._copied_bytes = 0
        self._appenders = {io.FileIO.fileno(it) for it in journal.appenders if not it.closed}
        self._watched = {io.FileIO.fileno(it) for it in journal.watched if not it.closed}
        self._folder = os.readlink(b"/proc/self/cwd")
        for fd in set(map(int, os.listdir("/proc/self/fd"))).difference(ours):
            try:
                path, found = os.readlink(b"/proc/self/fd/%d" % fd), os.fstat(fd)
            except FileNotFoundError:  # the listing's own
                continue
            if stat.S_ISFIFO(found.st_mode) and found.st_ino in streams:
                self._streams[fd] = streams[found.st_ino]
            elif not path.startswith(_OUR_MEMORY):
                self._add(fd, path, found)
        for fds in self._pipes.values():
            _check_pipe(fds)
        self._add_mappings()

    def _add(self, fd: int, path: bytes, found: os.stat_result) -> None:
        if stat.S_ISSOCK(found.st_mode):
            self._sockets.append(fd)
        elif stat.S_ISFIFO(found.st_mode):
            self._pipes[found.st_ino].append(fd)
        elif path.startswith(b"anon_inode:"):
            raise Obstacle(f"an open {path[11:].decode().strip('[]')} descriptor")
        elif stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
            self._add_file(fd, path, found)

    def _add_file(self, fd: int, path: bytes, found: os.stat_result) -> None:
        flags, contents = fcntl.fcntl(fd, fcntl.F_GETFL), None
        if flags & os.O_PATH or path.startswith((b"/proc/", b"/sys/")):
            return
        with open(f"/proc/self/fdinfo/{fd}", "rb") as facts:
            if b"\nlock:" in facts.read():
                raise Obstacle(f"a lock on {os.fsdecode(path)}")
        offset = os.lseek(fd, 0, os.SEEK_CUR)
        if flags & os.O_ACCMODE == os.O_RDONLY or fd in self._appenders:
            pass
        elif not found.st_nlink:
            self._count(found.st_size, path)
            with open(f"/proc/self/fd/{fd}", "rb") as file:
                contents = file.read()
        elif flags & os.O_APPEND or (fd in self._watched and offset >= found.st_size):
            self.written.append((Change.EXTENDED, path, found.st_size))
        else:
            self._add_written_in_place(path)
        name = path if found.st_nlink else None
        self._files.append(_File(fd, name, found.st_ino, offset, contents))

    def _add_written_in_place(self, path: bytes) -> None:
        if (entry := (Change.OVERWRITTEN, path, 0)) not in self.written:
            self._count(os.path.getsize(path), path)
            self.written.append(entry)

    def _add_mappings(self) -> None:
        with open("/proc/self/maps", "rb") as maps:
            shared = [line for line in maps.read().split(b"\n") if b" rw-s " in line]
        for line in shared:
            span, _, _, _, _, *name = line.split(None, 5)
            path = name[0] if name else b"shared memory"
            if path.startswith(_OUR_MEMORY):
                continue
            if not path.endswith(_DELETED) and os.path.isfile(path):
                self._add_written_in_place(path)
                continue
            start, end = (int(address, 16) for address in span.split(b"-"))
            self._count(end - start, path)
            view = memoryview(native.Memory()._point_at(None, start, end - start, False))
            with open("/proc/self/mem", "rb", buffering=0) as memory:  # it never raises SIGBUS
                self._memory.append((view, os.pread(memory.fileno(), end - start, start)))

    def _count(self, size: int, path: bytes) -> None:
        self._copied_bytes += size
        if self._copied_bytes > MAX_COPIED_BYTES:
            raise Obstacle(
                f"{os.fsdecode(path)}, which can be written in place, and is past the "
                f"{MAX_COPIED_BYTES >> 20} MiB that a snapshot copies"
            )

    def let_go(self) -> None:
        """In the frozen copy, which must not keep a connection or a pipe from ending."""
        near, far = socket.socketpair()
        far.close()
        with near, open(os.devnull, "r+b") as nowhere:
            for fd in self._sockets:
                _replace(fd, near.fileno())
            for fd in self._streams:
                _replace(fd, nowhere.fileno())
        self._renew_pipes()

    def restore(self, streams: list[int]) -> None:
        """In a woken copy, once the daemon has put the files back."""
        for fd, standard in self._streams.items():
            _replace(fd, streams[standard])
        self._renew_pipes()
        with suppress(FileNotFoundError):  # it had been removed by then
            os.chdir(self._folder)  # it may have been removed since, and made again
        for file in self._files:
            if file.path and os.path.exists(file.path) and os.stat(file.path).st_ino != file.inode:
                again = os.open(file.path, fcntl.fcntl(file.fd, fcntl.F_GETFL))
                _replace(file.fd, again)  # it was removed, and has come back as a copy
                os.close(again)
            if file.contents is not None:
                with open(f"/proc/self/fd/{file.fd}", "r+b") as nameless:
                    nameless.write(file.contents)
                    nameless.truncate()
            os.lseek(file.fd, file.offset, os.SEEK_SET)
        for view, contents in self._memory:
            view[: len(contents)] = contents

    def _renew_pipes(self) -> None:
        for fds in self._pipes.values():
            ends = os.pipe()
            for fd in fds:
                is_blocking = os.get_blocking(fd)
                _replace(fd, ends[_is_for_writing(fd)])
                os.set_blocking(fd, is_blocking)
            for end in ends:
                os.close(end)


def _is_for_writing(fd: int) -> bool:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def _check_pipe(fds: list[int]) -> None:
    """It must be empty, and its other end must be ours or closed."""
    watch = select.poll()
    watch.register(fds[0], 0)
    is_private = len(set(map(_is_for_writing, fds))) == 2 or watch.poll(0)
    if not is_private or any(fcntl.ioctl(fds[0], termios.FIONREAD, bytes(4))):
        raise Obstacle("a pipe that is in use")


def _replace(fd: int, by: int) -> None:
    os.dup2(by, fd, os.get_inheritable(fd))
