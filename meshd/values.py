"""A job's items and results as MessagePack can carry them.

Arrays and very large integers become maps whose keys are bytes. A user's keys never are.
"""

import sys
from typing import Any

MAX_DEPTH = 64
_PACKABLE_INTEGERS = range(-(2**63), 2**64)


def to_wire(value: Any, depth: int = 0) -> Any:
    """Raises TypeError or ValueError for what is not made of JSON values, bytes and arrays."""
    if value is None or type(value) in (bool, float, str, bytes):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than {MAX_DEPTH}")
    if type(value) is int:
        return value if value in _PACKABLE_INTEGERS else {b"integer": hex(value)}
    if isinstance(value, list | tuple):
        return [to_wire(part, depth + 1) for part in value]
    if isinstance(value, dict):
        return {_key(key): to_wire(part, depth + 1) for key, part in value.items()}
    if (np := sys.modules.get("numpy")) and isinstance(value, np.ndarray | np.generic):
        return _numpy_to_wire(np, value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return to_wire(int(value))
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")


def _key(key: Any) -> str | int:
    if not isinstance(plain := to_wire(key), str | int):
        raise TypeError(f"it has a key of type {type(key).__name__}")
    return plain


def _numpy_to_wire(np: Any, value: Any) -> Any:
    if hasattr(value, "mask"):
        raise TypeError("it has a masked array, whose mask would be lost")
    if value.dtype.kind not in "biufcSU":
        raise TypeError(f"it has an array of {value.dtype}")
    plain_types = bool, int, float, str, bytes
    if isinstance(value, np.generic) and type(plain := value.item()) in plain_types:
        return plain
    return {b"dtype": value.dtype.str, b"shape": value.shape, b"values": value.tobytes()}


def from_wire(value: Any) -> Any:
    if type(value) is list:
        return [from_wire(part) for part in value]
    if type(value) is not dict:
        return value
    if b"integer" in value:
        return int(value[b"integer"], 16)
    if b"dtype" in value:
        import numpy as np

        return np.ndarray(value[b"shape"], value[b"dtype"], bytearray(value[b"values"]))
    return {key: from_wire(part) for key, part in value.items()}


def restore_rows(rows: list[dict[str, Any]]) -> None:
    """A page of a job's results, in place."""
    for row in rows:
        for key, value in row.items():
            if type(value) in (list, dict):
                row[key] = from_wire(value)
