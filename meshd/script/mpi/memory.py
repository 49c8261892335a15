"""`MPI.buffer`, and the constants that stand in for a buffer."""

from operator import index
from typing import Any, Self

from meshd import native
from meshd.script.mpi.foreign import Region, region_of


class buffer(native.Memory):
    format = "B"
    itemsize = 1
    obj: object = None
    _region = Region(None, 0, 0)

    def __new__(cls, *buf: object) -> Self:
        return cls._of(region_of(*buf), *buf) if buf else super().__new__(cls)

    @classmethod
    def _of(cls, region: Region, obj: object = None) -> Self:
        self = super().__new__(cls)
        self._region, self.obj = region, obj
        return self._point_at(region.holder, region.address, region.size, region.readonly)

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> "buffer":
        memory = bytearray(index(nbytes))
        return buffer(memory)

    @staticmethod
    def frombuffer(obj: object, readonly: bool = False) -> "buffer":
        return buffer._of(region_of(obj, writable=not readonly)._replace(readonly=readonly), obj)

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> "buffer":
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there are no {nbytes} bytes at address {address}")
        return buffer._of(Region(None, index(address), nbytes, bool(readonly)))

    address = property(lambda self: self._region.address)
    nbytes = property(lambda self: self._region.size)
    readonly = property(lambda self: self._region.readonly)

    def cast(self, format: str, shape: Any = ...) -> memoryview:
        return memoryview(self).cast(format, *([] if shape is ... else [shape]))  # type: ignore[call-overload,no-any-return]

    def tobytes(self, order: str | None = None) -> bytes:
        return bytes(memoryview(self))

    def toreadonly(self) -> "buffer":
        return buffer._of(self._region._replace(readonly=True), self.obj)

    def release(self) -> None:
        self._region, self.obj = buffer._region, None
        self._point_at(None, 0, 0, False)

    def __len__(self) -> int:
        return self._region.size

    def _slice(self, item: slice) -> "buffer":
        start, stop, step = item.indices(len(self))
        if step != 1:
            raise IndexError("a buffer's slice cannot have a step")
        part = self._region._replace(address=self.address + start, size=max(0, stop - start))
        return buffer._of(part, self.obj)

    def __getitem__(self, item: int | slice) -> "int | buffer":
        return self._slice(item) if isinstance(item, slice) else memoryview(self)[index(item)]

    def __setitem__(self, item: int | slice, value: Any) -> None:
        if self.readonly:
            raise TypeError("the buffer is read-only")
        if not isinstance(item, slice):
            memoryview(self)[index(item)] = value
            return
        target = memoryview(self._slice(item))
        is_number = isinstance(value, int)
        target[:] = bytes([value]) * len(target) if is_number else memoryview(buffer(value))

    def __delitem__(self, item: object) -> None:
        raise NotImplementedError("a buffer's length is fixed")


class _Sentinel(native.Memory):
    """It passes for an empty buffer at a special address."""

    _name: str
    _address: int

    def __new__(cls) -> Self:
        return super().__new__(cls)._point_at(None, cls._address, 0, False)

    def __int__(self) -> int:
        return self._address

    def __bool__(self) -> bool:
        return bool(self._address)

    def __hash__(self) -> int:
        return hash(self._address)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) or (isinstance(other, int) and other == self._address)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


class BottomType(_Sentinel):
    _name, _address = "BOTTOM", 0

    def __index__(self) -> int:
        return 0


class InPlaceType(_Sentinel):
    _name, _address = "IN_PLACE", 1


class BufferAutomaticType(_Sentinel):
    _name, _address = "BUFFER_AUTOMATIC", 2


BOTTOM, IN_PLACE, BUFFER_AUTOMATIC = BottomType(), InPlaceType(), BufferAutomaticType()


def Get_address(location: object) -> int:
    return 0 if location is None else region_of(location).address


def Aint_add(base: int, disp: int) -> int:
    return index(base) + index(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return index(addr1) - index(addr2)


def Alloc_mem(size: int, info: object = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: object) -> None:
    if isinstance(mem, buffer):
        mem.release()
