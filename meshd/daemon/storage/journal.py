"""A group's journal: the batches that its core has asked to append, in numbered segments.

Nothing is written after a record that may be torn: a restart or a failed write begins a new
segment. A batch names the last task before it, so a reader notices any that are missing.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash
from msgspec import msgpack

from meshd.core.journal import Batch, Progress, progress_of
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error

VERSION = 1
SUFFIX = ".journal"
SEGMENT_BYTES = 4 << 20  # a segment ends with the record that takes it past this

_MAGIC = b"meshdjnl"
_HEAD = struct.Struct("<8s16sII")  # the magic, the checksum, the version and the body's length
_CHECKED_FROM = 24  # the checksum covers the rest of the record, and is seeded with its offset


def encode_record(batch: Batch, offset: int) -> bytes:
    """The offset tells a record from a copy of one inside a request's body."""
    record = bytearray(_HEAD.size)
    msgpack.Encoder().encode_into(batch, record, _HEAD.size)
    _HEAD.pack_into(record, 0, _MAGIC, b"", VERSION, len(record) - _HEAD.size)
    record[len(_MAGIC) : _CHECKED_FROM] = _checksum(memoryview(record), offset)
    return bytes(record)


def _checksum(record: memoryview, offset: int) -> bytes:
    return xxhash.xxh3_128_digest(record[_CHECKED_FROM:], seed=offset)


def _read_records(path: Path, warn: Callable[[str], None]) -> Iterator[Batch]:
    data, offset = path.read_bytes(), 0
    while offset < len(data):
        if record := _sound_record(data, offset):
            if (version := _HEAD.unpack_from(record)[2]) != VERSION:
                raise Error(
                    f"{path} has format version {version}, and this meshd reads {VERSION}; "
                    "upgrade meshd"
                )
            yield msgpack.decode(record[_HEAD.size :], type=Batch)
            offset += len(record)
            continue
        start = offset
        while (offset := data.find(_MAGIC, offset + 1)) > 0 and not _sound_record(data, offset):
            pass
        if offset < 0:
            warn(f"passing over the torn last record of {path}")
            return
        warn(f"passing over the damaged bytes {start} to {offset} of {path}")


def _sound_record(data: bytes, offset: int) -> memoryview | None:
    if offset + _HEAD.size > len(data):
        return None
    _, checksum, _, length = _HEAD.unpack_from(data, offset)
    record = memoryview(data)[offset : offset + _HEAD.size + length]
    return record if checksum == _checksum(record, offset) else None


@dataclass
class _Segment:
    path: Path
    last_task: int = 0  # the highest serial number that it may hold


class Journal:
    """Its methods wait for the disk, and raise OSError. Call one at a time."""

    def __init__(self, folder: Path, disk: Disk) -> None:
        self.folder = folder
        self._disk = disk
        self._segments: list[_Segment] = []
        self._newest_sound: _Segment | None = None  # it has the group's step, so it must stay
        self._end = 0  # of the last segment, or 0 if the next record begins a new one
        self._next_number = 0
        self._needless_up_to = 0

    def read(self, warn: Callable[[str], None]) -> tuple[Progress, bool]:
        """Returns what was acknowledged, and whether the group was running."""
        batches = []
        for path in sorted(self.folder.glob(f"{'[0-9]' * 12}{SUFFIX}")):
            self._disk.sync(path)  # a daemon that was killed may not have
            self._segments.append(segment := _Segment(path))
            self._next_number = int(path.stem) + 1
            for batch in _read_records(path, warn):
                batches.append(batch)
                self._note(segment, batch)
        if not batches:
            raise Error(f"its journal is missing from {self.folder}, or is damaged throughout")
        self._disk.sync(self.folder)
        return progress_of(batches), batches[-1].running

    def _note(self, segment: _Segment, batch: Batch) -> None:
        segment.last_task = max([segment.last_task, *(entry.serial for entry in batch.tasks)])
        self._newest_sound = segment

    def append(self, batch: Batch) -> None:
        offset, self._end = self._end, 0
        if offset:
            segment = self._segments[-1]
        else:
            self._disk.make_folder(self.folder)
            segment = _Segment(self.folder / f"{self._next_number:012d}{SUFFIX}")
            self._next_number += 1
        try:
            self._disk.append(segment.path, record := encode_record(batch, offset), offset)
        except OSError:
            if not offset:  # or a full disk would gather an empty file for each attempt
                segment.path.unlink(missing_ok=True)
            raise
        if not offset:
            self._segments.append(segment)
        self._note(segment, batch)
        if offset + len(record) < SEGMENT_BYTES:
            self._end = offset + len(record)
        if not offset:
            self.trim(self._needless_up_to)

    def trim(self, serial: int) -> None:
        """Every checkpoint holds the tasks up to this one."""
        self._needless_up_to = serial
        for segment in self._segments.copy():
            if segment is self._newest_sound:
                break
            if segment.last_task <= serial:
                self._segments.remove(segment)
                segment.path.unlink(missing_ok=True)

    @property
    def intact(self) -> bool:
        """Unlike the others, this may be asked at any time."""
        return all(it.path.exists() or it not in self._segments for it in self._segments.copy())

    def start_over(self) -> None:
        """After files were deleted. What is left still counts as far as it has no gap."""
        self._segments = [segment for segment in self._segments if segment.path.exists()]
        self._newest_sound, self._end = None, 0
