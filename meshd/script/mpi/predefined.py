"""The predefined datatypes, as they are on 64-bit Linux."""

from typing import NamedTuple

from meshd.script.marks import dtype_code
from meshd.script.mpi.errors import error


class Basic(NamedTuple):
    char: str  # numpy's, or empty if it has none
    kind: str
    size: int
    is_typed: bool = True  # if not, it matches any other type

    @property
    def dtype(self) -> int:
        kind = {"S": "u", "U": "i"}.get(self.kind, self.kind)  # C's characters are integers
        return dtype_code(kind, self.size) if self.is_typed else 0

    @property
    def alignment(self) -> int:
        return self.size // 2 if self.kind == "c" else self.size

    @property
    def typestr(self) -> str:
        return "U1" if self.kind == "U" else f"{self.kind}{self.size}"


# The first of each row is the one that a buffer of that type stands for.
_TABLE = {
    Basic("?", "b", 1): "C_BOOL CXX_BOOL LOGICAL1",
    Basic("c", "S", 1): "CHAR CHARACTER",
    Basic("U", "U", 4): "WCHAR",
    Basic("b", "i", 1): "SIGNED_CHAR INT8_T INTEGER1",
    Basic("h", "i", 2): "SHORT INT16_T INTEGER2 LOGICAL2",
    Basic("i", "i", 4): "INT INT32_T INTEGER INTEGER4 LOGICAL LOGICAL4",
    Basic("l", "i", 8): "LONG INT64_T INTEGER8 LOGICAL8 OFFSET COUNT",
    Basic("q", "i", 8): "LONG_LONG",
    Basic("p", "i", 8): "AINT",
    Basic("B", "u", 1): "UNSIGNED_CHAR UINT8_T",
    Basic("H", "u", 2): "UNSIGNED_SHORT UINT16_T",
    Basic("I", "u", 4): "UNSIGNED UINT32_T",
    Basic("L", "u", 8): "UNSIGNED_LONG UINT64_T",
    Basic("Q", "u", 8): "UNSIGNED_LONG_LONG",
    Basic("e", "f", 2): "FLOAT16_T REAL2",
    Basic("f", "f", 4): "FLOAT FLOAT32_T REAL REAL4",
    Basic("d", "f", 8): "DOUBLE FLOAT64_T DOUBLE_PRECISION REAL8",
    Basic("g", "f", 16): "LONG_DOUBLE",
    Basic("F", "c", 8): "C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8",
    Basic("D", "c", 16): "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16",
    Basic("G", "c", 32): "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
    Basic("", "B", 2): "BFLOAT16_T",
    Basic("B", "u", 1, is_typed=False): "BYTE PACKED",
}
BASICS = {name: basic for basic, names in _TABLE.items() for name in names.split()}

PAIRS = {
    f"{value}_INT": (value, "INT")
    for value in ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")
}

ALIASES = {
    "C_COMPLEX": "C_FLOAT_COMPLEX", "TWOINT": "INT_INT", "UNSIGNED_INT": "UNSIGNED",
    "BOOL": "C_BOOL", "F_BOOL": "LOGICAL", "F_INT": "INTEGER", "F_FLOAT": "REAL",
    "F_DOUBLE": "DOUBLE_PRECISION",
    "F_COMPLEX": "COMPLEX", "F_FLOAT_COMPLEX": "COMPLEX", "F_DOUBLE_COMPLEX": "DOUBLE_COMPLEX",
    **{f"SIGNED_{name}": name for name in ("SHORT", "INT", "LONG", "LONG_LONG")},
    **{f"SINT{bits}_T": f"INT{bits}_T" for bits in (8, 16, 32, 64)},
    # Fortran's, which C has no types for.
    **dict.fromkeys(("LOGICAL16", "INTEGER16", "REAL16", "COMPLEX4", "COMPLEX32"), "DATATYPE_NULL"),
}  # fmt: skip

# By the codes of numpy, and the formats of the buffer protocol.
NAMES_BY_CODE = {
    code: names.split()[0]
    for basic, names in reversed(_TABLE.items())
    for code in (basic.char, basic.typestr)
    if code
} | {
    "Zf": "C_FLOAT_COMPLEX", "Zd": "C_DOUBLE_COMPLEX", "Zg": "C_LONG_DOUBLE_COMPLEX", "n": "AINT",
    "N": "UNSIGNED_LONG", "P": "UNSIGNED_LONG", "S": "CHAR", "s": "CHAR", "1s": "CHAR",
    "u": "WCHAR", "w": "WCHAR", "1w": "WCHAR", "V1": "BYTE",
}  # fmt: skip


def fortran_kind(kind: str, precision: int | None, exponent_range: int) -> str:
    """The smallest type that has so many decimal digits, and so large an exponent."""
    limits = {"INTEGER": {1: (0, 2), 2: (0, 4), 4: (0, 9), 8: (0, 18)}}
    for size, (digits, exponent) in limits.get(kind, {4: (6, 37), 8: (15, 307)}).items():
        if (precision or 0) <= digits and exponent_range <= exponent:
            return f"{kind}{size * (2 if kind == 'COMPLEX' else 1)}"
    raise error("ARG", f"no {kind.lower()} type has that precision and range")
