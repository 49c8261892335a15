"""What a member says about its part of a commit. The bytes themselves go to the commit store."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import xxhash
from msgspec import Struct

from meshd.mailbox.view import Array
from meshd.program.curves import SavedCurve

MAX_BLOB_BYTES = 64 << 20  # all of one member's together
READINGS_BLOB = "readings"


class Piece(Struct, frozen=True):
    """Some bytes of a commit, known by their digest. Equal pieces are stored once."""

    digest: str
    size_bytes: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Piece":
        return cls(xxhash.xxh3_128_hexdigest(data), len(data))

    @classmethod
    def of_chunks(cls, chunks: Iterable[bytes]) -> "Piece":
        digest, size_bytes = xxhash.xxh3_128(), 0
        for chunk in chunks:
            digest.update(chunk)
            size_bytes += len(chunk)
        return cls(digest.hexdigest(), size_bytes)


class Snapshot(Struct, frozen=True, omit_defaults=True, dict=True):
    """It is part of the checkpoint format."""

    step: int
    round: int
    finished: bool
    reads_steps: bool
    view_bytes: int
    arrays: tuple[Array, ...]
    digests: dict[str, str]  # by the array's name
    counters: dict[str, int]
    curves: dict[str, SavedCurve]
    gaps: tuple[tuple[int, Piece], ...] = ()  # the view outside its arrays, by offset
    blobs: dict[str, Piece] = {}  # bytes outside the view, whose length may vary
    # By split array: two u64. Over all members they add up to the same, whatever the group's size.
    row_sums: dict[str, tuple[int, int]] = {}
    not_finite: dict[str, str] = {}  # by array: its first such value, and where
    may_be_infinite: tuple[str, ...] = ()  # the arrays to which init gave an infinity

    def piece_of(self, array: Array) -> Piece:
        return Piece(self.digests[array.name], array.size_bytes)

    def view_pieces(self) -> Iterator[tuple[int, Piece]]:
        """Each with its offset. Whatever lies between them is zero."""
        yield from ((array.offset, self.piece_of(array)) for array in self.arrays)
        yield from self.gaps

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return *(piece for _, piece in self.view_pieces()), *self.blobs.values()

    @cached_property
    def varying_pieces(self) -> frozenset[Piece]:
        """Those whose size may well be another in the next commit."""
        kept = (array for array in self.arrays if array.local and not array.in_view)
        return frozenset([*self.blobs.values(), *map(self.piece_of, kept)])


def gaps_between(arrays: tuple[Array, ...], view_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of a view that belongs to no array."""
    start = 0
    for array in sorted(arrays, key=lambda array: array.offset):
        if start < array.offset:
            yield start, array.offset
        start = max(start, array.end)
    if start < view_bytes:
        yield start, view_bytes
