"""The memory that a group's commits live in. It outlasts epochs and workers.

A commit is a list of pieces, and the store keeps each distinct piece once. So a replicated array
is there once for all members, and an array that has not changed is not copied again.

The daemon's loop only does the accounts. Workers and threads move the bytes.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from meshd import native
from meshd.mailbox.region import Budget, check_file_limit, close_memory, read_chunks, write_from
from meshd.mailbox.view import ALIGNMENT_BYTES
from meshd.worker.snapshot import Piece, Snapshot

_PURPOSE = "commit store"


@dataclass
class _Extent:
    offset: int
    room_bytes: int
    pins: int = 0


def pieces_of(snapshots: Iterable[Snapshot]) -> list[Piece]:
    return list({piece: None for snapshot in snapshots for piece in snapshot.pieces})


class CommitStore:
    """It has memory only while it has pieces, so it needs no closing."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._charged_bytes = 0
        self._reservations: dict[Pin, int] = {}
        self._fd = -1
        self._pieces: dict[Piece, _Extent] = {}  # those that are wholly written
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by the extent's size
        self._extents_in_use = 0
        self._end = 0

    @property
    def fd(self) -> int:
        if self._fd < 0:
            self._fd = native.create_memfd(f"meshd {_PURPOSE}")
        return self._fd

    def offset_of(self, piece: Piece) -> int:
        return self._pieces[piece].offset

    def chunks(self, piece: Piece) -> Iterator[bytes]:
        """A thread may call this while the piece is pinned."""
        return read_chunks(self.fd, self.offset_of(piece), piece.size_bytes)

    def _take_extent(self, room_bytes: int) -> _Extent:
        """Past its reservation, as when a blob grows, the store counts against the budget but is
        not refused: a group that runs must be able to commit."""
        if free := self._free[room_bytes]:
            offset = free.pop()
        else:
            check_file_limit(self._end + room_bytes, _PURPOSE)
            os.ftruncate(self.fd, self._end + room_bytes)
            offset, self._end = self._end, self._end + room_bytes
            self._settle_budget()
        self._extents_in_use += 1
        return _Extent(offset, room_bytes)

    def _give_back(self, extent: _Extent) -> None:
        self._free[extent.room_bytes].append(extent.offset)
        self._extents_in_use -= 1

    def _tidy(self) -> None:
        if not self._extents_in_use and self._fd >= 0:
            close_memory(self._fd, self._end)
            self._fd, self._end = -1, 0
            self._free.clear()
        self._settle_budget()

    def _settle_budget(self) -> None:
        due_bytes = max([self._end, *self._reservations.values()])
        self._budget.used_bytes += due_bytes - self._charged_bytes
        self._charged_bytes = due_bytes


class Pin:
    """Keeps some pieces in the store, until it is released."""

    def __init__(self, store: CommitStore, pieces: Iterable[Piece] = ()) -> None:
        self.store = store
        self.pieces: dict[Piece, _Extent] = {}
        self.add(pieces)

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece not in self.pieces:
                extent = self.pieces[piece] = self.store._pieces[piece]
                extent.pins += 1

    def keep_only(self, pieces: Sequence[Piece]) -> None:
        self.add(pieces)
        wanted = set(pieces)
        for piece in [piece for piece in self.pieces if piece not in wanted]:
            extent = self.pieces.pop(piece)
            extent.pins -= 1
            if not extent.pins:
                self.store._give_back(self.store._pieces.pop(piece))
        self.store._tidy()

    def reserve(self, size_bytes: int) -> None:
        """Make sure that the budget has room for a store of this size."""
        store = self.store
        check_file_limit(size_bytes, _PURPOSE)
        if size_bytes > store._charged_bytes:
            store._budget.take(size_bytes - store._charged_bytes, _PURPOSE)
            store._charged_bytes = size_bytes
        store._reservations[self] = size_bytes

    def release(self) -> None:
        self.store._reservations.pop(self, None)
        self.keep_only(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Draft:
    """A commit that is being written. Nobody else finds its new pieces until it is published."""

    def __init__(self, store: CommitStore) -> None:
        self.store = store
        self._new: dict[Piece, _Extent] = {}
        self._found = Pin(store)  # the pieces that the store had already

    def has(self, piece: Piece) -> bool:
        return piece in self._new or piece in self._found.pieces

    def allot(self, piece: Piece, *, varies: bool = False) -> int | None:
        """Where the caller must write the piece, or None if somebody else has or will. The room
        for one whose length `varies` is rounded up, so that a later one can use it again."""
        if piece in self._new:
            return None
        if piece in self.store._pieces:
            self._found.add([piece])
            return None
        room_bytes = piece.size_bytes + -piece.size_bytes % ALIGNMENT_BYTES
        if varies and room_bytes:
            room_bytes = 1 << (room_bytes - 1).bit_length()
        extent = self._new[piece] = self.store._take_extent(room_bytes)
        return extent.offset

    def write(self, piece: Piece, data: bytes, at: int = 0) -> None:
        """Some or all of an allotted piece. A thread may call this."""
        if extent := self._new.get(piece):
            if at + len(data) > piece.size_bytes:
                raise ValueError("the data is longer than its piece")
            write_from(self.store.fd, memoryview(data), extent.offset + at)

    def write_chunks(self, piece: Piece, chunks: Iterable[bytes]) -> None:
        at = 0
        for chunk in chunks:
            self.write(piece, chunk, at)
            at += len(chunk)

    def chunks(self, piece: Piece) -> Iterator[bytes]:
        """Of a piece that has been written."""
        offset = (self._new.get(piece) or self.store._pieces[piece]).offset
        return read_chunks(self.store.fd, offset, piece.size_bytes)

    def publish(self, pin: Pin, pieces: Sequence[Piece]) -> None:
        """All of these are written. They replace what `pin` had, and the draft is empty again."""
        for piece in pieces:
            if piece in self._new and piece not in self.store._pieces:
                self.store._pieces[piece] = self._new.pop(piece)
        pin.keep_only(pieces)
        self.discard()

    def discard(self) -> None:
        """Only once nobody can be writing to it any more."""
        while self._new:
            self.store._give_back(self._new.popitem()[1])
        self._found.release()
