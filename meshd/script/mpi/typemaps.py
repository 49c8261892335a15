"""What a datatype says of memory: where its elements lie, and what they are."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from meshd import native
from meshd.script import marks
from meshd.script.mpi.errors import error

MAX_RUNS = 1 << 26  # separate stretches of memory, in one element of a datatype that is used
_MAX_SHORTCUT_BYTES = 64 << 10


class Block(NamedTuple):
    """`length` copies of `child`, side by side, at each of these displacements in bytes."""

    child: "Typemap"
    length: int
    starts: Sequence[int]


class Typemap:
    size = lb = ub = true_lb = true_ub = elements = 0
    alignment = 1
    has_set_bounds = False  # a resize has set them, so no other block's count and nothing pads them
    dtypes: tuple[int, ...] = ()  # those that occur, in the order of their first elements
    blocks: Sequence[Block] = ()

    @classmethod
    def basic(cls, dtype: int, size: int, alignment: int) -> "Typemap":
        self = cls()
        self.size = self.ub = self.true_ub = size
        self.elements, self.alignment, self.dtypes = 1, alignment, (dtype,)
        return self

    @classmethod
    def of(cls, blocks: Iterable[Block], *, is_padded: bool = False) -> "Typemap":
        self = cls()
        self.blocks = [block for block in blocks if block.length and len(block.starts)]
        self.has_set_bounds = any(block.child.has_set_bounds for block in self.blocks)
        bounds, true_bounds = [], []
        for child, length, starts in self.blocks:
            ends = (starts[0], starts[-1]) if isinstance(starts, range) else starts
            reach = (length - 1) * child.extent
            low, high = min(ends) + min(reach, 0), max(ends) + max(reach, 0)
            if child.has_set_bounds == self.has_set_bounds:
                bounds.append((low + child.lb, high + child.ub))
            if child.size:
                true_bounds.append((low + child.true_lb, high + child.true_ub))
            self.size += child.size * length * len(starts)
            self.elements += child.elements * length * len(starts)
            self.alignment = max(self.alignment, child.alignment)
            self.dtypes += tuple(dtype for dtype in child.dtypes if dtype not in self.dtypes)
        self.lb, self.ub = _hull(bounds)
        self.true_lb, self.true_ub = _hull(true_bounds)
        if is_padded and not self.has_set_bounds:
            self.ub += -self.extent % self.alignment
        return self

    def resized(self, lb: int, extent: int) -> "Typemap":
        other = Typemap.of([Block(self, 1, (0,))])
        other.lb, other.ub, other.has_set_bounds = lb, lb + extent, True
        return other

    @property
    def extent(self) -> int:
        return self.ub - self.lb

    @cached_property
    def marks(self) -> int:
        if len(self.dtypes) < 2:
            return sum(self.dtypes)
        return (
            self.dtypes[0] | (crc32(repr(self.dtypes).encode()) % 0xFFF + 1) << marks.MIXTURE_SHIFT
        )

    @cached_property
    def runs(self) -> "array[int]":
        """An offset and a length for each stretch of one element, in the order of the message."""
        runs = array("q", [] if self.blocks or not self.size else [0, self.size])
        for offset, size in self._stretches():
            if runs and runs[-2] + runs[-1] == offset:
                runs[-1] += size
            elif len(runs) < 2 * MAX_RUNS:
                runs.extend((offset, size))
            else:
                raise error("TYPE", f"a datatype may have at most {MAX_RUNS:,} separate blocks")
        return runs

    def _stretches(self) -> Iterator[tuple[int, int]]:
        for child, length, starts in self.blocks:
            own = list(zip(child.runs[::2], child.runs[1::2], strict=True))
            if child.is_dense:
                own, length = [(child.true_lb, length * child.size)], 1
            for start in starts if child.size else ():
                for copy in range(length):
                    at = start + copy * child.extent
                    yield from ((at + offset, size) for offset, size in own)

    @cached_property
    def is_dense(self) -> bool:
        """Any number of its elements are one stretch of memory."""
        return self.size == self.extent and len(self.runs) == 2

    def layout(self, *, is_basic: bool) -> bytes | None:
        """As the shortcuts in C read it, if it is of use to them."""
        if not 0 < self.size <= _MAX_SHORTCUT_BYTES or not 0 < self.extent < 2**31:
            return None
        runs = array("q") if self.is_dense else self.runs
        head = (
            self.size,
            self.extent,
            self.true_lb,
            self.true_ub,
            self.marks,
            is_basic,
            len(runs) // 2,
        )
        return (array("q", head) + runs).tobytes()

    def reach(self, count: int) -> tuple[int, int]:
        """The first byte and the end of so many elements, from their buffer's address."""
        last = (count - 1) * self.extent
        return self.true_lb + min(last, 0), self.true_ub + max(last, 0)

    def pack(self, address: int, count: int) -> memoryview:
        packed = memoryview(bytearray(count * self.size))
        native.copy_runs(packed, address, self.runs, self.extent, False)
        return packed

    def unpack(self, packed: memoryview, address: int) -> None:
        native.copy_runs(packed, address, self.runs, self.extent, True)

    def elements_in(self, size: int) -> int | None:
        """How many basic elements a message of so many bytes has. None if it ends within one."""
        whole, rest = divmod(size, self.size or 1)
        count = whole * self.elements
        for child, length, starts in self.blocks:
            part = min(rest, child.size * length * len(starts))
            if (inner := child.elements_in(part)) is None:
                return None
            count, rest = count + inner, rest - part
        return None if rest else count

    def size_of_elements(self, count: int) -> int:
        whole, rest = divmod(count, self.elements or 1)
        size = whole * self.size
        for child, length, starts in self.blocks:
            part = min(rest, child.elements * length * len(starts))
            size, rest = size + child.size_of_elements(part), rest - part
        return size


def _hull(spans: list[tuple[int, int]]) -> tuple[int, int]:
    return min((low for low, _ in spans), default=0), max((high for _, high in spans), default=0)


def strided(child: Typemap, count: int, length: int, stride: int) -> Typemap:
    starts = range(0, count * stride, stride) if stride else [0] * count
    return Typemap.of([Block(child, length, starts)])


def grid(child: Typemap, axes: Iterable[tuple[int, list[range]]]) -> Typemap:
    """Each axis, the fastest first, has its length and the stretches of it that are chosen."""
    for length, chosen in axes:
        blocks = [Block(child, len(part), (part.start * child.extent,)) for part in chosen]
        child = Typemap.of(blocks).resized(0, length * child.extent)
    return child
