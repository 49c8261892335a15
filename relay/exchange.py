"""A member's end of its group's pages, and what rounds and messages share."""

import types
from collections.abc import Generator
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshd import native
from meshd.errors import InputError
from meshd.mailbox.region import map_whole
from meshd.relay.links import ROUND_BOUND_S, Geometry
from meshd.relay.stall import MAX_INBOX_BYTES

PARKED = object()  # what a coroutine yields when a wait's bound has run out

OPERATIONS = {"sum": native.SUM, "min": native.MIN, "max": native.MAX}
_UFUNCS: dict[int, np.ufunc] = {native.SUM: np.add, native.MIN: np.minimum, native.MAX: np.maximum}


class Mismatch(BaseException):
    """Ranks made calls that do not go together. A program's `except Exception` must not hide it."""


class Activity(IntEnum):
    """What a member is doing. A message is received only in the one that sent it."""

    STEP = 0
    INIT = 1
    EXPORT = 2


class Exchange(Protocol):
    """What a member needs of `native.Exchange`. The simulator's waits on a virtual clock."""

    def run(self, operation: int, root: int, step: int, x: object, out: object, /) -> int: ...
    def transfer(
        self, step: int, context: int, tag: int, x: object, to: int, source: int, out: object, /
    ) -> int: ...
    def trade(
        self, step: int, context: int, tag: int, xs: list[Any], outs: list[Any], /
    ) -> int: ...
    def resume(self) -> int: ...
    def await_ticket(self, ring: Any, bounded: bool, /) -> int: ...
    def await_hold_end(self, ring: Any, /) -> int: ...
    def drain(self) -> bool: ...

    def found(self) -> tuple[int, int, tuple[int, ...]]: ...
    def accept(self, out: NDArray[Any] | None, /) -> None: ...
    def set_phase(self, phase: int, /) -> None: ...
    def place(self) -> tuple[int, tuple[int, int, int, bool]]: ...
    def round(self) -> int: ...
    def stamp(self, rank: int, /) -> tuple[Any, ...]: ...
    def stall(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None: ...
    def letters(self) -> list[tuple[int, int, int, int, int]]: ...
    def inbox_is_full(self) -> bool: ...
    def message_counts(self) -> tuple[tuple[int, ...], tuple[int, ...]]: ...


class CutOff:
    """The exchange of a job's worker that has no lines to the other hosts."""

    _exchange: Exchange

    @classmethod
    def of(cls, exchange: Exchange) -> Any:
        (it := cls())._exchange = exchange
        return it

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange, name)

    def run(self, *call: object) -> int:
        raise InputError(
            "across hosts, a job program has collectives only with `nodes` = 1, and only until one "
            "of its workers is replaced"
        )


def join(
    fds: list[int], rank: int, geometry: Geometry, epoch: int, *, spin: bool,
    bound_s: float = ROUND_BOUND_S, max_inbox_bytes: int = MAX_INBOX_BYTES,
) -> native.Exchange:  # fmt: skip
    """Attach to the descriptors of `Links.fds_for`, which must stay open."""
    if geometry.relayed:
        pages, page_fd, relay_fd = [map_whole(fds[0])] * geometry.size, fds[0], fds[1]
    else:
        pages, page_fd, relay_fd = [map_whole(fd) for fd in fds[: geometry.size]], fds[rank], -1
    doors = map_whole(fds[2 if geometry.relayed else geometry.size])
    return native.Exchange(
        pages, doors, geometry, rank, epoch, page_fd, relay_fd, max_inbox_bytes, bound_s, spin
    )


@types.coroutine
def park() -> Generator[object, None, None]:
    yield PARKED


def dtype_of(code: int) -> np.dtype[Any]:
    """C names a dtype by its kind character and its item size."""
    return np.dtype(f"{chr(code >> 8)}{code & 0xFF}")


def numbers(x: ArrayLike) -> NDArray[Any]:
    if type(x) is not np.ndarray:
        if hasattr(x, "mask") and isinstance(x, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; pass x.filled(...) or x.mask")
        x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        raise TypeError(f"collectives and messages take numbers, not {x.dtype}")
    return x


def plain(x: ArrayLike) -> NDArray[Any]:
    """As C takes it: aligned, in C's order, and in the machine's byte order."""
    x = numbers(x)
    if x.dtype.isnative and (flags := x.flags).c_contiguous and flags.aligned:
        return x
    return x.astype(x.dtype.newbyteorder("="), order="C")


def operation_of(op: str) -> int:
    if op not in OPERATIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    return OPERATIONS[op]


def check_out(out: object, like: NDArray[Any] | None = None) -> None:
    is_array = isinstance(out, np.ndarray) and not hasattr(out, "mask")
    if like is not None and not (is_array and _form(out) == _form(like)):
        raise ValueError(f"`out` must be an array like `x`: {like.dtype} with shape {like.shape}")
    if not isinstance(out, np.ndarray) or not is_array:
        raise ValueError(f"`out` must be a plain numpy array, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError("`out` is read-only")


def _form(array: Any) -> object:
    return array.dtype, array.shape


def fold_into(operation: int, total: NDArray[Any], part: NDArray[Any]) -> None:
    """With the bits that a round gives."""
    if not native.fold_into(operation, total, part):
        with np.errstate(all="ignore"):
            _UFUNCS[operation](total, part, out=total)
