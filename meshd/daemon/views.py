"""Reading a group's view from outside."""

import os
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from meshd.core.commits import Commit
from meshd.core.group import Group
from meshd.core.status import State
from meshd.daemon.commit_store import Draft, Pin, pieces_of
from meshd.daemon.storage.disk import Disk
from meshd.daemon.workers.local import LocalWorkers
from meshd.errors import Code, Error, InputError, Reshaped
from meshd.mailbox.region import CHUNK_BYTES, close_memory, read_chunks
from meshd.mailbox.view import MAX_COPY_BYTES, Array, ViewCopy, arrays_at_size, end_of
from meshd.text import name_bytes, suggest
from meshd.worker.snapshot import Piece, Snapshot, gaps_between

MAX_READ_BYTES = 1 << 30

Chunks = deque[bytes]  # one buffer of a gigabyte would stop the loop as it is made, and freed


@dataclass(frozen=True)
class ArrayCopy:
    step: int
    dtype: str
    shape: tuple[int, ...]
    values: Chunks


@dataclass(frozen=True)
class _Source:
    """A live view, or a member's part of a commit."""

    step: int
    arrays: tuple[Array, ...]
    size_bytes: int
    fd: int
    stretches: list[tuple[int, int, int]]  # start and end in the view, and offset in `fd`, in order
    pieces: Sequence[Piece] = ()

    def chunks(self, start: int, end: int, fd: int | None = None) -> Iterator[bytes]:
        """What lies between the stretches is zero."""
        for first, last, offset in self.stretches:
            if (count := min(last, end) - (at := max(first, start))) > 0:
                yield from _zeros(at - start)
                yield from read_chunks(self.fd if fd is None else fd, offset + at - first, count)
                start = at + count
        yield from _zeros(end - start)


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(CHUNK_BYTES, count - at)) for at in range(0, count, CHUNK_BYTES))


