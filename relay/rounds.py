"""A member's collectives: numpy arrays in, native rounds underneath, numpy arrays out."""

import types
from collections.abc import Generator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshd import native
from meshd.errors import name_ranks
from meshd.mailbox.region import map_whole
from meshd.native import BARRIER, BROADCAST, DONE, GATHER, MAX, MIN, MISMATCH, SUM
from meshd.relay.links import ROUND_BOUND_S, Link, slot_bytes

PARKED = object()  # what a coroutine yields when a round's bound has run out

_OPERATIONS = {"sum": SUM, "min": MIN, "max": MAX}
_UFUNCS: dict[int, np.ufunc] = {SUM: np.add, MIN: np.minimum, MAX: np.maximum}
_DTYPES = {
    dtype: ord(dtype.kind) << 8 | dtype.itemsize for dtype in map(np.dtype, "?bhilBHILefdgFDG")
}
_NATIVE_FOLDS = {
    name: {dtype: code for dtype, code in _DTYPES.items() if native.can_fold(operation, code)}
    for name, operation in _OPERATIONS.items()
}
_CHEAP_COPY_BYTES = 4096  # up to here, copying and folding in place beats a second array
_NOTHING = np.empty(0, np.uint8)


class Mismatch(BaseException):
    """Ranks made different calls in one round. A program's `except Exception` must not hide it."""


class Exchange(Protocol):
    """What collectives need of `native.Exchange`. The simulator's waits on a virtual clock."""

    def run(
        self, operation: int, root: int, dtype: int, step: int, x: NDArray[Any], out: NDArray[Any],
        /,
    ) -> int: ...  # fmt: skip
    def resume(self) -> int: ...
    def round(self) -> int: ...
    def stamp(self, rank: int, /) -> tuple[Any, ...]: ...


@types.coroutine
def park() -> Generator[object, None, None]:
    yield PARKED


def join(
    fds: list[int], rank: int, size: int, link: Link, epoch: int, *, spin: bool,
    slot: int | None = None,    bound_s: float = ROUND_BOUND_S,
) -> native.Exchange:  # fmt: skip
    """Attach to the descriptors of `Links.fds_for`, which must stay open."""
    if link is Link.RELAY and size > 1:
        pages, relay_fd = [map_whole(fds[0])] * size, fds[1]
    else:
        pages, relay_fd = [map_whole(fd) for fd in fds], -1
    return native.Exchange(pages, slot or slot_bytes(size), rank, epoch, relay_fd, bound_s, spin)


class Rounds:
    """Every collective waits for all ranks, and the caller owns its result."""

    def __init__(self, exchange: Exchange, size: int) -> None:
        self._exchange = exchange
        self._size = size
        self._step = 0  # goes into each stamp

    async def allreduce(
        self, x: ArrayLike, *, op: str = "sum", out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Fold every member's `x` in rank order, with "sum", "min" or "max". `out` may be `x`."""
        x = np.asarray(x)
        if out is not x and out is not None:
            _check_out(out, x)
        if out is not None:
            result = out
        elif x.nbytes <= _CHEAP_COPY_BYTES:
            result = x = x.copy()
        else:
            result = np.empty(x.shape, x.dtype)
        try:
            dtype = _NATIVE_FOLDS[op][x.dtype]
            outcome = self._exchange.run(_OPERATIONS[op], 0, dtype, self._step, x, result)
        except (KeyError, ValueError):  # nothing was sent
            pass
        else:
            if outcome != DONE:
                await self._see_through(outcome)
            return result
        result[...] = await self._allreduce_awkward(x, op)
        return result

    async def _allreduce_awkward(self, x: NDArray[Any], op: str) -> NDArray[Any]:
        """For a layout or a dtype that the native fold does not take."""
        if op not in _OPERATIONS:
            raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
        x, operation = _plain(x), _OPERATIONS[op]
        if x.dtype in _NATIVE_FOLDS[op]:
            return await self._run(operation, 0, x, x.shape)
        parts = await self._run(operation, 0, x, (self._size, *x.shape))
        total = parts[0, ...]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                _UFUNCS[operation](total, part, out=total)
        return total

    async def allgather(self, x: ArrayLike) -> NDArray[Any]:
        """Every member's `x`, along a new first axis of ranks."""
        x = _plain(x)
        return await self._run(GATHER, 0, x, (self._size, *x.shape))

    async def broadcast(self, x: ArrayLike, root: int = 0) -> NDArray[Any]:
        """The `x` of rank `root`. The others pass one of the same shape and dtype."""
        if root not in range(self._size):
            raise ValueError(f"root must be a rank from 0 to {self._size - 1}, not {root!r}")
        x = _plain(x)
        return await self._run(BROADCAST, int(root), x, x.shape)

    async def barrier(self) -> None:
        """Return once every member has called this."""
        await self._run(BARRIER, 0, _NOTHING, (0,))

    async def _run(
        self, operation: int, root: int, x: NDArray[Any], shape: tuple[int, ...]
    ) -> NDArray[Any]:
        result = np.empty(shape, x.dtype)
        outcome = self._exchange.run(operation, root, _DTYPES[x.dtype], self._step, x, result)
        if outcome != DONE:
            await self._see_through(outcome)
        return result

    async def _see_through(self, outcome: int) -> None:
        while outcome != DONE:
            if outcome == MISMATCH:
                raise Mismatch(self._describe_mismatch())
            await park()
            outcome = self._exchange.resume()

    def _describe_mismatch(self) -> str:
        ranks_by_stamp: dict[Any, list[int]] = {}
        for rank in range(self._size):
            ranks_by_stamp.setdefault(self._exchange.stamp(rank), []).append(rank)
        calls = (
            f"{name_ranks(ranks)} called {_describe(*stamp[3:8])} in step {stamp[1]}"
            for stamp, ranks in ranks_by_stamp.items()
        )
        return f"collectives do not match in round {self._exchange.round()}: {'; '.join(calls)}"


def _describe(operation: int, root: int, code: int, ndim: int, shape: tuple[int, ...]) -> str:
    if operation == BARRIER:
        return "barrier()"
    dtype = next((dtype.name for dtype, known in _DTYPES.items() if known == code), "?")
    array = f"{dtype} {shape[:ndim]}" + "..." * (ndim > len(shape))
    for name, known in _OPERATIONS.items():
        if operation == known:
            return f"allreduce({array}, op={name!r})"
    return f"allgather({array})" if operation == GATHER else f"broadcast({array}, root={root})"


def _plain(x: ArrayLike) -> NDArray[Any]:
    x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        raise TypeError(f"collectives take numbers, not {x.dtype}")
    return np.asarray(x, x.dtype.newbyteorder("="), order="C")


def _check_out(out: NDArray[Any], x: NDArray[Any]) -> None:
    if not isinstance(out, np.ndarray) or out.dtype != x.dtype or out.shape != x.shape:
        raise ValueError(f"`out` must be an array like `x`: {x.dtype} with shape {x.shape}")
