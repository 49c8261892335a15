"""Where a program's arrays are in its view."""

import math

from msgspec import Struct

from meshd.errors import InputError
from meshd.text import name_bytes

MAX_VIEW_BYTES = 16 << 30  # the address range that a worker reserves
MAX_COPY_BYTES = 16 << 20
MAX_ARRAYS = 4096
ALIGNMENT_BYTES = 64
PROGRESS_BYTES = 20


class Array(Struct, frozen=True):
    name: str
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    offset: int
    local: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def end(self) -> int:
        return self.offset + self.size_bytes


class ViewCopy(Struct, frozen=True):
    """Another group's view between two of its steps or tasks, for `reads`."""

    step: int
    arrays: tuple[Array, ...]
    data: bytes


class Layout:
    """Places arrays: each at its fixed offset if it has one, else after everything so far."""

    def __init__(self, fixed_bytes: int, progress: int | None) -> None:
        self.arrays: dict[str, Array] = {}
        self.size_bytes = fixed_bytes
        self._taken: list[tuple[int, int, str]] = []
        if progress is not None:
            self._take(progress, progress + PROGRESS_BYTES, "the progress words")

    def next_offset(self) -> int:
        return self.size_bytes + -self.size_bytes % ALIGNMENT_BYTES

    def add(self, array: Array) -> None:
        what = f"array {array.name!r}"
        if array.name in self.arrays:
            raise ValueError(f"{what} is declared twice")
        if len(self.arrays) == MAX_ARRAYS:
            raise ValueError(f"{what} is one more than the limit of {MAX_ARRAYS} arrays")
        if array.offset < 0 or array.offset % min(array.item_bytes, 8):
            raise ValueError(f"{what} at offset {array.offset:#x} is not aligned for {array.dtype}")
        if array.end > MAX_VIEW_BYTES:
            raise InputError(
                f"{what} needs {name_bytes(array.size_bytes)} of shared memory, and a view holds "
                f"at most {name_bytes(MAX_VIEW_BYTES)}"
            )
        self._take(array.offset, array.end, what)
        self.arrays[array.name] = array

    def _take(self, start: int, end: int, what: str) -> None:
        if start < self.size_bytes:
            for other_start, other_end, other in self._taken:
                if start < other_end and other_start < end:
                    raise ValueError(f"{what} at {start:#x}..{end:#x} overlaps {other}")
        self._taken.append((start, end, what))
        self.size_bytes = max(self.size_bytes, end)
