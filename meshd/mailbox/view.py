"""Where a program's arrays are in its view."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from meshd.errors import InputError
from meshd.text import name_bytes

MAX_VIEW_BYTES = 16 << 30  # the address range that a worker reserves
MAX_COPY_BYTES = 16 << 20
MAX_ARRAYS = 4096
MAX_KEPT_ARRAYS = 32_768  # outside the view
ALIGNMENT_BYTES = 64
PROGRESS_BYTES = 20


def block_of(length: int, parts: int, index: int) -> slice:
    """That part of `range(length)`, as `np.array_split` makes it: the first ones are the longer."""
    least, longer = divmod(length, parts)
    start = index * least + min(index, longer)
    return slice(start, start + least + (index < longer))


class Array(Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    offset: int
    local: bool
    rows: int | None = None  # of the whole, if this is one member's block of a split array
    in_view: bool = True  # if not, only commits have it, and its offset is past the view's end

    @property
    def replicated(self) -> bool:
        return not self.local and self.rows is None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (self.rows, *self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.item_bytes

    @property
    def whole_bytes(self) -> int:
        return math.prod(self.whole_shape) * self.item_bytes

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def end(self) -> int:
        return self.offset + self.size_bytes


def end_of(arrays: Iterable[Array], view_bytes: int) -> int:
    """The size of a view together with the arrays that follow it in a commit."""
    return max([view_bytes, *(array.end for array in arrays)])


def arrays_at_size(arrays: tuple[Array, ...], size: int, rank: int) -> tuple[Array, ...]:
    """What the same program declares in another place. The first split array, and all that lies
    after it, is packed in order."""
    placed: list[Array] = []
    start = end = None
    for array in arrays:
        if array.rows is not None:
            block = block_of(array.rows, size, rank)
            array = replace(array, shape=(block.stop - block.start, *array.shape[1:]))
            if start is None:
                start = end = array.offset
        if start is not None and end is not None and array.offset >= start:
            array = replace(array, offset=end + -end % ALIGNMENT_BYTES)
            end = array.end
        placed.append(array)
    return tuple(placed)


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
        self._first_split: Array | None = None
        self._taken: list[tuple[int, int, str]] = []
        if progress is not None:
            self._take(progress, progress + PROGRESS_BYTES, "the progress words")

    def next_offset(self) -> int:
        return self.size_bytes + -self.size_bytes % ALIGNMENT_BYTES

    def check_fixed(self, array: Array) -> None:
        """What follows a split array moves with the group's size, so it can have no fixed place."""
        if (split := self._first_split) and array.offset >= split.offset:
            raise ValueError(
                f"array {array.name!r} at {array.offset:#x} lies after the split array "
                f"{split.name!r}, whose size varies; declare it first"
            )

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
        if array.rows is not None:
            self._first_split = self._first_split or array

    def _take(self, start: int, end: int, what: str) -> None:
        if start < self.size_bytes:
            for other_start, other_end, other in self._taken:
                if start < other_end and other_start < end:
                    raise ValueError(f"{what} at {start:#x}..{end:#x} overlaps {other}")
        self._taken.append((start, end, what))
        self.size_bytes = max(self.size_bytes, end)
