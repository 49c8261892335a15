"""`--tensorboard`: a run's curves as event files, written as they are committed.

A file is a row of TFRecords, each of which is an `Event` in protobuf's encoding. Scalars need only
six of its fields, which is less than TensorBoard's own writer and its dependencies would cost.
"""

import os
import struct
import time
from array import array
from functools import cache
from pathlib import Path

import trio

from meshd import limits
from meshd.cli.output import complain
from meshd.core.commits import Commit
from meshd.daemon.driver import Driver
from meshd.daemon.service import Daemon
from meshd.daemon.storage.disk import make_output_folder
from meshd.errors import InputError

_WRITE_S = 1.0


class EventFiles:
    """Rank 0's is in the folder itself. Another rank has one, in `rank-N`, for its own values."""

    def __init__(self, folder: Path) -> None:
        make_output_folder(folder)
        self._folder = folder
        self._name = f"events.out.tfevents.{int(time.time())}.meshd.{os.getpid()}"
        self._began_s = time.time()
        self._written: dict[tuple[int, str], int] = {}  # the last step, by rank and name
        self._unwritten: dict[int, bytearray] = {0: bytearray()}  # by rank
        self._commit: Commit | None = None
        try:
            self._flush()
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None

    async def follow(self, daemon: Daemon) -> None:
        is_sound = True
        while is_sound:
            try:
                await trio.sleep(_WRITE_S)
            finally:  # so also at the end
                is_sound = self._write([it.driver for it in daemon.registry.entries.values()])

    def _write(self, drivers: list[Driver]) -> bool:
        for driver in drivers:
            if not (commit := driver.group.commit):
                self._sample(driver)
            elif commit is not self._commit:
                self._take_curves(commit)
        try:
            self._flush()
        except OSError as error:
            complain(f"no more events go to {self._folder}: {limits.explain(error)}")
            return False
        return True

    def _take_curves(self, commit: Commit) -> None:
        self._commit, first = commit, commit.snapshots[0].curves
        for rank, snapshot in enumerate(commit.snapshots):
            for name, curve in snapshot.curves.items():
                is_shared = rank and name in first and first[name].values == curve.values
                if is_shared and (rank, name) not in self._written:
                    continue
                points, after = curve.points(), self._written.get((rank, name), -1)
                began_s = time.time() - points[-1].seconds
                for step, value, seconds in points:
                    if step > after:
                        self._add(rank, name, step, value, began_s + seconds)

    def _sample(self, driver: Driver) -> None:
        """A script or a job has no curves. Its step is its count of calls or tasks."""
        status, now_s = driver.status(), time.time()
        step = status.step if status.script else int(driver.group.tasks_done)
        scalars = dict(status.metrics)
        if status.script:
            scalars |= {"meshd/calls": step, "meshd/recoveries": status.recoveries}
            scalars |= {
                f"meshd/seconds waited/rank {it.rank}": it.round_wait_s for it in status.members
            }
        for name, value in scalars.items():
            if step > self._written.get((0, name), -1):
                self._add(0, name, step, value, now_s)

    def _add(self, rank: int, name: str, step: int, value: float, at_s: float) -> None:
        scalar = _field(1, name.encode()) + b"\x15" + array("f", [value]).tobytes()
        event = _time(at_s) + b"\x10" + _varint(step) + _field(5, _field(1, scalar))
        self._unwritten.setdefault(rank, bytearray()).extend(_record(event))
        self._written[rank, name] = step

    def _flush(self) -> None:
        while self._unwritten:
            rank, data = self._unwritten.popitem()
            (folder := self._folder / (f"rank-{rank}" if rank else "")).mkdir(exist_ok=True)
            with (folder / self._name).open("ab") as file:
                if not file.tell():
                    file.write(_record(_time(self._began_s) + _field(3, b"brain.Event:2")))
                file.write(data)


def _time(at_s: float) -> bytes:
    return b"\x09" + struct.pack("<d", at_s)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, with TFRecord's mask."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc
