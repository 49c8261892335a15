"""Noticing values that are not finite. An array to which init gave an infinity may keep some."""

from collections.abc import Collection

import numpy as np

from meshd.mailbox.view import Array
from meshd.relay.exchange import Mismatch

_CHUNK = 1 << 18


class NotFinite(Mismatch):
    """Under `--stop-on-nan`. Like a mismatch, it fails the group at once."""

    def __init__(self, what: str, rank: int, when: str) -> None:
        super().__init__(f"--stop-on-nan: on rank {rank}, {what} {when}")


def first_not_finite(
    array: Array, data: memoryview, may_be_infinite: Collection[str]
) -> str | None:
    """Such as "nan at index [2, 0]"."""
    if not array.dtype.startswith(("float", "complex")):
        return None
    values = np.frombuffer(data, array.dtype)
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        is_sound = ~np.isnan(chunk) if array.name in may_be_infinite else np.isfinite(chunk)
        if not is_sound.all():
            at = start + int(is_sound.argmin())
            index = ", ".join(map(str, np.unravel_index(at, array.shape)))
            return f"{values[at]} at index [{index}]" if index else str(values[at])
    return None


def has_infinity(array: Array, data: memoryview) -> bool:
    if not array.dtype.startswith(("float", "complex")):
        return False
    values = np.frombuffer(data, array.dtype)
    return any(np.isinf(values[at : at + _CHUNK]).any() for at in range(0, len(values), _CHUNK))
