"""What reaches a program from outside, beside tasks: its input queue, and other groups' views."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshd.errors import InputError
from meshd.mailbox.view import ViewCopy
from meshd.text import suggest


class InputQueue:
    """A ring of bytes in the view, so that it is committed and recovered like all other state."""

    def __init__(self, ring: NDArray[np.uint8], ends: NDArray[np.uint64]) -> None:
        self._ring = ring
        self._ends = ends  # how many bytes were ever taken, and ever put

    def put(self, data: bytes) -> None:
        taken, put = self._ends.tolist()
        if len(data) > (room := len(self._ring) - (put - taken)):
            raise InputError(
                f"the input queue is too full: it has room for {room} bytes, not {len(data)}, so "
                "none were queued"
            )
        self._ring.put(np.arange(put, put + len(data)) % len(self._ring), list(data))
        self._ends[1] = put + len(data)

    def take(self, max_bytes: int | None) -> bytes:
        taken, put = self._ends.tolist()
        end = put if max_bytes is None else min(put, taken + max(0, max_bytes))
        self._ends[0] = end
        return bytes(self._ring[np.arange(taken, end) % len(self._ring)])


class Reading:
    """Another group's view, read-only: `reading["params"]`, or the bytes in `reading.view`."""

    def __init__(self, copy: ViewCopy) -> None:
        self.step = copy.step
        self.view = np.frombuffer(copy.data, np.uint8)
        self._arrays = {array.name: array for array in copy.arrays}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if (array := self._arrays.get(name)) is None:
            raise KeyError(f"that view has no array {name!r}; {suggest(name, self._arrays)}")
        return self.view[array.offset : array.end].view(array.dtype).reshape(array.shape)
