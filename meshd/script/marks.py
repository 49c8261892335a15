"""A message's *marks*: 64 bits in which its sender describes it.

bits 0 to 15    the dtype of its first element, as numpy's kind and item size; 0 for plain bytes
bits 16 to 19   the flags below
bits 20 to 31   if it has several dtypes, a checksum of which
bits 32 to 63   the number of its receipt or, in a collective, its sender's chain of collectives
"""

from meshd import native
from meshd.script.places import warn_once

DTYPE = native.MARKED_DTYPE
AS_ROWS = native.MARKED_AS_ROWS  # it has several dimensions, in C's order
AS_COLUMNS = AS_ROWS << 1  # or in Fortran's
WANTS_RECEIPT = AS_ROWS << 2
PICKLED = AS_ROWS << 3
MIXTURE_SHIFT = 20
MIXTURE = 0xFFF << MIXTURE_SHIFT
SERIAL_SHIFT = 32

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "B": "bfloat", "F": "float"}


def dtype_code(kind: str, item_bytes: int) -> int:
    return ord(kind) << 8 | item_bytes


def name_dtype(marks: int) -> str:
    kind, item_bytes = chr((marks & DTYPE) >> 8), marks & 0xFF
    name = f"{_KINDS.get(kind, kind)}{8 * item_bytes}"
    name = "bytes" if not marks & DTYPE else "bool" if kind == "b" else name
    return f"a struct that begins with {name}" if marks & MIXTURE else name


def dtypes_differ(sent: int, expected: int) -> bool:
    return bool(sent & DTYPE and expected & DTYPE and (sent ^ expected) & DTYPE)


def check_order(sent: int, expected: int) -> None:
    if (sent | expected) & (AS_ROWS | AS_COLUMNS) == AS_ROWS | AS_COLUMNS:
        orders = ("Fortran", "C") if sent & AS_COLUMNS else ("C", "Fortran")
        warn_once(
            "a {}-ordered array was received into a {}-ordered one, so it arrives transposed, as "
            "with any MPI; use np.ascontiguousarray on both".format(*orders)
        )
