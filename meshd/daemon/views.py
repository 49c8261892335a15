"""Reading a group's view from outside."""

import struct
from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.group import Group
from meshd.core.status import State
from meshd.daemon.buffers import Buffers
from meshd.daemon.crew import Crew
from meshd.errors import Code, Error, InputError
from meshd.mailbox.region import Region, write_from
from meshd.mailbox.view import MAX_COPY_BYTES, Array, ViewCopy
from meshd.text import name_bytes, suggest
from meshd.worker.messages import Snapshot

MAX_READ_BYTES = 1 << 30
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class ArrayCopy:
    step: int
    dtype: str
    shape: tuple[int, ...]
    values: bytearray


@dataclass(frozen=True)
class _Source:
    step: int
    arrays: tuple[Array, ...]
    region: Region
    size_bytes: int


class Views:
    def __init__(self, group: Group, crew: Crew, buffers: Buffers) -> None:
        self.has_readers = False
        self._group = group
        self._crew = crew
        self._buffers = buffers
        self._name = group.spec.name
        self._copy: ViewCopy | None = None
        self._copied_at: object = None

    def _live(self, rank: int) -> _Source | None:
        crew = self._crew
        if rank not in crew.mailboxes or rank not in crew.arrays:
            return None
        region = crew.mailboxes[rank].view
        return _Source(0, crew.arrays[rank], region, crew.view_bytes[rank])

    def _source(self, rank: int, *, live: bool = False) -> _Source:
        """The last commit if there is one. Even if asked for, a view being rebuilt is not live."""
        if not 0 <= rank < (size := self._group.spec.size):
            raise InputError(f"{self._name} has ranks 0 to {size - 1}, not {rank}", Code.NOT_FOUND)
        commit, rebuilding = self._group.commit, self._group.state is State.RECOVERING
        if (not commit or (live and not rebuilding)) and (source := self._live(rank)):
            return source
        if not commit:
            raise Error(f"{self._name} is {self._group.state}, and has no commit to read")
        saved = commit.snapshots[rank]
        region = self._buffers.get(commit.buffer, rank)
        return _Source(saved.step, saved.arrays, region, saved.view_bytes)

    def get(self, name: str, rank: int) -> ArrayCopy:
        source = self._source(rank)
        by_name = {array.name: array for array in source.arrays}
        if not (array := by_name.get(name)):
            hint = suggest(name, by_name)
            raise InputError(f"{self._name} has no array {name[:80]!r}; {hint}", Code.NOT_FOUND)
        data = self._read(source, array.offset, array.size_bytes)
        return ArrayCopy(source.step, array.dtype, array.shape, data)

    def peek(self, offset: int, length: int, rank: int) -> bytearray:
        return self._read(self._source(rank, live=True), offset, length)

    def _read(self, source: _Source, offset: int, length: int) -> bytearray:
        if offset + length > source.size_bytes:
            raise InputError(
                f"{offset:#x} + {length:#x} is past the end of {self._name}'s view, which has "
                f"{source.size_bytes:#x} bytes"
            )
        if length > MAX_READ_BYTES:
            raise InputError(f"that is over {name_bytes(MAX_READ_BYTES)}; use `meshd export`")
        return source.region.read(offset, length)

    def fields(self) -> dict[str, float]:
        fields = self._group.spec.manifest.field_list
        if not fields or self._group.state in (State.STARTING, State.FAILED):
            return {}
        return {
            field.name: struct.unpack(
                field.format, self.peek(field.offset, struct.calcsize(field.format), 0)
            )[0]
            for field in fields
        }

    # For other groups' `reads`. A view without commits is whole whenever no ticket is open.

    def copy(self) -> ViewCopy | None:
        """The same object for as long as the view has not changed."""
        group, mailboxes = self._group, self._crew.mailboxes
        if group.state is State.STARTING:
            return None
        if group.commit:
            moment: object = group.commit.step, group.commit.tasks
        elif mailboxes and not mailboxes[0].open:
            moment = mailboxes[0].next_ticket
        else:
            return self._copy
        if moment != self._copied_at:
            source = self._source(0)
            if source.size_bytes > MAX_COPY_BYTES:
                raise InputError(
                    f"{self._name}'s view is over the {name_bytes(MAX_COPY_BYTES)} of `reads`"
                )
            data = bytes(source.region.read(0, source.size_bytes))
            self._copy, self._copied_at = ViewCopy(source.step, source.arrays, data), moment
        return self._copy

    def before_publishing(self) -> None:
        small = self._crew.view_bytes.get(0, 0) <= MAX_COPY_BYTES
        if self.has_readers and small and not self._group.has_step:
            self.copy()

    def bequeath(self, buffers: Buffers, counters: tuple[dict[str, int], ...]) -> Commit:
        """Copy a resting group's views into a successor's buffer 0."""
        sources = [self._source(rank) for rank in range(self._group.spec.size)]
        for rank, source in enumerate(sources):
            fd = buffers.make(0, rank, source.size_bytes).fd
            for at in range(0, source.size_bytes, _CHUNK_BYTES):
                chunk = source.region.read(at, min(_CHUNK_BYTES, source.size_bytes - at))
                write_from(fd, memoryview(chunk), at)
        if commit := self._group.commit:
            return Commit(0, commit.tasks, commit.snapshots)
        snapshots = (
            Snapshot(0, 0, False, False, source.size_bytes, source.arrays, {}, counts, {})
            for source, counts in zip(sources, counters, strict=True)
        )
        return Commit(0, 0, tuple(snapshots))
