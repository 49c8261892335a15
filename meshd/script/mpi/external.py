"""external32, MPI's portable format: big-endian, with IEEE floats and a fixed size for each
type."""

import os
from collections.abc import Iterator

from meshd.script.mpi.errors import error
from meshd.script.mpi.handles import CONSTANTS
from meshd.script.mpi.typemaps import Typemap

_NARROWED_BYTES = {"LONG": 4, "UNSIGNED_LONG": 4, "WCHAR": 2}
_HAS_X87 = os.uname().machine == "x86_64"  # whose long double spells out its leading 1
_FRACTION = 2**63 - 1


def _scalars(typemap: Typemap, count: int) -> Iterator[tuple[str, int, int, int]]:
    """Runs of them, in order: a kind, a size here and a size there, and how many."""
    if typemap.blocks:
        for _ in range(count):
            for child, length, starts in typemap.blocks:
                yield from _scalars(child, length * len(starts))
    elif typemap.size:
        kind, parts = chr(typemap.dtypes[0] >> 8), 1
        if kind == "c":
            kind, parts = "f", 2
        size = typemap.size // parts
        narrowed = (n for name, n in _NARROWED_BYTES.items() if CONSTANTS[name]._map is typemap)
        yield kind, size, next(narrowed, size), count * parts


def size_of(datarep: str, typemap: Typemap, count: int) -> int:
    if datarep != "external32":
        raise error("UNSUPPORTED_DATAREP", f"the only format is 'external32', not {datarep!r}")
    return count * sum(size * n for _, _, size, n in _scalars(typemap, 1))


def convert(data: memoryview, typemap: Typemap, count: int, *, outwards: bool) -> memoryview:
    """From packed elements to external32, or back."""
    result, at = bytearray(), 0
    for kind, ours, theirs, n in _scalars(typemap, count):
        is_signed, size = kind == "i", ours if outwards else theirs
        for _ in range(n):
            bits = int.from_bytes(
                data[at : at + size], "little" if outwards else "big", signed=is_signed
            )
            if _HAS_X87 and (kind, size) == ("f", 16):
                bits = _to_quadruple(bits) if outwards else _from_quadruple(bits)
            form = (theirs, "big") if outwards else (ours, "little")
            try:
                result += bits.to_bytes(*form, signed=is_signed)  # type: ignore[arg-type]
            except OverflowError:
                raise error("CONVERSION", f"{bits} does not fit {theirs} bytes") from None
            at += size
    return memoryview(result)


def _to_quadruple(bits: int) -> int:
    return (bits >> 64 & 0xFFFF) << 112 | (bits & _FRACTION) << 49


def _from_quadruple(bits: int) -> int:
    return bits >> 112 << 64 | bool(bits >> 112 & 0x7FFF) << 63 | bits >> 49 & _FRACTION
