"""What the worker calls to keep a PyTorch program's state."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from meshd.errors import InputError, Reshaped
from meshd.program.context import Context
from meshd.program.keeper import KeptState, SavedState
from meshd.text import name_bytes
from meshd.torch import _version1
from meshd.torch._built import Built
from meshd.torch._capture import DESCRIPTION_BLOB, Capture
from meshd.torch._restore import Restore

_SPARE_BYTES = 1 << 20
_SPARE_COPIES = 4  # of the parameters: their gradients, and the most that an optimiser adds


@contextmanager
def generators_untouched() -> Iterator[None]:
    """Whatever is drawn from the global generators meanwhile is drawn again afterwards."""
    python, numpy, torchs = (
        random.getstate(),
        np.random.get_state(legacy=False),
        torch.get_rng_state(),
    )
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torchs)


class CommitKeeper:
    """For a program with commits. Its tensors stay where they are until a commit copies them."""

    built: Built

    def __init__(self, program: object, ctx: Context) -> None:
        self._program, self._ctx = program, ctx
        self._warned: set[str] = set()

    def start(self, saved: SavedState | None) -> set[str]:
        self.built = Built(self._program, self._ctx._state)
        if saved is None:
            return set()
        if _version1.STARTED_ARRAY in saved.arrays:
            return _version1.RestoreVersion1(self._program, saved).run()
        if DESCRIPTION_BLOB not in saved.blobs:
            raise Reshaped("the state is not that of a step program of meshd.torch")
        Restore(self.built, saved, self._warn).run()
        return {name for name, array in saved.arrays.items() if not array.in_view}

    def capture(self) -> KeptState:
        with generators_untouched():
            return Capture(self.built, self._warn).run()

    def after_call(self) -> None:
        """After `init`, a task or a request."""

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            print(f"warning: {text}", file=sys.stderr)


class _Rest(Struct):
    arrays: dict[str, tuple[str, tuple[int, ...], bytes]]  # those that have no place of their own
    blobs: dict[str, bytes]


class ViewKeeper(CommitKeeper):
    """For a program with neither steps nor an inbox. Only its view outlasts a worker, so the
    state is copied there after every call."""

    def start(self, saved: SavedState | None) -> set[str]:
        ctx = self._ctx
        super().start(None)
        arrays, blobs = super().capture()
        self._places = {
            name: ctx.array(name, it.values.shape, it.values.dtype, local=it.local)
            for name, it in arrays.items()
        }
        room_bytes = _SPARE_COPIES * sum(it.values.nbytes for it in arrays.values() if not it.local)
        room_bytes += 2 * sum(map(len, blobs.values()))
        room_bytes += _SPARE_BYTES + -room_bytes % _SPARE_BYTES
        self._rest = ctx.array("torch.rest", room_bytes, np.uint8, local=True)
        self._rest_bytes = ctx.array("torch.rest_bytes", (), np.uint64, local=True)
        if saved and not all(
            saved.arrays.get(n) == it for n, it in ctx._state.layout.arrays.items()
        ):
            return set()  # which the worker reports
        if self._rest_bytes:
            self._restore()
        return set()

    def _restore(self) -> None:
        rest = msgpack.decode(self._rest[: self._rest_bytes].data, type=_Rest)

        def read(name: str) -> NDArray[Any]:
            if name not in rest.arrays:
                return self._places[name].copy()
            dtype, shape, data = rest.arrays[name]
            return np.frombuffer(data, dtype).reshape(shape).copy()

        Restore(self.built, SavedState({}, rest.blobs, read), self._warn).run()

    def capture(self) -> KeptState:
        return KeptState({}, {})

    def after_call(self) -> None:
        arrays, blobs = super().capture()
        rest, placed = _Rest({}, blobs), []
        for name, (values, _) in arrays.items():
            place = self._places.get(name)
            if place is not None and (place.dtype, place.shape) == (values.dtype, values.shape):
                placed.append((place, values))
            else:
                rest.arrays[name] = values.dtype.str, values.shape, values.tobytes()
        if len(data := msgpack.encode(rest)) > len(self._rest):
            raise InputError(
                f"the state has grown by more than {name_bytes(len(self._rest))} since build, "
                "which only a program with `step` can keep"
            )
        for place, values in placed:
            place[...] = values
        self._rest[: len(data)], self._rest_bytes[...] = np.frombuffer(data, np.uint8), len(data)
