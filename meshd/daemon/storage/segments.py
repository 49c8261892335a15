"""Records with checksums, appended to the numbered *segments* of a folder.

Nothing is written after a record that may be torn: a restart or a failed write begins a new
segment. A reader passes over whatever is damaged.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash
from msgspec import msgpack

from meshd.daemon.storage.disk import Disk
from meshd.errors import Error

SUFFIX = ".journal"
SEGMENT_BYTES = 4 << 20  # a segment ends with the write that takes it past this

_MAGIC = b"meshdjnl"
_HEAD = struct.Struct("<8s16sII")  # the magic, the checksum, the version and the body's length
_CHECKED_FROM = 24  # the checksum covers the rest of the record, and is seeded with its offset


class Location(NamedTuple):
    segment: int
    offset: int


def encode_record(body: object, offset: int, version: int = 1) -> bytes:
    """The offset tells a record from a copy of one inside a request's body."""
    record = bytearray(_HEAD.size)
    msgpack.Encoder().encode_into(body, record, _HEAD.size)
    _HEAD.pack_into(record, 0, _MAGIC, b"", version, len(record) - _HEAD.size)
    record[len(_MAGIC) : _CHECKED_FROM] = _checksum(memoryview(record), offset)
    return bytes(record)


def _checksum(record: memoryview, offset: int) -> bytes:
    return xxhash.xxh3_128_digest(record[_CHECKED_FROM:], seed=offset)


def _sound_record(data: bytes, offset: int) -> memoryview | None:
    if offset + _HEAD.size > len(data):
        return None
    _, checksum, _, length = _HEAD.unpack_from(data, offset)
    record = memoryview(data)[offset : offset + _HEAD.size + length]
    return record if checksum == _checksum(record, offset) else None


class Segments:
    """Its methods wait for the disk, and raise OSError. Only `body_at` may be called beside
    another."""

    def __init__(self, folder: Path, disk: Disk, *, is_durable: bool = True) -> None:
        self.folder = folder
        self.paths: dict[int, Path] = {}  # by number, oldest first
        self._disk = disk
        self._is_durable = is_durable
        self._end = 0  # of the last segment, or 0 if the next record begins a new one
        self._next_number = 0

    def read(
        self, newest_version: int, warn: Callable[[str], None]
    ) -> Iterator[tuple[Location, memoryview]]:
        for path in sorted(self.folder.glob(f"{'[0-9]' * 12}{SUFFIX}")):
            self._disk.sync(path)  # a daemon that was killed may not have
            self.paths[number := int(path.stem)] = path
            self._next_number = number + 1
            for offset, record in _read_records(path, warn):
                if (version := _HEAD.unpack_from(record)[2]) not in range(1, newest_version + 1):
                    raise Error(
                        f"{path} has format version {version}, and this meshd reads up to "
                        f"{newest_version}; upgrade meshd"
                    )
                yield Location(number, offset), record[_HEAD.size :]
        if self.paths:
            self._disk.sync(self.folder)

    def body_at(self, location: Location) -> memoryview:
        with (path := self._path_of(location.segment)).open("rb") as file:
            file.seek(location.offset)
            head = file.read(_HEAD.size).ljust(_HEAD.size)
            _, checksum, _, length = _HEAD.unpack(head)
            record = memoryview(head + file.read(min(length, path.stat().st_size)))
        if checksum != _checksum(record, location.offset):
            raise Error(f"{path} is damaged at byte {location.offset}")
        return record[_HEAD.size :]

    def _path_of(self, number: int) -> Path:
        return self.folder / f"{number:012d}{SUFFIX}"

    def append(self, bodies: Iterable[object], version: int = 1) -> list[Location]:
        """All of them in one write."""
        start, self._end = self._end, 0
        if not start:
            self._disk.make_folder(self.folder)
            self._next_number += 1
        number, data, locations = self._next_number - 1, bytearray(), []
        for body in bodies:
            locations.append(Location(number, start + len(data)))
            data += encode_record(body, start + len(data), version)
        path = self._path_of(number)
        try:
            self._disk.append(path, data, start, syncs=self._is_durable)
        except OSError:
            if not start:  # or a full disk would gather an empty file for each attempt
                path.unlink(missing_ok=True)
            raise
        self.paths[number] = path
        if start + len(data) < SEGMENT_BYTES:
            self._end = start + len(data)
        return locations

    def remove(self, number: int) -> None:
        self.paths.pop(number).unlink(missing_ok=True)

    @property
    def intact(self) -> bool:
        """This may be asked at any time."""
        return all(it.exists() or at not in self.paths for at, it in self.paths.copy().items())

    @property
    def seems_intact(self) -> bool:
        """By its oldest and its newest segment, for a folder that has thousands."""
        ends = (next(iter(self.paths), None), next(reversed(self.paths), None))
        return all(self.paths[number].exists() for number in ends if number is not None)

    def start_over(self) -> None:
        """After files were deleted."""
        self.paths = {number: path for number, path in self.paths.items() if path.exists()}
        self._end = 0


def _read_records(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, memoryview]]:
    data, offset = path.read_bytes(), 0
    while offset < len(data):
        if record := _sound_record(data, offset):
            yield offset, record
            offset += len(record)
            continue
        start = offset
        while (offset := data.find(_MAGIC, offset + 1)) > 0 and not _sound_record(data, offset):
            pass
        if offset < 0:
            warn(f"passing over the torn last record of {path}")
            return
        warn(f"passing over the damaged bytes {start} to {offset} of {path}")
