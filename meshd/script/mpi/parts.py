"""From a buffer specification, such as `[array, count, MPI.DOUBLE]`, to the bytes of a message."""

from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import Any

from meshd.script.mpi.datatypes import Datatype
from meshd.script.mpi.errors import error
from meshd.script.mpi.foreign import Region, bounds_of, region_of
from meshd.script.mpi.handles import CONSTANTS
from meshd.script.mpi.memory import BOTTOM, IN_PLACE
from meshd.script.mpi.predefined import NAMES_BY_CODE

_BOTTOM = Region(None, 0, 0)
_NOWHERE = memoryview(bytearray())

DATATYPES_BY_CODE: dict[str, Datatype] = {
    code: CONSTANTS[name] for code, name in NAMES_BY_CODE.items()
}


class Part:
    """`count` elements of a datatype, `start` bytes into a region."""

    def __init__(self, region: Region, start: int, count: int, datatype: Datatype) -> None:
        if count < 0:
            raise ValueError(f"a message cannot have {count} elements")
        recipe = datatype._live
        if not recipe.is_committed:
            raise error("TYPE", "the datatype has not been committed; call its Commit()")
        self.region, self.start, self.count, self.datatype = region, start, count, datatype
        self.typemap = typemap = recipe.typemap
        if recipe.layout is None:
            recipe.layout = typemap.layout(is_basic=bool(recipe.basic))
        self.size = count * typemap.size
        self.marks = typemap.marks | (region.order if recipe.basic else 0)

    def _excess(self) -> int:
        """How far it reaches past its array. What is based on BOTTOM cannot be checked."""
        low, high = self.typemap.reach(self.count)
        low, high = self.start + low, self.start + high
        if not self.size or (low >= 0 and high <= self.region.size):
            return 0
        if self.region is _BOTTOM:
            if low <= 0:
                raise ValueError("a message with elements needs a buffer")
            return 0
        first, end = (edge - self.region.address for edge in bounds_of(self.region))
        return self.size if low < first else max(0, high - end)

    def _check(self) -> None:
        if self._excess():
            raise error(
                "BUFFER",
                f"{self.count} elements of that datatype, from byte {self.start} on, do not lie "
                f"within the buffer's {self.region.size} bytes",
            )

    def outgoing(self) -> memoryview:
        """Its bytes: the memory itself if that is in one piece, or else a packed copy."""
        self._check()
        if not self.size:
            return _NOWHERE
        if self.typemap.is_dense:
            return self.region.view(self.start + self.typemap.true_lb, self.size)
        return self.typemap.pack(self.region.address + self.start, self.count)

    def landing(self, *, may_shrink: bool = False) -> memoryview:
        """Where its bytes are to be received. `landed` must follow."""
        if may_shrink and self.typemap.is_dense:  # a count may be a bound that no message reaches
            self.count -= min(self.count, -(-self._excess() // self.typemap.size))
            self.size = self.count * self.typemap.size
        return self.outgoing()

    def landed(self, landing: memoryview) -> None:
        if landing and not self.typemap.is_dense:
            self.typemap.unpack(landing, self.region.address + self.start)

    def store(self, data: memoryview) -> None:
        if landing := self.landing():
            landing[:] = data
            self.landed(landing)


def is_in_place(spec: object) -> bool:
    first = spec[0] if isinstance(spec, list | tuple) and spec else spec
    return first is IN_PLACE or spec is None


def _region(buf: object, writable: bool) -> Region:
    return _BOTTOM if buf is None or buf is BOTTOM else region_of(buf, writable=writable)


def _datatype(given: object, region: Region) -> Datatype:
    if isinstance(given, Datatype):
        return given
    code = region.format.lstrip("@=<") if given is None else given
    if not isinstance(code, str):
        raise TypeError(f"expected a datatype or its code, not {type(code).__name__}")
    if given is None and code.startswith((">", "!")):
        raise BufferError("the array is not in this machine's byte order")
    if code not in DATATYPES_BY_CODE:
        raise KeyError(
            f"no MPI datatype has the format {code!r}; give one, as in [array, MPI.BYTE]"
        )
    return DATATYPES_BY_CODE[code]


def _unpack(spec: Any, writable: bool, pair_types: Any) -> tuple[Region, Any, Any, Datatype]:
    """Its region, count, displacement and datatype."""
    buf, count, displacement, datatype = spec, None, None, None
    if isinstance(spec, list | tuple):
        if not 2 <= len(spec) <= 4:
            raise ValueError(f"a buffer specification has 2 to 4 items, not {len(spec)}")
        buf, count, *rest = spec
        if len(rest) == 2:
            displacement, datatype = rest
        elif rest and (rest[0] is None or isinstance(rest[0], Datatype | str)):
            datatype = rest[0]
        elif rest:
            displacement = rest[0]
        elif isinstance(count, Datatype | str):
            count, datatype = None, count
        if displacement is None and len(spec) < 4 and isinstance(count, pair_types):
            count, displacement = count
    region = _region(buf, writable)
    return region, count, displacement, _datatype(datatype, region)


def _extent(datatype: Datatype) -> int:
    if not datatype or datatype._mpi.typemap.extent <= 0:
        raise ValueError("a count or a displacement cannot be worked out for that datatype")
    return datatype._mpi.typemap.extent


def _count_in(size: int, datatype: Datatype, blocks: int = 1) -> int:
    if not size:
        return 0
    count, rest = divmod(size, _extent(datatype) * blocks)
    if rest:
        raise ValueError(
            f"the buffer's {size} bytes do not divide into {blocks} equal parts of whole "
            f"elements, which have {datatype.extent} bytes"
        )
    return count


def blocks_of(spec: object, blocks: int, *, writable: bool) -> list[Part]:
    """So many equal parts, one after the other."""
    region, count, displacement, datatype = _unpack(spec, writable, (list, tuple))
    start = index(displacement) * _extent(datatype) if displacement else 0
    if not 0 <= start <= region.size:
        raise ValueError(f"a displacement of {displacement} is outside the buffer")
    count = _count_in(region.size - start, datatype, blocks or 1) if count is None else index(count)
    step = count * datatype.extent if blocks > 1 else 0
    return [Part(region, start + block * step, count, datatype) for block in range(blocks)]


def part_of(spec: object, *, writable: bool) -> Part:
    if not isinstance(spec, list | tuple) and spec is not None:
        region = region_of(spec, writable=writable)
        if datatype := DATATYPES_BY_CODE.get(region.format):
            return Part(region, 0, region.size // datatype._mpi.typemap.size, datatype)
    return blocks_of(spec, 1, writable=writable)[0]


def _one_each(values: Any, blocks: int, what: str) -> list[int]:
    if len(values) != blocks:
        raise ValueError(f"expected {blocks} {what}, one for each rank, not {len(values)}")
    return list(map(index, values))


def vector_of(spec: object, blocks: int, *, writable: bool) -> list[Part]:
    """For the calls that end in v."""
    if isinstance(spec, list | tuple) and len(spec) in (2, 3) and _is_counts(spec[1]):
        spec = [spec[0], list(spec[1]), *spec[2:]]
    region, counts, displacements, datatype = _unpack(spec, writable, tuple)
    if counts is None:
        each, extra = divmod(_count_in(region.size, datatype), blocks or 1)
        counts = [each + (block < extra) for block in range(blocks)]
    counts = _one_each(counts if _has_items(counts) else [counts] * blocks, blocks, "counts")
    if displacements is None:
        displacements = list(accumulate(counts, initial=0))[:-1]
    elif not _has_items(displacements):
        displacements = [displacements * block for block in range(blocks)]
    starts = _one_each(displacements, blocks, "displacements")
    return [
        Part(region, start * datatype.extent, count, datatype)
        for count, start in zip(counts, starts, strict=True)
    ]


def _has_items(value: object) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _is_counts(value: object) -> bool:
    """A tuple of two is read as the counts and the displacements."""
    return isinstance(value, tuple) and len(value) != 2


def typed_vector_of(spec: Sequence[Any], blocks: int, *, writable: bool) -> list[Part]:
    """For the calls that end in w, whose displacements are in bytes."""
    if not 2 <= len(spec) <= 4:
        raise ValueError(f"a buffer specification has 2 to 4 items, not {len(spec)}")
    buf, *middle, datatypes = spec
    counts, starts = middle[0] if len(middle) == 1 else middle or (None, None)
    if counts is None and starts is None:
        counts, starts = [1] * blocks, [0] * blocks
    if counts is None or starts is None or len(datatypes) != blocks:
        raise ValueError(f"expected {blocks} counts, displacements and datatypes")
    region = _region(buf, writable)
    columns = _one_each(starts, blocks, "displacements"), _one_each(counts, blocks, "counts")
    return [
        Part(region, start, count, _datatype(datatype, region))
        for start, count, datatype in zip(*columns, datatypes, strict=True)
    ]
