"""The memory behind a Python object: by the buffer protocol, DLPack, or CUDA's array interface."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from math import prod
from operator import index
from typing import Any, NamedTuple

from meshd import native
from meshd.script import marks

RAW = "V1"  # the format of memory whose type MPI has no name for

_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 4: "B", 5: "c", 6: "b"}
_DLPACK_LONG_COMPLEX = 2, 128, 2  # two lanes of floats, since its bits do not fit their field
_DLPACK_CPU = 1
_DLPACK_READ_ONLY = 1


class Region(NamedTuple):
    holder: object  # keeps the memory where it is
    address: int
    size: int
    readonly: bool = False
    format: str = "B"  # as the struct module has it, or as numpy's kind and item size
    order: int = 0  # marks.AS_ROWS or AS_COLUMNS, if it has several dimensions

    def view(self, start: int, size: int) -> memoryview:
        memory = native.Memory()._point_at(self.holder, self.address + start, size, self.readonly)
        return memoryview(memory)


def region_of(obj: Any, *, writable: bool = False) -> Region:
    try:
        view = memoryview(obj)
    except TypeError:
        if hasattr(obj, "__dlpack__"):
            region = _by_dlpack(obj)
        elif hasattr(obj, "__cuda_array_interface__"):
            region = _by_cuda_interface(obj.__cuda_array_interface__)._replace(holder=obj)
        else:
            raise TypeError(
                f"{type(obj).__name__} is not a buffer; the calls with a capital letter take "
                "arrays, and those with a small one take any object"
            ) from None
    else:
        if not view.contiguous:
            raise BufferError("the array is not contiguous; copy it, or describe it by a datatype")
        order = marks.AS_ROWS if view.c_contiguous else marks.AS_COLUMNS
        order *= view.ndim > 1 and not (view.c_contiguous and view.f_contiguous)
        address = native.address_of(view)
        region = Region(view, address, view.nbytes, view.readonly, view.format, order)
    if writable and region.readonly:
        raise BufferError("the buffer is read-only, so nothing can be received into it")
    return region


def bounds_of(region: Region) -> tuple[int, int]:
    """Of the whole array that it is a part of. A datatype may reach from a slice into the rest."""
    whole = region.holder.obj if isinstance(region.holder, memoryview) else region.holder
    while (base := getattr(whole, "base", getattr(whole, "_base", None))) is not None:
        whole = base
    try:
        found = region_of(whole)
    except (TypeError, BufferError, ValueError):
        found = region
    return min(found.address, region.address), max(it.address + it.size for it in (found, region))


def _laid_out(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> tuple[int, int]:
    """The count of elements, and their order."""

    def is_dense(axes: Sequence[tuple[int, int]]) -> bool:
        step = item
        for length, stride in axes:
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    if any(length < 0 for length in shape) or any(stride < 0 for stride in strides or ()):
        raise BufferError("the array has a negative length or stride")
    count, is_grid = prod(shape), sum(length > 1 for length in shape) > 1
    axes = list(zip(shape, strides or (), strict=False))
    if not count or is_dense(axes[::-1]):
        return count, marks.AS_ROWS * is_grid
    if not is_dense(axes):
        raise BufferError("the array is not contiguous; copy it, or describe it by a datatype")
    return count, marks.AS_COLUMNS


def _check_is_in_main_memory(address: int, size: int) -> None:
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            if size:
                os.pread(memory.fileno(), 1, address)
    except (OSError, OverflowError):
        raise BufferError("the array is on a device, and meshd reaches only main memory") from None


def _by_cuda_interface(interface: dict[str, Any]) -> Region:
    (address, readonly), typestr = interface["data"], interface["typestr"]
    shape, item = tuple(interface["shape"]), int(typestr[2:])
    if interface.get("mask") is not None or typestr[0] not in "<|=":
        raise BufferError("the array is masked, or is not in this machine's byte order")
    strides = interface.get("strides")
    count, order = _laid_out(shape, None if strides is None else tuple(strides), item)
    _check_is_in_main_memory(address, count)
    format = typestr[1:]
    if len(interface.get("descr") or ()) > 1:
        warnings.warn("an array of records is sent as plain bytes", RuntimeWarning, stacklevel=2)
        format = RAW
    return Region(None, address, count * item, bool(readonly), format, order)


@cache
def _dlpack() -> Any:
    """Its two kinds of tensor, by the name of their capsule, and how to open a capsule."""
    import ctypes as c

    def struct(**fields: Any) -> Any:
        return type("_", (c.Structure,), {"_fields_": list(fields.items())})

    numbers = c.POINTER(c.c_int64)
    tensor = struct(
        data=c.c_void_p, device=c.c_int32 * 2, ndim=c.c_int32, code=c.c_uint8, bits=c.c_uint8,
        lanes=c.c_uint16, shape=numbers, strides=numbers, offset=c.c_uint64,
    )  # fmt: skip
    versioned = struct(
        version=c.c_uint32 * 2, owner=c.c_void_p * 2, flags=c.c_uint64, tensor=tensor
    )
    kinds = {b"dltensor_versioned": versioned, b"dltensor": struct(tensor=tensor)}
    is_valid = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_char_p)(("PyCapsule_IsValid", c.pythonapi))
    pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
        ("PyCapsule_GetPointer", c.pythonapi)
    )
    return kinds, is_valid, pointer


def _by_dlpack(obj: Any) -> Region:
    """The capsule is left unused, so it frees its tensor when we let go of it."""
    kinds, is_valid, pointer = _dlpack()
    device, _ = map(index, obj.__dlpack_device__())
    stream = {} if device == _DLPACK_CPU else {"stream": -1}  # which asks for no synchronisation
    try:
        capsule = obj.__dlpack__(**stream, max_version=(1, 0))
    except TypeError:  # a producer from before version 1
        capsule = obj.__dlpack__(**stream)
    if not (name := next((name for name in kinds if is_valid(capsule, name)), None)):
        raise BufferError("__dlpack__ did not give an unused tensor")
    managed = kinds[name].from_address(pointer(capsule, name))
    tensor = managed.tensor
    if getattr(managed, "version", [1])[0] != 1:
        raise BufferError(f"meshd reads version 1 of DLPack, not {managed.version[0]}")
    if tensor.ndim < 0 or (tensor.ndim and not tensor.shape):
        raise BufferError("the DLPack tensor has no shape")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    count, order = _laid_out(tensor.shape[: tensor.ndim] if tensor.ndim else (), strides, 1)
    address, item = (tensor.data or 0) + tensor.offset, tensor.bits * tensor.lanes // 8
    if device != _DLPACK_CPU:
        _check_is_in_main_memory(address, count)
    kind = _DLPACK_KINDS.get(tensor.code) if tensor.lanes == 1 else None
    if (tensor.code, tensor.bits, tensor.lanes) == _DLPACK_LONG_COMPLEX:
        kind = "c"
    readonly = bool(getattr(managed, "flags", 0) & _DLPACK_READ_ONLY)
    holder = _Exported(obj, capsule)
    return Region(holder, address, count * item, readonly, f"{kind}{item}" if kind else RAW, order)


class _Exported(NamedTuple):
    base: object
    capsule: object
