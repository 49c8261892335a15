"""A simulated host's disk: real files, which take virtual time, and can fill up or lose power."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import trio

from meshd.daemon.storage.disk import Disk, Result
from meshd.sim.plan import FaultKind, Point
from meshd.sim.world.world import HostLife, World

_DISK_S = 0.002


class SimulatedDisk(Disk):
    def __init__(self, world: World, life: HostLife) -> None:
        self._world = world
        self._life = life
        self._unsynced: dict[Path, int] = {}  # each file's size before it was appended to
        life.on_power_off = self._lose_unsynced

    async def offload(self, chore: Callable[[], Result]) -> Result:
        self._reach(Point.BEFORE_WRITE)
        await trio.sleep(self._world.stretch(_DISK_S))
        result = chore()
        self._reach(Point.AFTER_WRITE)
        await trio.lowlevel.checkpoint()
        return result

    def _reach(self, point: Point) -> None:
        if self._life.alive and (fault := self._world.spring(point)):
            self._world.strike(fault, None)

    @contextmanager
    def replacing(self, path: Path, partial: Path) -> Iterator[BinaryIO]:
        fault = self._world.spring(Point.CHECKPOINT) if path.suffix == ".npz" else None
        with super().replacing(path, partial) as file:
            yield file
            if fault and fault.kind is FaultKind.TORN_WRITE and not path.exists():
                # Worse than any sound file system: the name lands, and half of the bytes.
                file.flush()
                path.write_bytes(partial.read_bytes()[: file.tell() // 2])
            if fault:
                self._world.strike(fault, None)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def append(self, path: Path, data: bytes | bytearray, at: int, *, syncs: bool = True) -> None:
        fault = self._world.spring(Point.JOURNAL) if self._life.alive and syncs else None
        self._unsynced.setdefault(path, at)
        if not fault:
            super().append(path, data, at, syncs=syncs)
            return
        kept = len(data) * 3 // 4  # the file has its new size, and only some of the new bytes
        super().append(path, data[:kept].ljust(len(data), b"\0"), at)
        self._world.strike(fault, None)

    def sync(self, path: Path) -> None:
        self._unsynced.pop(path, None)

    def _lose_unsynced(self) -> None:
        for path, size_bytes in self._unsynced.items():
            with suppress(FileNotFoundError):
                os.truncate(path, size_bytes)