class Views:
    def __init__(self, group: Callable[[], Group], workers: LocalWorkers, disk: Disk) -> None:
        self.has_readers = False
        self._group = group
        self._workers = workers
        self._disk = disk
        self._name = group().spec.name
        self._copy: ViewCopy | None = None
        self._copied_at: object = None

    def _live(self, rank: int) -> _Source | None:
        member = self._workers.members.get(rank)
        if not member or not (layout := member.layout):
            return None
        whole = 0, layout.size_bytes, 0
        return _Source(0, layout.in_view, layout.size_bytes, member.mailbox.view.fd, [whole])

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < (size := self._group().spec.size):
            raise InputError(f"{self._name} has ranks 0 to {size - 1}, not {rank}", Code.NOT_FOUND)

    def _source(self, rank: int, *, live: bool = False) -> _Source:
        """The last commit if there is one. Even if asked for, a view being rebuilt is not live."""
        group, store = self._group(), self._workers.kept.store
        self._check_rank(rank)
        commit, rebuilding = group.commit, group.state is State.RECOVERING
        if (not commit or (live and not rebuilding)) and (source := self._live(rank)):
            return source
        if not commit:
            raise Error(f"{self._name} is {group.state}, and has no commit to read")
        saved = commit.snapshots[rank]
        stretches = sorted(
            (start, start + piece.size_bytes, store.offset_of(piece))
            for start, piece in saved.view_pieces()
        )
        size_bytes = end_of(saved.arrays, saved.view_bytes)
        return _Source(saved.step, saved.arrays, size_bytes, store.fd, stretches, saved.pieces)

    async def get(self, name: str, rank: int) -> ArrayCopy:
        source = self._source(rank)
        by_name = {array.name: array for array in source.arrays}
        if not (array := by_name.get(name)):
            hint = suggest(name, by_name)
            raise InputError(f"{self._name} has no array {name[:80]!r}; {hint}", Code.NOT_FOUND)
        if array.rows is None:
            values = await self._read(source, array.offset, array.size_bytes)
        else:
            values = await self._read(self._whole(array), 0, array.whole_bytes)
        return ArrayCopy(source.step, array.dtype, array.whole_shape, values)

    def _whole(self, split: Array) -> _Source:
        """A view that is nothing but that array's blocks in the last commit, end to end."""
        commit, store = self._group().commit, self._workers.kept.store
        if not commit:
            raise Error(f"{self._name} is {self._group().state}, and has no commit to read")
        pieces = commit.blocks(split.name)
        ends = accumulate(piece.size_bytes for piece in pieces)
        stretches = [
            (end - piece.size_bytes, end, store.offset_of(piece))
            for piece, end in zip(pieces, ends, strict=True)
        ]
        return _Source(commit.step, (), split.whole_bytes, store.fd, stretches, pieces)

    async def peek(self, offset: int, length: int, rank: int) -> Chunks:
        return await self._read(self._source(rank, live=True), offset, length)

    async def _read(self, source: _Source, offset: int, length: int) -> Chunks:
        if offset + length > source.size_bytes:
            raise InputError(
                f"{offset:#x} + {length:#x} is past the end of {self._name}'s view, which has "
                f"{source.size_bytes:#x} bytes"
            )
        if length > MAX_READ_BYTES:
            raise InputError(f"that is over {name_bytes(MAX_READ_BYTES)}; use `meshd export`")
        if length <= CHUNK_BYTES:
            return Chunks(source.chunks(offset, offset + length))
        with ExitStack() as stack:
            stack.enter_context(Pin(self._workers.kept.store, source.pieces))
            chunks = source.chunks(offset, offset + length, _own_fd(source, stack))
            return await self._disk.offload(partial(Chunks, chunks))

    def history(self, rank: int) -> dict[str, Any]:
        group = self._group()
        self._check_rank(rank)
        curves = group.commit.snapshots[rank].curves if group.commit else {}
        return {
            "curves": {name: curve.columns() for name, curve in curves.items()},
            "recoveries": [{"step": step, "reason": reason} for step, reason in group.setbacks],
        }

    def fields(self) -> dict[str, float]:
        group = self._group()
        if not (fields := group.spec.manifest.field_list):
            return {}
        if group.state in (State.STARTING, State.FAILED) or not (group.commit or self._live(0)):
            return {}
        source, values = self._source(0, live=True), {}
        for field in fields:
            chunks = source.chunks(field.offset, field.offset + struct.calcsize(field.format))
            (values[field.name],) = struct.unpack(field.format, b"".join(chunks))
        return values

    # For other groups' `reads`. A view without commits is whole whenever no ticket is open.

    def copy(self) -> ViewCopy | None:
        """The same object for as long as the view has not changed."""
        group, member = self._group(), self._workers.members.get(0)
        if group.state is State.STARTING:
            return None
        if group.commit:
            moment: object = group.commit.step, group.commit.tasks
        elif member and not member.mailbox.open:
            moment = member.mailbox.next_ticket
        else:
            return self._copy
        if moment != self._copied_at:
            self._copy, self._copied_at = self._copy_of(self._source(0)), moment
        return self._copy

    def _copy_of(self, source: _Source) -> ViewCopy:
        """It is the view that a group of one would have, so split arrays are whole."""
        arrays = arrays_at_size(source.arrays, 1, 0)
        if (size_bytes := end_of(arrays, source.size_bytes)) > MAX_COPY_BYTES:
            raise InputError(
                f"{self._name}'s view is over the {name_bytes(MAX_COPY_BYTES)} of `reads`"
            )
        data = bytearray().join(source.chunks(0, size_bytes))
        for old, new in zip(source.arrays, arrays, strict=True):
            if new.rows is not None:
                data[new.offset : new.end] = b"".join(self._whole(new).chunks(0, new.size_bytes))
            elif new != old:
                data[new.offset : new.end] = b"".join(source.chunks(old.offset, old.end))
        return ViewCopy(source.step, arrays, bytes(data))

    def before_publishing(self) -> None:
        if self.has_readers and not self._group().commit:
            source = self._live(0)
            if source and source.size_bytes <= MAX_COPY_BYTES:
                self.copy()

    # For a successor.

    async def commit_for(self, kept: Pin, counters: Sequence[dict[str, int]]) -> Commit:
        """Pin a resting group's last commit. If it has none, make one of its live views."""
        if commit := self._group().commit:
            kept.add(pieces_of(commit.snapshots))
            return commit
        if len(self._workers.members) < len(counters):
            raise Reshaped("it has no commits, and some of its members are on other hosts")
        with ExitStack() as stack:
            draft = Draft(kept.store)
            stack.callback(draft.discard)
            sources = [self._source(rank) for rank in range(len(counters))]
            fds = [_own_fd(source, stack) for source in sources]
            kept.reserve(sum(source.size_bytes for source in sources))
            stack.callback(kept.reserve, 0)
            snapshots = []
            for source, fd, counts in zip(sources, fds, counters, strict=True):
                saved = await self._disk.offload(partial(_describe, source, fd, counts))
                new = [it for it in saved.view_pieces() if draft.allot(it[1]) is not None]
                await self._disk.offload(partial(_copy_pieces, fd, new, draft))
                snapshots.append(saved)
            draft.publish(kept, pieces_of(snapshots))
        return Commit(0, tuple(snapshots))


def _own_fd(source: _Source, stack: ExitStack) -> int:
    """For a thread, since the epoch may end while it reads."""
    fd = os.dup(source.fd)
    stack.callback(close_memory, fd, source.size_bytes)
    return fd


def _describe(source: _Source, fd: int, counters: dict[str, int]) -> Snapshot:
    def piece(start: int, end: int) -> Piece:
        return Piece.of_chunks(read_chunks(fd, start, end - start))

    arrays, size_bytes = source.arrays, source.size_bytes
    digests = {array.name: piece(array.offset, array.end).digest for array in arrays}
    gaps = tuple((start, piece(start, end)) for start, end in gaps_between(arrays, size_bytes))
    return Snapshot(0, 0, False, False, size_bytes, arrays, digests, counters, {}, gaps)


def _copy_pieces(fd: int, pieces: list[tuple[int, Piece]], draft: Draft) -> None:
    for start, piece in pieces:
        draft.write_chunks(piece, read_chunks(fd, start, piece.size_bytes))
